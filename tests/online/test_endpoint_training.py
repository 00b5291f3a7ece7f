"""Real HTTP clients and a real agent library drive training runs. The generator's own record is the oracle."""

import json

import pytest

from tests.data.vocabularies import user, write_rows
from tests.online.harnesses import ANSWERS, CALL, scripted, tool_model
from tests.report.test_pages import Page
from tests.runs import Run

SETTINGS = ("algo=grpo", "algo.num_generations=3", "env=agent", "reward.functions=[]", "train.steps=1")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tool_model(tmp_path_factory.mktemp("tools"))


def trained_run(ranks, model, folder, agent):
    rows = write_rows(folder / "rows.jsonl", [{"prompt": [user(f"Tide {n}?")], "fails": n == 0} for n in range(3)])
    own = f"env.function=tests.online.harnesses:{agent}", f"data.path='{rows}'", "train.batch_size=3"
    generation = *scripted(folder, model, [[CALL], ANSWERS]), "generation.max_new_tokens=100"
    run = Run(model, folder / "run", (*SETTINGS, *own, *generation))
    run.train(ranks)
    return run


@pytest.mark.parametrize(
    ("agent", "count"),
    [
        ("sync_client", 1),
        ("blocking_client", 1),
        ("async_client", 1),
        ("streaming_client", 1),
        ("agents_library", 1),
        ("streaming_agents_library", 1),
        pytest.param("agents_library", 2, marks=pytest.mark.slow),
    ],
)
def test_a_harness_trains_exactly_the_tokens_that_were_sampled_on_their_own_prompts(
    agent, count, ranks, model, tmp_path
):
    run = trained_run(ranks(count), model, tmp_path, agent)
    lines, (step,) = run.lines("rollouts.jsonl"), run.lines()
    assert [(line["ending"], len(line["sequences"])) for line in lines] == [("done", 1)] * 9
    sequences = [line["sequences"][0] for line in lines]
    trained = [[each["ids"][:a], each["ids"][a:b]] for each in sequences for a, b in each["trained"]]
    sampled = list(map(json.loads, (tmp_path / "sampled.jsonl").read_text().splitlines()))
    assert len(sampled) == 18
    assert sorted(trained) == sorted(sampled)
    assert step["trained_tokens"] == sum(len(ids) for _, ids in sampled)
    assert step["grad_norm"] > 0
    assert [line["reward"] for line in lines] == [float("06:00" in line["messages"][-1]["content"]) for line in lines]
    assert set(Page(run.folder).marked) <= {CALL, *ANSWERS}
    assert CALL in Page(run.folder).marked


def test_a_bad_request_does_not_stop_the_run_and_no_file_has_a_key_or_a_port(ranks, model, tmp_path):
    run = trained_run(ranks(1), model, tmp_path, "careless")
    errors = [line["error"] for line in run.lines("rollouts.jsonl") if line["ending"] == "error"]
    assert len(errors) == 3
    assert all("no luck at" in error for error in errors)
    assert run.lines()[0]["episodes/refused"] > 0
    for file in filter(lambda path: path.is_file(), run.folder.rglob("*")):
        assert b"sk-longrein" not in file.read_bytes(), file
        assert b"http://127.0.0.1" not in file.read_bytes(), file
