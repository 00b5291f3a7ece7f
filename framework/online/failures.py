"""What is common to the failures of judges, servers and agents: how they are retried, and how they are told."""

import traceback
from collections.abc import Callable

from tenacity import wait_exponential

from framework.errors import first_line
from framework.system.redaction import redacted

BACKOFF = wait_exponential(multiplier=0.5, max=30)  # seconds before each retry: 0.5, 1, 2, ...


def described(error: BaseException, scrub: Callable[[str], str] = str) -> str:
    """An exception of the user's code in one line, with where it was raised, less secrets and what `scrub` removes."""
    error = innermost(error)
    places = [f" ({frame.filename}, line {frame.lineno})" for frame in traceback.extract_tb(error.__traceback__)]
    return str(redacted(scrub(first_line(error)))) + "".join(places[-1:])


def innermost(error: BaseException) -> BaseException:
    """The exception itself, or the first inside a task group's."""
    return innermost(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
