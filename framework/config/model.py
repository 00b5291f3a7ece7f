"""The `model` and `peft` groups."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from annotated_types import Gt, Le

from framework.bounds import BelowOne, Factor, NonNegativeInt, PositiveInt, Tokens
from framework.config.roles import Role
from framework.errors import UserError
from framework.system.model_files import at_revision


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The model to train, and how it is run."""

    path: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    revision: str | None = None
    family: str | None = None
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    gradient_checkpointing: Annotated[bool, Role.LAYOUT] = True
    keep_attention: Annotated[Literal["auto"] | bool, Role.LAYOUT] = "auto"
    offload_activations: Annotated[bool, Role.LAYOUT] = False
    liger: Annotated[bool, Role.LAYOUT] = False
    freeze: list[str] = field(default_factory=list)
    disable_dropout: bool = True
    startup_check: Annotated[bool, Role.LAYOUT] = True
    head_chunk_tokens: Annotated[Tokens, Role.LAYOUT] = 1024
    mlp_chunk_tokens: Annotated[NonNegativeInt | None, Role.LAYOUT] = None
    config_overrides: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.offload_activations and not self.gradient_checkpointing:
            raise UserError("model.offload_activations needs model.gradient_checkpointing=true")

    @property
    def pinned_path(self) -> str:
        """`path` with its revision: the name by which the model's files are found."""
        return at_revision(self.path, self.revision)


@dataclass(frozen=True, kw_only=True)
class PeftConfig:
    """The LoRA adapter to train, if any."""

    name: Literal["none", "lora", "qlora"] = "none"
    r: Annotated[PositiveInt, Le(65_536)] = 16
    alpha: Annotated[Factor, Gt(0)] = 32
    dropout: BelowOne = 0.0
    target_modules: str | list[str] = "all-linear"
    modules_to_save: list[str] = field(default_factory=list)
    use_rslora: bool = False
    merge: Annotated[bool, Role.OPERATION] = False
