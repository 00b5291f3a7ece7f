"""Collators: where in a pack each example's tokens go."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from framework.data.example import Example
from framework.packing.collator import PAD, Arrangement
from framework.parallel.forest import ROOT, Segment

__all__ = ["Packed", "Padded", "Tree"]


@dataclass(frozen=True)
class Tree:
    """Each prompt once, with its continuations as its children."""

    degree: int

    def size(self, examples: Sequence[Example]) -> int:
        return sum(len(e.prompt) + sum(len(c.ids) for c in e.continuations) for e in examples)

    def arrange(self, examples: Sequence[Example]) -> Arrangement:
        parts, segments, starts, end = [], list[Segment](), [], 0
        for example in examples:
            root, prompt_start, end = len(segments), end, end + len(example.prompt)
            parts.append(example.prompt)
            segments.append(Segment(prompt_start, end, ROOT))
            for continuation in example.continuations:
                start, end = end, end + len(continuation.ids)
                parts.append(continuation.ids)
                segments.append(Segment(start, end, root))
                starts.append((prompt_start, start))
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
