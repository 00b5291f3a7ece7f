"""Lays the keys of running samples out in tiles of one size, so that one kernel call attends to them all.

Samples are sorted so that those with a common prefix are neighbours, and are seated `width` to a row. A row lists each
key that any of its samples sees, once. Three samples, of which two share the slots 0, 1, 2, give at a width of 2:

    sample 0: 0 1 2 5        row 0    slot       0 1 2 5 | 6 7 . .       row 1    3 4 . .
    sample 1: 0 1 2 6 7               position   0 1 2 3 | 3 4 . .                0 1 . .
    sample 2: 3 4                     seat 0     x x x x | . . . .                x x . .
                                      seat 1     x x x . | x x . .

Rows are cut into tiles, here of 4 keys, so that a long row costs the short ones no padding and a GPU can share it out.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from framework.distributed.mesh import to_device
from framework.parallel.kernels.masked import HIDDEN, KEYS_MULTIPLE
from framework_plugins.generation.local.cache import Slots, shared_length

Counts = NDArray[np.int64]

_MOST_KEYS = 512  # in a tile
_READING = 8  # about how many samples can attend to a key in the time that it takes to fetch it


@dataclass(frozen=True)
class Tiles:
    """The tiles for a few steps of decoding, on the device."""

    slots: Tensor  # [tiles * keys]
    samples: Tensor  # [tiles, 1, width]: who sits in each seat; spare seats repeat the last sample
    tiles_of: Tensor  # [samples, most tiles]
    seat_of: Tensor  # [samples, 1]
    absent: Tensor  # [samples, most tiles, 1, 1]: -inf where `tiles_of` is only padded, else 0
    positions: Tensor  # [tiles, 1, keys]: each key's, along its path
    behind: Tensor  # [tiles, width, keys]: how far a key is behind the seat's first query; very negative if never seen
    window: int | None

    @classmethod
    def of(cls, paths: Sequence[Slots], steps: int, window: int | None, budget: int, device: torch.device) -> "Tiles":
        """`paths` are the sorted samples' slots, which end with those of the `steps` tokens to come."""
        ends = np.array([len(path) for path in paths])
        shared = np.array([0, *itertools.starmap(shared_length, itertools.pairwise(paths))])
        oldest = np.maximum(ends - steps + 1 - window, 0) if window else np.zeros_like(ends)
        widths = {min(2**power, len(paths)) for power in range(len(paths).bit_length() + 1)}
        choices = [_Rows.of(ends, shared, oldest, width) for width in sorted(widths)]
        rows = min(choices, key=lambda rows: (max(rows.size, budget), rows.size * (_READING + rows.width)))

        def there(array: NDArray[np.generic]) -> Tensor:
            return to_device(torch.from_numpy(array), device)

        slots, positions, seats = rows.keys(paths)
        row_of_tile = np.repeat(np.arange(len(rows.tiles)), rows.tiles)
        samples = np.minimum(row_of_tile[:, None] * rows.width + np.arange(rows.width), len(paths) - 1)
        at = there(positions)[:, None]
        reach = there(_reach(shared, rows.width))[there(row_of_tile[:, None]), there(seats)].mT
        behind = (there((ends - steps)[samples].astype(np.int32))[:, :, None] - at).masked_fill_(at >= reach, -steps)

        row, seat = np.divmod(np.arange(len(paths))[:, None], rows.width)
        nth = np.arange(rows.tiles.max())
        tiles_of = (rows.tiles.cumsum() - rows.tiles)[row] + np.minimum(nth, rows.tiles[row] - 1)
        absent = np.where(nth < rows.tiles[row], 0, -np.inf).astype(np.float32)[:, :, None, None]
        arrays = slots.ravel(), samples[:, None], tiles_of, seat, absent
        slots_of, sitting, tiles, seats_of, padding = map(there, arrays)
        return cls(slots_of, sitting, tiles, seats_of, padding, at, behind, window)

    def hidden(self, step: int) -> Tensor:
        """[tiles, width, keys]: the keys that are off a seat's path at that step, or behind its window."""
        hidden = self.behind < -step
        if self.window:
            hidden |= self.behind >= self.window - step
        return hidden


def as_mask(hidden: Tensor, heads: int, dtype: torch.dtype) -> Tensor:
    """[tiles, 1, width * heads, keys], where each seat has `heads` queries for one KV head."""
    tiles, width, keys = hidden.shape
    mask = hidden.new_zeros(tiles, width, heads, keys, dtype=dtype)
    return mask.masked_fill_(hidden[:, :, None], HIDDEN).view(tiles, 1, -1, keys)


@dataclass(frozen=True)
class _Rows:
    """The samples in rows of one width."""

    width: int
    starts: Counts  # for each sample, the first position that it adds to its row
    tiles: Counts  # for each row
    tile_keys: int

    @classmethod
    def of(cls, ends: Counts, shared: Counts, oldest: Counts, width: int) -> "_Rows":
        firsts = np.arange(0, len(ends), width)
        row, seat = np.divmod(np.arange(len(ends)), width)
        starts = np.maximum(np.where(seat, shared, 0), np.minimum.reduceat(oldest, firsts)[row])
        keys = np.add.reduceat(ends - starts, firsts)
        longest = int(keys.max())
        tile_keys = _parts(longest, _parts(longest, _MOST_KEYS) * KEYS_MULTIPLE) * KEYS_MULTIPLE
        return cls(width, starts, -(-keys // tile_keys), tile_keys)

    @property
    def size(self) -> int:
        return int(self.tiles.sum()) * self.tile_keys

    def keys(self, paths: Sequence[Slots]) -> tuple[Slots, NDArray[np.int32], Counts]:
        """Each key's slot and position, and the seat that added it: all [tiles, keys]. No seat reaches the padding."""
        slots, seats = np.zeros(self.size, np.int64), np.zeros(self.size, np.int64)
        positions = np.full(self.size, np.iinfo(np.int32).max, np.int32)
        places = (self.tiles.cumsum() - self.tiles) * self.tile_keys
        for sample, (path, start) in enumerate(zip(paths, self.starts, strict=True)):
            row, seat = divmod(sample, self.width)
            own = slice(places[row], places[row] + len(path) - start)
            slots[own], positions[own], seats[own] = path[start:], np.arange(start, len(path)), seat
            places[row] = own.stop
        shape = -1, self.tile_keys
        return slots.reshape(shape), positions.reshape(shape), seats.reshape(shape)


def _reach(shared: Counts, width: int) -> NDArray[np.int32]:
    """[rows, seat j, seat i]: of the keys that seat j added, seat i sees those before this position.

    Sorted sequences share as much as the least that any neighbours between them do.
    """
    adder, viewer = np.ogrid[:width, :width]
    with_previous = np.pad(shared, (0, -len(shared) % width)).reshape(-1, 1, width)
    reach = np.minimum.accumulate(np.where(viewer > adder, with_previous, np.iinfo(np.int32).max), axis=2)
    return np.where(viewer < adder, 0, reach).astype(np.int32)


def _parts(total: int, size: int) -> int:
    return -(-total // size)
