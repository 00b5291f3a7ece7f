"""How keys meet queries. An exchange is built for one pack and serves all of its layers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from framework.parallel.kernels.base import Merged, Qkv, Scoring, Selection, Upstream
from framework.parallel.mesh import RankGroup


@dataclass
class Kept:
    """One attention's output and log-sum-exp, from a checkpointed layer's first run to its second."""

    result: tuple[Tensor, Tensor] | None = None


class Exchange(Protocol):
    """Attention over a pack that is spread over an SP group."""

    def attend(self, qkv: Qkv, scoring: Scoring, sinks: Tensor | None = None, kept: Kept | None = None) -> Tensor:
        """Attention for this rank's tokens: [tokens, heads, head size] in and out. Collective, in backward too.

        If `kept` holds a result, that is taken from it, and no keys travel. Otherwise the result is put there.
        """


class KernelExchange(ABC):
    """An exchange that calls kernels itself, and so writes its own backward pass."""

    def attend(self, qkv: Qkv, scoring: Scoring, sinks: Tensor | None = None, kept: Kept | None = None) -> Tensor:
        return _Attention.apply(*qkv, sinks, self, scoring, kept)

    @abstractmethod
    def forward(self, qkv: Qkv, scoring: Scoring, merged: Merged) -> None: ...

    @abstractmethod
    def backward(self, qkv: Qkv, scoring: Scoring, upstream: Upstream) -> Qkv: ...


def join_kv(k: Tensor, v: Tensor) -> Tensor:
    """Keys and values side by side, so that they travel as one message."""
    return torch.cat([k, v], dim=-1)


def split_kv(q: Tensor, kv: Tensor) -> Qkv:
    return Qkv(q, kv[..., : q.shape[-1]], kv[..., q.shape[-1] :])


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        exchange: KernelExchange,
        scoring: Scoring,
        kept: Kept | None,
    ) -> Tensor:
        if kept is not None and kept.result is not None:
            (out, lse), kept.result = kept.result, None
        else:
            merged = Merged.start(q, v, sinks)
            exchange.forward(Qkv(q, k, v), scoring, merged)
            out, lse = merged.out.to(q.dtype), merged.lse
            if kept is not None:
                kept.result = out.detach(), lse  # `out` itself will hold the graph, which holds `kept`
        # A selection is saved as a tensor, or checkpointing would hold it for every layer.
        blocks, ctx.span = scoring.selection or (None, None)
        ctx.save_for_backward(q, k, v, sinks, out, lse, blocks)
        ctx.exchange, ctx.scoring = exchange, replace(scoring, selection=None)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, lse, blocks = ctx.saved_tensors
        scoring = replace(ctx.scoring, selection=None if blocks is None else Selection(blocks, ctx.span))
        upstream = Upstream(grad.contiguous(), out, lse)
        grads = ctx.exchange.backward(Qkv(q, k, v), scoring, upstream)
        sink_grad = upstream.sink_gradient(sinks) if ctx.needs_input_grad[3] else None
        return *(part.to(q.dtype) for part in grads), sink_grad, None, None, None


KEYS, GRADIENT = 0, 1  # tags, since one of each may be under way between two ranks


class Transfer:
    """Sends a tensor `hops` ranks onward, and receives one of `rows` rows from as far back. No rows are no message."""

    def __init__(self, outgoing: Tensor, rows: int, group: RankGroup, tag: int, hops: int = 1) -> None:
        self._outgoing = outgoing  # must outlive the send
        self._incoming = outgoing.new_empty(rows, *outgoing.shape[1:])
        after, before = (group.ranks[(group.index + way) % group.size] for way in (hops, -hops))
        halves = (dist.isend, outgoing, after), (dist.irecv, self._incoming, before)
        operations = [dist.P2POp(how, tensor, peer, group.handle, tag) for how, tensor, peer in halves if len(tensor)]
        self._requests = dist.batch_isend_irecv(operations) if operations else []
        group.traffic.sent += outgoing.nbytes

    def wait(self) -> Tensor:
        for request in self._requests:
            request.wait()
        return self._incoming
