"""Accumulation under each ZeRO stage, the optimizers and the schedules. The drawn tests clip, in every layout."""

from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from framework.cli.compose import compose
from framework.config.model import ZeroConfig
from framework.config.training import OptimConfig, ScheduleConfig
from framework.errors import UserError
from framework.parallel.mesh import Mesh
from framework.testing import train
from framework.training.engine import Engine, start_deepspeed
from framework.training.optimizer import lr_factor
from tests import reference
from tests.parity import rows_for


def _norm_of_many_ones(zero):
    """Each rank adds a gradient of ones 300 times. In bfloat16 such a sum stops at 256."""
    start_deepspeed()
    mesh = Mesh.build(torch.device("cpu"), 1, 1, timedelta(seconds=60))
    layer = torch.nn.Linear(4, 1, bias=False, dtype=torch.bfloat16)
    layer.trained_parameters = lambda: dict(layer.named_parameters())
    policy = SimpleNamespace(module=layer, mesh=mesh, dtype=torch.bfloat16, starting=False)
    engine = Engine(policy, zero, OptimConfig(name="sgd", max_grad_norm=0))
    for _ in range(300):
        engine.backward(policy.forward(torch.ones(1, 4, dtype=torch.bfloat16)).float().sum())
    norm = engine.step(0.0)
    engine.close()
    mesh.close()
    return norm


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "offload"), [(1, False), (2, True), (3, False)])
def test_bfloat16_gradients_are_summed_in_float32(ranks, stage, offload):
    zero = ZeroConfig(stage=stage, offload_optimizer=offload, bucket_size=1000, persistence_threshold=0)
    assert ranks(2).run(_norm_of_many_ones, zero) == [pytest.approx(2 * 600, rel=1e-6)] * 2


def test_stage_0_says_that_it_cannot_do_so():
    with pytest.raises(UserError, match="zero=stage0 cannot accumulate gradients in float32"):
        compose(["zero=stage0", "model.dtype=bfloat16"])


@pytest.mark.slow
def test_bfloat16_follows_float32_and_keeps_updates_too_small_for_it(ranks, llama, tmp_path):
    words = (
        "algo=sft",
        "optim=adamw",
        "optim.lr=0.001",
        "train.steps=12",
        "train.batch_size=6",
        "model.dtype=bfloat16",
    )
    actual = train(ranks(1), llama, rows_for("sft"), tmp_path, *words, "zero=stage1")
    model = reference.load(llama).bfloat16().float()
    start, adamw = (
        model.model.norm.weight.detach().clone(),
        torch.optim.AdamW(model.parameters(), 0.001, weight_decay=0),
    )
    expected = reference.train(model, reference.sft, [rows_for("sft")] * 12, optimizer=adamw)
    for name in ("loss", "grad_norm"):
        assert actual.metrics[0][name] == pytest.approx(expected.metrics[0][name], rel=2**-5)
    exact, saved = model.model.norm.weight, reference.load(tmp_path / "run/final").model.norm.weight
    assert (saved - exact).abs().max() < 2**-7 < (start - exact).abs().max()


@settings(derandomize=True, max_examples=30, deadline=None, database=None)
@given(st.sampled_from(["cosine", "linear", "constant"]), st.sampled_from([(0, 0), (3, 3), (0.25, 3), (1, 1)]))
def test_the_schedules_are_those_of_transformers(name, warmups):
    warmup, warmup_steps = warmups
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    theirs = transformers.get_scheduler(name.replace("constant", "constant_with_warmup"), optimizer, warmup_steps, 10)
    ours = [lr_factor(ScheduleConfig(name=name, warmup=warmup), step, 10) for step in range(1, 11)]
    assert ours == pytest.approx([theirs.lr_lambdas[0](done) for done in range(10)])
