"""The `generation` and `reward` groups."""

from dataclasses import dataclass, field
from typing import Any

from framework.bounds import Positive, PositiveInt, Share
from framework.config.section import Choice
from framework.errors import UserError


@dataclass(frozen=True, kw_only=True)
class GenerationConfig(Choice):
    name: str = "local"
    max_new_tokens: PositiveInt = 512
    temperature: Positive = 1.0
    top_p: Share = 1.0


@dataclass(frozen=True, kw_only=True)
class RewardConfig:
    functions: list[str] = field(default_factory=list)
    weights: list[float] | None = None
    params: dict[str, dict[str, Any]] = field(default_factory=dict)
    timeout_seconds: Positive = 600
    sample_timeout_seconds: Positive | None = None
    fallback: float | None = 0.0

    def __post_init__(self) -> None:
        if self.weights is not None and len(self.weights) != len(self.functions):
            raise UserError(
                f"reward.weights has {len(self.weights)} values for {len(self.functions)} reward.functions; "
                "give one weight for each function"
            )
