"""The ways in which a run ends early."""

import signal


class UserError(Exception):
    """Ends the run with exit code 2 and this message alone. Say what was found, where, and what to do."""


class RankError(Exception):
    """A rank ended for a reason other than a user's mistake. The message holds that rank's traceback."""


class Stopped(BaseException):
    """A signal ended the run. Like KeyboardInterrupt it is no error, and passes every `except Exception`."""

    def __init__(self, number: int, detail: str = "") -> None:
        super().__init__(number, detail)
        self.signal, self.detail = signal.Signals(number), detail

    def __str__(self) -> str:
        return f"stopped by {self.signal.name}{self.detail}"


def first_line(error: BaseException) -> str:
    """A library's exception, short enough to quote inside one of our messages."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
