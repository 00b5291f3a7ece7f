"""Notes and progress bars, with users' text made safe to show, and going on when the terminal is gone."""

import errno
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout, suppress
from datetime import timedelta
from typing import Any, TextIO, TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, ProgressColumn, TextColumn, TimeRemainingColumn

T = TypeVar("T")

_LOG_SECONDS = 30
_copies: list[Callable[[str], None]] = []


def printable(text: str) -> str:
    """The text with its control characters spelt out, so that a terminal shows them and does not obey them."""
    unsafe = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(unsafe, lambda found: ascii(found[0])[1:-1], text)


def say(text: str) -> None:
    """Prints a message for the user, on stderr."""
    print(printable(text), file=sys.stderr, flush=True)
    for copy in _copies:
        copy(printable(text))


@contextmanager
def copying(copy: Callable[[str], None]) -> Iterator[None]:
    """Inside, `copy` also gets whatever any thread says. Plugins say things too, and are handed no log."""
    _copies.append(copy)
    try:
        yield
    finally:
        _copies.remove(copy)


@contextmanager
def outliving_the_terminal() -> Iterator[None]:
    """Inside, printing to a terminal or pipe that has closed is no error, so that a run can still save.

    Nor is a character that its encoding lacks, which is spelt out.
    """
    out: Any = sys.stdout and _Expendable(sys.stdout)  # None in a process that has none
    err: Any = sys.stderr and _Expendable(sys.stderr)
    with redirect_stdout(out), redirect_stderr(err):
        try:
            yield
        finally:
            with suppress(AttributeError, OSError, ValueError):
                out.flush()  # or Python would, as it exits, and change the exit code


class _Expendable:
    """A standard stream that goes to /dev/null once its reader is gone."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        encoding = getattr(self._stream, "encoding", None) or "utf-8"  # a stream in memory has none
        return self._attempt(self._stream.write, text.encode(encoding, "backslashreplace").decode(encoding))

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, action: Callable[..., Any], *arguments: str) -> Any:
        try:
            return action(*arguments)
        except OSError as error:
            if error.errno not in (errno.EIO, errno.EPIPE):
                raise
        nowhere = os.open(os.devnull, os.O_WRONLY)
        os.dup2(nowhere, self._stream.fileno())
        os.close(nowhere)
        return action(*arguments)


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
        with self._progress(what) as show:
            for done, item in enumerate(items):
                show(done / max(total, 1), f"{done}/{total}")
                yield item

    @contextmanager
    def rows(self, what: str) -> Iterator[Callable[[float, int], None]]:
        """Progress through rows of unknown number. Gives the function to call with the share done and the rows read."""
        with self._progress(what) as show:
            yield lambda done, rows: show(done, f"{done:.0%}, {rows:,} rows")

    @contextmanager
    def steps(self, total: int, done: int = 0) -> Iterator[Callable[[Mapping[str, float]], None]]:
        """Progress through training. Gives the function to call with each step's metrics."""
        started, terminal = 0.0, self._console.is_terminal
        bar = self._bar(MofNCompleteColumn(), TextColumn("{task.fields[figures]}", markup=False))
        task = bar.add_task("step", total=total, completed=done, figures="")

        def show(metrics: Mapping[str, float]) -> None:
            nonlocal started
            # From the start of the first step, so that an evaluation before it does not count as a step's time.
            step, started = int(metrics["step"]), started or time.monotonic() - metrics["step_seconds"]
            left = (time.monotonic() - started) / max(step - done, 1) * (total - step)
            figures = [f"{name} {metrics[name]:.4g}" for name in ("loss", "reward") if name in metrics]
            figures += [f"{metrics['tokens'] / metrics['step_seconds']:,.0f} tokens/s"]
            figures += [f"{timedelta(seconds=round(left))} left"]
            bar.update(task, completed=step, figures="  ".join(figures))
            if not terminal:
                self.note("  ".join([f"step {step}/{total}", *figures]))

        with bar if terminal else nullcontext():
            yield show

    @contextmanager
    def _progress(self, what: str) -> Iterator[Callable[[float, str], None]]:
        """A bar, or in a log a line now and then. Gives the function to call with the share done, and figures."""
        logged = time.monotonic()

        def log(_done: float, figures: str) -> None:
            nonlocal logged
            if time.monotonic() - logged > _LOG_SECONDS:
                self.note(f"{what}: {figures}")
                logged = time.monotonic()

        if self._console.quiet or not self._console.is_terminal:
            yield log
            return
        # No thread redraws it: a process that forks while another thread holds a lock hands that lock to its children.
        columns = TextColumn("{task.fields[figures]}"), TimeRemainingColumn()
        with self._bar(*columns, transient=True, auto_refresh=False) as bar:
            task = bar.add_task(printable(what), total=1, figures="")
            yield lambda done, figures: bar.update(task, completed=done, figures=figures, refresh=True)

    def _bar(self, *figures: ProgressColumn, **options: Any) -> Progress:
        name = TextColumn("{task.description}", markup=False)
        return Progress(name, BarColumn(20), *figures, console=self._console, **options)
