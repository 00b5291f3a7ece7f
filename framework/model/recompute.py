"""Gradient checkpointing that does not need training mode, which would also turn on a model's dropout."""

from collections.abc import Callable, Container
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from framework.errors import UserError
from framework.model.offload import Offloader
from framework.parallel.exchanges.base import Kept
from framework.parallel.mixer import KeepingMixer, PackMixer


def checkpointable(body: nn.Module) -> list[nn.Module]:
    """The layers that transformers marks as units of checkpointing."""
    layers: list[nn.Module] = [module for module in body.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        raise UserError(
            f"{type(body).__name__} has no layers that can be checkpointed; set model.gradient_checkpointing=false"
        )
    return layers


def recompute_layers(body: nn.Module, offload: bool, keeping: Container[int] = ()) -> None:
    """Makes each layer keep only its inputs for the backward pass; with `offload`, in the host's memory.

    The layers whose numbers are in `keeping` also keep their attention's result, on the device.
    """
    offloader = Offloader() if offload else None
    for number, layer in enumerate(checkpointable(body)):
        layer.forward = partial(_recomputed, layer.forward, offloader, number in keeping)


def _recomputed(
    forward: Callable[..., Any], offloader: Offloader | None, keeps: bool, /, *inputs: Any, **keywords: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*inputs, **keywords)
    mixer, kept = keywords.get("mixer"), list[Kept]()

    def run(*inputs: Any) -> Any:
        own = {"mixer": KeepingMixer(mixer, kept)} if keeps and isinstance(mixer, PackMixer) else {}
        return forward(*inputs, **keywords | own)

    with offloader.layer() if offloader else nullcontext():
        return checkpoint(run, *inputs, use_reentrant=False)
