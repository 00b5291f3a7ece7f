"""Takes a step's figures to all who want them: the run's logs, the display and the tracker."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from framework.report.leading import MetricNames
from framework.report.model_card import shared_settings
from framework.report.run_folder import EVAL_ROLLOUTS, RunFolder
from framework.report.tracking import Log, RolloutLines, TrackedRun, tracking
from framework.system.terminal import Display
from framework.training.job import Job

_BULKY = ("prompt_ids", "completion_ids", "sequences", "prompt_messages", "tools")
_PROMPT_TOKENS = 256


def as_logged(job: Job, lines: Iterable[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
    """The lines as they are; or, if compact, with no token ids and with only the end of the prompt, as text."""
    for line in lines:
        if job.config.run.rollouts == "full":
            yield line
            continue
        short = {name: value for name, value in line.items() if name not in _BULKY}
        if "messages" in line:
            short["messages"] = line["messages"][line["prompt_messages"] :]
        yield short | {"prompt_end": job.vocabulary.tokenizer.decode(line["prompt_ids"][-_PROMPT_TOKENS:])}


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
        self.folder.append("rollouts.jsonl", self.as_logged(lines))
        self._rollouts = lines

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
    job: Job, folder: RunFolder, display: Display, steps: int, first_step: int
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
