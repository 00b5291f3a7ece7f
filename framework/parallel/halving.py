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
from torch.nn.functional import pad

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
    scale = _ranked(low, high, cluster)
    groups = _cut(full, which, scale)
    if len(groups) > int((scale.high - scale.low).max()).bit_length():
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
    that length, on which each range starts and, one turn later, ends at the same spot. A range that lies inside
    another makes that one take more turns, which costs groups but is still exact.
    """
    count = len(low)
    ends, order = torch.cat([cluster * _APART + low, cluster * _APART + high]).sort(stable=True)
    ranges = order % count
    places = _round_the_circle(order.tolist(), cluster.tolist())
    visited = places[ranges]
    onward = visited.diff() > 0  # or else a new turn begins

    # Neighbours on the circle share a spot, unless there are keys between them on some turn.
    parted, behind = onward & (ends.diff() > 0), torch.full_like(places, -1)
    behind.scatter_reduce_(0, visited[1:][parted], visited[:-1][parted], "amax")
    firsts = [0]  # the first place of each spot
    for place, other in enumerate(behind.tolist()):
        if other >= firsts[-1]:
            firsts.append(place)
    spots = torch.searchsorted(torch.tensor(firsts), places, right=True)
    spots -= spots.clone().scatter_reduce_(0, cluster, spots, "amin", include_self=False)[cluster]

    turn = (1 << int(spots.max() + 1).bit_length()) - 1
    marks = spots[ranges] + turn * pad(~onward, (1, 0)).cumsum(0)
    coordinates = marks[order.argsort()]
    return _Scale(coordinates[:count], coordinates[count:], marks, ends % _APART)


def _round_the_circle(ends: list[int], cluster: list[int]) -> Tensor:
    """Each range's place on the circle. `ends` go along the keys: i is where range i starts, and count + i its end.

    A range that starts goes just after the last range to start or end, and a new cluster goes before all others.
    """
    count = head = last = len(cluster)
    after = [0] * (count + 1)  # a linked list
    for end in ends:
        if end < count:
            last = last if end and cluster[end] == cluster[end - 1] else head
            after[end], after[last] = after[last], end
        last = end % count
    circle = [after[head]]
    while len(circle) < count:
        circle.append(after[circle[-1]])
    return torch.tensor(circle).argsort()


def _joined(group: Tensor) -> Tensor:
    """Joins neighbours that have the same keys."""
    apart = (group[1:, Q_START] != group[:-1, Q_END]) | (group[1:, K_START] != group[:-1, K_START])
    edge = torch.tensor([True])
    joined = group[torch.cat([edge, apart])]
    joined[:, Q_END] = group[torch.cat([apart, edge]), Q_END]
    return joined
