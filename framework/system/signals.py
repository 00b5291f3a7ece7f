"""Stopping on a signal, at a point that all ranks agree on.

Inside `listening`, a signal only leaves a mark. Work that takes long, such as decoding, may look at `requested` and
return early with anything at all, provided that `stop_if_signalled` is called before its results are used.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NoReturn

SIGNALS = (signal.SIGTERM, signal.SIGUSR2, signal.SIGINT, signal.SIGHUP)
# One Ctrl-C can arrive twice: from the terminal, and passed on by the launcher.
_ECHO_SECONDS = 1.0


class Listener:
    """A signal handler that remembers the first signal. A second Ctrl-C stops at once."""

    def __init__(self, pass_on: Callable[[int], None] | None = None) -> None:
        self.signal: int | None = None
        self._pass_on, self._heard = pass_on, 0.0

    def __call__(self, number: int, _frame: Any) -> None:
        if self._pass_on is not None:
            self._pass_on(number)
        if self.signal is None:
            self.signal, self._heard = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._heard > _ECHO_SECONDS:
            raise KeyboardInterrupt


@contextmanager
def listening(pass_on: Callable[[int], None] | None = None) -> Iterator[Listener]:
    """Inside, the signals that stop a run are remembered, and given to `pass_on`."""
    listener = Listener(pass_on)
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    with handled([number for number in SIGNALS if number != signal.SIGHUP or not under_nohup], listener):
        yield listener


@contextmanager
def postponed() -> Iterator[None]:
    """Inside, `requested` tells of no signal, so that work which a checkpoint needs goes on to its end."""
    listener = signal.getsignal(signal.SIGUSR2)
    heard = [number for number in SIGNALS if signal.getsignal(number) is listener]
    with handled(heard, listener.__call__) if isinstance(listener, Listener) else nullcontext():
        yield


@contextmanager
def handled(numbers: Iterable[int], handler: Any) -> Iterator[None]:
    """Inside, these signals have this handler.

    Python allows that only on the main thread; elsewhere it does nothing.
    """
    main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in numbers if main}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)


def requested() -> int | None:
    """The signal that this process has had, if any. Cheap enough to call for every token."""
    handler = signal.getsignal(signal.SIGUSR2)
    return handler.signal if isinstance(handler, Listener) else None


def exit_now(code: int) -> NoReturn:
    """Ends the process at once. An orderly exit could wait for a collective that the other ranks will never join."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(code)
