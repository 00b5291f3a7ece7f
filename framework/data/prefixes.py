"""Sorts the rows of a whole data set by how they start, from hashes of their blocks of tokens."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from framework.data.example import Ids

# These two decide the order of `sampler=grouped`, which a resumed run must find again.
BLOCK = 32  # tokens under one hash
_WEIGHTS = np.full(BLOCK, 0x9E3779B97F4A7C15, np.uint64).cumprod()

Places = NDArray[np.int64]


class PrefixOrder(NamedTuple):
    """Rows in an order in which all that start alike are neighbours, as the leaves of their trie are."""

    rows: Places
    shared: Places  # the tokens that each has in common with the one before, in whole blocks


def block_hashes(ids: Ids) -> NDArray[np.uint32]:
    """A hash of each whole block of a sequence."""
    blocks = ids[: len(ids) - len(ids) % BLOCK].reshape(-1, BLOCK)
    return (blocks.astype(np.uint64) @ _WEIGHTS >> np.uint64(32)).astype("<u4")


def sort_by_prefix(blocks: Places, hashes: Callable[[Places, int], Places]) -> PrefixOrder:
    """Sorts rows by their first block, then those that tie by their second, and so on.

    `blocks` has each row's number of blocks, and `hashes(rows, n)` gives those rows' block number n. A row is read only
    for as long as it ties with another.
    """
    rows, shared = np.arange(len(blocks)), np.zeros(len(blocks), np.int64)
    tied, ties = (
        np.arange(len(blocks)),
        np.zeros(len(blocks), np.int64),
    )  # places in `rows`, and the tie that each is in
    for depth in itertools.count():
        if not len(tied):
            break
        going_on = blocks[rows[tied]] > depth
        keys = ties << 33 | going_on.astype(np.int64) << 32
        keys[going_on] |= hashes(rows[tied[going_on]], depth)
        order = keys.argsort(kind="stable")
        rows[tied], keys = rows[tied[order]], keys[order]
        as_before = np.append(False, keys[1:] == keys[:-1]) & going_on[order]
        shared[tied[as_before]] += BLOCK
        still = as_before | np.append(as_before[1:], False)
        tied, ties = tied[still], np.cumsum(~as_before)[still]
    return PrefixOrder(rows, shared)
