"""The `algo`, `reference` and `teacher` groups."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from annotated_types import Ge, Le

from framework.bounds import Factor, NonNegative, Positive, Repeats, Samples
from framework.config.model import ModelConfig
from framework.config.roles import Role
from framework.config.section import Choice


@dataclass(frozen=True, kw_only=True)
class AlgoConfig(Choice):
    """The objective. The fields steer the loop; every other key, such as `beta`, is an argument of the loss."""

    name: str = "dpo"
    loss: str | None = None
    params: dict[str, Any] = field(default_factory=dict)

    advantages: str | None = None
    reward_shaping: list[str] = field(default_factory=lambda: ["overlong"])
    group_filter: str = "varied"
    num_generations: Samples = 8
    num_iterations: Repeats = 1
    steps_per_generation: Repeats = 1
    rollout_lag: Annotated[int, Ge(0), Le(64)] = 0
    mask_truncated_completions: bool = False
    soft_punish_cache: NonNegative = 0
    dynamic_sampling_rounds: Annotated[int, Ge(0), Le(10**6)] = 0
    vllm_importance_sampling_correction: bool = True
    vllm_importance_sampling_mode: Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"] = (
        "token_truncate"
    )
    vllm_importance_sampling_clip_min: Factor | None = None
    vllm_importance_sampling_clip_max: Annotated[Positive, Le(1e38)] | None = 3.0


@dataclass(frozen=True, kw_only=True)
class ReferenceConfig:
    """The model that a loss compares the policy with, and when it is scored."""

    name: Annotated[Literal["auto", "cached", "live"], Role.LAYOUT] = "auto"
    path: str | None = None


@dataclass(frozen=True, kw_only=True)
class TeacherConfig:
    """The model whose distribution a loss imitates. With several, a column of each row names its own."""

    path: str | dict[str, str] | None = None
    column: str = "teacher_id"
    family: str | None = None
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    config_overrides: dict[str, Any] = field(default_factory=dict)

    @property
    def paths(self) -> dict[str | None, str]:
        """Each teacher's path under its name, which a lone one does not have."""
        return {None: self.path} if isinstance(self.path, str) else dict((self.path or {}).items())

    def settings(self, model: ModelConfig) -> ModelConfig:
        """How a teacher is loaded and run, beside a policy with these settings."""
        dtype = model.dtype if self.dtype == "auto" else self.dtype
        return replace(model, family=self.family, dtype=dtype, config_overrides=self.config_overrides, liger=False)
