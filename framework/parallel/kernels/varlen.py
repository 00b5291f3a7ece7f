"""CUDA: the rectangles of one table become the sequences of one variable-length flash-attention call."""

import importlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from framework.distributed.mesh import to_device
from framework.parallel.kernels.base import Merged, Qkv, Scoring, Upstream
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
