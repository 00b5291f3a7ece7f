"""A run that must end saves first."""

import pytest

from framework.errors import RankError, UserError
from tests.runs import GRPO, Run, assert_identical

EVALUATED = "algo=sft", "train.steps=2", "data.eval_share=0.3", "eval.at_start=false"


def out_of_memory(rank):
    raise MemoryError


def judge_is_down(rank):
    from framework.errors import agreed

    raise agreed(RankError("the judge is down"))


@pytest.mark.slow
def test_an_error_of_all_ranks_saves_the_last_whole_step_and_the_resume_is_exact(ranks, llama, tmp_path):
    unbroken, run = (Run(llama, tmp_path / name, (*GRPO, "train.steps=2")) for name in ("unbroken", "run"))
    unbroken.train(ranks(2))
    with pytest.raises(Exception, match=r"the judge is down\nStep 1 is saved"):
        run.train(ranks(2), at={("generating", 1): judge_is_down})
    assert run.checkpoints() == ["step-000001"]
    assert run.status()["state"] == "failed"
    run.train(ranks(2))
    assert_identical(run, unbroken)


@pytest.mark.slow
def test_a_last_evaluation_that_fails_leaves_the_checkpoint_and_the_model_and_is_made_by_the_resume(
    ranks, llama, tmp_path
):
    unbroken, run = (Run(llama, tmp_path / name, EVALUATED) for name in ("unbroken", "run"))
    unbroken.train(ranks(1))
    with pytest.raises(Exception, match=r"(?i)memory"):
        run.train(ranks(1), at={("evaluating", 2): out_of_memory})
    assert run.checkpoints() == ["step-000002"]
    assert all(weight.equal(run.weights()[name]) for name, weight in unbroken.weights().items())
    with pytest.raises(UserError, match="another experiment"):
        run.train(ranks(1), "train.seed=1")
    run.train(ranks(1), at={("updating", 1): out_of_memory})
    assert_identical(run, unbroken)
