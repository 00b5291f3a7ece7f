"""The `train`, `optim`, `schedule`, `callbacks` and `eval` groups."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Le

from framework.bounds import BelowOne, Count, Factor, NewTokens, NonNegative, PositiveInt, Samples, Share, Tokens
from framework.config.roles import Role
from framework.config.section import Choice
from framework.errors import UserError


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """The length of the run, and the size of its steps."""

    steps: Count | None = None
    epochs: Annotated[float, Gt(0), Le(10**9)] = 1
    seed: Annotated[int, Ge(0), Le(2**64 - 1)] = 0
    batch_size: Count = 8
    micro_tokens: Annotated[Tokens | None, Role.LAYOUT] = None


@dataclass(frozen=True, kw_only=True)
class ParameterGroup:
    """The parameters whose names match a pattern, and what they have in place of the optimizer's own settings."""

    pattern: str
    lr: Factor | None = None
    weight_decay: Factor | None = None


@dataclass(frozen=True, kw_only=True)
class OptimConfig(Choice):
    """The optimizer. Its plugin gets those of these fields that it has a parameter for, and all other keys."""

    name: str = "adamw"
    groups: list[ParameterGroup] = field(default_factory=list)
    lr: Factor = 1e-6
    weight_decay: Factor = 0.0
    max_grad_norm: NonNegative = 1.0
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999)
    eps: Annotated[Factor, Gt(0)] = 1e-8
    momentum: BelowOne = 0.0


@dataclass(frozen=True, kw_only=True)
class ScheduleConfig:
    """The learning rate's warm-up and decay."""

    name: Literal["cosine", "linear", "constant"] = "cosine"
    warmup: NonNegative = 0
    min_lr_ratio: BelowOne = 0.0

    def __post_init__(self) -> None:
        if self.warmup > 1 and self.warmup != int(self.warmup):
            raise UserError(f"schedule.warmup={self.warmup} is neither a share below 1 nor a whole number of steps")


@dataclass(frozen=True, kw_only=True)
class CallbacksConfig:
    """The callbacks of a run, and each one's options under its name."""

    names: list[str] = field(default_factory=list)
    params: dict[str, dict[str, Any]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class EvalConfig:
    """When evaluation runs, and how it samples."""

    every: PositiveInt | None = None
    at_start: bool = True
    batch_size: Count | None = None
    num_generations: Samples | None = None
    max_new_tokens: NewTokens | None = None
    temperature: Factor | None = None
    top_p: Share | None = None
    pass_reward: float = 1.0
    pass_function: str | list[str] | None = None
