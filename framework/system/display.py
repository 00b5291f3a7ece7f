"""What a run shows: one progress bar on a terminal, and a line for each step in a log. Only rank 0 shows anything."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, ProgressColumn, TextColumn, TimeRemainingColumn

from framework.system.terminal import printable

T = TypeVar("T")

_LOG_SECONDS = 30


class Display:
    """A process's notes and progress, on standard error."""

    def __init__(self, shows: bool, copy: Callable[[str], None] | None = None) -> None:
        """It is silent unless `shows`. `copy` gets each note, shown or not."""
        self._copy = copy
        # Paths and names are the user's text, never markup.
        self._console = Console(stderr=True, quiet=not shows, markup=False, highlight=False, emoji=False)

    def note(self, text: str) -> None:
        text = printable(text)
        self._console.print(text, soft_wrap=True)
        if self._copy is not None:
            self._copy(text)

    def table(self, rows: Sequence[Sequence[str]]) -> None:
        """Notes rows of cells, with the first column aligned to the left and the others to the right."""
        rows = [[printable(cell) for cell in row] for row in rows]
        first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = ([name.ljust(first), *map(str.rjust, cells, others)] for name, *cells in rows)
        self.note("\n".join("  ".join(cells).rstrip() for cells in lines))

    def track(self, items: Iterable[T], total: int, what: str) -> Iterator[T]:
        """Yields `items`, and shows how many of `total` are done."""
        what = printable(what)
        if self._console.is_terminal:
            with self._bar(MofNCompleteColumn(), TimeRemainingColumn(), transient=True) as bar:
                yield from bar.track(items, total=total, description=what)
            return
        log = self._occasional_note()
        for done, item in enumerate(items):
            log(f"{what}: {done}/{total}")
            yield item

    @contextmanager
    def rows(self, what: str) -> Iterator[Callable[[float, int], None]]:
        """Progress through rows of unknown number. Gives the function to call with the share done and the rows read."""
        what = printable(what)
        if self._console.quiet or not self._console.is_terminal:
            log = self._occasional_note()
            yield lambda done, rows: log(f"{what}: {done:.0%}, {rows:,} rows")
            return
        # No thread redraws it: a process that forks while another thread holds a lock hands that lock to its children.
        count = TextColumn("{task.fields[rows]:,} rows")
        with self._bar(count, TimeRemainingColumn(), transient=True, auto_refresh=False) as bar:
            task = bar.add_task(what, total=1, rows=0)
            yield lambda done, rows: bar.update(task, completed=done, rows=rows, refresh=True)

    @contextmanager
    def steps(self, total: int, done: int = 0) -> Iterator[Callable[[Mapping[str, float]], None]]:
        """Progress through training. Gives the function to call with each step's metrics."""
        started, terminal = time.monotonic(), self._console.is_terminal
        bar = self._bar(MofNCompleteColumn(), TextColumn("{task.fields[figures]}", markup=False))
        task = bar.add_task("step", total=total, completed=done, figures="")

        def show(metrics: Mapping[str, float]) -> None:
            step = int(metrics["step"])
            left = (time.monotonic() - started) / max(step - done, 1) * (total - step)
            figures = [f"{name} {metrics[name]:.4g}" for name in ("loss", "reward") if name in metrics]
            figures += [f"{metrics['tokens'] / metrics['step_seconds']:,.0f} tokens/s"]
            figures += [f"{timedelta(seconds=round(left))} left"]
            bar.update(task, completed=step, figures="  ".join(figures))
            if not terminal:
                self.note("  ".join([f"step {step}/{total}", *figures]))

        if terminal:
            bar.start()
        try:
            yield show
        finally:
            if terminal:
                bar.stop()

    def _bar(self, *figures: ProgressColumn, transient: bool = False, auto_refresh: bool = True) -> Progress:
        columns = TextColumn("{task.description}", markup=False), BarColumn(20), *figures
        return Progress(*columns, console=self._console, transient=transient, auto_refresh=auto_refresh)

    def _occasional_note(self) -> Callable[[str], None]:
        """A `note` that passes over most of its texts, so that progress does not flood a log."""
        logged = time.monotonic()

        def note(text: str) -> None:
            nonlocal logged
            if time.monotonic() - logged > _LOG_SECONDS:
                self.note(text)
                logged = time.monotonic()

        return note
