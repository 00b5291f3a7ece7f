"""The flash-attention libraries as kernels: each table of a plan becomes the sequences of one variable-length call.

Public functions drop the gradient of the log-sum-exp, which merging needs, so these call the two passes beneath them.
"""

import importlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import attention

from framework.parallel.kernels.base import Merged, Qkv, Scoring, Upstream
from framework.parallel.mesh import to_device
from framework.parallel.plan import Plan
from framework.parallel.rectangles import K_START, Shape, spread


@dataclass(frozen=True)
class VarlenRows:
    """The queries or the keys of one call: each rectangle's range, one after another."""

    rows: slice | Tensor  # a slice where the ranges follow one another, which saves a copy
    offsets: Tensor  # [sequences + 1], int32
    longest: int  # an upper bound

    @classmethod
    def of(cls, start: Tensor, end: Tensor, backwards: Tensor, last: Tensor, device: torch.device) -> "VarlenRows":
        """From ranges, of which some are read `backwards`, and some are the `last` of their sequence."""
        lengths = end - start
        offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)[last]])
        rows: slice | Tensor = slice(int(start[0]), int(end[-1]))
        if backwards.any() or not torch.equal(start[1:], end[:-1]):
            rows = to_device(spread(torch.where(backwards, end - 1, start), lengths, 1 - 2 * backwards), device)
        # Told that no sequence has two queries, the kernels take a path for decoding, with another log-sum-exp layout.
        return cls(rows, to_device(offsets.int(), device), max(int(offsets.diff().max()), 2))

    def accumulate(self, total: Tensor, part: Tensor) -> None:
        part = part[..., : total.shape[-1]]  # without what `of_one_size` added
        if isinstance(self.rows, slice):
            total[self.rows].add_(part)
        else:
            total.index_add_(0, self.rows, part.float())


@dataclass(frozen=True)
class VarlenCall:
    """One flash-attention call, which is one table of a plan."""

    q: VarlenRows
    k: VarlenRows
    causal: bool
    window: int

    @classmethod
    def of(cls, table: Tensor, device: torch.device) -> "VarlenCall":
        """Rectangles with the same keys become one sequence.

        The kernels align a causal mask at the bottom right. That suits a causal rectangle, which is square, and a
        trailing one that is read from its far corner.
        """
        q_start, q_end, k_start, k_end, shape, window = table[table[:, K_START].argsort(stable=True)].T
        backwards = shape == Shape.TRAILING
        last = torch.cat([k_start.diff() > 0, torch.tensor([True])])
        q = VarlenRows.of(q_start, q_end, backwards, last, device)
        k = VarlenRows.of(k_start[last], k_end[last], backwards[last], last[last], device)
        return cls(q, k, causal=int(shape[0]) != Shape.FULL, window=int(window.max()))

    def select(self, qkv: Qkv) -> Qkv:
        parts = Qkv(qkv.q[self.q.rows], qkv.k[self.k.rows], qkv.v[self.k.rows]).of_one_size()
        return Qkv(*(part if part.stride(-1) == 1 else part.contiguous() for part in parts))


def varlen_calls(plan: Plan, device: torch.device) -> list[VarlenCall]:
    """The calls that cover a plan, worked out once for all layers."""
    if (VarlenCall, device) not in plan.derived:
        plan.derived[VarlenCall, device] = [VarlenCall.of(table, device) for table in plan.tables]
    return plan.derived[VarlenCall, device]


class Varlen(ABC):
    """A kernel on a library's variable-length flash attention."""

    module: ClassVar[str]  # the library's, which is missing if it is not installed
    soft_caps: ClassVar[bool] = True
    generations: ClassVar[range] = range(8, 100)  # the major compute capabilities that it is for

    def load(self) -> None:
        """Makes the kernel ready to be called."""
        importlib.import_module(self.module)

    def unload(self) -> None:  # noqa: B027
        """Takes back whatever `load` changed for other kernels."""

    def forward(self, qkv: Qkv, plan: Plan, scoring: Scoring, merged: Merged) -> None:
        for call in varlen_calls(plan, qkv.q.device):
            out, lse = self._forward(call.select(qkv), call, scoring)
            merged.add(call.q.rows, out, lse.T)

    def backward(self, qkv: Qkv, plan: Plan, scoring: Scoring, upstream: Upstream, grads: Qkv) -> None:
        for call in varlen_calls(plan, qkv.q.device):
            grad, out, lse = upstream.select(call.q.rows).widened(qkv.k.shape[-1])
            mine = Upstream(grad.contiguous(), out.contiguous(), lse.T.contiguous())
            parts = self._backward(call.select(qkv), call, scoring, mine)
            for side, total, part in zip((call.q, call.k, call.k), grads, parts, strict=True):
                side.accumulate(total, part)

    @abstractmethod
    def _forward(self, qkv: Qkv, call: VarlenCall, scoring: Scoring) -> tuple[Tensor, Tensor]:
        """The output, and the log-sum-exp as [heads, tokens]."""

    @abstractmethod
    def _backward(self, qkv: Qkv, call: VarlenCall, scoring: Scoring, upstream: Upstream) -> Qkv: ...


class FlashAttn(Varlen):
    """FlashAttention 2, from the flash-attn package."""

    module = "flash_attn.flash_attn_interface"

    def _forward(self, qkv: Qkv, call: VarlenCall, scoring: Scoring) -> tuple[Tensor, Tensor]:
        from flash_attn.flash_attn_interface import _flash_attn_varlen_forward

        out, lse, _, _ = _flash_attn_varlen_forward(*qkv, **self._arguments(call, scoring), return_softmax=False)
        return out, lse

    def _backward(self, qkv: Qkv, call: VarlenCall, scoring: Scoring, upstream: Upstream) -> Qkv:
        from flash_attn.flash_attn_interface import _flash_attn_varlen_backward

        grads = Qkv(*(part.new_empty(part.shape) for part in qkv))
        grad, out, lse = upstream
        _flash_attn_varlen_backward(grad, *qkv, out, lse, *grads, **self._arguments(call, scoring), deterministic=False)
        return grads

    @staticmethod
    def _arguments(call: VarlenCall, scoring: Scoring) -> dict[str, object]:
        return {
            "cu_seqlens_q": call.q.offsets,
            "cu_seqlens_k": call.k.offsets,
            "max_seqlen_q": call.q.longest,
            "max_seqlen_k": call.k.longest,
            "dropout_p": 0.0,
            "softmax_scale": scoring.scale,
            "causal": call.causal,
            "window_size_left": call.window - 1,
            "window_size_right": -1,
            "softcap": scoring.softcap or 0.0,
            "alibi_slopes": None,
        }


class TorchVarlen(Varlen):
    """The operators beneath `torch.nn.attention.varlen`, which hold PyTorch's own copy of FlashAttention 2."""

    module, soft_caps = "torch", False

    def _forward(self, qkv: Qkv, call: VarlenCall, scoring: Scoring) -> tuple[Tensor, Tensor]:
        arguments = self._arguments(call, scoring)
        out, lse, *_ = torch.ops.aten._flash_attention_forward(*qkv, **arguments, return_debug_mask=False)
        return out, lse

    def _backward(self, qkv: Qkv, call: VarlenCall, scoring: Scoring, upstream: Upstream) -> Qkv:
        grad, out, lse = upstream
        no_dropout = {"rng_state": lse.new_zeros(2, dtype=torch.uint64), "unused": lse.new_empty(0)}
        arguments = self._arguments(call, scoring) | no_dropout
        return Qkv(*torch.ops.aten._flash_attention_backward(grad, *qkv, out, lse, **arguments))

    @staticmethod
    def _arguments(call: VarlenCall, scoring: Scoring) -> dict[str, object]:
        return {
            "cum_seq_q": call.q.offsets,
            "cum_seq_k": call.k.offsets,
            "max_q": call.q.longest,
            "max_k": call.k.longest,
            "dropout_p": 0.0,
            "is_causal": call.causal,
            "scale": scoring.scale,
            "window_size_left": call.window - 1,
            "window_size_right": 0 if call.causal else -1,
        }


class FlashAttn3(TorchVarlen):
    """FlashAttention 3, for Hopper, which PyTorch puts behind its own operators for the whole process."""

    module, generations = "flash_attn_interface", range(9, 10)

    def load(self) -> None:
        attention.activate_flash_attention_impl("FA3")

    def unload(self) -> None:
        if attention.current_flash_attention_impl() == "FA3":
            attention.restore_flash_attention_impl()


class FlashAttn4(Varlen):
    """FlashAttention 4, for Hopper and Blackwell.

    PyTorch's adapter for it has no soft caps, and in 2.13 it unpacks two results where the library gives five.
    """

    module, generations = "flash_attn.cute.interface", range(9, 12)

    def _forward(self, qkv: Qkv, call: VarlenCall, scoring: Scoring) -> tuple[Tensor, Tensor]:
        from flash_attn.cute.interface import _flash_attn_fwd

        out, lse, *_ = _flash_attn_fwd(*qkv, **self._arguments(call, scoring), softcap=scoring.softcap, return_lse=True)
        return out, lse

    def _backward(self, qkv: Qkv, call: VarlenCall, scoring: Scoring, upstream: Upstream) -> Qkv:
        from flash_attn.cute.interface import _flash_attn_bwd

        grad, out, lse = upstream
        arguments = self._arguments(call, scoring)
        return Qkv(*_flash_attn_bwd(*qkv, out, grad, lse, **arguments, softcap=scoring.softcap or 0.0)[:3])

    @staticmethod
    def _arguments(call: VarlenCall, scoring: Scoring) -> dict[str, object]:
        return {
            "cu_seqlens_q": call.q.offsets,
            "cu_seqlens_k": call.k.offsets,
            "max_seqlen_q": call.q.longest,
            "max_seqlen_k": call.k.longest,
            "softmax_scale": scoring.scale,
            "causal": call.causal,
            "window_size_left": call.window - 1 if call.window else None,
            "window_size_right": 0 if call.window else None,
        }


# Under their names in `sp.kernel`, in the order in which `auto` tries them.
FLASH: dict[str, Varlen] = {
    "flash_attn_3": FlashAttn3(),
    "flash_attn_4": FlashAttn4(),
    "flash_attn_2": FlashAttn(),
    "torch": TorchVarlen(),
}
