"""What a tracker may read of a run, beyond what `framework.report.tracking` hands it."""

from typing import Any

from framework.report.html.pages import episode_page
from framework.report.run_folder import RunFolder
from framework.report.tracking import TrackedRun

__all__ = ["earlier_metrics", "episode_page"]


def earlier_metrics(run: TrackedRun) -> dict[int, dict[str, Any]]:
    """The metrics of each step that a resumed run has kept, in order."""
    lines = (line for name in ("eval.jsonl", "metrics.jsonl") for line in RunFolder(run.folder).read(name))
    return dict(sorted({line["step"]: line for line in lines if line["step"] < run.first_step}.items()))
