"""Collators: where in a pack each example's tokens go."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from framework.data.example import Example, Ids
from framework.data.trie import Stretch, Trie, trie_size
from framework.packing.collator import PAD, Arrangement
from framework.parallel.forest import ROOT, Segment

__all__ = ["Packed", "Padded", "Tree"]


@dataclass(frozen=True)
class Tree:
    """A trie of the pack's sequences, in which a common prefix is held once unless it is too short to pay."""

    degree: int

    def size(self, examples: Sequence[Example]) -> int:
        return trie_size(examples)

    def arrange(self, examples: Sequence[Example]) -> Arrangement:
        stretches, lengths = Trie(examples).stretches(), [len(c.ids) for e in examples for c in e.continuations]
        parts, segments, starts, end = list[Ids](), list[Segment](), [(0, 0)] * len(lengths), 0
        placed = {ROOT: ROOT}  # a stretch's index -> its segment's
        for index in _largest_first(stretches):
            stretch, placed[index] = stretches[index], len(segments)
            if stretch.parent == ROOT:
                root = end
            for number, tokens in stretch.ends:
                starts[number] = root, end + tokens - lengths[number]
            parts += stretch.parts
            segments.append(Segment(end, end := end + stretch.length, placed[stretch.parent]))
        return Arrangement(np.concatenate(parts), segments, starts)


@dataclass(frozen=True)
class Packed:
    """Whole sequences, one after another."""

    degree: int

    def size(self, examples: Sequence[Example]) -> int:
        return sum(_lengths(examples))

    def arrange(self, examples: Sequence[Example]) -> Arrangement:
        return _in_slots(examples, _lengths(examples), rows=1)


@dataclass(frozen=True)
class Padded:
    """Whole sequences as rows, padded at the end to a length that every layout divides evenly."""

    degree: int

    def size(self, examples: Sequence[Example]) -> int:
        return sum(self._widths(examples))

    def arrange(self, examples: Sequence[Example]) -> Arrangement:
        widths = self._widths(examples)
        return _in_slots(examples, widths, rows=len(widths))

    def _widths(self, examples: Sequence[Example]) -> list[int]:
        lengths = _lengths(examples)
        return [max(lengths) + -max(lengths) % (2 * self.degree)] * len(lengths)


def _largest_first(stretches: Sequence[Stretch]) -> Iterator[int]:
    """The stretches depth first, and of each one's children the one with the most leaves first.

    A path then jumps only where it leaves at least half of the leaves behind, so it is a few unbroken runs of the pack.
    """
    children: list[list[int]] = [[] for _ in range(len(stretches) + 1)]  # the last is ROOT's
    leaves = [0] * len(children)  # below each
    for index in reversed(range(len(stretches))):
        parent = stretches[index].parent
        leaves[index] = leaves[index] or 1
        leaves[parent] += leaves[index]
        children[parent].append(index)
    waiting = children[ROOT]
    while waiting:
        yield (index := waiting.pop())
        if children[index]:
            waiting += sorted(children[index], key=lambda child: (leaves[child], stretches[child].length))


def _lengths(examples: Sequence[Example]) -> list[int]:
    return [len(e.prompt) + len(c.ids) for e in examples for c in e.continuations]


def _in_slots(examples: Sequence[Example], widths: Sequence[int], rows: int) -> Arrangement:
    """Each sequence at the start of a segment of its own."""
    ids = np.full(sum(widths), PAD, dtype=np.int32)
    segments, starts, slot = [], [], 0
    sequences = ((e.prompt, c.ids) for e in examples for c in e.continuations)
    for (prompt, continuation), width in zip(sequences, widths, strict=True):
        start = slot + len(prompt)
        ids[slot:start], ids[start : start + len(continuation)] = prompt, continuation
        segments.append(Segment(slot, slot + width, ROOT))
        starts.append((slot, start))
        slot += width
    return Arrangement(ids, segments, starts, rows)
