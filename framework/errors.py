"""The ways in which a run ends early."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

__all__ = ["RankError", "Stopped", "UserError", "first_line"]

_E = TypeVar("_E", bound=Exception)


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


def agreed(error: _E) -> _E:
    """Marks an error that every rank raises at the same point, with the weights of a whole step.

    The ranks can then still work together, so a training run saves that step before it ends. One rank's own error
    ends the run at once, since the others may be waiting in a collective.
    """
    vars(error)["agreed"] = True
    return error


def is_agreed(error: BaseException) -> bool:
    """Whether `agreed` has marked the error."""
    return "agreed" in vars(error)


def first_line(error: BaseException) -> str:
    """A library's exception, short enough to quote inside one of our messages."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


@contextmanager
def users_code(failure: str, remedy: str | None = None) -> Iterator[None]:
    """Turns what a user's code raises inside into a UserError, whose message begins with `failure`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        cause = first_line(error)
        raise UserError(f"{failure} ({cause}); {remedy}" if remedy else f"{failure}: {cause}") from error
