"""The `task`, `run` and `launcher` groups."""

from dataclasses import dataclass
from typing import Literal

from framework.bounds import PositiveInt


@dataclass(frozen=True, kw_only=True)
class TaskConfig:
    name: Literal["train", "inspect", "prepare", "verify", "eval", "export"] = "train"


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    dir: str | None = None
    timeout_seconds: PositiveInt = 1800


@dataclass(frozen=True, kw_only=True)
class LauncherConfig:
    name: str = "torchrun"
    nproc: PositiveInt | None = None
    nodes: PositiveInt = 1
