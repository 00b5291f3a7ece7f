"""The geometry of a line chart. The page draws it as SVG, so a report needs no script."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

Point = tuple[float, float]

LEFT, RIGHT, TOP, BOTTOM = 58, 348, 8, 158
_MOST_POINTS = 300
_LINE_WIDTH = 1.7


@dataclass(frozen=True)
class Chart:
    """One metric's curves, in the coordinates of the picture."""

    name: str
    lines: Mapping[int, Sequence[Point]]  # by their number in the legend
    x_ticks: Sequence[tuple[float, str]]
    y_ticks: Sequence[tuple[float, str]]

    @classmethod
    def of(cls, name: str, curves: Mapping[int, Sequence[Point]]) -> "Chart":
        curves = {number: _thinned(points) for number, points in curves.items()}
        xs, ys = zip(*(point for points in curves.values() for point in points), strict=True)
        across, up = _ticks(min(xs), max(xs), least=1), _ticks(min(ys), max(ys))

        def x(value: float) -> float:
            return round(LEFT + (value - across[0]) / (across[-1] - across[0]) * (RIGHT - LEFT), 1)

        def y(value: float) -> float:
            return round(BOTTOM - (value - up[0]) / (up[-1] - up[0]) * (BOTTOM - TOP), 1)

        lines = {number: [(x(step), y(value)) for step, value in points] for number, points in curves.items()}
        return cls(name, lines, [(x(tick), f"{tick:,.0f}") for tick in across], [(y(tick), short(tick)) for tick in up])

    @property
    def bundles(self) -> list[list[int]]:
        """The lines' numbers, with those together that would hide one another."""
        bundles: list[list[int]] = []
        for number, points in self.lines.items():
            if (found := next((own for own in bundles if _coincide(self.lines[own[0]], points)), None)) is None:
                bundles.append(found := [])
            found.append(number)
        return bundles


def short(value: float, digits: int = 5) -> str:
    """A number in few characters, such as 12.5k."""
    for least, unit, suffix in ((1e9, 1e9, "G"), (1e6, 1e6, "M"), (1e4, 1e3, "k")):
        if least <= abs(value) < 1e12:
            return f"{value / unit:.4g}{suffix}"
    return f"{value + 0:.{digits}g}"


def _coincide(one: Sequence[Point], other: Sequence[Point]) -> bool:
    return len(one) == len(other) and all(math.dist(a, b) <= _LINE_WIDTH for a, b in zip(one, other, strict=True))


def _thinned(points: Sequence[Point]) -> list[Point]:
    """The curve as means of neighbouring points, so that a long run makes a small file."""
    width = -(-len(points) // _MOST_POINTS)
    runs = (points[first : first + width] for first in range(0, len(points), width))
    return [(fmean(x for x, _ in run), fmean(y for _, y in run)) for run in runs]


def _ticks(low: float, high: float, least: float = 0) -> list[float]:
    """Two or more round numbers that enclose the range."""
    span = max(high - low, 1e-3 * abs(high), 1e-30) if high > low else abs(high) or 1
    power = 10.0 ** math.floor(math.log10(span / 4))
    stride = max(next(power * factor for factor in (1, 2, 5, 10) if power * factor >= span / 5), least)
    first, last = math.floor(low / stride), math.ceil(high / stride)
    return [index * stride for index in range(first, max(last, first + 1) + 1)]
