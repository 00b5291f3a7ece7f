"""Other libraries: keeping them quiet, and telling a user how to install an optional one.

They may not talk over the progress display, but for the warnings that a user needs. LONGREIN_VERBOSE=1 lets them say
everything.
"""

import functools
import importlib.util
import io
import logging
import os
import re
import shlex
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from importlib.metadata import requires
from typing import Any

from framework.errors import UserError
from framework.system.process import RankEnv, number

_LIBRARIES = ("accelerate", "bitsandbytes", "datasets", "deepspeed", "huggingface_hub", "peft", "torch", "transformers")
# A warning is needed if it tells of a slower path, of scarce memory, or of weights that are not those in the files.
_NEEDED = re.compile(
    r"fall(s|ing)? ?back|slower|slow path|fast path|memory pressure|out of memory|missing adapter keys"
    r"|LOAD REPORT(?s:.*)(MISMATCH|CONVERSION)",  # transformers' error then refers to this report
    re.IGNORECASE,
)
# Levels of torch's C++ log. They are given as numbers, so that one inherited from a launcher differs from a user's.
_CPP_WARNING, _CPP_ERROR = "1", "2"


def quiet_libraries() -> None:
    """Lowers the libraries' logging. Call it before importing them, and again in each rank."""
    if os.environ.get("LONGREIN_VERBOSE"):
        return
    for name in ("TRANSFORMERS_VERBOSITY", "DATASETS_VERBOSITY", "HF_HUB_VERBOSITY"):
        os.environ.setdefault(name, "error")
    if os.environ["TRANSFORMERS_VERBOSITY"] == "error":
        logging.getLogger("transformers").setLevel(logging.ERROR)  # it may have been imported already
    if os.environ.get("TORCH_CPP_LOG_LEVEL", _CPP_ERROR) == _CPP_ERROR:
        # Only there does gloo warn that a host's name does not resolve, and that it cannot be reached from other nodes.
        rank = RankEnv.find()
        warns = rank is not None and rank.local_rank == 0 and number("GROUP_WORLD_SIZE", 1, default=rank.nodes) > 1
        os.environ["TORCH_CPP_LOG_LEVEL"] = _CPP_WARNING if warns else _CPP_ERROR
    warnings.filterwarnings("ignore", module=rf"({'|'.join(_LIBRARIES)}|trl)(\.|$)")
    # DeepSpeed sets its logger's level as it is imported, and logs at once; a filter outlasts that.
    for name in ("DeepSpeed", "torch.distributed.elastic.multiprocessing.api", "torch.multiprocessing.spawn"):
        logging.getLogger(name).addFilter(_is_critical)


def show_needed_warnings() -> None:
    """Lets through, once each, the libraries' warnings that a user needs. Call it on one rank, after importing them."""
    if os.environ.get("LONGREIN_VERBOSE"):
        return
    warnings.filterwarnings("once", message=rf"(?s:.*)({_NEEDED.pattern})")
    deepspeed = logging.getLogger("DeepSpeed")
    deepspeed.removeFilter(_is_critical)
    deepspeed.addFilter(_needed_or(logging.CRITICAL))
    transformers = logging.getLogger("transformers")
    if transformers.level == logging.ERROR:  # any other is the user's choice
        transformers.setLevel(logging.WARNING)
        for handler in transformers.handlers:
            handler.addFilter(_needed_or(logging.ERROR))


def quiet_weight_bars() -> None:
    """Hides the bar for loading weights, which every rank would draw.

    Call it after the download, whose bar is wanted.
    """
    if not os.environ.get("LONGREIN_VERBOSE"):
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()


def quiet_prints() -> AbstractContextManager[Any]:
    """A context that discards what a library prints instead of logging."""
    return nullcontext() if os.environ.get("LONGREIN_VERBOSE") else redirect_stdout(io.StringIO())


def _is_critical(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.CRITICAL


@functools.cache  # a later job in this process must not add a second filter
def _needed_or(level: int) -> Callable[[logging.LogRecord], bool]:
    """A filter that passes all records from `level` up, and below that the first of each needed warning."""
    shown: set[str] = set()

    def passes(record: logging.LogRecord) -> bool:
        text = str(record.msg)  # without its arguments, which may count something
        if needed := record.levelno >= logging.WARNING and text not in shown and bool(_NEEDED.search(text)):
            shown.add(text)
        return needed or record.levelno >= level

    return passes


def install_command(extra: str) -> str:
    """The pip command for an extra. It names the packages, so it works however Longrein was installed."""
    lines = (line.partition(";") for line in requires("longrein") or ())
    packages = [package.strip() for package, _, marker in lines if marker.strip() == f'extra == "{extra}"']
    builds_on_torch = any(re.match(r"(flash-attn|mamba-ssm)[<>=]", package) for package in packages)
    return shlex.join(["pip", "install", *["--no-build-isolation"] * builds_on_torch, *packages])


def require(module: str, extra: str, setting: str) -> None:
    """Raises UserError, with the command that installs `extra`, if `module` is missing."""
    if importlib.util.find_spec(module) is None:
        raise UserError(f"{setting} needs {module}; run `{install_command(extra)}`")
