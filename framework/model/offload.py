"""Keeps checkpointed layers' inputs in the host's memory, with the copies on a stream beside the layers' work.

An input leaves while its own layer runs forward, and returns while the layer after it runs backward. The computing
stream owns all device memory and waits for each copy before that memory is used or freed. So the allocator holds no
block back, however far the host runs ahead, and the cost is one more input on the device in the backward pass.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks


class Offloader:
    """The offloading of one model's layers."""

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
