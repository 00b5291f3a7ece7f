"""Writes report.html, of a run or of a sweep, from what is in the runs' folders."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import yaml

from framework.config import Config
from framework.report import ownership
from framework.report.html import chart, ranking
from framework.report.html.chart import Point
from framework.report.html.costs import Costs
from framework.report.html.curves import Gallery, read_curves
from framework.report.html.episode import Decode, ShownEpisode
from framework.report.html.samples import sample_groups
from framework.report.leading import MetricNames, set_label
from framework.report.rank_log import read_status
from framework.report.run_folder import RunFolder
from framework.report.sharing import shared_message, shared_settings
from framework.system.disk import replace_text, writing
from framework.system.terminal import printable

_SHOWN_CHARACTERS = 3000


@dataclass(frozen=True)
class SweepEntry:
    """A job of a sweep."""

    label: str
    config: Config | None  # None if it was refused
    failure: str | None


def write_run_report(folder: RunFolder, decode: Decode) -> None:
    """Writes a run's report.html, as far as the run has come. A metric's chart has a line for each set."""
    curves, config = read_curves(folder), folder.config() or {}
    names = MetricNames.of(config)
    sets = list(dict.fromkeys([None, *(names.split(name)[1] for name in curves)]))
    metrics: dict[str, dict[int, Sequence[Point]]] = defaultdict(dict)
    for name, points in sorted(curves.items(), key=lambda item: item[0].startswith("eval/")):
        metric, on = names.split(name)
        metrics[metric][sets.index(on)] = points
    leading, status = names.leading(curves), {"state": "finished"} if folder.finished else read_status(folder.path)
    shown = config and shared_settings(config)
    _write(
        folder.path,
        "run.html.jinja",
        title=folder.path.resolve().name,
        config=shown,
        config_text=yaml.safe_dump(shown, sort_keys=False, allow_unicode=True) if shown else "",
        status=status | {"cause": config and shared_message(status.get("cause") or "", config)},
        labels=[set_label(name) for name in sets],
        last={name: {number: points[-1][1] for number, points in metrics[name].items()} for name in leading},
        gallery=Gallery.of(metrics, leading),
        costs=Costs.of(curves),
        groups=sample_groups(folder.path / "rollouts.jsonl", decode),
    )


def write_sweep_report(folder: Path, name: str, entries: Sequence[SweepEntry]) -> None:
    """Writes a table of a sweep's jobs, and their curves. A metric's chart has a line for each job."""
    rows, figures, leading = [], [], dict[str, None]()
    metrics: dict[str, dict[int, Sequence[Point]]] = defaultdict(dict)
    for number, entry in enumerate(entries):
        run = entry.config and RunFolder(entry.config.run_dir)
        curves, status = (read_curves(run), read_status(run.path)) if run else ({}, {})
        settings = (entry.config or Config()).to_dict()
        names = MetricNames.of(settings)
        for metric, points in curves.items():
            metrics[metric][number] = points
        for wanted in names.leading(curves):
            leading |= dict.fromkeys(sorted((own for own in curves if names.split(own)[0] == wanted), key=len))
        figures.append(ranking.figures(curves, names))
        rows.append(
            {
                "folder": run.path if run else "",
                "state": "failed" if entry.failure else status.get("state", "finished" if curves else "waiting"),
                "failure": entry.failure and shared_message(entry.failure, settings),
                "steps": status.get("step", ""),
            }
        )
    _write(
        folder,
        "sweep.html.jinja",
        title=name,
        rows=rows,
        labels=[entry.label for entry in entries],
        columns=ranking.columns(figures, [row["state"] == "finished" for row in rows]),
        gallery=Gallery.of(metrics, list(leading)),
    )


def episode_page(line: Mapping[str, Any], decode: Decode) -> str:
    """A page that shows one episode's line of rollouts.jsonl, for a tracker."""
    title, episode = f"Step {line['step']}, row {line['row']}", ShownEpisode.of(line, decode)
    return _templates().get_template("episode_page.html.jinja").render(title=title, episode=episode)


def _excerpt(text: str) -> str:
    half, extra = _SHOWN_CHARACTERS // 2, len(text) - _SHOWN_CHARACTERS
    return printable(text if extra <= 0 else f"{text[:half]}\n[{extra:,} more characters]\n{text[-half:]}")


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    pages = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    pages.globals["frame"] = chart
    pages.filters |= {"excerpt": _excerpt, "printable": printable}
    pages.filters["figure"] = lambda value: "" if value is None else chart.short(value, 4)
    pages.filters["duration"] = lambda seconds: timedelta(seconds=round(seconds))
    return pages


def _write(folder: Path, template: str, **values: Any) -> None:
    ownership.refuse_foreign(filter(ownership.is_foreign, [folder / "report.html"]))
    with writing(folder / "report.html"):
        folder.mkdir(parents=True, exist_ok=True)
        replace_text(folder / "report.html", _templates().get_template(template).render(**values))
