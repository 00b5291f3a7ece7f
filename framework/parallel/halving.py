"""Cuts full rectangles whose keys overlap into a few groups, in each of which no query or key appears twice.

Twigs along a trunk see a staircase of its keys. A rectangle for each twig would name the first stretch of the trunk
once for every twig. Halving the staircase covers n twigs with log2(n + 1) groups, here a, b and c:

    stretch   0 1 2 3 4 5 6
    twig 1    c
    twig 2    b b
    twig 3    b b c
    twig 4    a a a a
    twig 5    a a a a c
    twig 6    a a a a b b
    twig 7    a a a a b b c

The ends of the key ranges get whole numbers as coordinates. Each range is then cut into aligned powers of two, as in a
segment tree, and the pieces of one size are a group.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from framework.parallel.rectangles import K_END, K_START, Q_END, Q_START

_APART = 1 << 36  # more than any key's index, and a multiple of any piece's size


class _Scale(NamedTuple):
    """Coordinates for the ends of key ranges, which rise with the keys."""

    low: Tensor  # [ranges]
    high: Tensor  # [ranges]
    marks: Tensor  # all the coordinates, rising
    keys: Tensor  # the key at each mark

    def key(self, coordinates: Tensor) -> Tensor:
        return self.keys[torch.searchsorted(self.marks, coordinates)]


def halve(full: Tensor) -> list[Tensor]:
    """Groups that cover these full rectangles, which share no query. Key ranges of a group are equal or disjoint."""
    ranges, which = (full[:, K_START] * _APART + full[:, K_END]).unique(return_inverse=True)
    low, high = ranges // _APART, ranges % _APART
    begins = torch.ones_like(low, dtype=torch.bool)
    begins[1:] = low[1:] >= high.cummax(0).values[:-1]
    if begins.all():
        return [full] if len(full) else []
    cluster = begins.cumsum(0) - 1  # of ranges that overlap one another
    groups = _cut(full, which, _ranked(low, high, cluster))
    if len(groups) > int(cluster.bincount().max()).bit_length():
        groups = min(groups, _cut(full, which, _wound(low, high, cluster)), key=len)
    return [_joined(group) for group in groups]


def _cut(full: Tensor, which: Tensor, scale: _Scale) -> list[Tensor]:
    """The pieces of each size, largest first: one group, or two if some range has such a piece at both ends."""

    def pieces(node: Tensor, taken: Tensor) -> Tensor:
        rows = full[taken]
        rows[:, K_START], rows[:, K_END] = scale.key(node[taken] * size), scale.key((node[taken] + 1) * size)
        return rows[rows[:, K_START] < rows[:, K_END]]

    low, high, size, groups = scale.low[which], scale.high[which], 1, []
    while (left := low < high).any():
        at_low, at_high = left & (low % 2 == 1), left & (high % 2 == 1)
        if (at_low & at_high).any():
            groups += [pieces(low, at_low), pieces(high - 1, at_high)]
        else:
            groups.append(pieces(torch.where(at_low, low, high - 1), at_low | at_high))
        low, high, size = (low + 1) // 2, high // 2, 2 * size
    return [group for group in reversed(groups) if len(group)]


def _ranked(low: Tensor, high: Tensor, cluster: Tensor) -> _Scale:
    """Counts the distinct ends of each cluster from 0, so that ranges which start together have one piece of a size."""
    origin = cluster * _APART
    ends, index = torch.cat([origin + low, origin + high]).unique(return_inverse=True)
    keys = ends % _APART
    marks = ends - keys + torch.arange(len(ends)) - torch.searchsorted(ends, ends - keys)
    return _Scale(marks[index[: len(low)]], marks[index[len(low) :]], marks, keys)


def _wound(low: Tensor, high: Tensor, cluster: Tensor) -> _Scale:
    """Coordinates for ranges that slide along the keys, as under a window, where ranking takes two groups of a size.

    A range of length 2^k - 1 has one piece of each size, wherever it starts. So the keys are wound round a circle of
    that length, on which each range has a spot of its own, where it starts and, one turn later, ends. A range that
    lies inside another makes that one take more turns, which costs groups but is still exact.
    """
    count = len(low)
    ends, order = torch.cat([cluster * _APART + low, cluster * _APART + high]).sort(stable=True)
    # Going along the keys, a range that starts takes its spot just after that of the last range to start or end.
    after, last = [0] * (count + 1), count
    for end in order.tolist():
        if end < count:
            after[end], after[last] = after[last], end
        last = end % count
    circle = [after[count]]
    while len(circle) < count:
        circle.append(after[circle[-1]])
    spots = torch.tensor(circle).argsort()[order % count]  # those of one cluster are consecutive
    turn = (1 << int(cluster.bincount().max()).bit_length()) - 1
    marks = ((spots.diff(prepend=spots[:1]) - 1) % turn + 1).cumsum(0)
    coordinates = marks[order.argsort()]
    return _Scale(coordinates[:count], coordinates[count:], marks, ends % _APART)


def _joined(group: Tensor) -> Tensor:
    """Joins neighbours that have the same keys."""
    apart = (group[1:, Q_START] != group[:-1, Q_END]) | (group[1:, K_START] != group[:-1, K_START])
    edge = torch.tensor([True])
    joined = group[torch.cat([edge, apart])]
    joined[:, Q_END] = group[torch.cat([apart, edge]), Q_END]
    return joined
