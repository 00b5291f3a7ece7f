"""The error that stands for a user's mistake."""


class UserError(Exception):
    """Ends the run with exit code 2 and this message alone. Say what was found, where, and what to do."""


class RankError(Exception):
    """A rank ended for a reason other than a user's mistake. The message holds that rank's traceback."""


def first_line(error: BaseException) -> str:
    """A library's exception, short enough to quote inside one of our messages."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
