"""Kills, full disks, damaged files and numbers that are not finite."""

import json
import os
import random
import resource
import shutil
import signal
import sys
import threading
import time
from functools import partial

import pytest
import torch

from framework.checkpoint.store import Checkpoint
from framework.errors import RankError, UserError
from framework.parallel.mesh import RankGroup
from tests.runs import GRPO, Run, assert_identical

# By default one kill, while a checkpoint is written. The drawn tests have more.
SEEDS = range(int(os.environ.get("LONGREIN_TEST_KILLS", 0))) or [7]
SAVING = "checkpoint.every=1", "checkpoint.keep=2"


@pytest.fixture(scope="module")
def unbroken(ranks, llama, tmp_path_factory):
    overrides = *GRPO, "algo.num_iterations=2", "train.steps=4", "sp=zigzag", "zero=stage2", *SAVING
    run = Run(llama, tmp_path_factory.mktemp("unbroken") / "run", overrides)
    run.train(ranks(2))
    return run


def kill_soon(victim, seconds, rank):
    if rank == victim:
        threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGKILL)).start()


def kill_at_call(number, rank):
    """Rank 0 dies as it is about to do something to a file for the `number`th time."""
    left = [number]

    def count(event, _arguments):
        if event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "shutil.rmtree"):
            left[0] -= 1
            if not left[0]:
                os.kill(os.getpid(), signal.SIGKILL)

    if rank == 0:
        sys.addaudithook(count)


def linger(_rank):
    time.sleep(5)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_after_a_kill_at_a_random_moment_the_same_command_ends_as_the_unbroken_run(ranks, unbroken, tmp_path, seed):
    draw, run = random.Random(seed), Run(unbroken.model, tmp_path / "run", unbroken.overrides)
    if seed % 2:
        at = {("saving a checkpoint", draw.randint(1, 4)): partial(kill_at_call, draw.randint(1, 24))}
    else:
        seconds = draw.uniform(0, 2 * unbroken.lines()[-1]["step_seconds"])
        at = {("generating", draw.randint(0, 3)): partial(kill_soon, draw.randint(0, 1), seconds)}
    with pytest.raises(RankError):
        run.train(ranks(2), at=at | {("reporting", 4): linger})
    print("killed in:", run.status()["phase"], [path.name for path in run.folder.glob("checkpoints/*")])
    run.train(ranks(2))
    assert_identical(run, unbroken)
    assert run.checkpoints() == ["step-000003", "step-000004"]


def no_room_on_rank_1(rank):
    if rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))  # as on a full disk, a write fails part of the way


@pytest.mark.slow
def test_a_checkpoint_that_does_not_fit_is_a_clear_message_and_leaves_the_earlier_one(ranks, unbroken, tmp_path):
    run = Run(unbroken.model, tmp_path / "run", unbroken.overrides)
    with pytest.raises(UserError, match=r"step-000003 cannot be written \(.*File too large.*earlier checkpoints are"):
        run.train(ranks(2), "checkpoint.keep=1", at={("saving a checkpoint", 3): no_room_on_rank_1})
    assert run.checkpoints() == ["step-000002"]
    Checkpoint.open(run.folder / "checkpoints/step-000002").verify(RankGroup())


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[-5] ^= 1
    file.write_bytes(content)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "damage"),
    [("tensors-00001-000.safetensors", os.remove), ("checkpoint.json", partial(os.truncate, length=100))],
)
def test_a_damaged_newest_checkpoint_is_named_and_the_one_before_is_used(ranks, unbroken, tmp_path, name, damage):
    run = Run(unbroken.model, tmp_path / "run", unbroken.overrides)
    shutil.copytree(unbroken.folder, run.folder, ignore=shutil.ignore_patterns("final"))
    damage(run.folder / "checkpoints/step-000004" / name)
    with (run.folder / "metrics.jsonl").open("a") as log:
        log.write('{"step": 5, "lo')
    run.train(ranks(2))
    log = (run.folder / "logs/rank-0.log").read_text()
    assert f"step-000004 is damaged ({name} " in log
    assert "using step-000003 instead" in log
    assert_identical(run, unbroken)


def test_a_run_whose_only_checkpoint_is_damaged_does_not_quietly_start_again(ranks, llama, tmp_path):
    run = Run(llama, tmp_path / "run")
    run.stop(ranks(1), 2)
    flip_a_bit(run.folder / "checkpoints/step-000002/tensors-00000-000.safetensors")
    with pytest.raises(UserError, match=r"is damaged .* no earlier one is usable"):
        run.train(ranks(1))
    assert len(run.lines()) == 2


SPOILT = """
import torch
from framework.loss import Completions, Terms, needs

@needs(columns=["fault"])
def loss(rows: Completions):
    fault = rows.columns["fault"]
    # 1 spoils only the loss, and 2 only the gradient.
    kink = ((rows.mean_logp - rows.mean_logp.detach()) * (fault == 2) + (fault != 2)).sqrt()
    return Terms(loss=-rows.mean_logp + torch.where(fault == 1, torch.inf, 0) + kink)
"""


def spoilt_run(llama, tmp_path, name, faults, *overrides):
    """A step is two rows, of which the first has the fault; with two ranks, only one of them meets it."""
    (tmp_path / "spoilt.py").write_text(SPOILT)
    rows = [{"prompt_ids": [5, 6], "completion_ids": [7, 8 + n], "fault": f * n} for f in faults for n in (1, 0)]
    (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = "algo=sft", "sampler=sequential", "train.batch_size=2", "train.epochs=1", "schedule=constant"
    files = f"algo.loss='{tmp_path}/spoilt.py:loss'", f"data.path='{tmp_path / name}.jsonl'"
    return Run(llama, tmp_path / name, (*settings, *files, "schedule.warmup=0", *overrides))


@pytest.mark.slow
def test_a_step_that_is_not_finite_is_counted_and_leaves_no_mark_on_weights_or_optimizer(ranks, llama, tmp_path):
    settings = "zero=stage1", "optim.max_grad_norm=0", "model.dtype=bfloat16"
    clean = spoilt_run(llama, tmp_path, "clean", [0, 0], *settings)
    run = spoilt_run(llama, tmp_path, "run", [1, 0, 2, 1, 0], *settings, "checkpoint.every=1")
    clean.train(ranks(2))
    run.train(ranks(2))
    assert [line["skipped_steps"] for line in run.lines()] == [1, 1, 2, 3, 3]
    assert [line["grad_norm"] is None for line in run.lines()] == [True, False, True, True, False]
    assert [line["loss"] is None for line in run.lines()] == [True, False, False, True, False]
    torch.testing.assert_close(run.weights(), clean.weights(), rtol=0, atol=0)


@pytest.mark.slow
def test_several_such_steps_in_a_row_end_the_run(ranks, llama, tmp_path):
    run = spoilt_run(llama, tmp_path, "run", [1, 0, 1, 2, 0], "run.max_skipped_steps=2")
    with pytest.raises(RankError, match="not finite in 2 steps in a row, up to step 4"):
        run.train(ranks(1))
    assert run.status()["state"] == "failed"
    assert not (run.folder / "final").exists()


def test_weights_that_have_overflowed_are_never_saved(ranks, llama, tmp_path):
    run = Run(llama, tmp_path / "run", ("optim.lr=1e30", "optim.weight_decay=1e30", "checkpoint.every=1"))
    with pytest.raises(RankError, match="is not finite, so it is not saved"):
        run.train(ranks(1))
    assert run.checkpoints() == ["step-000001"]
