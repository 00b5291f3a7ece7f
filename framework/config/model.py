"""The `model` and `peft` groups."""

from dataclasses import dataclass, field
from typing import Any, Literal

from framework.bounds import BelowOne, Positive, PositiveInt


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    path: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    family: str | None = None
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    gradient_checkpointing: bool = True
    disable_dropout: bool = True
    startup_check: bool = True
    head_chunk_tokens: PositiveInt = 1024
    config_overrides: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class PeftConfig:
    name: Literal["none", "lora", "qlora"] = "none"
    r: PositiveInt = 16
    alpha: Positive = 32
    dropout: BelowOne = 0.0
    target_modules: str | list[str] = "all-linear"
    modules_to_save: list[str] = field(default_factory=list)
    use_rslora: bool = False
    merge: bool = False
