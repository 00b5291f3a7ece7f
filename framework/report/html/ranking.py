"""The figures in a sweep's table, and which job has the best of each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from framework.config.run import usual_sign
from framework.report.html.costs import Costs
from framework.report.html.curves import Curves
from framework.report.leading import MetricNames, widest_pass

_SPEED, _MEMORY = "tokens/s", "peak GiB"


@dataclass(frozen=True)
class Column:
    """One figure for each job that has it."""

    name: str
    values: Mapping[int, float]  # by the job's number
    best: frozenset[int]


def figures(curves: Curves, names: MetricNames) -> dict[str, float]:
    """A job's measure in training and on each evaluation set, its pass@k, its speed and its memory."""
    found, metrics = {}, {name: names.split(name)[0] for name in curves}
    for wanted in (names.measure(curves), "pass@1", widest_pass(metrics.values())):
        for name in sorted((name for name in curves if metrics[name] == wanted), key=lambda name: name == wanted):
            points = curves[name]  # one training batch is noisy, so the last tenth of the steps count
            found[name] = fmean(value for _, value in points[-max(len(points) // 10, 1) if name == wanted else -1 :])
    # In whole sequences, so that a job which shares more is not taken for a slower one.
    tokens, seconds = dict(curves.get("unshared_tokens", ())), dict(curves.get("step_seconds", ()))
    if spent := sum(seconds.get(step, 0) for step in tokens):
        found[_SPEED] = sum(tokens.values()) / spent
    if (peak := Costs.of(curves).peak_bytes) is not None:
        found[_MEMORY] = peak / 2**30
    return found


def columns(jobs: Sequence[Mapping[str, float]], finished: Sequence[bool]) -> list[Column]:
    """The table's columns. Only finished jobs compete, and none is marked where all are equal."""
    result = []
    for name in sorted(dict.fromkeys(name for job in jobs for name in job), key=lambda n: (n == _MEMORY, n == _SPEED)):
        values = {number: job[name] for number, job in enumerate(jobs) if name in job}
        rivals = {number: float(f"{value:.4g}") for number, value in values.items() if finished[number]}  # as shown
        choose = min if name == _MEMORY or usual_sign(name) < 0 else max
        best = {number for number, value in rivals.items() if value == choose(rivals.values())}
        result.append(Column(name, values, frozenset(best if len(best) < len(rivals) else ())))
    return result
