"""The `generation` and `reward` groups."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Le
from pydantic import BeforeValidator

from framework.bounds import MAX_COUNT, Factor, NewTokens, Seconds, Share
from framework.config.roles import Role
from framework.config.section import Choice
from framework.errors import UserError


def _stop_texts(value: Any) -> Any:
    """Refuses what is not text, since a number has lost its spelling by now: 1.50 would stop at "1.5"."""
    for text in value if isinstance(value, list | tuple) else [value]:
        if not isinstance(text, str):
            raise ValueError(f"{text!r} is not text; quote it twice over, as in \"generation.stop=['1.50']\"")
        if not text:
            raise ValueError("an empty string would end every sample at once; remove it")
    return value


@dataclass(frozen=True, kw_only=True)
class GenerationConfig(Choice):
    """The generation back end, and how samples are drawn."""

    name: Annotated[str, Role.LAYOUT] = "local"
    max_new_tokens: NewTokens = 512
    temperature: Annotated[Factor, Gt(0)] = 1.0
    top_p: Share = 1.0
    # These are null when unset, so that Hydra takes `+generation.top_k=`, with which a plugin's own option is given.
    top_k: Annotated[int, Ge(0), Le(MAX_COUNT)] | None = None
    min_p: Annotated[float, Ge(0), Le(1)] | None = None
    stop: Annotated[str | list[str], BeforeValidator(_stop_texts)] | None = None

    @property
    def stop_strings(self) -> tuple[str, ...]:
        """`stop`, whether it was given as one string, as a list or not at all."""
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    @classmethod
    def option_role(cls, name: str) -> Role:
        """A back end does not change what is learnt. Options of these names only say how to reach or check it."""
        reaching = ("url", "host", "folder", "sync", "wait_seconds", "timeout_seconds", "retries", "max_requests")
        return Role.OPERATION if name in (*reaching, "max_logp_gap") else Role.LAYOUT


@dataclass(frozen=True, kw_only=True)
class RewardConfig:
    """The reward functions, with their weights, options and time limits."""

    functions: list[str] = field(default_factory=list)
    weights: list[float] | None = None
    params: dict[str, dict[str, Any]] = field(default_factory=dict)
    timeout_seconds: Annotated[Seconds, Role.OPERATION] = 600
    sample_timeout_seconds: Annotated[Seconds | None, Role.OPERATION] = None
    fallback: Annotated[float | Literal["unscored"] | None, Role.LAYOUT] = "unscored"  # which null means too
    retries: Annotated[int, Ge(0), Le(100), Role.OPERATION] = 3

    def __post_init__(self) -> None:
        if self.weights is not None and len(self.weights) != len(self.functions):
            raise UserError(
                f"reward.weights has {len(self.weights)} values for {len(self.functions)} reward.functions; "
                "give one weight for each function"
            )
