"""Makes the stored array complete, and as cheap to run as a local search can.

Each meeting has a price, which rises while it is missing and falls whenever none is. A line is changed, dropped or
added where that gains more in prices than it adds to the array's cost.
"""

import itertools
import math
import random

import numpy as np

from tests.drawn import drawing
from tests.drawn.dimensions import COSTS
from tests.drawn.drawing import COMMON

_NAMES = list(COMMON)
_UNWANTED, _FORBIDDEN = -2, -1  # the last two places in the tables of meetings
# Prices are in the unit of `COSTS`. A meeting that reaches the highest gets a new line.
_FIRST, _RISE, _FALL, _HIGHEST = 0.1, 0.005, 0.9, 8.0
_LINES_TRIED, _RESTING_STEPS, _MOST_DROPPED = 48, 3, 3


def covering_array(cases, steps):
    """The cheapest array with all wanted meetings that so many steps find, from the cases that are still allowed."""
    search, best = _Search([case for case in cases if drawing.is_allowed(case)]), None
    for step in itertools.count():
        if len(missing := np.flatnonzero(search.counts[:_UNWANTED] == 0)):
            search.mend(missing, step)
        else:
            best = min(best or (math.inf,), (search.cost(search.lines).sum(), search.cases()), key=lambda own: own[0])
            search.relax()
        search.cheapen(step)
        if best and step >= steps:
            return best[1]


class _Search:
    """A line is a row of numbers: the place of each dimension's value in `COMMON`.

    For each scope, a line's product with `_strides` is a place in `_meeting`, which says what those values are.
    """

    def __init__(self, cases):
        self._draw = np.random.default_rng(0)
        self._wanted = sorted(drawing.missing_meetings(cases).union(*map(drawing.meetings, cases)))
        numbers = {meeting: number for number, meeting in enumerate(self._wanted)}
        scopes = [(scope, (*scope, *["mesh"] * (scope in drawing.ON_SEVERAL_RANKS))) for scope in drawing.SCOPES]
        scopes += [(None, names) for _, names in drawing.NAMED_RULES]
        self._strides, self._starts, meanings = np.zeros((len(_NAMES), len(scopes))), np.zeros(len(scopes), int), []
        for column, (scope, names) in enumerate(scopes):
            self._starts[column] = len(meanings)
            for place, name in enumerate(names, 1):
                self._strides[_NAMES.index(name), column] = math.prod(len(COMMON[later]) for later in names[place:])
            for values in itertools.product(*map(COMMON.get, names)):
                part = dict(zip(names, values, strict=True))
                own = numbers.get(drawing.meeting(part, scope), _UNWANTED) if scope else _UNWANTED
                meanings.append(own if scope or drawing.is_allowed(part) else _FORBIDDEN)
        self._meeting = np.array(meanings)
        ruled = self._strides[:, len(drawing.SCOPES) :]
        self._tied = ruled @ ruled.T > 0  # [dimensions, dimensions]: whether a rule reads both
        self._factors = np.ones((len(_NAMES), max(map(len, COMMON.values()))))
        for name, factors in COSTS.items():
            self._factors[_NAMES.index(name), : len(COMMON[name])] = [factors.get(value, 1) for value in COMMON[name]]
        self.lines, self._seeds, self._changed_at = np.zeros((0, len(_NAMES)), int), [], np.zeros(0)
        self.counts, self._prices = np.zeros(len(numbers) + 2, int), np.full(len(numbers) + 2, _FIRST)
        self._prices[[_UNWANTED, _FORBIDDEN]] = 0, -1e9
        for case in cases:
            self._add(case)

    def cases(self):
        return [
            {name: COMMON[name][value] for name, value in zip(_NAMES, line, strict=True)} | {"seed": seed}
            for line, seed in zip(self.lines.tolist(), self._seeds, strict=True)
        ]

    def cost(self, lines):
        return self._factors[range(len(_NAMES)), lines].prod(1)

    def mend(self, missing, step):
        """Raises the prices of the missing meetings, and gives one of them to the line that suffers least from it."""
        self._prices[missing] += _RISE
        number = self._draw.choice(missing)
        given = dict(zip(*self._wanted[number], strict=True))
        if self._prices[number] < _HIGHEST:
            self._change({_NAMES.index(name): COMMON[name].index(value) for name, value in given.items()}, step)
            return
        shuffled = random.Random(step).sample
        seed = {"seed": str(1 + max(map(int, self._seeds), default=-1))}
        self._add(drawing.completed(given | seed, lambda _, name: shuffled(COMMON[name], len(COMMON[name]))))
        self._prices[missing] = self._prices[missing].clip(max=_HIGHEST / 2)

    def cheapen(self, step):
        """Tries a random value of a dimension that has costs."""
        name = list(COSTS)[self._draw.integers(len(COSTS))]
        self._change({_NAMES.index(name): self._draw.integers(len(COMMON[name]))}, step)

    def relax(self):
        """Lowers all prices, and drops a few lines, if they cost more than what they alone have."""
        self._prices[:_UNWANTED] *= _FALL
        for _ in range(_MOST_DROPPED):
            met = self._met(self.lines)
            worth = (self._prices[met] * (self.counts[met] == 1)).sum(1) - self.cost(self.lines)
            if worth[row := worth.argmin()] < 0:
                self.counts[met[row]] -= 1
                self.lines, self._changed_at = np.delete(self.lines, row, 0), np.delete(self._changed_at, row)
                del self._seeds[row]

    def _change(self, values, step):
        """Gives these values to the line that gains most, if any does. A rule may need one more to change with them."""
        places, wanted = list(values), list(values.values())
        distance = (self.lines[:, places] != wanted).sum(1)
        rows = np.flatnonzero((distance > 0) & (self._changed_at <= step - _RESTING_STEPS))
        rows = np.tile(rows[np.argsort(distance[rows] + 1.2 * self._draw.random(len(rows)))[:_LINES_TRIED]], 2)
        before = self.lines[rows]
        after, other = before.copy(), self._draw.choice([*np.flatnonzero(self._tied[places].any(0)), *places])
        after[len(rows) // 2 :, other] = self._draw.integers(len(COMMON[_NAMES[other]]), size=len(rows) // 2)
        after[:, places] = wanted
        columns = np.flatnonzero(self._strides[[*places, other]].any(0))
        old, new = self._met(before, columns), self._met(after, columns)
        made, ended = self._prices * (self.counts == 0), self._prices * (self.counts == 1)
        gains = ((made[new] - ended[old]) * (new != old)).sum(1) - self.cost(after) + self.cost(before)
        if len(rows) and gains[best := gains.argmax()] > 0:
            self.counts[old[best]] -= 1
            self.counts[new[best]] += 1
            self.lines[rows[best]], self._changed_at[rows[best]] = after[best], step

    def _add(self, case):
        line = [[COMMON[name].index(case[name]) for name in _NAMES]]
        self.lines, self._changed_at = np.vstack([self.lines, line]), np.append(self._changed_at, -math.inf)
        self._seeds.append(case["seed"])
        self.counts[self._met(self.lines[-1:])] += 1

    def _met(self, lines, columns=slice(None)):
        """The meeting that each line has in each scope: [lines, scopes]."""
        return self._meeting[(lines @ self._strides[:, columns]).astype(int) + self._starts[columns]]
