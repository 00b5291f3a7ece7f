"""What all kernels take and give. Tensors are [tokens, heads, head size]; keys may have fewer heads than queries."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from framework.parallel.kernels.totals import Merged, Total
from framework.parallel.plan import Plan


class Reach(NamedTuple):
    """Which keys a layer's queries see, as `plan` takes it. A layer has a window or a chunk, or neither."""

    window: int | None = None
    chunk: int | None = None
    both_ways: bool = False


class Selection(NamedTuple):
    """The keys that each query has selected of those that it sees, in blocks of `span` positions."""

    blocks: Tensor  # [queries, blocks], rising
    span: int

    def hides(self, queries: slice | Tensor, positions: Tensor) -> Tensor:
        """[..., queries, keys]: whether those queries have passed over keys at these positions."""
        own = self.blocks[queries]
        asked = (positions // self.span).int().expand(*own.shape[:-1], -1).contiguous()
        return own.gather(-1, torch.searchsorted(own, asked).clamp_(max=own.shape[-1] - 1)) != asked


@dataclass(frozen=True)
class Scoring:
    """How one layer turns queries and keys into scores."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    chunk: int | None = None
    selection: Selection | None = None
    both_ways: bool = False  # whether a token sees those after it in its run of `Forest.both_ways`

    @property
    def reach(self) -> Reach:
        return Reach(self.window, self.chunk, self.both_ways)


class Qkv(NamedTuple):
    """Queries, keys and values, each [tokens, heads, head size]."""

    q: Tensor
    k: Tensor
    v: Tensor

    def of_one_size(self) -> "Qkv":
        """With zeros that make the values as wide as the keys, or the reverse. The fused kernels need that."""
        return Qkv(*(_widened(part, max(self.k.shape[-1], self.v.shape[-1])) for part in self))


class Grads(NamedTuple):
    """The gradients of queries, keys and values, as far as they are summed."""

    q: Total
    k: Total
    v: Total

    @classmethod
    def of(cls, qkv: Qkv, d_q: Total | None = None) -> "Grads":
        """Empty sums, but for the queries' if they have met other keys already."""
        q, k, v = (Total(part.shape, part.device) for part in qkv)
        return cls(d_q or q, k, v)


class Upstream(NamedTuple):
    """The gradient, output and log-sum-exp of the whole result. With them, each rectangle's gradient is exact alone."""

    grad: Tensor
    out: Tensor
    lse: Tensor

    def select(self, rows: slice | Tensor | tuple[slice, slice]) -> "Upstream":
        return Upstream(self.grad[rows], self.out[rows], self.lse[rows])

    def widened(self, size: int) -> "Upstream":
        return Upstream(_widened(self.grad, size), _widened(self.out, size), self.lse)

    def sink_gradient(self, sinks: Tensor) -> Tensor:
        share = (sinks.float() - self.lse).exp()
        return -(share * (self.grad.float() * self.out).sum(-1)).sum(0).to(sinks.dtype)


class Kernel(Protocol):
    """Attention's forward and backward passes over a plan, on one device."""

    def forward(self, qkv: Qkv, plan: Plan, scoring: Scoring, merged: Merged) -> None:
        """Merges attention over the plan into `merged`."""

    def backward(self, qkv: Qkv, plan: Plan, scoring: Scoring, upstream: Upstream, grads: Grads) -> None:
        """Adds the plan's share of the gradients to `grads`."""


def _widened(tensor: Tensor, size: int) -> Tensor:
    return tensor if tensor.shape[-1] >= size else pad(tensor, (0, size - tensor.shape[-1]))
