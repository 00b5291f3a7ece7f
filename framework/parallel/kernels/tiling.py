"""Cuts a rectangle into tiles whose masks are small."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from framework.parallel.rectangles import Rectangle


class Tile(NamedTuple):
    """A part of a rectangle, with its mask."""

    queries: slice
    keys: slice
    hidden: Tensor | None  # [queries, keys]: the pairs that are not visible, if there are any


def tiles(
    rectangle: Rectangle, most_queries: int, most_keys: int | None, device: torch.device, skip: int = 0
) -> Iterator[Tile]:
    """The tiles of a rectangle that hold a visible pair, leaving out its first `skip` queries."""
    q_start, q_end, k_start, k_end = rectangle[:4]
    low, high = (bound + k_start - q_start for bound in rectangle.band())
    for top in range(q_start + skip, q_end, most_queries):
        bottom = min(top + most_queries, q_end)
        first, last = max(k_start, top + low), min(k_end, bottom + high)
        for left in range(first, last, most_keys or last):
            right = min(left + (most_keys or last), last)
            hidden = None
            if left - (bottom - 1) < low or right - 1 - top > high:
                offset = torch.arange(left, right, device=device) - torch.arange(top, bottom, device=device)[:, None]
                hidden = (offset < low) | (offset > high)
            yield Tile(slice(top, bottom), slice(left, right), hidden)
