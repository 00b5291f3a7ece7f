"""Roles and rewards for single turns, against what the agents themselves have recorded."""

import json
import statistics
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from framework.errors import UserError
from framework.online.selection import Selection
from framework.testing import assert_close, tiny_rows, train
from tests import reference
from tests.episodes.test_updates import AGENTS, ROWS, call_by_call, lines
from tests.runs import Run, assert_identical

PLAYERS = Path(__file__).with_name("players.py")
MADE_UP = f"generation.name='{AGENTS}:InRounds'"


def agent(name):
    return "env=agent", f"env.function='{PLAYERS}:{name}'", "reward.functions=[]"


@pytest.mark.parametrize(
    ("algo", "options", "count", "layout"),
    [
        ("gspo", {"epsilon": 0.1, "epsilon_high": 0.1}, 2, "sp=zigzag zero=stage3 train.micro_tokens=24"),
        ("online_dpo", {}, 1, ""),
    ],
)
@pytest.mark.slow
def test_each_roles_part_is_trained_as_a_sample_among_that_roles_others(
    ranks, llama, tmp_path, monkeypatch, algo, options, count, layout
):
    (log := tmp_path / "log").mkdir()
    settings = f"algo={algo}", "algo.num_generations=4", "algo.num_iterations=2", "generation.temperature=0.8"
    settings += (*agent("debate"), f"+env.log='{log}'", *(f"algo.{name}={value}" for name, value in options.items()))
    actual = train(ranks(count), llama, ROWS, tmp_path, *settings, *layout.split())

    own = [json.loads(file.read_text()) for file in sorted(log.iterdir())]
    sound = [line for line in lines(tmp_path) if not line["error"]]
    assert len(sound) < len(lines(tmp_path)), "an episode has failed"
    assert [(line["row"], line["role"], line["calls"], line["reward"]) for line in sound] == [
        (r["n"], r["role"], len(r["calls"]), pytest.approx(r["reward"])) for r in own
    ]
    assert 0 < sum(r["role"] == "1" for r in own) < sum(r["role"] == "0" for r in own), "a role has sat some out"
    for role in ("0", "1", "judge"):
        mean = statistics.mean(r["reward"] for r in own if r["role"] == role)
        assert actual.metrics[0][f"roles/{role}/reward"] == pytest.approx(mean)

    # The reference takes a sample for finished if it ends in token 1.
    rows = [r | {"prompt_ids": r["calls"], "completion_ids": [int(r["calls"][-1][2])]} for r in own]
    rows = [row | {"group": (row["n"], row["role"])} for row in rows]
    monkeypatch.setattr(reference, "score", call_by_call)
    loss = reference.Online(algo, temperature=0.8, mask_truncated_completions=algo == "dapo", **options)
    loss = partial(reference.online_dpo, temperature=0.8) if algo == "online_dpo" else loss
    assert_close(actual, reference.train(reference.load(llama), loss, [rows, rows], generates={1}))


def test_a_length_penalty_goes_by_each_roles_own_tokens(ranks, llama, tmp_path):
    settings = "algo=dapo", "algo.num_generations=3", "train.steps=1", "env.max_tokens=30", "algo.soft_punish_cache=28"
    train(ranks(1), llama, ROWS, tmp_path, *settings, *agent("debate"), MADE_UP)
    sound = [line for line in lines(tmp_path) if not line["error"]]
    assert len({line["rewards"]["overlong"] for line in sound}) > 2
    for line in sound:
        assert line["rewards"]["overlong"] == pytest.approx(min(2 - len(line["completion_ids"]), 0) / 28)
        assert line["reward"] == pytest.approx(sum(line["rewards"].values()))


def test_the_best_sample_of_each_role_is_kept_for_training():
    common = {"row": 0, "prompt": "a", "completion": "b", "prompt_ids": [4], "finished": True, "ids_for": "tiny"}
    played = [("0", 1, 5), ("0", -1, 6), ("1", -1, 7), ("1", 1, 8)]
    given = [common | {"role": role, "reward": reward, "completion_ids": [token]} for role, reward, token in played]
    kept = Selection(pairs=False).rows(given)
    assert [(row["role"], row["completion_ids"]) for row in kept] == [("0", [5]), ("1", [8])]


@pytest.mark.slow
def test_a_lagged_run_of_roles_resumes_bit_for_bit(ranks, llama, tmp_path):
    (data := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    settings = "algo=grpo", "algo.num_generations=3", "algo.rollout_lag=1", "train.steps=3", f"data.path='{data}'"
    unbroken, run = (Run(llama, tmp_path / name, (*settings, *agent("debate"))) for name in ("unbroken", "run"))
    unbroken.train(ranks(1))
    run.stop(ranks(1), 1)
    run.train(ranks(1))
    assert_identical(run, unbroken)


def test_a_turns_reward_reaches_the_call_that_earned_it_however_that_was_made(ranks, llama, tmp_path):
    acts = ["in parts", "in tasks", "beside a task", "after a task", "in a thread", "over http", "in forks"]
    rows = [ROWS[0] | {"act": act} for act in (*acts, "as roles over http", "and fail")]
    settings = "algo=grpo", "algo.num_generations=3", "train.steps=1", "train.batch_size=9", "env.timeout_seconds=100"
    checking = f"algo.advantages='{PLAYERS}:lengths_as_rewarded'"
    (metrics,) = train(
        ranks(1), llama, rows, tmp_path, *settings, *agent("paid_by_the_token"), checking, MADE_UP
    ).metrics

    assert metrics["frac_failed"] == 1 / 27
    sound = [line for line in lines(tmp_path) if not line["error"]]
    for line in sound:
        assert line["reward"] == line["rewards"]["env_turns"] == len(line["completion_ids"])
        group = [o["turn_rewards"] for o in sound if (o["row"], o.get("role")) == (line["row"], line.get("role"))]
        own = line["turn_rewards"]  # which are also the turns' lengths
        assert line["advantage"] == pytest.approx(np.average(own - np.mean(group, 0), weights=own), abs=1e-6)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        ("no role", r"returned the rewards \{0: 1, 1: -1\}, but made calls without a role; make each call through"),
        ("together", "after calls that ran at the same time, so none of them is the last"),
        ("text", "gave llm.reward 'good' for row 0"),
        ("too soon", "called before that `llm` had been answered"),
    ],
)
@pytest.mark.slow
def test_a_reward_that_cannot_be_tied_to_calls_stops_the_run(ranks, llama, tmp_path, act, message):
    settings = "algo=grpo", "algo.num_generations=2", "train.batch_size=1", *agent("mistaken"), MADE_UP
    with pytest.raises(UserError, match=message):
        train(ranks(1), llama, tiny_rows("prompts", act=[act]), tmp_path, *settings)
