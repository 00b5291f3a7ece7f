"""format-1/ was written by the first release, and is never to be written again: every later release must load it.

It is a GRPO run on two ranks at ZeRO stage 3, stopped between the two passes over its second generation. `expected`
holds the weights with which that release ended the run, one pass later.

format-2/ is as final. It is a run of the same model and data with a lag of 2, stopped after the first of its three
steps with two batches waiting, and the rollouts and weights of that run unbroken.
"""

import json
import shutil
import zlib
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from framework.checkpoint.store import Checkpoint
from framework.cli import run as run_task
from framework.cli.compose import compose
from framework.errors import UserError
from tests.runs import GRPO, Run

FIXTURE = Path(__file__).with_name("format-1")
SETTINGS = (
    *GRPO,
    *("algo.num_iterations=2", "train.steps=4", "schedule=constant", "optim.eps=1e-3"),
    *("model.path=model", "data.path=prompts.jsonl", "run.dir=run", "reward.functions=[reward.py:reward]"),
)
LAGGED = "algo.num_iterations=1", "algo.rollout_lag=2", "train.steps=3", "run.dir=lagged"


@pytest.fixture
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "copy"))
    return Run(Path("model"), Path("run"), SETTINGS)


@pytest.mark.slow
def test_a_run_of_format_1_resumes_with_its_optimizer_state_and_rollouts(ranks, copy):
    assert Checkpoint.open(Path("run/checkpoints/step-000003")).manifest["format"] == 1
    copy.train(ranks(1))
    assert [line["step"] for line in copy.lines()] == [4]
    torch.testing.assert_close(copy.weights(), load_file("expected/step-4.safetensors"), rtol=0, atol=1e-6)


def test_a_run_of_format_2_resumes_with_the_batches_that_were_waiting(ranks, copy):
    shutil.copytree(FIXTURE.with_name("format-2"), ".", dirs_exist_ok=True)
    assert Checkpoint.open(Path("lagged/checkpoints/step-000001")).manifest["format"] == 2
    run, expected = Run(copy.model, Path("lagged"), (*SETTINGS, *LAGGED)), Run(copy.model, Path("unbroken"))
    run.train(ranks(1))
    assert run.lines("rollouts.jsonl") == [line for line in expected.lines("rollouts.jsonl") if line["step"] > 1] != []
    torch.testing.assert_close(run.weights(), expected.weights(""), rtol=0, atol=1e-6)


def test_a_checkpoint_of_format_1_exports(copy):
    run_task(compose(["task=export", "run.dir=run"]))
    expected = load_file("expected/step-3.safetensors")
    torch.testing.assert_close(copy.weights("exports/step-000003"), expected, rtol=0, atol=0)


def test_a_later_format_is_refused_and_not_taken_for_damage(ranks, copy):
    file = Path("run/checkpoints/step-000003/checkpoint.json")
    manifest = {key: value for key, value in json.loads(file.read_text()).items() if key != "crc32"} | {"format": 99}
    file.write_text(json.dumps(manifest | {"crc32": zlib.crc32(json.dumps(manifest, sort_keys=True).encode())}))
    with pytest.raises(UserError, match="has format 99, from a later release"):
        copy.train(ranks(1))
