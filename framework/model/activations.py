"""Three ways to hold fewer activations: checkpointing layers, offloading their inputs, and running MLPs in chunks.

The checkpointing is ours, because transformers' needs training mode, which would also turn on a model's dropout.
"""

import weakref
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from framework.errors import UserError
from framework.model.zero3 import fetch_as_one
from framework.parallel.exchanges import Kept
from framework.parallel.mixer import KeepingMixer, PackMixer

_DEFAULT_CHUNK = 8192  # tokens of an MLP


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
    offloader = _Offloader() if offload else None
    for number, layer in enumerate(checkpointable(body)):
        layer.forward = partial(_recomputed, layer.forward, offloader, number in keeping)


def _recomputed(
    forward: Callable[..., Any], offloader: "_Offloader | None", keeps: bool, /, *inputs: Any, **keywords: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*inputs, **keywords)
    mixer, kept = keywords.get("mixer"), list[Kept]()

    def run(*inputs: Any) -> Any:
        own = {"mixer": KeepingMixer(mixer, kept)} if keeps and isinstance(mixer, PackMixer) else {}
        return forward(*inputs, **keywords | own)

    with offloader.layer() if offloader else nullcontext():
        return checkpoint(run, *inputs, use_reentrant=False)


class _Offloader:
    """Keeps checkpointed layers' inputs in the host's memory, with the copies on a stream beside the layers' work.

    An input leaves while its own layer runs forward, and returns while the layer after it runs backward. The computing
    stream owns all device memory and waits for each copy before that memory is used or freed. So the allocator holds no
    block back, however far the host runs ahead, and the cost is one more input on the device in the backward pass.
    """

    def __init__(self) -> None:
        self._latest: weakref.ref[_Parked] | None = None  # dead once its graph has been freed

    @contextmanager
    def layer(self) -> Iterator[None]:
        """Inside, what autograd saves goes to the host. The caller must hold those tensors until the end."""
        try:
            with saved_tensors_hooks(self._park, _Parked.take):
                yield
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()

    def _park(self, tensor: Tensor) -> "_Parked":
        parked = _Parked(tensor, self._stream, self._latest() if self._latest else None)
        if tensor.requires_grad:  # so backward is sure to ask for it
            self._latest = weakref.ref(parked)
        return parked


class _Parked:
    """A saved tensor on the host, and the one that backward will want after it."""

    def __init__(self, tensor: Tensor, stream: torch.cuda.Stream, wanted_next: "_Parked | None") -> None:
        self._device, self._stream, self._wanted_next = tensor.device, stream, wanted_next
        self._host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        self._returning: Tensor | None = None
        self._copy(tensor.detach(), self._host)

    def take(self) -> Tensor:
        """The tensor on its device. The next one then starts on its way."""
        tensor, self._returning = self._start_return(), None
        torch.cuda.current_stream().wait_stream(self._stream)
        if self._wanted_next is not None:
            self._wanted_next._start_return()
            self._wanted_next = None
        return tensor

    def _start_return(self) -> Tensor:
        if self._returning is None:
            self._returning = torch.empty_like(self._host, device=self._device)
            self._copy(self._host, self._returning)
        return self._returning

    def _copy(self, source: Tensor, target: Tensor) -> None:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)


def chunk_tokens(setting: int | None, share: int, has_dropout: bool) -> int:
    """The size of an MLP's chunks, or 0 for none. By default they are used if a rank's `share` would fill over two."""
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
    """Runs each gated MLP, and the norms beside it, on so many tokens at a time. Backward runs each chunk again.

    A rank's number of tokens must not show outside the module, since ZeRO relies on the order of hooks. So the module
    is entered once, when ZeRO-3 fetches all of its weights, and one short chunk takes the same path as many.
    """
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
