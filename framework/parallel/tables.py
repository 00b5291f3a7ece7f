"""Sorts a plan's rectangles into tables, each of which is one call of a variable-length kernel.

A table holds either full rectangles or squares, in the order of their queries. No query is in it twice. Nor is a key,
except that full rectangles may have the very same keys, and are then one sequence of the call. The largest window of a
table holds for all of its squares.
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
    squares = [layer for found in covers for layer in _layers(found.causal)]
    for found in covers:
        halves, edges = _halves_and_edges(found)
        full += halves
        squares += edges
    tables = [table for groups in (*_by_window(squares), full) for table in _fit(groups)]
    return tuple(table[table[:, Q_START].argsort()] for table in tables)


def _halves_and_edges(found: Cover) -> tuple[list[Tensor], list[Tensor]]:
    """Groups of full rectangles, and groups of trailing squares.

    Many samples of one prompt drag their windows over the same keys, and would each need a group. Their edges are
    then taken as one staircase, with a step for each query, and halved with the rest.
    """
    halves, edges = halve(found.full), _layers(found.trailing)
    if len(edges) > 1 and len(edges) > int(_sides(found.trailing).max()).bit_length():
        steps = halve(_as_steps(found.full, found.trailing))
        if len(steps) < len(halves) + len(edges):
            return steps, []
    return halves, edges


def _as_steps(full: Tensor, trailing: Tensor) -> Tensor:
    """The same pairs as full rectangles alone. A square's queries each get one, which takes in the keys after it."""
    trailing, sides = trailing.clone(), _sides(trailing)
    beside = torch.isin(full[:, Q_START], trailing[:, Q_START])  # these have exactly that square's queries
    trailing[torch.isin(trailing[:, Q_START], full[:, Q_START]), K_END] = full[beside, K_END]
    steps = trailing.repeat_interleave(sides, dim=0)
    steps[:, Q_START], steps[:, K_START] = spread(trailing[:, Q_START], sides), spread(trailing[:, K_START], sides)
    steps[:, Q_END], steps[:, SHAPE] = steps[:, Q_START] + 1, int(Shape.FULL)
    return torch.cat([full[~beside], steps])


def _sides(squares: Tensor) -> Tensor:
    return squares[:, Q_END] - squares[:, Q_START]


def _layers(squares: Tensor) -> list[Tensor]:
    """The fewest groups in which these squares share no key."""
    if not len(squares):
        return []
    squares = squares[squares[:, K_START].argsort(stable=True)]
    if (squares[1:, K_START] >= squares[:-1, K_END]).all():
        return [squares]
    ends: list[tuple[int, int]] = []  # a heap of each group's last key, with its number
    numbers = []
    for start, end in squares[:, K_START : K_END + 1].tolist():
        numbers.append(heapq.heappop(ends)[1] if ends and ends[0][0] <= start else len(ends))
        heapq.heappush(ends, (end, numbers[-1]))
    group = torch.tensor(numbers)
    return list(squares[group.argsort(stable=True)].split(group.bincount().tolist()))


def _by_window(groups: Sequence[Tensor]) -> Iterable[list[Tensor]]:
    """The groups of squares for each window. A square without one goes with the widest, if that hides none of it."""
    widest = max((int(group[:, WINDOW].max()) for group in groups), default=0)
    found: dict[int, list[Tensor]] = {}
    for group in groups:
        windows = torch.where((group[:, WINDOW] == 0) & (_sides(group) <= widest), widest, group[:, WINDOW])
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
