"""`algo.rollout_lag` with `generation=local`: the update, refusals, and runs that are stopped or extended."""

import json

import pytest

from framework.errors import UserError
from framework.tasks.rank import checked_job
from framework.testing import assert_close, tiny_rows, train
from tests import reference
from tests.checkpoint.test_resume import from_checkpoint
from tests.online.decoupled import Decoupled
from tests.runs import GRPO, Run

SAVING = "checkpoint.every=1", "checkpoint.keep=99"


def policy_steps(run):
    return list({line["step"]: line["policy_step"] for line in run.lines("rollouts.jsonl")}.values())


def rows_of(run):
    return [(line["step"], line["row"]) for line in run.lines("rollouts.jsonl")]


@pytest.mark.slow
def test_the_update_is_the_decoupled_objectives(ranks, llama, tmp_path):
    settings, trained, sampled_by = "algo.rollout_lag=1 algo.num_iterations=2", [1, 1, 3, 3, 5], (0, 0, 0, 0, 2)
    plain = *GRPO, "generation.temperature=0.8", "train.batch_size=2", f"train.steps={len(trained)}"
    actual = train(ranks(1), llama, tiny_rows("prompts"), tmp_path, *plain, *settings.split())
    rollouts = reference.read_rollouts(tmp_path / "run", 3)
    loss = Decoupled("grpo", beta=0.1, temperature=0.8, sampled_by=sampled_by)
    assert_close(
        actual, reference.train(reference.load(llama), loss, [rollouts[n] for n in trained], generates={1, 3, 5})
    )
    assert min(loss.weights) < 0.7  # or the test would not need the correction
    assert max(loss.weights) > 1.2
    assert tuple(rollouts[n][0]["policy_step"] for n in trained) == sampled_by
    assert [step["policy_lag"] for step in actual.metrics] == [n - by for n, by in enumerate(sampled_by)]


@pytest.fixture(scope="module")
def unbroken(ranks, llama, tmp_path_factory):
    """Two epochs and a half, with a short batch at the end of each."""
    overrides = (
        *GRPO,
        "algo.rollout_lag=2",
        "train.epochs=2.5",
        "schedule.warmup=0",
        "data.eval_share=0.1",
        "eval.at_start=false",
        *SAVING,
    )
    run = Run(llama, tmp_path_factory.mktemp("unbroken") / "run", overrides)
    run.train(ranks(1))
    assert policy_steps(run) == [max(0, step - 3) for step in range(1, 6)]
    return run


@pytest.mark.slow
def test_nothing_waits_after_the_last_step_and_a_longer_branch_skips_no_prompt(ranks, unbroken, tmp_path):
    positions = [(unbroken.folder / "checkpoints" / name / "position.json") for name in unbroken.checkpoints()]
    assert ["waiting" in json.loads(file.read_text()) for file in positions] == [True, True, True, True, False]
    longer = Run(unbroken.model, tmp_path / "longer", (*unbroken.overrides, "train.epochs=4"))
    longer.train(ranks(1), f"run.resume_from='{unbroken.folder}'")
    lag, order = unbroken.config().algo.rollout_lag, checked_job(longer.config(), 1, quiet=True).order()
    assert policy_steps(longer)[5:] == [5, 5, 7 - lag]
    assert rows_of(longer)[::3] == [(n + 1, example.row) for n in range(8) for example in order.batch(n)]


@pytest.mark.slow
def test_a_branch_that_drops_the_waiting_batches_samples_their_prompts_again(ranks, unbroken, tmp_path):
    source = from_checkpoint(unbroken, 2, tmp_path / "source")
    branch = Run(unbroken.model, tmp_path / "branch", (*unbroken.overrides, "algo.rollout_lag=0"))
    branch.train(ranks(1), f"run.resume_from='{source.folder}'")
    assert rows_of(branch) == rows_of(unbroken)
    assert policy_steps(branch) == [0, 0, 2, 3, 4]
    assert "policy_lag" not in branch.lines()[-1]


LOSSES = """
from framework.loss import Rollouts, Terms

def plain(rollouts: Rollouts) -> Terms:
    return Terms(-rollouts.mean(rollouts.logp) * rollouts.advantages)

def own_ratio(rollouts: Rollouts) -> Terms:
    return Terms(-rollouts.mean((rollouts.logp - rollouts.sampler_logp).exp()) * rollouts.advantages)
"""
KEY = "algo.vllm_importance_sampling"


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        (f"{KEY}_correction=false", "set it to true"),
        (f"{KEY}_mode=sequence_mask", "use token_truncate or token_mask"),
        (f"{KEY}_mode=token_mask {KEY}_clip_max=1", "widen those"),
        ("algo=rloo", "set algo.beta=0"),
        ("algo.loss=losses.py:plain", "by `rollouts.correction`"),
    ],
)
def test_settings_that_would_mistreat_stale_samples_are_refused(llama, tmp_path, monkeypatch, settings, remedy):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "losses.py").write_text(LOSSES)
    run = Run(llama, tmp_path / "run", ("algo=grpo", *settings.split()))
    with pytest.raises(UserError, match=f"algo.rollout_lag=1 .*{remedy}"):
        checked_job(run.config("algo.rollout_lag=1"), 1, quiet=True)
    if "losses.py" in settings:  # a loss that reads the sampler's log-probs makes its own correction
        checked_job(run.config("algo.rollout_lag=1", "algo.loss=losses.py:own_ratio"), 1, quiet=True)


def test_a_back_end_without_log_probs_is_refused_before_the_first_update(ranks, llama, tmp_path):
    from tests.online import scripted

    run = Run(llama, tmp_path / "run", (*GRPO, "algo.rollout_lag=1", f"generation.name='{scripted.__file__}:NoLogps'"))
    with pytest.raises(UserError, match="gave samples without log-probs"):
        run.train(ranks(1))
    assert run.lines() == []
