"""Exchanges: the ways in which a rank's queries meet the keys of the other ranks of its SP group.

An exchange is built for one pack, and serves all of its layers. In the first three the keys travel:

- `Ring` passes them from rank to rank. It serves `sp=ring`, `zigzag` and `stripe`, and a lone rank.
- `Direct` sends each rank only those that its queries see, for `sp=adaptive`.
- `AllGather` gives every rank all of them, a few heads at a time, for `sp=llama3`.
- `Ulysses` trades tokens for heads with an all-to-all, for `sp=ulysses` and `hybrid`.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from framework.errors import UserError
from framework.parallel.forest import Forest
from framework.parallel.kernels import DEFAULT_KERNEL, kernel_for
from framework.parallel.kernels.base import Grads, Kernel, Qkv, Reach, Scoring, Selection, Upstream
from framework.parallel.kernels.flash import Varlen, varlen_calls
from framework.parallel.kernels.totals import Merged
from framework.parallel.layout import TokenLayout
from framework.parallel.mesh import Mesh, RankGroup, to_device
from framework.parallel.plan import Plan, plan

_KEYS, _GRADIENT = 0, 1  # tags of messages, since one of each may be under way between two ranks
NO_SELECTIONS = (
    "sparse attention selects keys for each query, and under sp=ulysses or hybrid every rank would hold the selections "
    "of its whole group; use sp=zigzag, adaptive or llama3"
)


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

    def plan_like(self, earlier: Any) -> None:
        """Makes now the plans that an earlier pack's exchange of this class has needed. It is no collective."""


class _KernelExchange(ABC):
    """An exchange that calls kernels itself, and so writes its own backward pass."""

    def __init__(self, kernel: str) -> None:
        self.kernel = kernel  # by its name in sp.kernel
        self.needs: dict[Reach, tuple[Kernel, torch.device]] = {}  # what its layers have used

    def plan_like(self, earlier: "_KernelExchange") -> None:
        self.needs = earlier.needs.copy()  # another thread may be adding to them
        for reach, (kernel, device) in self.needs.items():
            for made in self._plans(reach):
                _ = varlen_calls(made, device) if isinstance(kernel, Varlen) else made.rectangles

    def attend(self, qkv: Qkv, scoring: Scoring, sinks: Tensor | None = None, kept: Kept | None = None) -> Tensor:
        return _Attention.apply(*qkv, sinks, self, scoring, kept)

    @abstractmethod
    def _plans(self, reach: Reach) -> list[Plan]: ...

    @abstractmethod
    def forward(self, kernel: Kernel, qkv: Qkv, scoring: Scoring, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
        """The output and its log-sum-exp."""

    @abstractmethod
    def backward(self, kernel: Kernel, qkv: Qkv, scoring: Scoring, upstream: Upstream) -> Qkv: ...


def _join_kv(k: Tensor, v: Tensor) -> Tensor:
    """Keys and values side by side, so that they travel as one message."""
    return torch.cat([k, v], dim=-1)


def split_kv(q: Tensor, kv: Tensor) -> Qkv:
    return Qkv(q, kv[..., : q.shape[-1]], kv[..., q.shape[-1] :])


def _kv_gradient(grads: Grads, qkv: Qkv, earlier: Tensor | None = None) -> Tensor:
    """The gradients of keys and values side by side in float32, added to any `earlier` ones in place."""
    _, k, v = qkv
    d_kv = k.new_zeros(*k.shape[:2], k.shape[2] + v.shape[2], dtype=torch.float32) if earlier is None else earlier
    for total, columns in zip(grads[1:], split_kv(qkv.q, d_kv)[1:], strict=True):
        total.add_to(columns)
    return d_kv


class _Attention(torch.autograd.Function):
    """Attention as one node of the graph, whose two passes are the exchange's."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        exchange: _KernelExchange,
        scoring: Scoring,
        kept: Kept | None,
    ) -> Tensor:
        if kept is not None and kept.result is not None:
            (out, lse), kept.result = kept.result, None
        else:
            kernel = kernel_for(q, v, scoring, exchange.kernel)
            exchange.needs[scoring.reach] = kernel, q.device
            out, lse = exchange.forward(kernel, Qkv(q, k, v), scoring, sinks)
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
        grads = ctx.exchange.backward(kernel_for(q, v, scoring, ctx.exchange.kernel), Qkv(q, k, v), scoring, upstream)
        sink_grad = upstream.sink_gradient(sinks) if ctx.needs_input_grad[3] else None
        return *(part.to(q.dtype) for part in grads), sink_grad, None, None, None


class Ring(_KernelExchange):
    """Ring attention: each rank's keys visit every other, and each transfer runs beside the previous block's kernel."""

    def __init__(
        self,
        forest: Forest,
        tokens: Sequence[Tensor],
        sizes: Sequence[int],
        group: RankGroup,
        kernel: str = DEFAULT_KERNEL,
    ) -> None:
        """Rank r's tensors have `sizes[r]` rows: its `tokens[r]`, and then any dummies."""
        super().__init__(kernel)
        self._sizes, self._group = sizes, group
        self._plan = functools.cache(lambda source, reach: plan(forest, tokens[group.index], tokens[source], *reach))

    def _plans(self, reach: Reach) -> list[Plan]:
        return [self._plan(source, reach) for source in range(self._group.size)]

    def forward(self, kernel: Kernel, qkv: Qkv, scoring: Scoring, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
        merged = Merged(qkv.q, qkv.v, sinks)
        for source, visiting in self._visits(qkv):
            kernel.forward(visiting, self._plan(source, scoring.reach), scoring, merged)
        return merged.finish(qkv.q.dtype)

    def backward(self, kernel: Kernel, qkv: Qkv, scoring: Scoring, upstream: Upstream) -> Qkv:
        """The gradient of each block of keys follows it around the ring, in float32, and ends at its owner."""
        grads, following = Grads.of(qkv), None
        for source, visiting in self._visits(qkv):
            grads = Grads.of(visiting, grads.q)
            kernel.backward(visiting, self._plan(source, scoring.reach), scoring, upstream, grads)
            if self._group.size > 1:
                d_kv = _kv_gradient(grads, visiting, following.wait() if following else None)
                following = _Transfer(d_kv, self._sizes[source - 1], self._group, _GRADIENT)
        if following is None:
            return Qkv(*(total.result(qkv.q.dtype) for total in grads))
        return split_kv(grads.q.result(qkv.q.dtype), following.wait())

    def _visits(self, qkv: Qkv) -> Iterator[tuple[int, Qkv]]:
        """Each rank's keys and values in turn, this rank's first. While one is yielded, the next is on its way."""
        group, source = self._group, self._group.index
        if group.size > 1:
            kv = _join_kv(qkv.k, qkv.v)
            for _ in range(group.size - 1):
                arriving = _Transfer(kv, self._sizes[source - 1], group, _KEYS)
                yield source, qkv
                kv, source = arriving.wait(), (source - 1) % group.size
                qkv = split_kv(qkv.q, kv)
        yield source, qkv


@dataclass(frozen=True)
class _Round:
    """What this rank gives to the rank `hops` after it, and takes from the one as far before it."""

    hops: int
    given: Tensor  # which of its own keys, on the device
    taken: int  # how many
    plan: Plan  # of its queries over those


class Direct(_KernelExchange):
    """Attends to this rank's own keys, and then to those of others that its queries see, straight from their owner.

    In round h, each rank sends to the one h places after it. Ranks that share no tree send each other nothing, and
    under a window neighbours send only their edges. Backward sends the keys again, and returns their float32 gradient.
    """

    def __init__(
        self, forest: Forest, layout: TokenLayout, group: RankGroup, device: torch.device, kernel: str
    ) -> None:
        super().__init__(kernel)
        self._forest, self._tokens, self._group, self._device = forest, layout.tokens, group, device
        self._mine = layout.tokens[group.index]
        tree = forest.tree_of(torch.arange(forest.size))
        self._neighbours = set(layout.owner[torch.isin(tree, tree[self._mine].unique())].unique().tolist())
        self._schedules: dict[Reach, tuple[Plan, list[_Round]]] = {}

    def _plans(self, reach: Reach) -> list[Plan]:
        own, rounds = self._schedule(reach)
        return [own, *(turn.plan for turn in rounds)]

    def forward(self, kernel: Kernel, qkv: Qkv, scoring: Scoring, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
        own, rounds = self._schedule(scoring.reach)
        merged, visits = Merged(qkv.q, qkv.v, sinks), self._visits(qkv, rounds)
        next(visits)
        kernel.forward(qkv, own, scoring, merged)
        for turn, visiting in zip(rounds, visits, strict=True):
            if turn.taken:
                kernel.forward(visiting, turn.plan, scoring, merged)
        return merged.finish(qkv.q.dtype)

    def backward(self, kernel: Kernel, qkv: Qkv, scoring: Scoring, upstream: Upstream) -> Qkv:
        own, rounds = self._schedule(scoring.reach)
        grads, visits = Grads.of(qkv), self._visits(qkv, rounds)
        next(visits)
        kernel.backward(qkv, own, scoring, upstream, grads)
        if not rounds:
            return Qkv(*(total.result(qkv.q.dtype) for total in grads))
        d_kv, returning = _kv_gradient(grads, qkv), list[tuple[Tensor, _Transfer]]()
        for turn, visiting in zip(rounds, visits, strict=True):
            grads = Grads.of(visiting, grads.q)
            if turn.taken:
                kernel.backward(visiting, turn.plan, scoring, upstream, grads)
            theirs = _kv_gradient(grads, visiting)
            for given, transfer in returning:
                d_kv.index_add_(0, given, transfer.wait())
            returning = [(turn.given, _Transfer(theirs, len(turn.given), self._group, _GRADIENT, -turn.hops))]
        for given, transfer in returning:
            d_kv.index_add_(0, given, transfer.wait())
        return split_kv(grads.q.result(qkv.q.dtype), d_kv)

    def _visits(self, qkv: Qkv, rounds: list[_Round]) -> Iterator[Qkv]:
        """This rank's own keys and values, and then each round's. While one is yielded, the next is on its way."""
        visiting = qkv
        for turn in rounds:
            given = _join_kv(qkv.k.index_select(0, turn.given), qkv.v.index_select(0, turn.given))
            arriving = _Transfer(given, turn.taken, self._group, _KEYS, turn.hops)
            yield visiting
            visiting = split_kv(qkv.q, arriving.wait())
        yield visiting

    def _schedule(self, reach: Reach) -> tuple[Plan, list[_Round]]:
        """The plan over this rank's own keys, and the rounds, unless it has nothing to send or receive in any.

        No single round is left out. NCCL runs a rank's messages in order, so all ranks must start theirs in one order.
        Only some ranks may talk, which NCCL allows because the group's communicator was made with the group.
        """
        if reach not in self._schedules:
            forest, index, size, rounds = self._forest, self._group.index, self._group.size, []
            for hops in range(1, size):
                source = (index - hops) % size
                given, taken = self._seen((index + hops) % size, index, reach), self._seen(index, source, reach)
                theirs = plan(forest, self._mine, self._tokens[source][taken], *reach)
                rounds.append(_Round(hops, to_device(given, self._device), len(taken), theirs))
            talks = any(turn.taken or len(turn.given) for turn in rounds)
            self._schedules[reach] = plan(forest, self._mine, self._mine, *reach), rounds * talks
        return self._schedules[reach]

    def _seen(self, asking: int, owner: int, reach: Reach) -> Tensor:
        """Those of one rank's keys that another's queries see. Both of them work it out, and get the same."""
        if not {asking, owner} <= self._neighbours:
            return torch.zeros(0, dtype=torch.long)
        return plan(self._forest, self._tokens[asking], self._tokens[owner], *reach).keys()


class _Transfer:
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


class AllGather(_KernelExchange):
    """Attends with this rank's queries to the whole pack's keys. Backward reduce-scatters the keys' gradient."""

    def __init__(
        self, forest: Forest, layout: TokenLayout, group: RankGroup, stride: int, device: torch.device, kernel: str
    ) -> None:
        super().__init__(kernel)
        self._group, self._stride, self._rows = group, stride, max(layout.sizes)
        self._pack_order = to_device(layout.padded_index(), device)
        queries, keys = layout.tokens[group.index], torch.arange(forest.size)
        self._plan = functools.cache(lambda reach: plan(forest, queries, keys, *reach))

    def _plans(self, reach: Reach) -> list[Plan]:
        return [self._plan(reach)]

    def forward(self, kernel: Kernel, qkv: Qkv, scoring: Scoring, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
        results = []
        for heads, whole in self._strides(qkv):
            merged = Merged(whole.q, whole.v, None if sinks is None else sinks[heads])
            kernel.forward(whole, self._plan(scoring.reach), scoring, merged)
            results.append(merged.finish(qkv.q.dtype))
        outs, lses = zip(*results, strict=True)
        return torch.cat(outs, dim=1), torch.cat(lses, dim=1)

    def backward(self, kernel: Kernel, qkv: Qkv, scoring: Scoring, upstream: Upstream) -> Qkv:
        d_q, mine = [], []
        for heads, whole in self._strides(qkv):
            grads = Grads.of(whole)
            kernel.backward(whole, self._plan(scoring.reach), scoring, upstream.select((slice(None), heads)), grads)
            d_q.append(grads.q.result(qkv.q.dtype))
            d_kv = _kv_gradient(grads, whole)
            by_rank = d_kv.new_zeros(self._group.size * self._rows, *d_kv.shape[1:])
            by_rank[self._pack_order] = d_kv
            mine.append(self._group.sum_scatter(by_rank)[: len(qkv.q)])
        return split_kv(torch.cat(d_q, dim=1), torch.cat(mine, dim=1))

    def _strides(self, qkv: Qkv) -> Iterator[tuple[slice, Qkv]]:
        """Some query heads, with the whole pack's keys and values for them. The next stride is on its way."""
        q, k, v = qkv
        step = self._stride * (q.shape[1] // k.shape[1])
        strides = pad(_join_kv(k, v), (0, 0, 0, 0, 0, self._rows - len(k))).split(self._stride, dim=1)
        arriving = self._group.start_gather(strides[0])
        for index in range(len(strides)):
            by_rank, request = arriving
            request.wait()
            if index + 1 < len(strides):
                arriving = self._group.start_gather(strides[index + 1])
            heads = slice(index * step, (index + 1) * step)
            yield heads, split_kv(q[:, heads], by_rank[self._pack_order])


class Ulysses:
    """Trades a rank's tokens for some heads of its whole group's, attends over a ring of groups, and trades back."""

    def __init__(self, forest: Forest, layout: TokenLayout, mesh: Mesh, kernel: str) -> None:
        width = mesh.ulysses.size
        members = [slice(first, first + width) for first in range(0, layout.degree, width)]
        self._all_to_all = AllToAll(layout.tokens[members[mesh.ring.index]], mesh.ulysses, mesh.device)
        self._ring = Ring(
            forest,
            tokens=[torch.cat(layout.tokens[member]).sort().values for member in members],
            sizes=[sum(layout.sizes[member]) for member in members],
            group=mesh.ring,
            kernel=kernel,
        )

    def plan_like(self, earlier: "Ulysses") -> None:
        self._ring.plan_like(earlier._ring)

    def attend(self, qkv: Qkv, scoring: Scoring, sinks: Tensor | None = None, kept: Kept | None = None) -> Tensor:
        if scoring.selection is not None:
            raise UserError(NO_SELECTIONS)
        group = self._all_to_all.group
        shares = HeadShares(qkv.q.shape[1], group.size)
        if sinks is not None:
            sinks = shares.split(sinks[None, :, None])[0, group.index, :, 0]
        swapped = Qkv(*self._all_to_all.to_heads([shares.split(part) for part in qkv]))
        return self._all_to_all.to_tokens(self._ring.attend(swapped, scoring, sinks, kept), shares.heads)


@dataclass(frozen=True)
class HeadShares:
    """Equal shares of `heads` heads for `ranks` ranks. Heads past the last are zeros, and their results are dropped."""

    heads: int
    ranks: int

    @property
    def each(self) -> int:
        return -(-self.heads // self.ranks)

    def split(self, tensor: Tensor) -> Tensor:
        """[tokens, heads, size] as [tokens, ranks, heads of a rank, size].

        A tensor of grouped heads, such as keys, has each head repeated just enough for every rank's queries.
        """
        group = self.heads // tensor.shape[1]
        kept = math.gcd(group, self.each)
        if kept < group:
            tensor = tensor[:, :, None].expand(-1, -1, group // kept, -1).flatten(1, 2)
        if missing := self.ranks * self.each // kept - tensor.shape[1]:
            tensor = pad(tensor, (0, 0, 0, missing))
        return tensor.unflatten(1, (self.ranks, -1))


class AllToAll:
    """Moves a pack's tensors between being split by token and being split by head.

    Split by head, a tensor holds the group's tokens in the pack's order, and then the dummies of its empty ranks.
    """

    def __init__(self, tokens: Sequence[Tensor], group: RankGroup, device: torch.device) -> None:
        self.group = group
        dummy = torch.tensor([torch.iinfo(torch.int64).max])
        held = [mine if len(mine) else dummy for mine in tokens]
        self._sizes = [len(mine) for mine in held]
        order = torch.cat(held).argsort(stable=True)
        self._order, self._inverse = to_device(order, device), to_device(order.argsort(), device)

    def to_heads(self, parts: Sequence[Tensor]) -> list[Tensor]:
        """Each [own tokens, ranks, heads, size] becomes [group's tokens, heads, size]: one collective for a dtype."""
        swapped = {
            dtype: iter(self._to_heads([part for part in parts if part.dtype == dtype]))
            for dtype in dict.fromkeys(part.dtype for part in parts)
        }
        return [next(swapped[part.dtype]) for part in parts]

    def _to_heads(self, parts: Sequence[Tensor]) -> list[Tensor]:
        widths = [part.shape[2] * part.shape[3] for part in parts]
        message = torch.cat([part.flatten(2).transpose(0, 1) for part in parts], dim=2).flatten(0, 1)
        received = trade(message, self._own_sizes, self._sizes, self.group).index_select(0, self._order)
        pieces = received.split(widths, dim=1)
        return [piece.unflatten(1, part.shape[2:]) for piece, part in zip(pieces, parts, strict=True)]

    def to_tokens(self, tensor: Tensor, heads: int) -> Tensor:
        """[group's tokens, heads of a rank, size] becomes [own tokens, heads, size]."""
        received = trade(tensor.index_select(0, self._inverse), self._sizes, self._own_sizes, self.group)
        return received.unflatten(0, (self.group.size, -1)).transpose(0, 1).flatten(1, 2)[:, :heads]

    @property
    def _own_sizes(self) -> list[int]:
        return [self._sizes[self.group.index]] * self.group.size


def trade(message: Tensor, sent: list[int], received: list[int], group: RankGroup) -> Tensor:
    """Sends each rank so many rows of `message`, and gives the rows received. Gradients go back the same way."""
    return _AllToAllFunction.apply(message, sent, received, group)


class _AllToAllFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, message: Tensor, sent: list[int], received: list[int], group: RankGroup) -> Tensor:
        ctx.reverse = received, sent, group
        result = message.new_empty(sum(received), *message.shape[1:])
        group.traffic.sent += message.nbytes - message[: sent[group.index]].nbytes  # its own rows stay
        dist.all_to_all_single(result, message.contiguous(), received, sent, group=group.handle)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAllFunction.apply(grad, *ctx.reverse), None, None, None
