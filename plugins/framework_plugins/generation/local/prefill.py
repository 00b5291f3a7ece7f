"""The mixer for prompts: it runs those of their tokens that the cache lacks, each once, as one pack."""

import itertools
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from framework.data.example import Ids
from framework.distributed.mesh import to_device
from framework.model.runner import Decode
from framework.parallel.forest import ROOT, Forest, Segment
from framework.parallel.kernels import DEFAULT_KERNEL, kernel_for
from framework.parallel.kernels.base import Merged, Qkv, Reach, Scoring
from framework.parallel.mixer import Recurrence
from framework.parallel.plan import Plan, plan
from framework.parallel.selection import Budget, Index, select
from framework_plugins.generation.local.cache import Cache, Slots, shared_length


class Prefill:
    """The mixer for one pass. Its forest has all tokens of the prompts as keys, and the new ones as queries."""

    def __init__(
        self, cache: Cache, prompts: Sequence[tuple[Ids, Slots]], device: torch.device, kernel: str = DEFAULT_KERNEL
    ) -> None:
        self._cache, self._device, self._kernel = cache, device, kernel
        self._forest, ids, self._slots = _forest(prompts, cache)
        new = np.flatnonzero(~cache.computed[self._slots])
        self._queries, self._ids = torch.from_numpy(new), torch.from_numpy(ids[new].astype(np.int64))
        self._all_slots, self._new_slots = (
            to_device(torch.from_numpy(slots), device) for slots in (self._slots, self._slots[new])
        )
        self._positions = to_device(self._forest.positions(self._queries), device)
        self._plans: dict[Reach, Plan] = {}

    def run(self, decode: Decode) -> None:
        """Fills the cache. No logits are needed, since a prompt's last token is the first input of decoding."""
        decode(to_device(self._ids, self._device)[None], self._positions[None], self, self._positions[:0])
        self._cache.computed[self._slots] = True

    def attend(self, layer: Hashable, qkv: Qkv, scoring: Scoring, sinks: Tensor | None) -> Tensor:
        stored = self._cache.write(layer, self._new_slots, qkv.k, qkv.v)
        if len(self._queries) < self._forest.size:
            qkv = Qkv(qkv.q, *(part.index_select(0, self._all_slots) for part in stored))
        merged = Merged.start(qkv.q, qkv.v, sinks)
        kernel_for(qkv.q, qkv.v, scoring, self._kernel).forward(qkv, self._plan(scoring.reach), scoring, merged)
        return merged.out.to(qkv.q.dtype)

    def scan(
        self, layer: Hashable, recurrence: Recurrence, inputs: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> Tensor:
        """Scans each new segment from the state that the cache has for its parent, and leaves its own there."""
        cache, segments = self._cache, self._forest.segments
        cache.recurrent = True
        last_slots = [int(self._slots[segment.end - 1]) for segment in segments]
        outputs, done = [], 0
        for (start, end, parent), last in zip(segments, last_slots, strict=True):
            if not cache.computed[last]:
                before = None if parent == ROOT else cache.states[last_slots[parent]][layer]
                out, after = recurrence([part[None, done : done + end - start] for part in inputs], weights, before)
                # Copied, since a view would keep the whole segment's inputs alive.
                cache.states.setdefault(last, {})[layer] = tuple(part.clone() for part in after)
                outputs.append(out[0])
                done += end - start
        return torch.cat(outputs)

    def select(self, layer: Hashable, index: Index, budget: Budget) -> Tensor:
        (keys,) = self._cache.write(layer, self._new_slots, index.k)
        index = index._replace(k=keys.index_select(0, self._all_slots))
        return select(index, budget, self._forest, self._plan((None, None)), self._positions)

    def _plan(self, reach: Reach) -> Plan:
        if reach not in self._plans:
            self._plans[reach] = plan(self._forest, self._queries, torch.arange(self._forest.size), *reach)
        return self._plans[reach]


def _forest(prompts: Sequence[tuple[Ids, Slots]], cache: Cache) -> tuple[Forest, Ids, Slots]:
    """The prompts as a pack that has each slot once: its forest, ids and slots.

    A segment ends where a prompt does, where prompts part, and where the computed tokens end.
    """
    ordered = sorted(prompts, key=lambda prompt: prompt[1].tobytes())
    shared = [0, *itertools.starmap(shared_length, itertools.pairwise(path for _, path in ordered))]
    pieces, last_slots = [], []
    for (ids, path), first in zip(ordered, shared, strict=True):
        previous = np.concatenate([[ROOT], path])  # the slot before each position
        pieces.append((ids[first:], path[first:], previous[first:-1]))
        last_slots += [path[-1], previous[first], previous[np.count_nonzero(cache.computed[path])]]
    ids, slots, previous = map(np.concatenate, zip(*pieces, strict=True))
    ends = (np.flatnonzero(np.isin(slots, last_slots)) + 1).tolist()
    ending_at = {ROOT: ROOT} | {slots[end - 1]: index for index, end in enumerate(ends)}
    segments = (Segment(start, end, ending_at[previous[start]]) for start, end in itertools.pairwise([0, *ends]))
    return Forest(tuple(segments)), ids, slots
