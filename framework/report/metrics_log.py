"""Takes a step's figures to all who want them: the run's logs, the display and the tracker.

Which of them matter most follows from the names that a run logs, so a plugin's loss is served too.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from framework.config import dotted
from framework.data.dataset import HELD_OUT
from framework.data.picture import reference
from framework.data.rows.shapes import TEMPLATE_COLUMNS
from framework.errors import UserError
from framework.report.intervals import ENDS
from framework.report.model_card import shared_settings
from framework.report.run_folder import EVAL_ROLLOUTS, RunFolder
from framework.report.tracking import Log, RolloutLines, TrackedRun, tracking
from framework.system.terminal import Display

if TYPE_CHECKING:  # task=report imports no torch
    from framework.training.job import Job

_THUMBNAILS = 16  # at most, for a step
_BULKY = ("prompt", "prompt_ids", "completion_ids", "sequences", "prompt_messages", "ids_for", *TEMPLATE_COLUMNS)
_PROMPT_TOKENS = 256
ACCURACIES = ("rewards/accuracies", "accuracy")
_SCORES = ("reward", "pass@1", "pass@k")
_WITH_REWARDS = (*_SCORES, "completions/mean_length", "episodes/calls", "kl", "entropy")
_WITH_A_LOSS = ("loss", *ACCURACIES, "rewards/margins", "margin", "mean_token_accuracy", "teacher_kl", *_SCORES)
_MOST = 6


@dataclass(frozen=True)
class MetricNames:
    """Tells from the names of one run's metrics which of them lead, and on which set each was measured."""

    sets: tuple[str, ...]  # the evaluation sets that have names
    chosen: tuple[str, ...]  # the metrics that the user's settings name
    has_teacher: bool  # then rewards, if there are any, are only watched

    @classmethod
    def of(cls, settings: Mapping[str, Mapping[str, Any]]) -> "MetricNames":
        """From a run's settings, of which a folder may have none."""
        setting = dotted(settings).get
        paths, chosen = setting("data.eval_path"), dict.fromkeys(map(setting, ("run.metric", "checkpoint.best_metric")))
        return cls(
            (*(paths if isinstance(paths, Mapping) else ()), HELD_OUT),
            tuple(name for name in chosen if name and name != "loss"),
            bool(setting("teacher.path")),
        )

    def split(self, name: str) -> tuple[str, str | None]:
        """The metric, and the set that it was measured on: None for training, and "" for the mean, or a lone set."""
        if not name.startswith("eval/"):
            return name, None
        name = name.removeprefix("eval/")
        found = next((own for own in self.sets if name.startswith(f"{own}/")), "")
        return name.removeprefix(f"{found}/") if found else name, found

    def leading(self, logged: Collection[str]) -> list[str]:
        """The few metrics to show first, without `eval/`. The most telling comes first."""
        metrics = {self.split(name)[0] for name in logged}
        only_watched = self.has_teacher or ("loss" in metrics and "reward" not in logged)
        listed = _WITH_REWARDS if "reward" in metrics and not only_watched else _WITH_A_LOSS
        usual = (widest_pass(metrics) if name == "pass@k" else name for name in listed)
        wanted = dict.fromkeys((*(self.split(name)[0] for name in self.chosen), *usual, "grad_norm"))
        return [name for name in wanted if name in metrics][:_MOST]

    def measure(self, logged: Collection[str]) -> str:
        """The metric to compare runs by. A policy gradient's loss says nothing, and DPO's changes scale with beta."""
        metrics = {self.split(name)[0] for name in logged}
        usual = ("reward",) * (not self.has_teacher) + ACCURACIES
        return next(
            (name for name in (*(self.split(own)[0] for own in self.chosen), *usual) if name in metrics), "loss"
        )

    def evaluation_table(self, heading: str, metrics: Mapping[str, float]) -> list[list[str]]:
        """An evaluation's leading figures as cells: a row for each metric, and a column for each set."""
        values = {self.split(name): value for name, value in metrics.items()}
        counts = Counter(name for name, _ in values)  # the mean of one set says nothing more
        values = {(name, own): value for (name, own), value in values.items() if own or counts[name] != 2}
        sets = list(dict.fromkeys(own for _, own in values))

        def cell(name: str, own: str | None) -> str:
            ends = ", ".join(f"{round(values[name + end, own], 3):.3g}" for end in ENDS if (name + end, own) in values)
            return f"{values[name, own]:.4g}" + f" [{ends}]" * bool(ends) if (name, own) in values else ""

        rows = [[f"  {name}", *(cell(name, own) for own in sets)] for name in self.leading(metrics)]
        return [[heading, *(set_label(own, several=len(sets) > 1) for own in sets)], *rows]


def widest_pass(metrics: Collection[str]) -> str:
    """The pass@k with the largest k among these."""
    sizes = [int(k) for name in metrics if name.startswith("pass@") and (k := name.removeprefix("pass@")).isdecimal()]
    return f"pass@{max(sizes, default=1)}"


def set_label(name: str | None, several: bool = False) -> str:
    """What to call the set that `MetricNames.split` gave, if `several` have names or not."""
    labels = {None: "training", HELD_OUT: "held out", "": "mean" if several else "held out"}
    return labels.get(name, str(name))


@dataclass
class MetricsLog:
    """Records each step's metrics, evaluation and rollouts."""

    folder: RunFolder
    display: Display
    show: Callable[[Mapping[str, float]], None]
    track: Log
    names: MetricNames
    as_logged: Callable[[RolloutLines], Iterable[Mapping[str, Any]]] = iter
    _rollouts: RolloutLines = ()

    def rollouts(self, lines: RolloutLines) -> None:
        if self.folder.writes and lines:  # the report shows a step's first group
            group = itertools.takewhile(lambda line: line["row"] == lines[0]["row"], lines)
            shown = list(dict.fromkeys(picture for line in group for picture in line.get("pictures", ())))
            with suppress(UserError):  # a file has changed, which the rank that trains on it will say
                if thumbnails := {reference(picture.key): picture.thumbnail() for picture in shown[:_THUMBNAILS]}:
                    lines = [{**lines[0], "thumbnails": thumbnails}, *lines[1:]]
        self.folder.append("rollouts.jsonl", self.as_logged(lines))
        self._rollouts = list(map(_with_references, lines))

    def eval_rollouts(self, lines: RolloutLines) -> None:
        self.folder.append(EVAL_ROLLOUTS, self.as_logged(lines))

    def step(self, step: int, metrics: Mapping[str, float], evaluated: Mapping[str, float]) -> None:
        """Records a step. Step 0 has only an evaluation, if that."""
        line = {**metrics, **evaluated}
        if evaluated:
            self.folder.append("eval.jsonl", [{"step": step, **evaluated}])
            self.display.table(self.names.evaluation_table(f"after step {step}", evaluated))
        if metrics:
            self.folder.append("metrics.jsonl", [line])
            self.show(line)
            if not math.isfinite(metrics["grad_norm"]):
                self.display.note(f"warning: step {step} was skipped: its loss or gradient is not finite")
        if line:
            self.track(step, line, self._rollouts)
        self._rollouts = ()


@contextmanager
def open_metrics_log(
    job: "Job", folder: RunFolder, display: Display, steps: int, first_step: int
) -> Iterator[MetricsLog]:
    """Starts the tracker and the progress display, and gives the log that feeds them."""
    config, start = job.config, None
    if folder.writes and config.logger.name != "none":
        settings, decode = shared_settings(config.to_dict()), job.vocabulary.tokenizer.decode
        run = TrackedRun(folder.path, folder.identifier(), config.run.sweep, settings, first_step, decode)
        start = partial(job.plugin("logger", "loggers", 1), run)
    with tracking(start, display.note) as track, display.steps(steps, max(first_step - 1, 0)) as show:
        names = MetricNames.of(config.to_dict())
        yield MetricsLog(folder, display, show, track, names, partial(as_logged, job))


def _with_references(line: Mapping[str, Any]) -> Mapping[str, Any]:
    """The line with its pictures named as its messages name them."""
    return {**line, "pictures": [reference(own.key) for own in line["pictures"]]} if "pictures" in line else line


def as_logged(job: "Job", lines: Iterable[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
    """The lines as they are; or, if compact, with no token ids and with only the end of the prompt, as text."""
    for line in map(_with_references, lines):
        if job.config.run.rollouts == "full":
            yield line
            continue
        short = {name: value for name, value in line.items() if name not in _BULKY}
        if "messages" in line:
            short["messages"] = line["messages"][line["prompt_messages"] :]
        yield short | {"prompt_end": job.vocabulary.tokenizer.decode(line["prompt_ids"][-_PROMPT_TOKENS:])}
