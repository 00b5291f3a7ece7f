"""Rectangles of queries and keys, and how they become a few kernel calls.

`cover` finds the rectangles of queries that each see one range of keys. `halve` cuts those whose keys overlap into
groups that name no key twice, and `tables_of` sorts the groups into the calls of a variable-length kernel.
"""

import heapq
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

# The columns of a tensor of rectangles, which is [rectangles, 6].
Q_START, Q_END, K_START, K_END, SHAPE, WINDOW = range(6)
_APART = 1 << 36  # more than any key's index, and a multiple of any piece's size
_TRIED = 16  # how many of the latest tables are searched for room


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


class _Scale(NamedTuple):
    """Coordinates for the ends of key ranges, which rise with the keys."""

    low: Tensor  # [ranges]
    high: Tensor  # [ranges]
    marks: Tensor  # all the coordinates, rising
    keys: Tensor  # the key at each mark

    def key(self, coordinates: Tensor) -> Tensor:
        return self.keys[torch.searchsorted(self.marks, coordinates)]


def halve(full: Tensor) -> list[Tensor]:
    """Groups that cover these full rectangles, which share no query. Key ranges of a group are equal or disjoint.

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

    The ends of the key ranges get whole numbers as coordinates. Each range is then cut into aligned powers of two, as
    in a segment tree, and the pieces of one size are a group.
    """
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


def tables_of(covers: Sequence[Cover]) -> tuple[Tensor, ...]:
    """Tables that cover the same pairs, each [rectangles, 6] and one call of a variable-length kernel.

    A table holds either full rectangles or causal and trailing ones, in the order of their queries. No query is in it
    twice. Nor is a key, except that full rectangles may have the very same keys, and are then one sequence of the call.
    The largest window of a table holds for all of its rectangles. A trailing one may here have more keys than queries.
    """
    full: list[Tensor] = []
    masked = [layer for found in covers for layer in _layers(found.causal)]
    for found in covers:
        halves, edges = _halves_and_edges(found)
        full += halves
        masked += edges
    return tuple(_by_query(table) for groups in (*_by_window(masked), full) for table in _fit(groups))


def _halves_and_edges(found: Cover) -> tuple[list[Tensor], list[Tensor]]:
    """Groups of full rectangles, and groups of trailing ones, by whichever way takes the fewest."""
    full, trailing = found.full, found.trailing
    halves, edges = halve(full), _layers(trailing)
    ways = [(halves, edges)]
    if edges and len(halves) > 2:
        ways.append(_unnested(full, trailing))
    if len(edges) > 1 and len(edges) > int(_widths(trailing).max()).bit_length():
        steps = _as_steps(full, trailing)
        ways += [(halve(steps), []), _unnested(steps, trailing[:0])]
    return min(ways, key=lambda way: len(_fit(way[0])) + len(way[1])) if len(ways) > 1 else ways[0]


def _unnested(full: Tensor, trailing: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """Groups for the same pairs, once no full rectangle's keys lie inside another's, which doubles the halves.

    The outer one gives up its first keys, to its trailing edge if it has one.
    """
    full = full[full[:, K_START].argsort(stable=True)]
    full = full[full[:, K_END].argsort(stable=True)]
    given, kept = full.clone(), full.clone()
    given[:, K_END] = kept[:, K_START] = full[:, K_START].cummax(0).values
    trailing, given = _widened(trailing, _by_query(given))
    return halve(_by_query(kept)) + halve(given[_widths(given) > 0]), _layers(trailing)


def _as_steps(full: Tensor, trailing: Tensor) -> Tensor:
    """The same pairs as full rectangles alone, with one for each query of a trailing edge.

    Many samples of one prompt drag their windows over the same keys, and their edges would each need a group. As one
    staircase, they take the logarithm of the longest.
    """
    trailing, full = _widened(trailing, full)
    counts = trailing[:, Q_END] - trailing[:, Q_START]
    steps = trailing.repeat_interleave(counts, dim=0)
    steps[:, Q_START], steps[:, K_START] = spread(trailing[:, Q_START], counts), spread(trailing[:, K_START], counts)
    steps[:, Q_END], steps[:, SHAPE] = steps[:, Q_START] + 1, int(Shape.FULL)
    return torch.cat([full, steps])


def _widened(trailing: Tensor, full: Tensor) -> tuple[Tensor, Tensor]:
    """Trailing edges that have taken in the full rectangle of their queries, and the other full rectangles."""
    trailing, taken = trailing.clone(), torch.isin(full[:, Q_START], trailing[:, Q_START])
    trailing[torch.isin(trailing[:, Q_START], full[:, Q_START]), K_END] = full[taken, K_END]
    return trailing, full[~taken]


def _by_query(rectangles: Tensor) -> Tensor:
    return rectangles[rectangles[:, Q_START].argsort()]


def _widths(rectangles: Tensor) -> Tensor:
    return rectangles[:, K_END] - rectangles[:, K_START]


def _layers(rectangles: Tensor) -> list[Tensor]:
    """The fewest groups in which these rectangles share no key."""
    if not len(rectangles):
        return []
    rectangles = rectangles[rectangles[:, K_START].argsort(stable=True)]
    if (rectangles[1:, K_START] >= rectangles[:-1, K_END]).all():
        return [rectangles]
    ends: list[tuple[int, int]] = []  # a heap of each group's last key, with its number
    numbers = []
    for start, end in rectangles[:, K_START : K_END + 1].tolist():
        numbers.append(heapq.heappop(ends)[1] if ends and ends[0][0] <= start else len(ends))
        heapq.heappush(ends, (end, numbers[-1]))
    group = torch.tensor(numbers)
    return list(rectangles[group.argsort(stable=True)].split(group.bincount().tolist()))


def _by_window(groups: Sequence[Tensor]) -> Iterable[list[Tensor]]:
    """The groups for each window. A rectangle without one goes with the widest, if that hides none of it."""
    widest = max((int(group[:, WINDOW].max()) for group in groups), default=0)
    found: dict[int, list[Tensor]] = {}
    for group in groups:
        windows = torch.where((group[:, WINDOW] == 0) & (_widths(group) <= widest), widest, group[:, WINDOW])
        for window in windows.unique().tolist():
            found.setdefault(window, []).append(group[windows == window])
    return found.values()


def _fit(groups: Iterable[Tensor]) -> list[Tensor]:
    """Puts each sequence of each group into the first table that has none of its queries or keys."""
    tables: list[Tensor] = []
    for group in groups:
        for index in range(len(tables))[-_TRIED:]:
            clashes = _meets(group, tables[index], Q_START, Q_END) | _meets(group, tables[index], K_START, K_END)
            clashes = torch.isin(group[:, K_START], group[clashes, K_START])
            tables[index], group = torch.cat([tables[index], group[~clashes]]), group[clashes]
            if not len(group):
                break
        else:
            tables.append(group)
    return tables


def _meets(group: Tensor, table: Tensor, start: int, end: int) -> Tensor:
    """Whether each of a group's ranges, in these two columns, overlaps any of a table's."""
    begun = torch.searchsorted(table[:, start].sort().values.contiguous(), group[:, end].contiguous())
    ended = torch.searchsorted(table[:, end].sort().values.contiguous(), group[:, start].contiguous(), right=True)
    return begun > ended
