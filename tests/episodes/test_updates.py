"""An agent's episodes against a reference that is built call by call from the agent's own record."""

import json
import random
from functools import partial
from pathlib import Path

import pytest
import torch

from framework.errors import RankError
from framework.testing import assert_close, tiny_rows, train
from tests import reference
from tests.checkpoint.test_faults import kill_soon, linger
from tests.runs import Run, assert_identical

AGENTS = Path(__file__).with_name("wandering.py")
ROWS = tiny_rows("prompts", n=list(range(6)))
GROUP = 4


def agent(name):
    return "env=agent", f"env.function='{AGENTS}:{name}'", "reward.functions=[]"


def lines(folder):
    return [json.loads(line) for line in (folder / "run/rollouts.jsonl").read_text().splitlines()]


def call_by_call(model, calls, _, temperature, score=reference.score):
    scored = [score(model, prompt, ids, temperature) for prompt, ids, _ in calls]
    return reference.Scored(*(torch.cat([vars(one)[name] for one in scored]) for name in vars(scored[0])))


@pytest.mark.slow
def test_the_update_is_that_of_the_agents_own_calls(ranks, llama, tmp_path, monkeypatch):
    (log := tmp_path / "log").mkdir()
    settings = (
        *("algo=dapo", f"algo.num_generations={GROUP}", "algo.num_iterations=2", "generation.temperature=0.8"),
        *(*agent("wander"), f"+env.log='{log}'", "env.max_tokens=150", "generation.max_new_tokens=24"),
        *("algo.soft_punish_cache=0", "algo.dynamic_sampling_rounds=0", "train.micro_tokens=40"),
    )
    actual = train(ranks(1), llama, ROWS, tmp_path, *settings)

    own = sorted((json.loads(file.read_text()) for file in log.iterdir()), key=lambda own: (own["n"], own["seed"]))
    for line, record in zip(lines(tmp_path), own, strict=True):
        trained = [
            (branch["ids"][:place], branch["ids"][place])
            for branch in line["sequences"]
            for start, end in branch["trained"]
            for place in range(start, end)
        ]
        sampled = [
            (prompt + ids[:place], token) for prompt, ids, _ in record["calls"] for place, token in enumerate(ids)
        ]
        assert sorted(trained) == sorted(sampled)
    shapes = {(len(line["sequences"]) > 1, len(line["sequences"]) < line["calls"]) for line in lines(tmp_path)}
    assert shapes >= {(False, False), (True, False), (True, True)}, "single calls, branches, and branches that grow"

    # The reference takes an episode for finished if it ends in token 1.
    rows = [
        {"prompt_ids": r["calls"], "completion_ids": [int(not r["cut_off"])], "reward": r["reward"], "group": r["n"]}
        for r in own
    ]
    monkeypatch.setattr(reference, "score", call_by_call)
    loss = reference.Online("dapo", temperature=0.8, max_new_tokens=150, mask_truncated_completions=True)
    assert_close(actual, reference.train(reference.load(llama), loss, [rows, rows], generates={1}))


@pytest.mark.slow
def test_an_agent_of_one_call_is_a_run_without_an_agent(ranks, llama, tmp_path):
    grpo = "algo=grpo", f"algo.num_generations={GROUP}"
    plain = train(ranks(1), llama, ROWS, tmp_path / "plain", *grpo)
    played = train(ranks(1), llama, ROWS, tmp_path / "played", *grpo, *agent("one_turn")[:2])
    # An episode without an advantage skips the training pass by itself; a single turn does only with its whole group.
    moving = [line for line in lines(tmp_path / "plain") if line["advantage"]]
    for step, metrics in enumerate(plain.metrics, 1):
        metrics["unshared_tokens"] = sum(
            len(m["prompt_ids"] + m["completion_ids"]) for m in moving if m["step"] == step
        )
    assert_close(played, plain)
    for ours, theirs in zip(lines(tmp_path / "played"), lines(tmp_path / "plain"), strict=True):
        assert theirs.items() <= ours.items()


@pytest.mark.slow
def test_episodes_and_rounds_depend_neither_on_timing_nor_episodes_on_the_layout(ranks, llama, tmp_path):
    def played(name, count, *more):
        (folder := tmp_path / name).mkdir()
        noting = f"generation.name='{AGENTS}:Noting'", f"+generation.notes='{folder}'"
        settings = "algo=grpo", "algo.num_generations=3", "train.steps=1", "env.max_tokens=45", *noting
        train(ranks(count), llama, ROWS, folder, *settings, *agent("wander"), *more)
        return lines(folder), (folder / "rounds.0").read_text()

    quick = played("quick", 1, "env.concurrency=5")
    assert played("slow", 1, "env.concurrency=5", "+env.pause=0.05") == quick
    assert played("spread", 3, "sp=zigzag", "+env.pause=0.02")[0] == quick[0]
    assert {line["ending"] for line in quick[0]} >= {"tokens", "length"}


@pytest.mark.slow
def test_a_back_end_that_serves_calls_singly_gives_the_same_episodes_also_where_calls_fail(ranks, llama, tmp_path):
    def played(name, back_end, *more):
        settings = "algo=grpo", "algo.num_generations=3", f"generation.name='{AGENTS}:{back_end}'"
        train(ranks(2), llama, ROWS, tmp_path / name, *settings, *agent("wander"), "+env.pause=0.01", *more)
        return [
            line | {"sequences": sorted(map(str, line["sequences"])), "completion_ids": sorted(line["completion_ids"])}
            for line in lines(tmp_path / name)
        ]

    in_rounds = played("rounds", "InRounds")
    assert played("served", "Served") == in_rounds
    assert played("failing", "Served", "+generation.failing=3") == in_rounds


@pytest.mark.slow
def test_a_run_of_episodes_that_is_killed_at_a_random_moment_resumes_bit_for_bit(ranks, llama, tmp_path):
    saving = "train.steps=4", "checkpoint.every=1", "algo.rollout_lag=1"
    settings = "algo=grpo", "algo.num_generations=3", *saving, *agent("wander"), "+env.pause=0.01"
    unbroken, run = (Run(llama, tmp_path / name, settings) for name in ("unbroken", "run"))
    unbroken.train(ranks(1))
    kill = partial(kill_soon, 0, random.Random(1).random() * unbroken.lines()[1]["step_seconds"])
    with pytest.raises(RankError):
        run.train(ranks(1), at={("generating", 1): kill, ("reporting", 4): linger})
    run.train(ranks(1))
    assert_identical(run, unbroken)
