"""Recurrences on deep forests, against their definitions a token at a time."""

from types import ModuleType
from unittest import mock

import pytest
import torch

from framework.parallel.recurrence import Scan
from framework_plugins.models import gated_delta, mamba, rerouting
from tests.parallel import dense

CPU = torch.device("cpu")
FORESTS = {
    "any order": dense.deep_forest(1, segments=40, longest=3),
    "long trunks": dense.conversations(21, 70, (1, 4), (1, 2), count=2),
}


def delta_step(matrix, q, k, v, log_decay, write):
    q, k = (part * (part.square().sum(1, keepdim=True) + 1e-6).rsqrt() for part in (q, k))
    matrix = matrix * log_decay.exp()[:, :, None]
    matrix = matrix + k[:, :, None] * (write * (v - (k[:, :, None] * matrix).sum(1)))[:, None]
    return (q[:, :, None] * matrix).sum(1) / q.shape[1] ** 0.5, matrix


def mamba_step(matrix, q, k, v, step, rate):
    matrix = matrix * (step * rate).exp()[:, :, None] + k[:, :, None] * (step * v)[:, None]
    return (q[:, :, None] * matrix).sum(1), matrix


def by_definition(step, forest, inputs, weights):
    outputs, matrices = [], []
    for sees, *own in zip(dense.visible(forest, 2), *inputs, strict=True):
        before = sees.nonzero()[:-1, 0]
        out, matrix = step(matrices[before[0]] if len(before) else torch.zeros(2, 4, 4), *own, *weights)
        outputs.append(out)
        matrices.append(matrix)
    return torch.stack(outputs)


@pytest.mark.parametrize("rule", ["kimi", "mamba"])
def test_a_rule_and_its_gradients_are_exact_along_every_path(rule):
    forest = FORESTS["long trunks"]
    generator = torch.Generator().manual_seed(0)
    *qkv, grad = torch.randn(4, forest.size, 2, 4, generator=generator)
    gate, decay = torch.rand(forest.size, 2, 5, generator=generator).split([1, 4], dim=2)
    recurrence, step, gates, weights = {
        "kimi": (gated_delta.Rule(), delta_step, [-0.3 * decay, gate], []),
        "mamba": (mamba.Rule(16), mamba_step, [gate], [torch.tensor([[-0.05], [-2.0]])]),
    }[rule]
    leaves = [part.clone().requires_grad_() for part in (*qkv, *gates, *weights)]
    count, exact = 3 + len(gates), [part.double() for part in leaves]
    ours = Scan.of(forest, True, CPU).run(recurrence, leaves[:count], leaves[count:])
    theirs = by_definition(step, forest, exact[:count], exact[count:])
    results = ([out, *torch.autograd.grad(out, leaves, grad.to(out.dtype))] for out in (ours, theirs))
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() <= 1e-5 * expected.norm()


def counting(inputs, weights, state):
    """A recurrence that counts the tokens of its path, and so would count padding too."""
    out = torch.ones_like(inputs[0]).cumsum(1) + (0 if state is None else state[0])
    return out, (out[:, -1:],)


def test_a_plugins_recurrence_gets_no_padding_unless_it_allows_that():
    forest = FORESTS["any order"]
    out = Scan.of(forest, False, CPU).run(counting, [torch.zeros(forest.size, 1, 1)], [])
    assert out.flatten().tolist() == dense.visible(forest).sum(1).tolist()


def test_hundreds_of_segments_take_few_calls_and_at_most_three_times_their_tokens():
    forest = dense.conversations(256, 500, (20, 100), (100, 400))
    scan = Scan.of(forest, True, CPU)
    assert len(scan.calls) <= 64
    assert len(scan.tokens) <= 3 * forest.size


def test_start_up_says_when_a_gpu_will_run_mamba_in_plain_torch():
    check = mamba.Mamba(mock.Mock()).check_kernels
    with mock.patch.object(rerouting, "load", return_value=ModuleNotFoundError("No module named 'mamba_ssm'")):
        assert "pip install --no-build-isolation 'mamba-ssm" in check(torch.device("cuda"), True)
        assert check(CPU, True) is None
    with mock.patch.object(rerouting, "load", return_value=ModuleType("mamba_ssm")):
        assert check(torch.device("cuda"), True) is None
