"""Finds the libraries of fused kernels for recurrences."""

import functools
import importlib
from types import ModuleType

from framework.errors import first_line
from framework.system.extras import install_command


@functools.cache
def load(module: str) -> ModuleType | Exception:
    """The module, or what importing it raised."""
    try:
        return importlib.import_module(module)
    except Exception as error:  # it starts Triton, which has errors of its own
        return error


def slow_without(what: str, library: str, error: Exception, extra: str) -> str:
    return (
        f"{what} runs in plain torch, which is exact but slow, since {library} does not import "
        f"({first_line(error)}); run `{install_command(extra)}`"
    )
