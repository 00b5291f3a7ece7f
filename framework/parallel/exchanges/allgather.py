"""Llama 3's exchange: every rank gathers all keys and values, a few heads at a time."""

from collections.abc import Iterator

import torch
from torch.nn.functional import pad

from framework.parallel.exchanges.base import KernelExchange, join_kv, split_kv
from framework.parallel.forest import Forest
from framework.parallel.kernels import kernel_for
from framework.parallel.kernels.base import Merged, Qkv, Reach, Scoring, Upstream, float_zeros
from framework.parallel.layout import TokenLayout
from framework.parallel.mesh import RankGroup, to_device
from framework.parallel.plan import Plan, plan

_ALL = slice(None)


class AllGather(KernelExchange):
    """Attends with this rank's queries to the whole pack's keys. Backward reduce-scatters the keys' gradient."""

    def __init__(
        self, forest: Forest, layout: TokenLayout, group: RankGroup, stride: int, device: torch.device, kernel: str
    ) -> None:
        self._forest, self._group, self._stride, self._kernel = forest, group, stride, kernel
        self._queries, self._rows = layout.tokens[group.index], max(layout.sizes)
        self._pack_order = to_device(layout.padded_index(), device)
        self._plans: dict[Reach, Plan] = {}

    def forward(self, qkv: Qkv, scoring: Scoring, merged: Merged) -> None:
        kernel = kernel_for(qkv.q, qkv.v, scoring, self._kernel)
        for heads, whole in self._strides(qkv):
            part = Merged(merged.out[:, heads], merged.lse[:, heads])
            kernel.forward(whole, self._plan(scoring.reach), scoring, part)

    def backward(self, qkv: Qkv, scoring: Scoring, upstream: Upstream) -> Qkv:
        kernel = kernel_for(qkv.q, qkv.v, scoring, self._kernel)
        d_q, mine = float_zeros(qkv.q), []
        for heads, whole in self._strides(qkv):
            _, k, v = whole
            d_kv = d_q.new_zeros(*k.shape[:2], k.shape[2] + v.shape[2])
            grads = split_kv(d_q[:, heads], d_kv)
            kernel.backward(whole, self._plan(scoring.reach), scoring, upstream.select((_ALL, heads)), grads)
            by_rank = d_kv.new_zeros(self._group.size * self._rows, *d_kv.shape[1:])
            by_rank[self._pack_order] = d_kv
            mine.append(self._group.sum_scatter(by_rank)[: len(d_q)])
        return split_kv(d_q, torch.cat(mine, dim=1))

    def _strides(self, qkv: Qkv) -> Iterator[tuple[slice, Qkv]]:
        """Some query heads, with the whole pack's keys and values for them. The next stride is on its way."""
        q, k, v = qkv
        step = self._stride * (q.shape[1] // k.shape[1])
        strides = pad(join_kv(k, v), (0, 0, 0, 0, 0, self._rows - len(k))).split(self._stride, dim=1)
        arriving = self._group.start_gather(strides[0])
        for index in range(len(strides)):
            by_rank, request = arriving
            request.wait()
            if index + 1 < len(strides):
                arriving = self._group.start_gather(strides[index + 1])
            heads = slice(index * step, (index + 1) * step)
            yield heads, split_kv(q[:, heads], by_rank[self._pack_order])

    def _plan(self, reach: Reach) -> Plan:
        if reach not in self._plans:
            self._plans[reach] = plan(self._forest, self._queries, torch.arange(self._forest.size), *reach)
        return self._plans[reach]
