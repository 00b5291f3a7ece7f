"""Real HTTP clients and a real agent library drive training runs. The generator's own record is the oracle."""

import json
from itertools import product

import pytest

from tests.data.vocabularies import user, write_rows
from tests.online.harnesses import ANSWERS, CALL, DIALECTS, call, scripted, tool_model
from tests.report.test_pages import Page
from tests.runs import Run

SETTINGS = ("algo=grpo", "algo.num_generations=2", "env=agent", "reward.functions=[]", "train.steps=1")
THOUGHT = "<think>\nHmm \n</think>\n\n"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tool_model(tmp_path_factory.mktemp("tools"), "qwen3")


def trained_run(ranks, model, folder, agent, rows, *more, turns=([CALL], ANSWERS)):
    path = write_rows(folder / "rows.jsonl", [{"prompt": [user("When?")], **row} for row in rows])
    own = f"env.function={agent if ':' in agent else f'tests.online.harnesses:{agent}'}", f"data.path='{path}'"
    generation = scripted(folder, model, [[THOUGHT + text for text in turn] for turn in turns])
    sizes = f"train.batch_size={len(rows)}", "generation.max_new_tokens=100"
    run = Run(model, folder / "run", (*SETTINGS, *own, *generation, *sizes, *more))
    run.train(ranks)
    return run


def exact_sequences(run, episodes, branches=1):
    """The run's sequences, which must train all that the generator gave, after the prompts that it was given."""
    lines, (step,) = run.lines("rollouts.jsonl"), run.lines()
    assert [(line["ending"], line["error"], len(line["sequences"])) for line in lines] == [
        ("done", None, branches)
    ] * episodes
    sequences = [sequence for line in lines for sequence in line["sequences"]]
    trained = [[each["ids"][:a], each["ids"][a:b]] for each in sequences for a, b in each["trained"]]
    sampled = list(map(json.loads, (run.folder.parent / "sampled.jsonl").read_text().splitlines()))
    assert len(sampled) == 2 * episodes
    assert sorted(trained) == sorted(sampled)
    assert step["grad_norm"] > 0
    return sequences


@pytest.mark.slow
def test_one_conversation_trains_the_same_sampled_tokens_in_one_branch_through_each_dialect(ranks, model, tmp_path):
    rows = [{"dialect": dialect, "streamed": streamed} for dialect, streamed in product(DIALECTS, (False, True))]
    run = trained_run(ranks(1), model, tmp_path, "in_a_dialect", rows)
    sequences = exact_sequences(run, 2 * len(rows))
    assert len({tuple(sequence["ids"]) for sequence in sequences}) == len(ANSWERS)
    assert run.lines()[0]["trained_tokens"] == sum(b - a for each in sequences for a, b in each["trained"])
    assert THOUGHT + CALL in Page(run.folder).marked


def test_a_client_that_blocks_the_agents_loop_is_answered(ranks, model, tmp_path):
    exact_sequences(trained_run(ranks(1), model, tmp_path, "blocking_client", [{}]), 2)


@pytest.mark.slow
def test_the_agents_sdk_trains_with_its_defaults_and_with_an_output_type_beside_its_tools(ranks, model, tmp_path):
    cases = product(({"use_responses": None}, {"use_responses": False}), (False, True), (False, True))
    rows = [{"provider": provider, "streamed": streamed, "typed": typed} for provider, streamed, typed in cases]
    turns = [call("tide", port="Hull")], ['{"time": "06:00"}<|im_end|>', '{"time": "no"}<|im_end|>']
    run = trained_run(ranks(1), model, tmp_path, "agents_library", rows, turns=turns)
    exact_sequences(run, 2 * len(rows))
    assert sorted(line["reward"] for line in run.lines("rollouts.jsonl")) == [0] * len(rows) + [1] * len(rows)


@pytest.mark.slow
def test_a_forced_call_and_a_format_are_drawn_by_a_real_back_end_and_a_bad_schema_gets_400(ranks, tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [{"prompt": [user("When?")]}])
    own = "env.function=tests.online.harnesses:constrained", f"data.path='{path}'", "generation=local"
    sizes = "train.batch_size=1", "algo.num_generations=4", "generation.max_new_tokens=100"
    run = Run(tool_model(tmp_path), tmp_path / "run", (*SETTINGS, *own, *sizes))
    run.train(ranks(1))
    lines, (step,) = run.lines("rollouts.jsonl"), run.lines()
    assert [(line["error"], len(line["sequences"])) for line in lines] == [(None, 1)] * 4
    assert (step["episodes/refused"], step["episodes/calls"]) == (1, 2)
    assert step["sampling/sampling_logp_difference/mean"] < 1e-5
    assert 0 < step["trained_tokens"] < 4 * step["completions/mean_length"]
    assert step["grad_norm"] > 0


@pytest.mark.slow
@pytest.mark.long
def test_of_512_episodes_at_once_none_is_lost_or_gets_anothers_reply(ranks, model, tmp_path):
    crowd = "algo.num_generations=8", "env.concurrency=512", "+env.size=512"
    run = trained_run(ranks(1), model, tmp_path, "Crowd", [{}] * 64, *crowd, turns=[["Yours is TICKET<|im_end|>"]])
    exact_sequences(run, 512, branches=2)  # the template drops a thought at the next question
    assert len({line["messages"][0]["content"] for line in run.lines("rollouts.jsonl")}) == 512


@pytest.mark.slow
def test_a_bad_request_does_not_stop_the_run_and_no_file_has_a_key_or_a_port(ranks, model, tmp_path):
    run = trained_run(ranks(1), model, tmp_path, "careless", [{"fails": n == 0} for n in range(3)])
    errors = [line["error"] for line in run.lines("rollouts.jsonl") if line["ending"] == "error"]
    assert len(errors) == 2
    assert all("no luck at" in error for error in errors)
    assert run.lines()[0]["episodes/refused"] > 0
    for file in filter(lambda path: path.is_file(), run.folder.rglob("*")):
        assert b"sk-longrein" not in file.read_bytes(), file
        assert b"http://127.0.0.1" not in file.read_bytes(), file
