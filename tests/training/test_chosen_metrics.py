"""A setting that names a metric takes effect, or is refused as soon as that can be known."""

import json

import pytest

from framework.config.run import better_sign
from framework.errors import UserError
from framework.tasks.rank import checked_job
from tests.runs import Run

EVALUATED = "algo=sft", "train.steps=3", "data.eval_share=0.3", "eval.every=1"
LATE = """
class Late:
    def after_step(self, progress):
        if progress.step == 2:
            progress.log("own_score", 1)
"""


def test_eval_loss_as_trl_spells_it_chooses_the_best_model(ranks, llama, tmp_path):
    run = Run(llama, tmp_path / "run", (*EVALUATED, "checkpoint.best_metric=eval_loss", "eval.at_start=false"))
    run.train(ranks(1))
    losses = {line["step"]: line["eval/loss"] for line in run.lines("eval.jsonl")}
    assert list(losses) == [1, 2, 3]
    assert json.loads((run.folder / "best/selection.json").read_text())["step"] == min(losses, key=losses.get)


@pytest.mark.parametrize(
    ("settings", "steps"), [("checkpoint.best_metric=eval/reward eval.at_start=false", 0), ("run.metric=reward", 1)]
)
def test_a_metric_that_the_run_lacks_is_refused_with_those_that_it_has(ranks, llama, tmp_path, settings, steps):
    run = Run(llama, tmp_path / "run", (*EVALUATED, *settings.split()))
    with pytest.raises(UserError, match=r"reward, which this run does not measure; use one of .*eval/loss"):
        run.train(ranks(1))
    assert len(run.lines()) == steps


@pytest.mark.slow
def test_a_metric_that_a_callback_adds_later_is_waited_for(ranks, llama, tmp_path):
    (tmp_path / "late.py").write_text(LATE)
    own = f"callbacks.names=['{tmp_path}/late.py:Late']", "checkpoint.best_metric=own_score"
    run = Run(llama, tmp_path / "run", ("algo=sft", "train.steps=3", *own))
    run.train(ranks(1))
    assert json.loads((run.folder / "best/selection.json").read_text())["step"] == 2


def test_the_name_of_a_metric_says_which_way_is_better_or_else_a_mode_must(llama, tmp_path):
    assert [better_sign(name, "auto") for name in ("kl", "eval/losses_and_loss/reward", "rewards/kl/mean")] == [
        -1,
        1,
        1,
    ]
    run = Run(llama, tmp_path / "run", ("checkpoint.best_metric=entropy",))
    with pytest.raises(UserError, match=r"set checkpoint\.best_mode to min or max"):
        checked_job(run.config(), 1, quiet=True)
    checked_job(run.config("checkpoint.best_mode=min"), 1, quiet=True)
