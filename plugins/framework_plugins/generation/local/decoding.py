"""The mixer for decoding: each running sample's one new token meets its earlier ones in the cache."""

from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from framework.distributed.mesh import to_device
from framework.parallel.kernels import DEFAULT_KERNEL
from framework.parallel.kernels.base import Qkv, Scoring
from framework.parallel.kernels.masked import masked_attention
from framework.parallel.scanning import Recurrence, State
from framework.parallel.selection import UNRANKED, Budget, Index, blocks_of, ranks
from framework_plugins.generation.local.cache import Cache, Slots, States
from framework_plugins.generation.local.tiles import Tiles, as_mask


class Decoding:
    """The mixer for a few steps of the same samples. All that depends on the host is worked out once for them all."""

    def __init__(
        self,
        cache: Cache,
        paths: Sequence[Slots],
        states: Sequence[States],
        steps: int,
        device: torch.device,
        kernel: str = DEFAULT_KERNEL,
    ) -> None:
        """`paths` are the samples' slots, sorted, and each ends with the `steps` slots that are to be filled.

        The samples' `states` are taken over until `finish`. Either all have some or none has.
        """
        self._cache, self._paths, self._steps, self._device, self._kernel = cache, paths, steps, device, kernel
        self._new_slots = to_device(torch.from_numpy(np.stack([path[-steps:] for path in paths], axis=1)), device)
        self._first_positions = to_device(torch.tensor([len(path) - steps for path in paths]), device)
        self._own_states = states
        self._states: dict[Hashable, State] = {}
        self._tiles: dict[int | None, Tiles] = {}
        self._step = -1

    def advance(self, going: Tensor | None = None) -> Tensor:
        """Begins the next step, and gives its tokens' positions. States stay as they are where `going` is False."""
        self._step, self._going = self._step + 1, going
        self._slots = self._new_slots[self._step]
        self._masks: dict[Hashable, tuple[Tensor, Tensor]] = {}
        return self._first_positions + self._step

    def finish(self) -> None:
        """Gives the samples their states back."""
        for layer, state in self._states.items():
            for own, *parts in zip(self._own_states, *(part.split(1) for part in state), strict=True):
                own[layer] = tuple(parts)

    def attend(self, layer: Hashable, qkv: Qkv, scoring: Scoring, sinks: Tensor | None) -> Tensor:
        stored = self._cache.write(layer, self._slots, qkv.k, qkv.v)
        q = qkv.q.unflatten(1, (qkv.k.shape[1], -1))  # [samples, KV heads, query heads of each, size]
        tiles, mask, kv_heads = self._layout(scoring, q)
        k, v = (part.index_select(0, tiles.slots).unflatten(0, (len(mask), -1)).transpose(1, 2) for part in stored)
        seated = q[tiles.samples, kv_heads].flatten(2, 3)
        by_tile = masked_attention(seated, k, v, mask, scoring, self._kernel)

        # Each sample's part of each of its tiles: [samples, tiles, KV heads, query heads of each, ...]
        out, lse = (part.unflatten(2, (-1, q.shape[2]))[tiles.tiles_of, :, tiles.seat_of] for part in by_tile)
        lse += tiles.absent
        if sinks is None:
            shares = lse.softmax(1)
        else:  # a sink is a score with no value
            shares = torch.cat([lse, sinks.view(q.shape[1:3]).expand_as(lse[:, :1])], dim=1).softmax(1)[:, :-1]
        return (out * shares[..., None]).sum(1).flatten(1, 2).to(q.dtype)

    def scan(
        self, layer: Hashable, recurrence: Recurrence, inputs: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> Tensor:
        self._cache.recurrent = True
        before = self._states.get(layer)
        if layer in self._own_states[0]:
            before = tuple(map(torch.cat, zip(*(own.pop(layer) for own in self._own_states), strict=True)))
        out, after = recurrence([part[:, None] for part in inputs], weights, before)
        if self._going is not None and before is not None:
            pairs = zip(after, before, strict=True)
            after = tuple(new.where(self._going.view(-1, *[1] * (new.ndim - 1)), old) for new, old in pairs)
        self._states[layer] = after
        return out[:, 0]

    def select(self, layer: Hashable, index: Index, budget: Budget) -> Tensor:
        (stored,), tiles = self._cache.write(layer, self._slots, index.k), self._tiles_within(None)
        seated, positions = tiles.samples[:, 0], tiles.positions
        keys = stored.index_select(0, tiles.slots).unflatten(0, (len(seated), -1))
        found = ranks(index.q[seated], keys, index.weights[seated], positions // budget.span)
        found.masked_fill_(tiles.hidden(self._step) | ((positions + 1) % budget.span > 0), UNRANKED)
        own = found[tiles.tiles_of, tiles.seat_of].masked_fill_(tiles.absent[..., 0] < 0, UNRANKED).flatten(1)
        best = own.topk(min(budget.blocks, own.shape[1]), sorted=False).values
        return blocks_of(best, self._first_positions + self._step, budget.span)

    def _layout(self, scoring: Scoring, q: Tensor) -> tuple[Tiles, Tensor, Tensor]:
        """The tiles, this step's mask and the KV heads' numbers. Layers of one kind share them, unless they select."""
        tiles, kind = self._tiles_within(scoring.window or scoring.chunk), (scoring.reach, q.shape, q.dtype)
        if kind in self._masks and scoring.selection is None:
            return tiles, *self._masks[kind]
        hidden = tiles.hidden(self._step)
        if scoring.chunk:
            first = (self._first_positions + self._step) // scoring.chunk * scoring.chunk
            hidden |= tiles.positions < first[tiles.samples].mT
        if scoring.selection is not None:
            hidden |= scoring.selection.hides(tiles.samples[:, 0], tiles.positions)
        made = as_mask(hidden, q.shape[2], q.dtype), torch.arange(q.shape[1], device=self._device)[:, None]
        if scoring.selection is None:
            self._masks[kind] = made
        return tiles, *made

    def _tiles_within(self, window: int | None) -> Tiles:
        if window not in self._tiles:
            self._tiles[window] = Tiles.of(self._paths, self._steps, window, self._cache.budget, self._device)
        return self._tiles[window]
