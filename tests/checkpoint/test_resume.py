import shutil

import pytest

from tests.runs import GRPO, Run, assert_identical, signal_last_rank

# Cycles of two steps, passed over twice: checkpoints fall inside a pass, between passes and between cycles.
CYCLES = (*GRPO, "algo.steps_per_generation=2", "algo.num_iterations=2")
DROPOUT = ("peft=lora", "peft.dropout=0.3", "peft.r=2")


def from_checkpoint(source, step, folder):
    """The folder as a kill would leave it just before the end, had `step` been the last to be saved."""
    shutil.copytree(source.folder, folder, ignore=shutil.ignore_patterns("final"))
    for path in (folder / "checkpoints").iterdir():
        if path.name != f"step-{step:06d}":
            shutil.rmtree(path)
    return Run(source.model, folder, source.overrides)


@pytest.mark.slow
def test_a_run_resumed_from_any_step_of_a_cycle_or_from_its_last_is_the_unbroken_run(ranks, llama, tmp_path):
    unbroken = Run(llama, tmp_path / "unbroken", (*CYCLES, "train.batch_size=6", "train.steps=5"))
    unbroken.train(ranks(1), "checkpoint.every=1", "checkpoint.keep=99")
    for step in range(1, 6):
        run = from_checkpoint(unbroken, step, tmp_path / str(step))
        run.train(ranks(1))
        assert f"resuming after step {step}," in (run.folder / "logs/rank-0.log").read_text()
        assert_identical(run, unbroken)


@pytest.mark.slow
def test_a_signal_to_one_rank_in_the_second_epoch_saves_a_run_that_resumes_exactly(ranks, llama, tmp_path):
    overrides = (
        "algo=sft",
        *DROPOUT,
        "zero=stage3",
        "model.dtype=bfloat16",
        "zero.offload_optimizer=true",
        "zero.offload_params=true",
    )
    unbroken, run = (Run(llama, tmp_path / name, (*overrides, "train.steps=4")) for name in ("unbroken", "run"))
    unbroken.train(ranks(2))
    run.stop(ranks(2), 3)
    assert run.checkpoints() == ["step-000003"]
    assert (run.status()["state"], run.status()["step"]) == ("stopped", 3)
    run.train(ranks(2))
    assert_identical(run, unbroken)
    assert run.status()["state"] == "finished"


@pytest.mark.slow
def test_rollouts_and_evaluations_that_a_signal_cuts_short_leave_no_trace(ranks, llama, tmp_path):
    overrides = (*GRPO, "train.steps=3", "data.eval_share=0.3", "eval.every=2")
    unbroken, run = (Run(llama, tmp_path / name, overrides) for name in ("unbroken", "run"))
    unbroken.train(ranks(2))

    run.train(ranks(2), at={("generating", 1): signal_last_rank})
    assert run.checkpoints() == ["step-000001"]
    assert {line["step"] for line in run.lines("rollouts.jsonl")} == {1}
    run.train(ranks(2), at={("evaluating", 2): signal_last_rank})
    assert run.checkpoints()[-1] == "step-000002"
    assert [line["step"] for line in run.lines("eval.jsonl")] == [0]
    run.train(ranks(2))
    assert_identical(run, unbroken)
    assert [line["step"] for line in run.lines("eval.jsonl")] == [0, 2, 3]
