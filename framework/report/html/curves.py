"""A run's metrics as curves, and their places on a page: the leading few, the rest by topic, and the constants."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from framework.report.html.chart import Chart, Point
from framework.report.run_folder import RunFolder

Curves = Mapping[str, Sequence[Point]]  # by the metric's name
Lines = Mapping[int, Sequence[Point]]  # of one chart, by their number in the legend

# A metric belongs to the first topic that matches its start, and otherwise to the objective.
_OBJECTIVE = "The objective"
_TOPICS = {
    "Held out": r"eval/",
    "Rewards": r"reward|pass@|frac_",
    "Samples and episodes": r"completions/|episodes/|sampling/",
    "The optimizer": r"(grad_norm|lr|skipped_steps)$",
    "Speed and memory": r"time/|(step_seconds|(trained_|unshared_)?tokens|peak_memory_bytes|flops|mfu|sp_bytes_sent)$",
}


def read_curves(folder: RunFolder) -> Curves:
    points: dict[str, dict[float, float]] = defaultdict(dict)
    # A line that names a model is from task=eval, and says nothing of this run's steps.
    evaluations = (line for line in folder.read("eval.jsonl") if "model" not in line)
    for lines in (evaluations, folder.read("metrics.jsonl")):
        for line in lines:
            for name, value in line.items():
                if name != "step" and isinstance(value, int | float) and math.isfinite(value):
                    points[name][line["step"]] = value
    return {name: sorted(values.items()) for name, values in points.items()}


@dataclass(frozen=True)
class Gallery:
    """Every metric of a page, each in one place."""

    leading: list[Chart]
    topics: dict[str, list[Chart]]
    constants: dict[str, dict[float, list[int]]]  # for each metric that never moves, the lines that have each value

    @classmethod
    def of(cls, metrics: Mapping[str, Lines], leading: Sequence[str]) -> "Gallery":
        topics: dict[str, list[Chart]] = {topic: [] for topic in (_OBJECTIVE, *_TOPICS)}
        first, constants = {}, dict[str, dict[float, list[int]]]()
        for name, lines in sorted(metrics.items()):
            if all(y == points[0][1] for points in lines.values() for _, y in points):
                for number, points in lines.items():
                    constants.setdefault(name, {}).setdefault(points[0][1], []).append(number)
            elif name in leading:
                first[name] = Chart.of(name, lines)
            else:
                topics[_topic(name)].append(Chart.of(name, lines))
        charted = {topic: charts for topic, charts in topics.items() if charts}
        return cls([first[name] for name in leading if name in first], charted, constants)


def _topic(name: str) -> str:
    return next((topic for topic, start in _TOPICS.items() if re.match(start, name)), _OBJECTIVE)
