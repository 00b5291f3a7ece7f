"""Selections of keys, on real ranks, against each token's own path."""

from datetime import timedelta
from unittest import mock

import pytest
import torch

from framework.errors import UserError
from framework.parallel import selection
from framework.parallel.kernels.base import Qkv, Scoring, Selection
from framework.parallel.mesh import Mesh
from framework.parallel.mixer import Budget, Index, PackMixer, select
from framework.parallel.shard import Variant
from tests.parallel import dense

FORESTS = dense.deep_forest(3), dense.conversations(6, 30, (1, 9), (2, 12)), dense.forest_of((2, -1))
VARIANTS = "zigzag", "adaptive"


def own_mixers(check):
    mesh = Mesh.build(torch.device("cpu"), 3, 1, timedelta(seconds=60))
    for forest in FORESTS:
        for variant in map(Variant, VARIANTS):
            layout = variant.layout(forest, mesh)
            own = layout.tokens[mesh.rank]
            mixer = PackMixer(forest, layout, variant.exchange(forest, layout, mesh), mesh)
            check(forest, mixer, own if len(own) else torch.zeros(1, dtype=torch.long), len(own))
    mesh.close()
    return True


def selected_by_definition(forest, index, budget):
    scores = (torch.einsum("qhd,kd->qkh", index.q, index.k).relu() * index.weights[:, None]).sum(2)
    mask = torch.zeros(forest.size, forest.size, dtype=torch.bool)
    for query, sees in enumerate(dense.visible(forest)):
        blocks = sees.nonzero()[:, 0].split(budget.span)
        complete = [block for block in blocks if len(block) == budget.span]
        best = sorted(complete, key=lambda block: -scores[query, block[-1]])[: budget.blocks]  # ties keep their order
        mask[query, torch.cat([*best, *blocks[len(complete) :]])] = True
    return mask


def selects(forest, mixer, held, count):
    """Small whole numbers make the scores exact, and many of them equal."""
    draw, tensors = torch.Generator().manual_seed(0), dense.inputs(forest)
    index = Index(
        *(torch.randint(-2, 3, (forest.size, *shape), generator=draw).float() for shape in ((2, 3), (3,), (2,)))
    )
    for budget in (Budget(4), Budget(2, span=3)):
        with mock.patch.object(selection, "_TILE", 4):
            blocks = select(mixer, None, Index(*(part[held] for part in index)), budget)
        own = [part[held].requires_grad_() for part in tensors[:3]]
        out = mixer.attend(None, Qkv(*own), Scoring(0.4, selection=Selection(blocks, budget.span)), None)
        actual = out, *torch.autograd.grad(out, own, tensors[4][held] * bool(count))
        with mock.patch.object(dense, "visible", return_value=selected_by_definition(forest, index, budget)):
            expected = dense.attention(forest, tensors, Scoring(0.4))
        for ours, theirs in zip(actual, expected, strict=True):
            torch.testing.assert_close(ours[:count], theirs[held[:count]].float(), atol=1e-5, rtol=1e-5)


@pytest.mark.slow
def test_it_is_exact_wherever_a_paths_tokens_lie(ranks):
    assert all(ranks(3).run(own_mixers, selects))


def test_a_back_ends_own_mixer_is_told_what_it_lacks():
    with pytest.raises(UserError, match="object has no `select`"):
        select(object(), None, None, Budget(1))
