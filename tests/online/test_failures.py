"""A sample that a judge failed on is out of the baseline, the gradient and its denominators."""

import math
import os

import pytest
import torch

from framework.testing import assert_close, tiny_rows, train
from tests import reference
from tests.episodes.test_updates import lines
from tests.online.test_advantage_plugins import best_against_worst, on_policy
from tests.runs import Run, assert_identical

GROUP = 4
FAILING = [[1], [], [0, 1, 2, 3], [0, 3]]  # the places in each row's group
ROWS = tiny_rows("prompts", failing=FAILING)[: len(FAILING)]
SETTINGS = (
    *(f"algo.num_generations={GROUP}", "train.steps=1", "train.batch_size=4", "checkpoint.at_end=false"),
    *(f"reward.functions=['{__file__}:judge','{__file__}:first']", "reward.retries=0"),
)


def judge(completion_ids, failing, **_):
    return [math.nan if i % GROUP in failing[i] else sum(ids) % 7 for i, ids in enumerate(completion_ids)]


def first(completion_ids, **_):
    return [ids[0] for ids in completion_ids]


def brevity(groups):
    return -groups.lengths.double()


def is_failing(rows):
    return [i % GROUP in FAILING[row["row"]] for i, row in enumerate(rows)]


@pytest.mark.parametrize(
    ("name", "count", "layout"),
    [pytest.param("dapo", 2, "zero=stage3", marks=pytest.mark.slow), ("rloo", 1, "")],
)
def test_the_update_is_that_of_the_other_samples_alone(ranks, llama, tmp_path, name, count, layout):
    plain = "algo.mask_truncated_completions=false", "algo.soft_punish_cache=0", "algo.dynamic_sampling_rounds=0"
    own = f"algo={name}", "algo.beta=0.1", *plain * (name == "dapo"), *layout.split()
    actual = train(ranks(count), llama, ROWS, tmp_path, *own, *SETTINGS)
    rows = reference.read_rollouts(tmp_path / "run", GROUP)[1]
    assert [row.get("error") is not None for row in rows] == is_failing(rows)
    sound = [row for row in rows if row.get("error") is None]
    assert_close(actual, reference.train(reference.load(llama), reference.Online(name, beta=0.1), [sound]))


@pytest.mark.slow
def test_a_loss_on_groups_compares_the_other_samples_and_counts_no_group_that_failed_whole(ranks, llama, tmp_path):
    actual = train(ranks(1), llama, ROWS, tmp_path, "algo=online_dpo", *SETTINGS)
    rows = [row for row in lines(tmp_path) if row["row"] != 2]
    assert_close(actual, reference.train(reference.load(llama), best_against_worst, [rows]))


@pytest.mark.slow
def test_no_part_of_its_reward_moves_a_baseline_that_is_taken_part_by_part(ranks, llama, tmp_path):
    own = "algo=grpo", "algo.advantages=gdpo", f"algo.reward_shaping=['{__file__}:brevity']"
    actual = train(ranks(1), llama, ROWS, tmp_path, *own, *SETTINGS)
    rows = [row for row, failed in zip(lines(tmp_path), is_failing(lines(tmp_path)), strict=True) if not failed]

    def standardized(values):
        return (values - values.mean(0)) / (values.std(0) + 1e-4)

    ids = [[row["completion_ids"] for row in rows if row["row"] == number] for number in (0, 1, 3)]
    parts = [torch.tensor([[sum(own) % 7, own[0], -len(own)] for own in group]).double() for group in ids]
    advantages = standardized(torch.cat([standardized(group).sum(1) for group in parts])).tolist()
    assert_close(actual, reference.train(reference.load(llama), on_policy(advantages), [rows]))


def down_in_the_second_step(completion_ids, trainer_state, **_):
    if trainer_state.global_step == 1 and "JUDGE_KEY" in os.environ:
        raise ConnectionError(f"503 for the key {os.environ['JUDGE_KEY']}")
    return first(completion_ids)


@pytest.mark.slow
def test_a_judge_that_stays_down_saves_and_stops_the_run_and_the_resume_is_exact(ranks, llama, tmp_path, monkeypatch):
    settings = "algo=grpo", "algo.num_generations=2", "train.steps=2", "reward.retries=0"
    settings += (f"reward.functions=['{__file__}:down_in_the_second_step']",)
    unbroken, run = (Run(llama, tmp_path / name, settings) for name in ("unbroken", "run"))
    unbroken.train(ranks(2))
    monkeypatch.setenv("JUDGE_KEY", "made-up-0123456789")
    with pytest.raises(Exception, match=r"samples failed.*ConnectionError: 503 for the key <redacted>"):
        run.train(ranks(2))
    assert run.checkpoints() == ["step-000001"]
    monkeypatch.delenv("JUDGE_KEY")
    run.train(ranks(2))
    assert_identical(run, unbroken)
