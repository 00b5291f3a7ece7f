"""Writes report.html, of a run or of a sweep, from what is in the runs' folders."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import jinja2

from framework.config import Config
from framework.report import ownership
from framework.report.html import chart
from framework.report.html.chart import Chart, Point
from framework.report.html.episode import Decode, ShownEpisode, is_episode
from framework.report.rank_log import read_status
from framework.report.run_folder import RunFolder
from framework.system.disk import replace_text, writing
from framework.system.redaction import redacted
from framework.system.terminal import printable

_LEADING = ("loss", "reward", "rewards/accuracies", "rewards/margins", "eval/loss", "eval/reward", "kl", "grad_norm")
_TRAILING = ("lr", "step_seconds", "tokens", "trained_tokens", "peak_memory_bytes", "skipped_steps", "time/")
_SHOWN_STEPS, _SHOWN_SAMPLES, _SHOWN_CHARACTERS = 4, 6, 3000

T = TypeVar("T")
Curves = Mapping[str, Sequence[Point]]


@dataclass(frozen=True)
class SweepEntry:
    """A job of a sweep."""

    label: str
    config: Config | None  # None if it was refused
    failure: str | None


def write_run_report(folder: RunFolder, decode: Decode) -> None:
    """Writes a run's curves, sample rollouts and config to its report.html."""
    curves, config = _curves(folder), folder.config() or {}
    steps = curves.get("step_seconds", ())
    _write(
        folder.path,
        "run.html.jinja",
        title=folder.path.resolve().name,
        config=config,
        config_text=folder.config_file.read_text("utf-8", "replace") if config else "",
        steps=len(steps),
        seconds=round(sum(seconds for _, seconds in steps)),
        last={name: curves[name][-1][1] for name in _LEADING if name in curves},
        charts=_charts([curves]),
        groups=_sample_groups(folder, decode),
    )


def write_sweep_report(folder: Path, name: str, entries: Sequence[SweepEntry]) -> None:
    """Writes a table of a sweep's jobs, and their curves together."""
    rows, all_curves = [], []
    for entry in entries:
        run = entry.config and RunFolder(entry.config.run_dir)
        curves = _curves(run) if run else {}
        status = read_status(run.path) if run else {}
        all_curves.append(curves)
        rows.append(
            {
                "label": redacted(entry.label),
                "folder": run.path if run else "",
                "state": "failed" if entry.failure else status.get("state", "finished" if curves else "waiting"),
                "failure": entry.failure,
                "steps": status.get("step", ""),
                "last": {metric: points[-1][1] for metric, points in curves.items()},
            }
        )
    chosen = [entry.config.run.metric for entry in entries if entry.config]
    columns = [metric for metric in dict.fromkeys((*chosen, *_LEADING)) if any(metric in c for c in all_curves)]
    _write(folder, "sweep.html.jinja", title=name, rows=rows, columns=columns, charts=_charts(all_curves))


def episode_page(line: Mapping[str, Any], decode: Decode) -> str:
    """A page that shows one episode's line of rollouts.jsonl, for a tracker."""
    title, episode = f"Step {line['step']}, row {line['row']}", ShownEpisode.of(line, decode)
    return _templates().get_template("episode_page.html.jinja").render(title=title, episode=episode)


def _curves(folder: RunFolder) -> Curves:
    points: dict[str, dict[float, float]] = defaultdict(dict)
    # A line that names a model is from task=eval, and says nothing of this run's steps.
    evaluations = (line for line in folder.read("eval.jsonl") if "model" not in line)
    for lines in (evaluations, folder.read("metrics.jsonl")):
        for line in lines:
            for name, value in line.items():
                if name != "step" and isinstance(value, int | float) and math.isfinite(value):
                    points[name][line["step"]] = value
    return {name: sorted(values.items()) for name, values in points.items()}


def _charts(runs: Sequence[Curves]) -> list[Chart]:
    def place(name: str) -> tuple[int, bool, str]:
        return _LEADING.index(name) if name in _LEADING else len(_LEADING), name.startswith(_TRAILING), name

    names = sorted({name for curves in runs for name in curves}, key=place)
    return [Chart.of(name, {n: curves[name] for n, curves in enumerate(runs) if name in curves}) for name in names]


def _sample_groups(folder: RunFolder, decode: Decode) -> list[dict[str, Any]]:
    """The first prompt of a few steps from the start to the end, with samples from its best to its worst."""
    groups: dict[int, list[Mapping[str, Any]]] = {}
    for line in folder.read("rollouts.jsonl", _spread(folder.steps_in("rollouts.jsonl"), _SHOWN_STEPS)):
        group = groups.setdefault(line["step"], [])
        if not group or all(group[0].get(key) == line.get(key) for key in ("row", "source")):
            group.append(line)
    for group in groups.values():
        group.sort(key=lambda line: math.inf if line["reward"] is None else -line["reward"])
    return [_shown_group(_spread(lines, _SHOWN_SAMPLES), decode) for lines in groups.values()]


def _shown_group(lines: Sequence[Mapping[str, Any]], decode: Decode) -> dict[str, Any]:
    """A row's samples under its prompt. A compact line has only the prompt's end; an episode's tokens hold it."""
    first = lines[0]
    prompt = decode(first["prompt_ids"]) if "prompt_ids" in first and not is_episode(first) else first.get("prompt_end")
    samples = [(line, ShownEpisode.of(line, decode) if is_episode(line) else None) for line in lines]
    return {"first": first, "prompt": prompt, "samples": samples}


def _spread(items: Sequence[T], count: int) -> list[T]:
    """At most `count` evenly spaced items, with the first and the last."""
    picks = {round(index * (len(items) - 1) / (count - 1)) for index in range(count)}
    return [item for index, item in enumerate(items) if index in picks]


def _excerpt(text: str) -> str:
    half, extra = _SHOWN_CHARACTERS // 2, len(text) - _SHOWN_CHARACTERS
    return printable(text if extra <= 0 else f"{text[:half]}\n[{extra:,} more characters]\n{text[-half:]}")


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    pages = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    pages.filters |= {"excerpt": _excerpt, "printable": printable}
    pages.filters["figure"] = lambda value: "" if value is None else chart.short(value, 4)
    return pages


def _write(folder: Path, template: str, **values: Any) -> None:
    ownership.refuse_foreign(filter(ownership.is_foreign, [folder / "report.html"]))
    with writing(folder / "report.html"):
        folder.mkdir(parents=True, exist_ok=True)
        replace_text(folder / "report.html", _templates().get_template(template).render(frame=chart, **values))
