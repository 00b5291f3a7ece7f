"""A source's examples on disk: the examples end to end, an index into them, and hashes of their starts.

All three are memory-mapped. A continuation is stored without the start that it shares with the one before it, and its
mask as the lengths of its runs. So a conversation that became a sequence for each turn takes the room of its trie.
"""

import itertools
import json
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framework.data.cache.summary import SourceSummary
from framework.data.digest import DigestPart, SourceDigest
from framework.data.example import Continuation, Example
from framework.data.prefixes import BLOCK, Places, block_hashes
from framework.data.tokenize.lengths import sequence_length
from framework.data.trie import common_length, trie_size
from framework.system.seal import is_intact, seal

INDEX = np.dtype(
    [
        ("end", "<i8"),  # of its bytes
        ("row", "<i8"),
        ("prompt_key", "<u8"),
        ("prompt", "<i4"),
        ("continuations", "<i4"),
        ("tokens", "<i4"),  # the prompt once, and all continuations
        ("distinct", "<i4"),  # in the trie of its sequences, as a pack holds it
        ("longest", "<i4"),
        ("trained", "<i4"),
    ]
)
_LABELS = (False, True, None)
_FILES = ("contents.json", "index.bin", "examples.bin", "hashes.bin")
_HEADER = 4  # numbers for each continuation

Block = tuple[bytes, NDArray[Any]]  # some examples, and their index counted from the block's start


def pack(examples: Iterable[tuple[Example, int]]) -> Block:
    """A block of examples, each given with its prompt's key."""
    data, entries = bytearray(), []
    for example, prompt_key in examples:
        data += _encoded(example)
        prompt, sides = len(example.prompt), [side.ids for side in example.continuations]
        tokens = prompt + sum(map(len, sides))
        distinct = trie_size([example]) if len(sides) > 1 else tokens
        trained = sum(np.count_nonzero(side.trained) for side in example.continuations)
        counts = prompt, len(sides), tokens, distinct, sequence_length(example), trained
        entries.append((len(data), example.row, prompt_key, *counts))
    return bytes(data), np.array(entries, INDEX)


def hashes_of(examples: Iterable[Example]) -> bytes:
    """The hashes of the blocks of each example's longest sequence."""
    found = bytearray()
    for example in examples:
        if sequence_length(example) >= BLOCK:
            longest = sorted((side.ids for side in example.continuations), key=len)[-1:]
            found += block_hashes(np.concatenate([example.prompt, *longest])).tobytes()
    return bytes(found)


def _encoded(example: Example) -> bytes:
    """An example's bytes: a header for each continuation, the prompt, each one's own ids and runs, and any columns.

    A header is the label, how many ids are those of the continuation before, how many are its own, and the number of
    runs in the mask. The first run is untrained, and may be empty.
    """
    headers, parts, before = [], [example.prompt], example.prompt[:0]
    for side in example.continuations:
        shared = common_length(before, side.ids)
        edges = np.flatnonzero(side.trained != np.append(False, side.trained[:-1])).tolist()
        runs = [end - start for start, end in itertools.pairwise([0, *edges, len(side.ids)])]
        headers += [_LABELS.index(side.label), shared, len(side.ids) - shared, len(runs)]
        parts += [side.ids[shared:], np.array(runs)]
        before = side.ids
    columns = json.dumps(example.columns, default=str).encode() if example.columns else b""
    return np.concatenate([np.array(headers, int), *parts], dtype="<i4").tobytes() + columns


def _decoded(data: NDArray[np.uint8], row: int, prompt_length: int, count: int) -> Example:
    """The example that `_encoded` gave `data` for. It holds no view of `data`."""
    numbers = data[: len(data) - len(data) % 4].view("<i4")
    start = _HEADER * count + prompt_length
    prompt, continuations = numbers[_HEADER * count : start].copy(), []
    ids = prompt[:0]
    for label, shared, own, runs in numbers[: _HEADER * count].reshape(count, _HEADER).tolist():
        ids = np.concatenate([ids[:shared], numbers[start : start + own]])
        trained = (np.arange(runs) % 2 == 1).repeat(numbers[start + own : start + own + runs])
        continuations.append(Continuation(ids, trained, _LABELS[label]))
        start += own + runs
    return Example(row, prompt, tuple(continuations), json.loads(data[4 * start :].tobytes() or b"{}"))


def write(folder: Path, blocks: Iterable[tuple[Block, bytes, DigestPart]], summary: SourceSummary) -> None:
    """Writes a store into `folder`. `summary` is saved last, so reading `blocks` may fill it in."""
    digest, size = SourceDigest(), 0
    with (
        (folder / "examples.bin").open("wb") as examples,
        (folder / "index.bin").open("wb") as index,
        (folder / "hashes.bin").open("wb") as hashes,
    ):
        for (data, entries), its_hashes, part in blocks:
            entries["end"] += size
            size += len(data)
            examples.write(data)
            index.write(entries.tobytes())
            hashes.write(its_hashes)
            digest.add(part)
    (folder / "contents.json").write_text(
        json.dumps({"fingerprint": digest.hexdigest(), "size": size, "summary": vars(summary)})
    )
    for name in _FILES:
        seal(folder / name)


def is_whole(folder: Path) -> bool:
    """Whether `folder` holds a store, as it was written."""
    return all(is_intact(folder / name) for name in _FILES)


class Store:
    """One source's examples, by position. Raises OSError or ValueError if `folder` is missing or incomplete."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        contents = json.loads((folder / "contents.json").read_text())
        self.fingerprint: str = contents["fingerprint"]
        self.summary = SourceSummary.from_json(contents["summary"])
        self.index = _mapped(folder / "index.bin", INDEX, self.summary.examples)
        self._data = _mapped(folder / "examples.bin", np.dtype(np.uint8), contents["size"])

    def __reduce__(self) -> tuple[type["Store"], tuple[Path]]:
        return Store, (self.folder,)

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, position: int) -> Example:
        end, row, _, prompt, count, *_ = self.index[position].item()
        return _decoded(self._data[self.index[position - 1]["end"] if position else 0 : end], row, prompt, count)

    def hashes(self, positions: Places, block: int) -> NDArray[np.uint32]:
        """The hash of block number `block` in each of these examples' longest sequences, which must have it."""
        starts, hashes = self._hashes
        return hashes[starts[positions] + block]

    @cached_property
    def _hashes(self) -> tuple[Places, NDArray[np.uint32]]:
        starts = np.append(0, np.cumsum(self.index["longest"] // BLOCK, dtype=np.int64))
        return starts, _mapped(self.folder / "hashes.bin", np.dtype("<u4"), int(starts[-1]))


def _mapped(file: Path, dtype: np.dtype[Any], count: int) -> NDArray[Any]:
    if file.stat().st_size != count * dtype.itemsize:
        raise ValueError(f"{file} is incomplete")
    return np.asarray(np.memmap(file, dtype, "r")) if count else np.empty(0, dtype)
