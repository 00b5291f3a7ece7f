"""`task=report`: writes one page that compares the runs in any folders. It only reads them, and imports no torch."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path

from framework.checkpoint.folders import head
from framework.config import Config
from framework.errors import UserError
from framework.report.html.pages import Run, comparison_page, run_page
from framework.system.disk import replace_text
from framework.system.model_files import expanded
from framework.system.terminal import say

_MARK = b'<meta name="generator" content="task=report">'  # of page.html.jinja


def run(config: Config) -> None:
    given, output = config.task.runs or "runs", Path(expanded(config.task.output or "report.html"))
    patterns, folders = [given] if isinstance(given, str) else given, dict[Path, Path]()
    for pattern in map(expanded, patterns):
        matches = [pattern] if os.path.lexists(pattern) else sorted(glob.glob(pattern))  # noqa: PTH207 (may be absolute)
        if not (found := [folder for match in matches for folder in _runs_in(match)]):
            raise UserError(f"task.runs: there is no run in {pattern}; name runs' folders, or folders that hold some")
        folders |= {folder.resolve(): folder for folder in found}
    runs = list(map(Run.read, folders.values()))
    page = comparison_page(", ".join(patterns), runs, True) if len(runs) > 1 else run_page(runs[0], None, True)
    try:
        if os.path.lexists(output) and not (output.is_file() and _MARK in head(output)):
            raise UserError(f"{output} was not written by task=report; name another file as task.output")
        output.parent.mkdir(parents=True, exist_ok=True)
        replace_text(output, page)
    except OSError as error:
        raise UserError(f"{output} cannot be written ({error.strerror}); name another file as task.output") from error
    say(f"wrote {output}, of {len(runs)} run{'s' * (len(runs) > 1)}")


def _runs_in(top: str) -> Iterator[Path]:
    """The folder if it is a run's, and otherwise the runs beneath it."""
    for folder, inner, files in os.walk(top):
        inner[:] = sorted(name for name in inner if not name.startswith("."))
        if "metrics.jsonl" in files or {"status.json", "config.yaml"} <= set(files):
            inner.clear()
            yield Path(folder)
