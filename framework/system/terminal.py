"""Printing to the terminal, with users' text made safe to show, and going on when the terminal is gone."""

import errno
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO


def printable(text: str) -> str:
    """The text with its control characters spelt out, so that a terminal shows them and does not obey them."""
    unsafe = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(unsafe, lambda found: ascii(found[0])[1:-1], text)


def say(text: str) -> None:
    """Prints a message for the user, on stderr."""
    print(printable(text), file=sys.stderr, flush=True)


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
