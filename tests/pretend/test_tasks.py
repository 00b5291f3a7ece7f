"""The tasks beside training, on the pretended device."""

import pytest
import torch

from tests.runs import Run


@pytest.mark.slow
def test_verify_passes_in_bfloat16(watched, llama, tmp_path):
    results = Run(llama, tmp_path / "run", ("task=verify", "algo=dpo", "zero=stage1")).train(watched(1))
    assert 0 < results[0]["gradient_difference"] < 0.05


def run_alone(config):
    from framework.tasks import task_module

    task_module(config).run(config)


@pytest.mark.slow
def test_export_and_inspect_leave_the_device_alone(pretended, llama, tmp_path):
    """They must work on a machine whose GPUs are full, and an export is what training would have saved."""
    run = Run(llama, tmp_path / "run", ("algo=sft", "train.steps=1"))
    pretended(1).run_config(run.config())
    for task in (("task=export", f"task.output='{run.folder}/exported'"), ("task=inspect",)):
        assert pretended(1).observe(run_alone, run.config(*task))[0].peak_bytes == 0
    assert run.weights()
    torch.testing.assert_close(run.weights("exported"), run.weights(), rtol=0, atol=0)
