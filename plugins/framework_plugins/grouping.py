"""The steps of `sampler=grouped`: rows that share the most are put together first, and chance decides the rest.

It goes up the rows' trie from the leaves. At each fork, the groups that came from below fill as many steps as they can,
and the rows that are left go on up as one group. Take steps of 4 rows, and three stories under one system prompt, with
10, 3 and 3 questions. The first story fills two steps, with any 8 of its questions. Groups of 2, 3 and 3 then meet at
the system prompt, where each 3 takes one row of the 2. At last the four steps are shuffled.
"""

import bisect
import itertools
import random
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from framework.data.prefixes import PrefixOrder

# A prefix is long if it is this share of its rows. A shorter one is not worth making the rows of a step more alike.
_LONG = 1 / 16

Group = list[int]  # rows that should stay together


def grouped_steps(order: PrefixOrder, lengths: NDArray[np.int32], size: int, draw: random.Random) -> NDArray[np.int64]:
    """Every row once, in steps of `size`. Only the last step may be short."""
    common = order.shared[1:].min() if len(order.rows) > 1 else 0  # what all rows share is no reason to group any
    tokens_before = np.append(0, np.cumsum(lengths[order.rows] - common, dtype=np.int64))
    depths = np.append(order.shared[1:] - common, 0)  # of the fork between each row and the next

    steps: list[Group] = []
    groups: list[Group] = []  # those that wait at a fork, the deepest fork's last
    forks = [(0, 0, 0)]  # from the root down: a fork's depth, its first row, and its first place in `groups`
    for place, (row, next_depth) in enumerate(zip(order.rows.tolist(), depths.tolist(), strict=True)):
        first_row, first_group = place, len(groups)
        groups.append([row])
        while forks[-1][0] > next_depth:
            depth, first_row, first_group = forks.pop()
            if depth * (place + 1 - first_row) >= _LONG * (tokens_before[place + 1] - tokens_before[first_row]):
                *full, rest = _filled(groups[first_group:], size, draw)
                steps += full
                groups[first_group:] = [rest] if rest else []
        if forks[-1][0] < next_depth:
            forks.append((next_depth, first_row, first_group))
    *full, rest = _filled(groups, size, draw)
    steps += full
    draw.shuffle(steps)
    return np.fromiter(itertools.chain(*steps, rest), np.int64, len(order.rows))


def _filled(groups: list[Group], size: int, draw: random.Random) -> Iterator[Group]:
    """The full steps that the groups make, and last the rows that are left, which may be none."""
    draw.shuffle(groups)
    waiting, step = _Waiting(groups), Group()
    while waiting.sizes:
        step += waiting.take(size - len(step))
        if len(step) == size:
            yield step
            step = []
    yield step


class _Waiting:
    """Shuffled groups that wait for a step, kept by their sizes."""

    def __init__(self, groups: list[Group]) -> None:
        self._by_size: dict[int, list[Group]] = {}
        self.sizes: list[int] = []  # those that some group has, ascending
        self._by_chance = map(len, groups)
        for group in groups:
            self._add(group)

    def take(self, room: int) -> Group:
        """Rows for a step with this much room.

        They are any group while there is ample room, and then the largest that fits. If none does, the smallest is cut.
        """
        size = self.sizes[max(bisect.bisect(self.sizes, room) - 1, 0)]
        if len(self.sizes) > 1 and room >= 2 * self.sizes[-1]:
            size = next(filter(self._by_size.get, self._by_chance), size)
        group = self._by_size[size].pop()
        if not self._by_size[size]:
            self.sizes.remove(size)
        if size > room:
            self._add(group[room:])
        return group[:room]

    def _add(self, group: Group) -> None:
        alike = self._by_size.setdefault(len(group), [])
        if not alike:
            bisect.insort(self.sizes, len(group))
        alike.append(group)
