"""What the vLLM back ends work out before an engine starts. None of it needs vLLM."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from framework.cli.compose import compose
from framework.config.model import ModelConfig
from framework.errors import UserError
from framework.online.checks import configured_generator
from framework.plugin.generation import later_bytes_per_parameter
from framework_plugins.generation.vllm import engine
from framework_plugins.generation.vllm.engine import GIB, GpuMemory
from tests.model import families
from tests.model.policies import plain_policy

# 3B parameters on one GPU: the trainer starts with 29 GiB, and Adam adds 23.
THREE_BILLION = GpuMemory(total=80 * GIB, free=51 * GIB, later=23 * GIB)
RUN = ["algo=grpo", "generation=vllm", "train.batch_size=2"]


def test_an_engine_with_no_share_takes_what_its_samples_can_fill_and_leaves_a_tenth():
    gpu = GpuMemory(total=80 * GIB, free=70 * GIB, later=4 * GIB)
    assert [gpu.share_for(size * GIB) for size in (8, 40, 400)] == [0.4, 0.5, (70 - 4 - 2 - 8) / 80]


def test_an_engine_that_cannot_fit_later_is_refused():
    with pytest.raises(UserError, match=r"at least 27.0 GiB.* 51.0 GiB that are free.* take 23.0.*offload_optimizer"):
        THREE_BILLION.engine_share(0.4, weights=26 * GIB)
    with pytest.raises(UserError, match=r"lower generation.engine_args.kv_cache_memory_bytes"):
        THREE_BILLION.engine_share(0.1, weights=6 * GIB, cache=21 * GIB)


@pytest.mark.parametrize(
    ("settings", "sleeps", "expected"),
    [("zero=stage2", False, (8 + 4) / 4), ("task=eval", True, 0)],
)
def test_what_comes_later_is_the_optimizers_state_and_gradients_that_meet_the_engine(settings, sleeps, expected):
    assert later_bytes_per_parameter(compose(settings.split()), 4, sleeps) == expected


def test_the_engine_is_started_with_the_share_that_will_be_free(llama, capsys):
    policy = plain_policy(ModelConfig(path=str(llama)))
    policy.mesh = replace(policy.mesh, device=torch.device("cuda"))
    later = 23 * GIB / sum(parameter.numel() for parameter in policy.model.parameters())
    with (
        mock.patch("torch.cuda.mem_get_info", return_value=(51 * GIB, 80 * GIB)),
        mock.patch.object(engine, "start_engine") as start,
    ):
        engine.VllmEngine(policy, 50, 0.4, later_bytes_per_parameter=later, run=compose(RUN))
    assert start.call_args.args[1]["gpu_memory_utilization"] == 0.325
    assert start.call_args.args[1]["max_num_seqs"] == 64
    assert "not generation.gpu_memory_utilization=0.4" in capsys.readouterr().err


def test_a_server_is_refused_where_gpt_oss_would_train_its_sinks(tmp_path):
    common = ["algo=grpo", f"model.path={families.build('gpt_oss', tmp_path)}", "generation=vllm_server"]
    with pytest.raises(UserError, match=r"drops new attention sinks.*generation=vllm,"):
        configured_generator(compose(common))
    for settings in ("peft=lora", "task=eval"):
        assert configured_generator(compose([*common, settings]))
