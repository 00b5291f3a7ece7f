"""Which of one rank's queries see which of another's keys, as rectangles. No mask of the whole pack ever exists."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from framework.parallel.forest import Forest
from framework.parallel.mesh import to_device
from framework.parallel.rectangles import K_END, K_START, Cover, Rectangle, cover, halve, tables_of


@dataclass(frozen=True)
class Plan:
    """The visible query-key pairs. `rectangles` and `tables` each cover every one of them exactly once."""

    covers: tuple[Cover, ...]  # of each depth of ancestors from the roots down, of later keys, and of own chains
    among: tuple[Forest, Tensor] | None = field(default=None, compare=False)  # the forest, and the keys' indices in it
    counts: tuple[int, int] = (0, 0)  # of queries and of keys
    # What a kernel derives from the plan, kept here so that all layers share it.
    derived: dict[Any, Any] = field(default_factory=dict, compare=False)

    @cached_property
    def rectangles(self) -> list[Rectangle]:
        """For kernels that take one rectangle at a time: as few as can be, and then as few keys in all as can be."""
        parts = []
        for causal, full, trailing in self.covers:
            halves = halve(full)
            parts += [causal, *(halves if sum(map(len, halves)) <= len(full) else [full]), trailing]
        return [Rectangle(*row) for part in parts for row in part.tolist()]

    @cached_property
    def tables(self) -> tuple[Tensor, ...]:
        """For kernels that take many rectangles in one call: a table for each call."""
        return tables_of(self.covers)

    def key_positions(self, device: torch.device) -> Tensor:
        """Each key's position along its path."""
        assert self.among is not None
        if (Forest, device) not in self.derived:
            self.derived[Forest, device] = to_device(self.among[0].positions(self.among[1]), device)
        return self.derived[Forest, device]

    def keys(self) -> Tensor:
        """The keys that any query sees, rising."""
        if not self.covers:
            return torch.zeros(0, dtype=torch.long)
        start, end = torch.cat([part for found in self.covers for part in found])[:, K_START : K_END + 1].T
        opened = start.bincount(minlength=int(end.max()) + 1) - end.bincount()
        return opened.cumsum(0).nonzero()[:, 0]


def plan(
    forest: Forest,
    queries: Tensor,
    keys: Tensor,
    window: int | None = None,
    chunk: int | None = None,
    both_ways: bool = False,
) -> Plan:
    """The plan for two rising lists of pack indices.

    A query sees its own path: the last `window` positions of it, or those in its own stretch of `chunk`. With
    `both_ways` it also sees the rest of its run in `forest.both_ways`, however far ahead: a window only looks back.
    """
    if not len(queries) or not len(keys):
        return Plan(())
    chains = forest.chains
    oldest = forest.positions(queries) - window + 1 if window else None
    if chunk:
        oldest = forest.positions(queries) // chunk * chunk
    chain_low, fork_high = torch.searchsorted(keys, chains.start), torch.searchsorted(keys, chains.fork)

    def first_seen(chain: Tensor) -> Tensor:
        if oldest is None:
            return chain_low[chain]
        return torch.searchsorted(keys, chains.start[chain] + (oldest - chains.first[chain]).clamp(min=0))

    # In its own chain, and then in each that it descends from, a query sees one unbroken range of the keys.
    chain, high = torch.searchsorted(chains.end, queries, right=True), torch.searchsorted(keys, queries, right=True)
    # Own chains go apart, since the queries that see them vary with the keys' rank, and those of ancestors seldom do.
    covers = [cover(first_seen(chain), high, chain)]
    if both_ways and forest.both_ways:
        # Apart from the earlier keys, so that pictures do not cut a sequence's one causal square into a staircase.
        ends = forest.run_ends(queries)
        covers.append(cover(high, torch.searchsorted(keys, ends), ends))
    for depth in range(int(chains.depth[chain].max()), 0, -1):
        here = chains.depth[chain] == depth
        chain, high = torch.where(here, chains.parent[chain], chain), fork_high[chain]
        low = first_seen(chain)
        covers.append(cover(low, torch.where(here, high, low), chain))
    return Plan(tuple(found for found in reversed(covers) if found), (forest, keys), (len(queries), len(keys)))
