"""Ring attention: keys and values visit every rank, and each transfer runs beside the previous block's kernel."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from framework.parallel.exchanges.base import GRADIENT, KEYS, KernelExchange, Transfer, join_kv, split_kv
from framework.parallel.forest import Forest
from framework.parallel.kernels import DEFAULT_KERNEL, kernel_for
from framework.parallel.kernels.base import Merged, Qkv, Reach, Scoring, Upstream, float_zeros
from framework.parallel.mesh import RankGroup
from framework.parallel.plan import Plan, plan


class Ring(KernelExchange):
    """Attends to each rank's keys in turn as they pass by. A ring of one rank is plain local attention."""

    def __init__(
        self,
        forest: Forest,
        tokens: Sequence[Tensor],
        sizes: Sequence[int],
        group: RankGroup,
        kernel: str = DEFAULT_KERNEL,
    ) -> None:
        """Rank r's tensors have `sizes[r]` rows: its `tokens[r]`, and then any dummies."""
        self._forest, self._tokens, self._sizes, self._group, self._kernel = forest, tokens, sizes, group, kernel
        self._plans: dict[tuple[int, Reach], Plan] = {}

    def forward(self, qkv: Qkv, scoring: Scoring, merged: Merged) -> None:
        kernel = kernel_for(qkv.q, qkv.v, scoring, self._kernel)
        for source, visiting in self._visits(qkv):
            kernel.forward(visiting, self._plan(source, scoring.reach), scoring, merged)

    def backward(self, qkv: Qkv, scoring: Scoring, upstream: Upstream) -> Qkv:
        """The gradient of each block of keys follows it around the ring, in float32, and ends at its owner."""
        kernel = kernel_for(qkv.q, qkv.v, scoring, self._kernel)
        d_q, following = float_zeros(qkv.q), None
        for source, visiting in self._visits(qkv):
            _, k, v = visiting
            d_kv = d_q.new_zeros(*k.shape[:2], k.shape[2] + v.shape[2])
            kernel.backward(visiting, self._plan(source, scoring.reach), scoring, upstream, split_kv(d_q, d_kv))
            if following is not None:
                d_kv += following.wait()
            if self._group.size > 1:
                following = Transfer(d_kv, self._sizes[source - 1], self._group, GRADIENT)
        return split_kv(d_q, d_kv if following is None else following.wait())

    def _visits(self, qkv: Qkv) -> Iterator[tuple[int, Qkv]]:
        """Each rank's keys and values in turn, this rank's first. While one is yielded, the next is on its way."""
        group, source = self._group, self._group.index
        if group.size > 1:
            kv = join_kv(qkv.k, qkv.v)
            for _ in range(group.size - 1):
                arriving = Transfer(kv, self._sizes[source - 1], group, KEYS)
                yield source, qkv
                kv, source = arriving.wait(), (source - 1) % group.size
                qkv = split_kv(qkv.q, kv)
        yield source, qkv

    def _plan(self, source: int, reach: Reach) -> Plan:
        if (source, reach) not in self._plans:
            queries, keys = self._tokens[self._group.index], self._tokens[source]
            self._plans[source, reach] = plan(self._forest, queries, keys, *reach)
        return self._plans[source, reach]
