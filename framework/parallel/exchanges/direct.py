"""The exchange of `sp=adaptive`: a rank is sent only the keys that its queries see, straight from their owner.

In round h, each rank sends to the one h places after it. Ranks that share no tree send each other nothing, and under a
sliding window neighbours send only their edges. Backward sends the keys again, and returns their gradient in float32.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from framework.parallel.exchanges.base import GRADIENT, KEYS, KernelExchange, Transfer, join_kv, split_kv
from framework.parallel.forest import Forest
from framework.parallel.kernels import kernel_for
from framework.parallel.kernels.base import Merged, Qkv, Reach, Scoring, Upstream, float_zeros
from framework.parallel.layout import TokenLayout
from framework.parallel.mesh import RankGroup, to_device
from framework.parallel.plan import Plan, plan


@dataclass(frozen=True)
class _Round:
    """What this rank gives to the rank `hops` after it, and takes from the one as far before it."""

    hops: int
    given: Tensor  # which of its own keys, on the device
    taken: int  # how many
    plan: Plan  # of its queries over those


class Direct(KernelExchange):
    """Attends to this rank's own keys, and then to those of each other rank that it needs."""

    def __init__(
        self, forest: Forest, layout: TokenLayout, group: RankGroup, device: torch.device, kernel: str
    ) -> None:
        self._forest, self._tokens, self._group = forest, layout.tokens, group
        self._device, self._kernel = device, kernel
        self._mine = layout.tokens[group.index]
        tree = forest.tree_of(torch.arange(forest.size))
        self._neighbours = set(layout.owner[torch.isin(tree, tree[self._mine].unique())].unique().tolist())
        self._schedules: dict[Reach, tuple[Plan, list[_Round]]] = {}

    def forward(self, qkv: Qkv, scoring: Scoring, merged: Merged) -> None:
        kernel = kernel_for(qkv.q, qkv.v, scoring, self._kernel)
        own, rounds = self._schedule(scoring.reach)
        visits = self._visits(qkv, rounds)
        next(visits)
        kernel.forward(qkv, own, scoring, merged)
        for turn, visiting in zip(rounds, visits, strict=True):
            if turn.taken:
                kernel.forward(visiting, turn.plan, scoring, merged)

    def backward(self, qkv: Qkv, scoring: Scoring, upstream: Upstream) -> Qkv:
        kernel = kernel_for(qkv.q, qkv.v, scoring, self._kernel)
        own, rounds = self._schedule(scoring.reach)
        d_q, width = float_zeros(qkv.q), (qkv.k.shape[1], qkv.k.shape[2] + qkv.v.shape[2])
        d_kv, visits = d_q.new_zeros(len(d_q), *width), self._visits(qkv, rounds)
        next(visits)
        kernel.backward(qkv, own, scoring, upstream, split_kv(d_q, d_kv))
        returning: tuple[Tensor, Transfer] | None = None
        for turn, visiting in zip(rounds, visits, strict=True):
            theirs = d_q.new_zeros(turn.taken, *width)
            if turn.taken:
                kernel.backward(visiting, turn.plan, scoring, upstream, split_kv(d_q, theirs))
            if returning is not None:
                d_kv.index_add_(0, returning[0], returning[1].wait())
            returning = turn.given, Transfer(theirs, len(turn.given), self._group, GRADIENT, -turn.hops)
        if returning is not None:
            d_kv.index_add_(0, returning[0], returning[1].wait())
        return split_kv(d_q, d_kv)

    def _visits(self, qkv: Qkv, rounds: list[_Round]) -> Iterator[Qkv]:
        """This rank's own keys and values, and then each round's. While one is yielded, the next is on its way."""
        visiting = qkv
        for turn in rounds:
            given = join_kv(qkv.k.index_select(0, turn.given), qkv.v.index_select(0, turn.given))
            arriving = Transfer(given, turn.taken, self._group, KEYS, turn.hops)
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
