"""Recurrent layers on deep forests."""

import weakref

import pytest
import torch

from framework.parallel.forest import ROOT
from framework.parallel.mixer import scan_forest
from framework_plugins.models.gated_delta import _Rule
from tests.parallel import dense


def gated_delta_by_definition(forest, inputs, weights):
    """A token at a time, from the last four inputs of its path and the matrix of the token before it."""
    signal, gates = torch.cat(inputs[:3], dim=2), inputs[3]
    taps = torch.cat([weight.unflatten(1, (-1, 4)) for weight in weights], dim=1)  # [heads, channels, 4]
    outputs, matrices = [], []
    for token, sees in enumerate(dense.visible(forest, 4)):
        recent = sees.nonzero()[:, 0]
        mixed = torch.nn.functional.silu((signal[recent].permute(1, 2, 0) * taps[..., -len(recent) :]).sum(2))
        q, k, v = (part[:, None] for part in mixed.chunk(3, dim=1))
        q, k = (part * (part.square().sum(2, keepdim=True) + 1e-6).rsqrt() for part in (q, k))
        write, log_decay = gates[token, :, :1, None], gates[token, :, 1:, None].sum(1, keepdim=True)
        matrix = (matrices[recent[-2]] if len(recent) > 1 else 0 * k.mT @ v) * log_decay.exp()
        matrices.append(matrix + k.mT @ (write * (v - k @ matrix)))
        outputs.append((q @ matrices[-1])[:, 0] / q.shape[2] ** 0.5)
    return torch.stack(outputs)


@pytest.mark.parametrize("order", [dense.depth_first, lambda forest: forest], ids=["depth-first", "any"])
def test_gated_delta_is_exact_across_segments_shorter_than_its_convolution(order):
    forest, generator = order(dense.deep_forest(1, segments=40, longest=3)), torch.Generator().manual_seed(0)
    *qkv, grad = torch.randn(4, forest.size, 2, 4, generator=generator)
    gates = torch.rand(forest.size, 2, 3, generator=generator) * torch.tensor([1, -0.3, -0.01])
    leaves = [part.clone().requires_grad_() for part in (*qkv, gates, *torch.randn(3, 2, 16, generator=generator))]
    exact = [part.double() for part in leaves]
    ours = scan_forest(forest, _Rule("silu"), leaves[:4], leaves[4:], keep=())[0]
    theirs = gated_delta_by_definition(forest, exact[:4], exact[4:])
    results = ([out, *torch.autograd.grad(out, leaves, grad.to(out.dtype))] for out in (ours, theirs))
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() <= 1e-5 * expected.norm()


def counting(made):
    """A recurrence that counts the tokens of its path, and notes how many of its states are alive."""
    alive = weakref.WeakValueDictionary()

    def recurrence(inputs, weights, state):
        out = inputs[0].cumsum(1) + (0 if state is None else state[0])
        alive[len(made)] = last = out[:, -1:].clone()
        made.append(len(alive))
        return out, (last,)

    return recurrence


def test_thousands_of_levels_hold_only_a_few_states_at_a_time():
    forest, alive = dense.conversations(1500, 1, (1, 1), (1, 1)), []
    out, states = scan_forest(forest, counting(alive), [torch.ones(forest.size, 1, 1)], [], keep=())
    assert out.flatten().tolist() == [*range(1, 1502), *range(1502, 2, -1)]
    assert states == []
    assert max(alive) <= 3


def test_states_are_given_in_the_order_of_their_segments():
    forest = dense.forest_of((3, ROOT), (2, 0), (4, 1), (1, 0), (7, ROOT))
    for keep, expected in ((None, [3, 5, 9, 4, 7]), ({4, 1}, [5, 7])):
        _, states = scan_forest(forest, counting([]), [torch.ones(forest.size, 1, 1)], [], keep)
        assert [int(last) for (last,) in states] == expected
