"""The kernels that only a GPU has. tests/parallel compares attention's with dense attention as well."""

import pytest
import torch

from framework.parallel.kernels.check import AttentionShape
from framework.parallel.kernels.plain import float32_product
from framework.parallel.mesh import Mesh
from framework.training.kernel_choice import best_kernel
from framework_plugins.models import gated_delta, mamba

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("size", [64, 128, 256])
def test_a_fused_attention_kernel_is_chosen_and_none_is_found_broken(record_property, size):
    shape, warnings = AttentionShape(torch.bfloat16, size, size, group=4, windows=True), []
    kernel = best_kernel("auto", [shape], Mesh(torch.device("cuda", 0)), warnings.append)
    record_property("kernel", kernel)
    assert warnings == []
    assert kernel != "tiled"


def test_a_product_of_bfloat16_factors_is_not_rounded_to_bfloat16():
    a, b = torch.randn(2, 3, 50, 128, generator=torch.Generator().manual_seed(0)).bfloat16()
    actual = float32_product(a.cuda(), b.cuda()).cpu()
    torch.testing.assert_close(actual.double(), a.double() @ b.double().mT, rtol=0, atol=1e-3)


@pytest.mark.parametrize("rule", ["fla.ops.gated_delta_rule", "fla.ops.kda", "mamba_ssm"])
def test_a_recurrences_kernels_equal_its_plain_rule(rule):
    pytest.importorskip(rule)
    draw = torch.Generator().manual_seed(0)
    *qkv, upstream = torch.randn(4, 2, 300, 4, 128, generator=draw).bfloat16()
    decay, gate = torch.rand(2, 300, 4, 129, generator=draw).split([128, 1], dim=3)
    matrix = torch.randn(2, 4, 128, 128, generator=draw) / 10
    recurrence, gates, weights = {
        "fla.ops.gated_delta_rule": (gated_delta.Rule(), [-decay[..., :1] / 10, gate.bfloat16()], []),
        "fla.ops.kda": (gated_delta.Rule(), [-decay / 10, gate.bfloat16()], []),
        "mamba_ssm": (mamba.Rule(128), [gate / 10], [-torch.rand(4, 1, generator=draw)]),
    }[rule]

    def results(device):
        given = [part.to(device, copy=True).requires_grad_() for part in (*qkv, *gates, *weights, matrix)]
        out, (last,) = recurrence(given[: 3 + len(gates)], given[3 + len(gates) : -1], (given[-1],))
        grads = torch.autograd.grad((out * upstream.to(device)).sum() + last.sum() / 100, given)
        return [part.detach().float().cpu() for part in (out, last, *grads)]

    for actual, expected in zip(results("cuda"), results("cpu"), strict=True):
        assert (actual - expected).norm() <= 0.03 * expected.norm()
