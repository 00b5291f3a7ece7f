"""Sorts a plan's rectangles into tables, each of which is one call of a variable-length kernel.

A table holds either full rectangles or causal and trailing ones, in the order of their queries. No query is in it
twice. Nor is a key, except that full rectangles may have the very same keys, and are then one sequence of the call.
The largest window of a table holds for all of its rectangles. A trailing one may here have more keys than queries.
"""

import heapq
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from framework.parallel.halving import halve
from framework.parallel.rectangles import K_END, K_START, Q_END, Q_START, SHAPE, WINDOW, Cover, Shape, spread

_TRIED = 16  # how many of the latest tables are searched for room


def tables_of(covers: Sequence[Cover]) -> tuple[Tensor, ...]:
    """Tables that cover the same pairs, each [rectangles, 6]."""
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
