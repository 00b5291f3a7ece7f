"""Runs each gated MLP a chunk of tokens at a time, so that its wide activations never exist for a whole shard.

The layer's norms run in the same way, since each would keep a float32 copy of its input, and its result twice.

Backward runs each chunk again. Under gradient checkpointing that takes the place of the layer's own second run of the
MLP, so it costs only the last projection.

A rank's number of tokens must not show outside the module, since ZeRO relies on the order of hooks. So the module is
entered once, when ZeRO-3 fetches all of its weights, and a shard of one short chunk takes the same path as a long one.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from framework.model.zero3 import fetch_as_one

_DEFAULT_CHUNK = 8192


def chunk_tokens(setting: int | None, share: int, has_dropout: bool) -> int:
    """The tokens of a chunk, or 0 for none. By default, chunks are for a rank's share of over two of them."""
    return _DEFAULT_CHUNK * (share > 2 * _DEFAULT_CHUNK and not has_dropout) if setting is None else setting


def gated_mlps(body: nn.Module) -> list[nn.Module]:
    """The dense MLPs, but those that a family marks as `stays_whole`. Routed experts have no module `down_proj`."""
    mlps = (m for m in body.modules() if type(m).__name__.endswith("MLP") and not getattr(m, "stays_whole", False))
    return [module for module in mlps if isinstance(getattr(module, "down_proj", None), nn.Module)]


def norms_beside_mlps(body: nn.Module) -> list[nn.Module]:
    """The RMS norms of the layers that have such an MLP. Those inside attention or a recurrence are not among them."""
    mlps = set(gated_mlps(body))
    beside = (child for layer in body.modules() if not mlps.isdisjoint(layer.children()) for child in layer.children())
    norms = (module for module in beside if type(module).__name__.endswith("RMSNorm"))
    return [norm for norm in norms if [weight.ndim for weight in norm.parameters()] == [1]]


def chunk_mlps(body: nn.Module, tokens: int) -> None:
    for module in (*gated_mlps(body), *norms_beside_mlps(body)):
        vars(module).update(whole_forward=module.forward, chunk_tokens=tokens)
        module.forward = MethodType(in_chunks, module)
        fetch_as_one(module)


def in_chunks(module: Any, hidden: Tensor, *more: Any, **keywords: Any) -> Tensor:
    flat = hidden.flatten(0, -2)
    # Without gradient no hook runs inside. With it, an input that has none would not be kept by `_Held`.
    whole = not hidden.requires_grad if torch.is_grad_enabled() else len(flat) <= module.chunk_tokens
    if whole or more or keywords:
        return module.whole_forward(hidden, *more, **keywords)
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    return _Chunked.apply(module.whole_forward, module.chunk_tokens, _Held.apply(flat), *trained).view_as(hidden)


class _Held(torch.autograd.Function):
    """Saves the input before any of the work. A checkpoint's second run ends at the last tensor that is saved."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor) -> Tensor:
        ctx.save_for_backward(hidden)
        return hidden.view_as(hidden)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class _Chunked(torch.autograd.Function):
    """An MLP or a norm on [tokens, hidden]. Its weights' gradients are summed over the chunks in float32."""

    @staticmethod
    def forward(ctx: Any, forward: Callable[[Tensor], Tensor], size: int, hidden: Tensor, *trained: Tensor) -> Tensor:
        ctx.run, ctx.size, ctx.held, ctx.trained = forward, size, hidden.grad_fn, trained
        first = forward(hidden[:size])
        if len(hidden) <= size:
            return first
        out = first.new_empty(hidden.shape)  # a norm may give another dtype than it gets
        out[:size] = first
        for part, chunk in zip(out[size:].split(size), hidden[size:].split(size), strict=True):
            part.copy_(forward(chunk))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (hidden,) = ctx.held.saved_tensors
        d_hidden, totals = torch.empty_like(hidden), [torch.zeros_like(p, dtype=torch.float32) for p in ctx.trained]
        for chunk, upstream, part in zip(*(t.split(ctx.size) for t in (hidden.detach(), grad, d_hidden)), strict=True):
            with torch.enable_grad():
                out = ctx.run(chunk.requires_grad_())
            d_chunk, *d_weights = torch.autograd.grad(out, [chunk, *ctx.trained], upstream, materialize_grads=True)
            part.copy_(d_chunk)
            for total, d_weight in zip(totals, d_weights, strict=True):
                total += d_weight
        return None, None, d_hidden, *(total.to(p.dtype) for total, p in zip(totals, ctx.trained, strict=True))
