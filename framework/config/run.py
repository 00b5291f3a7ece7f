"""The `task`, `run`, `checkpoint` and `launcher` groups."""

import errno
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from annotated_types import Le
from pydantic import AfterValidator

from framework.config.section import Role
from framework.errors import UserError
from framework.system.bounds import (
    MAX_NODE_RANKS,
    MAX_SECONDS,
    NonNegative,
    NonNegativeInt,
    Positive,
    PositiveInt,
    Ranks,
    Tokens,
)

_NodeRanks = Annotated[PositiveInt, Le(MAX_NODE_RANKS)]
# `eval_loss`, as transformers and TRL spell it, is `eval/loss`.
MetricName = Annotated[str, AfterValidator(lambda name: re.sub(r"^eval_", "eval/", name))]
# The words that tell which way a metric is better. Of several in a name, the last counts.
_SIGNS = {
    **dict.fromkeys(("loss", "kl", "nll", "perplexity", "error", "errors", "seconds", "time", "memory"), -1),
    **dict.fromkeys(("reward", "rewards", "accuracy", "accuracies", "margin", "margins", "pass", "solved"), 1),
    **dict.fromkeys(("score", "match", "f1"), 1),
    **dict.fromkeys(("std", "rejected", "length"), 0),
}


@dataclass(frozen=True, kw_only=True)
class TaskConfig:
    """What the command does."""

    name: Literal["train", "inspect", "prepare", "verify", "eval", "export", "plan", "generate", "cache", "report"] = (
        "train"
    )
    # task=export
    checkpoint: str | None = None
    output: str | None = None  # task=report's too
    # task=report
    runs: str | list[str] | None = None
    # task=plan
    gpus: Ranks | None = None
    gpus_per_node: _NodeRanks = 8
    gpu_memory_gib: Annotated[Positive, Le(10**6)] = 80
    network_gbps: Annotated[Positive, Le(10**6)] = 3200
    tokens: Tokens | None = None
    # task=generate
    keep: Literal["best", "pairs"] | None = None
    min_reward: float | None = None
    # task=cache
    prune_days: NonNegative | None = None

    def __post_init__(self) -> None:
        _check_path("task.checkpoint", self.checkpoint)
        _check_path("task.output", self.output)
        if self.min_reward is not None and self.keep is None:
            raise UserError("task.min_reward chooses the rows that task.keep writes; set task.keep=best or pairs")

    @property
    def trains(self) -> bool:
        """Whether the task, if it loads a policy, computes gradients for it."""
        return self.name not in ("eval", "generate")


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """The run's folder, and the limits that end a run that is stuck."""

    dir: str | None = None
    resume_from: Annotated[str | None, Role.LAYOUT] = None
    inherit: bool = True
    allow_edits: bool = False
    demo: bool = False
    metric: MetricName = "loss"
    sweep: str | None = None
    notes: str | None = None
    tags: list[str] = field(default_factory=list)
    timeout_seconds: Annotated[PositiveInt, Le(MAX_SECONDS)] = 1800
    max_skipped_steps: PositiveInt = 5
    rollouts: Literal["full", "compact"] = "full"
    profile: list[PositiveInt] = field(default_factory=list)

    def __post_init__(self) -> None:
        _check_path("run.dir", self.dir)
        _check_path("run.resume_from", self.resume_from)


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    """When checkpoints and models are saved, and how many are kept."""

    every: NonNegativeInt | None = None
    every_minutes: Positive | None = 30
    at_end: bool = True
    keep: PositiveInt = 2
    export_every: NonNegativeInt | None = None
    best_metric: MetricName | None = None
    best_mode: Literal["auto", "min", "max"] = "auto"


def usual_sign(metric: str) -> int:
    """1 if the metric's name says that higher is better, -1 if it says lower, and 0 if it does not say."""
    if re.search(r"(^|/)rewards/.+/mean$", metric):  # a reward function may have any name
        return 1
    return next((_SIGNS[word] for word in reversed(re.split("[^a-z0-9]", metric.lower())) if word in _SIGNS), 0)


def better_sign(metric: str, mode: str) -> int:
    """1 if higher values of the metric are better, and -1 if lower ones are."""
    return {"min": -1, "max": 1}.get(mode) or usual_sign(metric) or 1


@dataclass(frozen=True, kw_only=True)
class LauncherConfig:
    """How ranks are started."""

    name: str = "torchrun"
    nproc: Annotated[_NodeRanks | None, Role.LAYOUT] = None
    nodes: Annotated[PositiveInt, Le(2**16), Role.LAYOUT] = 1
    address: str | None = None
    max_requeues: NonNegativeInt = 10
    # launcher=slurm
    partition: str | None = None
    account: str | None = None
    time: PositiveInt | str = 240
    memory: str | None = None
    gpus_per_node: Annotated[NonNegativeInt, Le(MAX_NODE_RANKS)] | None = None
    cpus_per_rank: PositiveInt | None = None
    signal_seconds: PositiveInt = 300
    max_parallel: PositiveInt = 256
    setup: list[str] = field(default_factory=list)
    sbatch: dict[str, int | str | bool] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not re.fullmatch(r"(\d{1,9}-)?\d{1,9}(:\d{1,9}){0,2}", str(self.time)) or not self.minutes:
            raise UserError(f"launcher.time={self.time} is not a time limit; give minutes, or [days-]hours:mm:ss")

    @property
    def minutes(self) -> int:
        """`time` in minutes, as sbatch reads it: without days, one or two numbers are minutes and seconds."""
        days, dash, clock = str(self.time).rpartition("-")
        numbers = [int(text) for text in clock.split(":")]
        units = (3600, 60, 1) if dash or len(numbers) == 3 else (60, 1)
        return 1440 * int(days or 0) + math.ceil(sum(n * unit for n, unit in zip(numbers, units, strict=False)) / 60)


def _check_path(key: str, text: str | None) -> None:
    """Raises UserError for text that cannot be a path at all. One that does not exist, or not yet, passes."""
    if text is None:
        return
    try:
        Path(text).expanduser().stat()
    except (OSError, RuntimeError, ValueError) as error:
        if not isinstance(error, OSError) or error.errno in (errno.ENAMETOOLONG, errno.ELOOP):
            reason = getattr(error, "strerror", error)
            raise UserError(f"{key}={text[:200]!r} cannot be a path ({reason}); give another") from None
