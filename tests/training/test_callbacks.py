"""Callbacks, early stopping, and samplers that are told the rewards."""

import numpy as np
import pytest

from framework.config.registry import plugin_state
from framework.errors import UserError
from framework.tasks.rank import checked_job
from tests.data.vocabularies import write_rows
from tests.runs import Run, assert_identical, signal_last_rank

CALLBACKS = """
class Counting:
    def __init__(self, stop_at: int = 0):
        self.calls, self.stop_at = 0, stop_at
    def after_step(self, progress):
        self.calls += 1
        progress.log("calls", self.calls)
        if progress.step == self.stop_at and progress.rank == 1:
            progress.stop("enough")
    def state_dict(self):
        return {"calls": self.calls}
    def load_state_dict(self, state):
        self.calls = state["calls"]

class Failing:
    def after_step(self, progress):
        assert progress.rank == 0, "only here"

class Misspelt(Counting):
    def after_evaluate(self, progress): ...

def solved_if_even(n, **_):
    return [float(value % 2 == 0) for value in n]
"""
EARLY = "callbacks.names=[early_stopping]", "eval.every=1", "data.eval_share=0.3"


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine.py").write_text(CALLBACKS)
    return tmp_path / "mine.py"


@pytest.mark.slow
def test_one_ranks_callback_ends_the_run_properly_and_a_signal_in_its_last_evaluation_changes_nothing(
    ranks, llama, tmp_path, mine
):
    own = (
        "algo=sft",
        f"callbacks.names=['{mine}:Counting']",
        "callbacks.params.Counting.stop_at=3",
        "data.eval_share=0.3",
    )
    unbroken, run = (Run(llama, tmp_path / name, (*own, "train.steps=9")) for name in ("unbroken", "run"))
    unbroken.train(ranks(2))
    assert [line["calls"] for line in unbroken.lines()] == [1, 2, 3]
    assert [line["step"] for line in unbroken.lines("eval.jsonl")] == [0, 3]
    assert (unbroken.status()["state"], unbroken.checkpoints()) == ("finished", ["step-000003"])
    assert (unbroken.folder / "report.html").exists()
    run.train(ranks(2), at={("evaluating", 3): signal_last_rank})
    assert run.status()["state"] == "stopped"
    run.train(ranks(2))
    assert_identical(run, unbroken)

    branch = Run(llama, tmp_path / "branch", (*own, "train.steps=5", f"run.resume_from='{run.folder}'"))
    branch.train(ranks(1))
    assert [line["calls"] for line in branch.lines()] == [1, 2, 3, 4, 5]


@pytest.mark.slow
def test_early_stopping_counts_evaluations_across_a_resume(ranks, llama, tmp_path):
    own = "algo=sft", "train.steps=30", "optim.lr=0.02", *EARLY, "callbacks.params.early_stopping.patience=3"
    unbroken, run = (Run(llama, tmp_path / name, own) for name in ("unbroken", "run"))
    unbroken.train(ranks(1))
    losses = [line["eval/loss"] for line in unbroken.lines("eval.jsonl")]
    assert np.argmin(losses) == len(losses) - 4 < 27
    run.stop(ranks(1), len(losses) - 2)
    run.train(ranks(1))
    assert_identical(run, unbroken)


def test_a_callback_that_fails_on_one_rank_stops_all(ranks, llama, tmp_path, mine):
    with pytest.raises(UserError, match="the callback `Failing` failed: AssertionError: only here"):
        Run(llama, tmp_path / "run", (f"callbacks.names=['{mine}:Failing']",)).train(ranks(2))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("callbacks.names=[early_stopping]", "set eval.every"),
        ("callbacks.names=['{}:Misspelt']", "did you mean `after_evaluation`"),
        ("callbacks.names=['{}:solved_if_even']", "would never be called"),
        ("callbacks.params.early_stopping.patience=1", "belongs to none of callbacks.names"),
        (" ".join(EARLY) + " callbacks.params.early_stopping.patiense=1", "did you mean .*patience"),
    ],
)
def test_a_mistake_is_named_at_the_start(llama, tmp_path, mine, settings, message):
    with pytest.raises(UserError, match=message):
        checked_job(Run(llama, tmp_path / "run").config(*settings.format(mine).split()), 1, quiet=True)


@pytest.mark.slow
def test_solved_prompts_are_passed_over_and_the_run_resumes_exactly(ranks, llama, tmp_path, mine):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt_ids": [5 + n], "n": n} for n in range(8)])
    own = "algo=grpo", "algo.num_generations=2", "algo.entropy_coef=0.1", f"reward.functions=['{mine}:solved_if_even']"
    order = "sampler=unsolved", "sampler.revisit=0", f"data.path='{rows}'", "train.batch_size=2", "train.steps=8"
    unbroken, run = (Run(llama, tmp_path / name, (*own, *order, "algo.rollout_lag=1")) for name in ("unbroken", "run"))
    unbroken.train(ranks(1))
    drawn = [line["row"] for line in unbroken.lines("rollouts.jsonl")][::2]
    assert all(row % 2 for row in drawn[len(drawn) // 2 :])
    assert sorted(drawn[:8]) == list(range(8))
    run.train(ranks(1), at={("generating", 2): signal_last_rank})
    run.stop(ranks(1), 5)
    run.train(ranks(1))
    assert_identical(run, unbroken)


def test_a_state_that_would_come_back_changed_is_refused():
    plugin = type("Plugin", (), {"state_dict": lambda _: {"seen": {1: 2}}, "load_state_dict": None})()
    with pytest.raises(UserError, match="the key 1"):
        plugin_state(plugin, "the sampler")
