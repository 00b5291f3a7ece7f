"""Indexed sparse attention: each query selects the keys of its own path that a small indexer scores highest.

Keys are selected in blocks of `span` positions, which may be 1. A block has the indexer's key of its last token, so it
can be selected once it is complete, and a query always sees the block that is not. Scores exist a tile at a time, and
a query keeps only its best so far. Of equal scores the earlier block wins, in any layout.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from framework.parallel.forest import Forest
from framework.parallel.kernels.plain import float32_product, tiles
from framework.parallel.plan import Plan

_LAST_BLOCK = 2**31 - 1  # which no key has
UNRANKED = -(2**63)  # the rank of a block that cannot be selected
_TILE = 1024


class Index(NamedTuple):
    """An indexer's view of some tokens. A score is the sum over heads of `weight * relu(q . k)`."""

    q: Tensor  # [tokens, heads, size]
    k: Tensor  # [tokens, size]
    weights: Tensor  # [tokens, heads], float32


@dataclass(frozen=True)
class Budget:
    """How many blocks a query selects, and how many positions a block has."""

    blocks: int
    span: int = 1


def select(index: Index, budget: Budget, forest: Forest, plan: Plan, positions: Tensor) -> Tensor:
    """The blocks that each query sees, rising: [queries, blocks + 1 or fewer].

    The plan's keys, and `index.k`, are all of the forest's tokens. `positions` are the queries', on the device.
    """
    span, at = budget.span, forest.positions(torch.arange(forest.size))
    kept = min(budget.blocks, (int(at.max()) + 1) // span)
    best = positions.new_full((len(positions), kept), UNRANKED)
    for rectangle in plan.rectangles:
        for queries, keys, hidden in tiles(rectangle, _TILE, _TILE * span, positions.device):
            first = int(at[keys.start])  # a rectangle's keys follow one another on a path
            ends = slice((-first - 1) % span, None, span)
            if len(k := index.k[keys][ends]):
                blocks = torch.arange(first // span, first // span + len(k), device=k.device)
                found = ranks(index.q[queries][None], k[None], index.weights[queries][None], blocks)[0]
                if hidden is not None:
                    found.masked_fill_(hidden[:, ends], UNRANKED)
                best[queries] = torch.cat([best[queries], found], dim=1).topk(kept, sorted=False).values
    return blocks_of(best, positions, span)


def ranks(q: Tensor, k: Tensor, weights: Tensor, blocks: Tensor) -> Tensor:
    """[tiles, queries, keys]: integers that are in the order of the scores, and have the block in their low half."""
    by_head = float32_product(q.flatten(1, 2), k).relu_().unflatten(1, q.shape[1:3])
    bits = (weights[:, :, None] @ by_head)[:, :, 0].add_(0.0).view(torch.int32)  # adding makes -0 into 0
    return (bits ^ (bits >> 31 & _LAST_BLOCK)).long() << 32 | _LAST_BLOCK - blocks


def blocks_of(best: Tensor, positions: Tensor, span: int) -> Tensor:
    """The blocks of each query's best ranks, and its incomplete block, in rising order."""
    blocks = torch.cat([_LAST_BLOCK - (best & _LAST_BLOCK), (positions[:, None] + 1) // span], dim=1)
    return blocks.int().sort().values
