"""The groups that say what the model is and how it is spread over the ranks: `model`, `peft`, `sp` and `zero`."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from annotated_types import Gt, Le

from framework.config.run import LauncherConfig
from framework.config.section import Role
from framework.errors import UserError
from framework.system.bounds import BelowOne, Count, Factor, NonNegativeInt, PositiveInt, Ranks, Tokens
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
    fused: Annotated[Literal["auto"] | bool, Role.LAYOUT] = "auto"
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
        if self.liger and not self.fused:
            raise UserError("model.liger=true asks for fused layers, and model.fused=false for none; remove one")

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


@dataclass(frozen=True, kw_only=True)
class SpConfig:
    """Sequence parallelism: how many ranks share a pack, and how they exchange keys."""

    name: Literal["none", "ring", "zigzag", "stripe", "llama3", "ulysses", "hybrid", "adaptive"] = "none"
    degree: Ranks | None = None
    backend: Literal["native", "ring_flash_attn"] = "native"
    heads_k_stride: Count = 1
    ulysses_degree: Ranks | None = None
    kernel: Literal["auto", "flash_attn_3", "flash_attn_4", "flash_attn_2", "torch", "tiled"] = "auto"

    def __post_init__(self) -> None:
        if self.name == "none" and self.degree not in (None, 1):
            raise UserError(f"sp.degree={self.degree} needs a variant, but sp=none; add sp=zigzag")
        if self.ulysses_degree is not None and self.name != "hybrid":
            raise UserError(f"sp.ulysses_degree applies to sp=hybrid, not sp={self.name}; remove it")
        if self.kernel != "auto" and self.backend != "native":
            raise UserError(f"sp.kernel applies to sp.backend=native; {self.backend} calls its own, so remove it")

    def node_ranks(self, launcher: LauncherConfig, gpus: int) -> int:
        """The number of ranks on each node: `launcher.nproc`, or one for each GPU, or what this section needs."""
        wanted = self.degree or (1 if self.name == "none" else 2)
        return launcher.nproc or gpus or -(-wanted // launcher.nodes)

    def degrees(self, ranks: int) -> tuple[int, int]:
        """The size of an SP group among `ranks` ranks, and how many of its ranks exchange heads."""
        degree = 1 if self.name == "none" else self.degree or ranks
        if ranks % degree:
            raise UserError(f"sp.degree={degree} does not divide {_ranks(ranks)}; use {_divisors(ranks)}")
        if self.name != "hybrid":
            return degree, degree if self.name == "ulysses" else 1
        ulysses = self.ulysses_degree or (2 if degree % 2 == 0 else 1)
        if degree % ulysses:
            raise UserError(f"sp.ulysses_degree={ulysses} does not divide sp.degree={degree}; use {_divisors(degree)}")
        return degree, ulysses


@dataclass(frozen=True, kw_only=True)
class ZeroConfig:
    """What DeepSpeed shards over the ranks, and what it keeps in host memory."""

    stage: Literal[0, 1, 2, 3] = 1
    offload_optimizer: bool = False
    offload_params: bool = False
    bucket_size: Annotated[int, Gt(0), Le(10**12)] = 50_000_000
    persistence_threshold: int = 100_000
    overlap_comm: bool = True

    def __post_init__(self) -> None:
        if self.offload_optimizer and self.stage == 0:
            raise UserError("zero.offload_optimizer needs a sharded optimizer; use zero=stage1 or above")
        if self.offload_params and self.stage != 3:
            raise UserError(f"zero.offload_params needs zero=stage3, not stage{self.stage}")

    def check_bfloat16(self) -> None:
        if self.stage == 0:
            raise UserError(
                "zero=stage0 cannot accumulate gradients in float32 under bfloat16, so the update would depend on the "
                "micro-batch size; use zero=stage1, or model.dtype=float32"
            )


def _ranks(count: int) -> str:
    return "1 rank" if count == 1 else f"{count} ranks"


def _divisors(number: int) -> str:
    *others, last = (str(d) for d in range(1, number + 1) if number % d == 0)
    return f"{', '.join(others)} or {last}" if others else last
