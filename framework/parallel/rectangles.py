"""Rectangles of queries and keys, and how they cover queries that each see one range of keys."""

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor


class Shape(IntEnum):
    """Which keys of a rectangle each of its queries sees."""

    FULL = 0
    CAUSAL = 1  # a square in which query i sees keys 0..i, or the last `window` of them
    TRAILING = 2  # query i sees keys i and later: the edge that a sliding window drags behind it


class Rectangle(NamedTuple):
    """A range of queries against a range of keys. Both are counted in their own rank's order of tokens."""

    q_start: int
    q_end: int
    k_start: int
    k_end: int
    shape: int
    window: int  # 0 for none

    def band(self) -> tuple[int, int]:
        """Inside the rectangle, query i sees key j if band[0] <= j - i <= band[1]."""
        queries, keys = self.q_end - self.q_start, self.k_end - self.k_start
        if self.shape == Shape.CAUSAL:
            return 1 - (self.window or queries), 0
        return (0 if self.shape == Shape.TRAILING else 1 - queries), keys - 1


# The columns of a tensor of rectangles, which is [rectangles, 6].
Q_START, Q_END, K_START, K_END, SHAPE, WINDOW = range(6)


class Cover(NamedTuple):
    """Rectangles by shape, in the order of their queries. Two of one shape may share keys, but no query."""

    causal: Tensor
    full: Tensor
    trailing: Tensor


def cover(low: Tensor, high: Tensor, chain: Tensor) -> Cover | None:
    """The rectangles for queries that each see the keys [low, high) of some chain, or None if none sees any.

    Consecutive queries form a run while each bound keeps staying, or keeps rising by 1. A run's keys then split in
    three. Under a window of 5, three queries with low = 0, 1, 2 and high = 5, 6, 7 give:

        keys      0 1 2   3   4 5 6
        query 0   x x x   x   x . .
        query 1   . x x   x   x x .
        query 2   . . x   x   x x x
               trailing  full  causal
    """
    q_start, q_end = _runs(low, high, chain)
    if not len(q_start):
        return None
    count, k_start, k_end = q_end - q_start, low[q_start], high[q_end - 1]
    low_rises, high_rises = low[q_end - 1] > k_start, k_end > high[q_start]
    width = high[q_start] - k_start

    # Keys split in three: those that later queries no longer see, those that all see, those not seen at first.
    square = high_rises | ((count == 1) & (width == 1))
    causal_start = torch.where(square, k_end - count, k_end)
    trailing = torch.where(low_rises, torch.minimum(count, causal_start - k_start), 0)
    window = torch.where(low_rises & high_rises & (width < count), width, 0)

    # A run that widens from one key, and the next if it slides on from there, are one square with a window.
    widens, slides = (width == 1) & ~low_rises & high_rises, (low_rises & high_rises) | (count == 1)
    follows = (q_start[1:] == q_end[:-1]) & (k_start[1:] == k_start[:-1] + 1) & (width[1:] == count[:-1])
    first = (widens[:-1] & slides[1:] & follows).nonzero()[:, 0]
    q_end[first], k_end[first], window[first] = q_end[first + 1], k_end[first + 1], count[first]
    apart = torch.ones_like(square).index_fill_(0, first + 1, False)

    def rectangles(keep: Tensor, *columns: Tensor | int) -> Tensor:
        return torch.stack([torch.as_tensor(column).expand_as(keep) for column in columns], dim=1)[keep & apart]

    full_start = k_start + trailing
    return Cover(
        rectangles(square, q_start, q_end, causal_start, k_end, int(Shape.CAUSAL), window),
        rectangles(causal_start > full_start, q_start, q_end, full_start, causal_start, int(Shape.FULL), 0),
        rectangles(trailing > 0, q_start, q_start + trailing, k_start, full_start, int(Shape.TRAILING), 0),
    )


def _runs(low: Tensor, high: Tensor, chain: Tensor) -> tuple[Tensor, Tensor]:
    """Each run's first query, and the one past its last."""
    sees, low_step, high_step = high > low, low.diff(), high.diff()
    regular = sees[1:] & sees[:-1] & (chain[1:] == chain[:-1])
    regular &= (low_step | high_step) >> 1 == 0  # both steps are 0 or 1
    kind = 2 * low_step + high_step
    joined = regular.clone()
    joined[1:] &= ~regular[:-1] | (kind[1:] == kind[:-1])
    edge = torch.tensor([True])
    return (sees & torch.cat([edge, ~joined])).nonzero()[:, 0], (sees & torch.cat([~joined, edge])).nonzero()[:, 0] + 1


def spread(start: Tensor, lengths: Tensor, step: Tensor | None = None) -> Tensor:
    """The indices of ranges, one range after another. Each counts up from its start, or by its `step`."""
    which = torch.repeat_interleave(lengths)
    within = torch.arange(len(which)) - (lengths.cumsum(0) - lengths)[which]
    return start[which] + (within if step is None else within * step[which])
