"""Tab completion. It is Hydra's, but knows a user's file, and hides what options are built from, as `algo=_loss`."""

import io
import os
import re
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout, suppress

from framework.cli.compose import for_hydra, hydra_errors
from framework.errors import UserError


def asks_for_completions(arguments: Sequence[str]) -> bool:
    return bool({"-sc", "--shell-completion"} & set(arguments)) and any(word.startswith("query=") for word in arguments)


def print_completions(hydra_main: Callable[[], None]) -> None:
    """Prints what may end the shell's line, or nothing if the line has a mistake."""
    *before, last = re.split(r"\s+", os.environ.get("COMP_LINE", ""))
    # Only files and options decide which keys exist, and Hydra cannot read the shell's quotes around other words.
    choices = [word for word in before if re.fullmatch(r"\w+=\w+|[^=]*\.ya?ml", word)]
    with suppress(UserError), hydra_errors():
        os.environ["COMP_LINE"] = " ".join(["framework", *for_hydra(choices), last])
        with redirect_stdout(io.StringIO()) as printed:
            hydra_main()
        print("\n".join(word for word in printed.getvalue().split() if "=_" not in word))
