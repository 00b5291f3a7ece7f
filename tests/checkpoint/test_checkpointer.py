import json
import time

import pytest
import torch
from transformers import AutoModelForCausalLM

from framework.errors import UserError
from framework.tasks.rank import checked_job
from tests.runs import Run


def test_checkpoints_are_rotated_and_exported_models_are_not(ranks, llama, tmp_path):
    run = Run(llama, tmp_path / "run", ("checkpoint.every=2", "checkpoint.export_every=1", "train.steps=5"))
    run.train(ranks(1))
    assert run.checkpoints() == ["step-000004", "step-000005"]
    assert {path.suffix for path in run.folder.glob("checkpoints/*/*")} == {".json", ".safetensors"}
    assert len({path.stat().st_mode for path in run.folder.glob("checkpoints/*/*")}) == 1
    assert len(list(run.folder.glob("exports/step-*"))) == 5
    model = AutoModelForCausalLM.from_pretrained(run.folder / "exports/step-000005")
    assert torch.equal(model.model.norm.weight, run.weights()["model.norm.weight"])


def lose_a_year(rank):
    if rank == 1:
        real = time.monotonic
        time.monotonic = lambda: real() + 3e7


@pytest.mark.slow
def test_by_default_time_alone_brings_a_checkpoint_when_any_rank_finds_it_due(ranks, llama, tmp_path):
    run = Run(llama, tmp_path / "run", ("checkpoint.at_end=false", "checkpoint.keep=9"))
    try:
        run.train(ranks(2), at={("updating", 2): lose_a_year})
    finally:
        ranks(2).close()
    assert run.checkpoints() == ["step-000003"]


def test_the_best_model_is_kept_across_a_resume(ranks, llama, tmp_path):
    metric = "eval/loss"
    settings = "data.eval_share=0.3", "eval.every=1", "eval.at_start=false", "train.steps=4", "optim.lr=0.05"
    best = f"checkpoint.best_metric={metric}"
    run = Run(llama, tmp_path / "run", (*settings, "checkpoint.export_every=1", best))
    run.stop(ranks(1), 3)
    run.train(ranks(1))
    best = min(run.lines(), key=lambda line: line[metric])
    assert best["step"] < 4, "the last model would pass for the best"
    selection = json.loads((run.folder / "best/selection.json").read_text())
    assert selection == {"metric": metric, "value": best[metric], "step": best["step"]}
    torch.testing.assert_close(run.weights("best"), run.weights(f"exports/step-{best['step']:06d}"), rtol=0, atol=0)


def test_a_metric_of_evaluations_needs_an_evaluation_set(llama, tmp_path):
    run = Run(llama, tmp_path / "run", ("train.steps=1",))
    with pytest.raises(UserError, match="best_metric=eval/loss needs an evaluation set"):
        checked_job(run.config("checkpoint.best_metric=eval/loss"), 1, quiet=True)
