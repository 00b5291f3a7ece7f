"""Liger's fused kernels for norms and gated MLPs.

They are bound to one model's modules. Liger's own patching would change transformers' classes for the whole process,
and then the start-up check and `task=verify` would have no stock model to compare with.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

from torch import Tensor, nn

from framework.errors import UserError
from framework.model.activations import in_chunks

_LIKE_LLAMA = ("Granite", "Llama", "Mistral", "Mixtral", "Phi3", "Qwen2", "Qwen3", "Qwen3Moe")
_LIKE_GEMMA = ("Gemma2", "Gemma3", "Qwen3Next", "Qwen3_5")  # their norms scale by 1 + weight, in float32


def _rms_norm(norm: Any, hidden: Tensor) -> Tensor:
    from liger_kernel.ops import LigerRMSNormFunction

    gemma = type(norm).__name__.removesuffix("RMSNorm") in _LIKE_GEMMA
    how = (norm.eps, 1.0, "gemma") if gemma else (norm.variance_epsilon, 0.0, "llama")
    # Not in place, because a norm's incoming gradient may be a residual's too.
    return LigerRMSNormFunction.apply(hidden, norm.weight, *how, False)


def _swiglu(mlp: Any, hidden: Tensor) -> Tensor:
    from liger_kernel.ops import LigerSiLUMulFunction

    return mlp.down_proj(LigerSiLUMulFunction.apply(mlp.gate_proj(hidden), mlp.up_proj(hidden)))


def fusable(body: nn.Module) -> dict[nn.Module, Callable[[Any, Tensor], Tensor]]:
    """The modules that have a kernel, each with its new forward function."""
    norms, mlps = ({family + kind for family in _LIKE_LLAMA + _LIKE_GEMMA} for kind in ("RMSNorm", "MLP"))
    found: dict[nn.Module, Callable[[Any, Tensor], Tensor]] = {}
    for module in body.modules():
        name = type(module).__name__
        if name in norms:
            found[module] = _rms_norm
        elif name in mlps and type(getattr(module, "act_fn", None)).__name__ in ("SiLU", "SiLUActivation"):
            found[module] = _swiglu
    if not found:
        raise UserError(f"model.liger=true, but no layer of {type(body).__name__} has a kernel here; remove it")
    return found


def fuse(body: nn.Module) -> None:
    for module, forward in fusable(body).items():
        module.forward = MethodType(forward, module)


@contextmanager
def unfused(model: nn.Module) -> Iterator[None]:
    """Inside, the model's modules have their stock forward functions again."""
    ours = (_rms_norm, _swiglu, in_chunks)
    fused = [module for module in model.modules() if getattr(module.forward, "__func__", None) in ours]
    forwards = [vars(module).pop("forward") for module in fused]
    try:
        yield
    finally:
        for module, forward in zip(fused, forwards, strict=True):
            module.forward = forward
