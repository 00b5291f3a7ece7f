"""The shape of a pack: which tokens see which."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

__all__ = ["ROOT", "Segment"]

ROOT = -1


class Segment(NamedTuple):
    """A run of consecutive tokens of a pack, which follows on from its parent segment."""

    start: int
    end: int
    parent: int = ROOT  # the index of an earlier segment


class Chains(NamedTuple):
    """A forest's chains: stretches of the pack in which each segment is the parent of the next. Each is [chains].

    A leaf is a chain of its own, since leaves are where most targets lie. In depth-first order with the largest child
    first, a trunk is one chain however many twigs it has, and `depth` is at most log2(leaves) + 1.
    """

    start: Tensor
    end: Tensor
    parent: Tensor  # the chain that it forks from, or ROOT
    fork: Tensor  # the end of the segment that it follows on from
    first: Tensor  # its first position along its path
    depth: Tensor  # how many chains it descends from


@dataclass(frozen=True)
class Forest:
    """Segments that tile a pack. A token sees its segment's ancestors, and its own segment up to itself."""

    segments: tuple[Segment, ...]
    # The start and end of each run, such as a picture, in which some layers let a token see those after it too.
    # Runs are disjoint, and each lies inside one segment.
    both_ways: tuple[tuple[int, int], ...] = ()

    def __post_init__(self) -> None:
        reached = 0
        for index, (start, end, parent) in enumerate(self.segments):
            if start != reached or end <= start or not ROOT <= parent < index:
                raise ValueError(
                    f"segment {index} is {(start, end, parent)}: segments must be non-empty, follow one another "
                    "from 0 without a gap, and come after their parents"
                )
            reached = end

    @property
    def size(self) -> int:
        return self.segments[-1].end

    @cached_property
    def table(self) -> Tensor:
        """Each segment's start, end, parent, and first position along its path: [4, segments]."""
        firsts: list[int] = []
        for segment in self.segments:
            parent = self.segments[segment.parent]
            firsts.append(0 if segment.parent == ROOT else firsts[segment.parent] + parent.end - parent.start)
        return torch.cat([torch.tensor(self.segments).T, torch.tensor([firsts])]).contiguous()

    @cached_property
    def leaves(self) -> Tensor:
        """Whether each segment has no child: [segments]."""
        return ~torch.isin(torch.arange(len(self.segments)), self.table[2])

    @cached_property
    def chains(self) -> Chains:
        start, end, parent, first = self.table
        heads = (parent == ROOT) | (parent != torch.arange(len(start)) - 1) | self.leaves
        above = torch.where(parent == ROOT, ROOT, heads.cumsum(0)[parent] - 1)[heads]
        depths: list[int] = []
        for chain in above.tolist():
            depths.append(0 if chain == ROOT else depths[chain] + 1)
        fork = end[parent[heads]]
        return Chains(start[heads], end[heads.roll(-1)], above, fork, first[heads], torch.tensor(depths))

    def segment_of(self, tokens: Tensor) -> Tensor:
        return torch.searchsorted(self.table[1], tokens, right=True)

    @cached_property
    def trees(self) -> Tensor:
        """The number of each segment's tree: [segments]."""
        numbers: list[int] = []
        roots = itertools.count()
        for segment in self.segments:
            numbers.append(next(roots) if segment.parent == ROOT else numbers[segment.parent])
        return torch.tensor(numbers)

    def tree_of(self, tokens: Tensor) -> Tensor:
        return self.trees[self.segment_of(tokens)]

    def paths_through(self, lasts: Sequence[int]) -> Tensor:
        """For each token, how many of the paths that end at these tokens have it: [tokens]."""
        start, end, _, _ = self.table
        ends = torch.tensor(lasts, dtype=torch.long)
        entering = self.segment_of(ends).bincount(minlength=len(start)).tolist()
        for index, segment in reversed(list(enumerate(self.segments))):
            if segment.parent != ROOT:
                entering[segment.parent] += entering[index]
        ending = ends.bincount(minlength=self.size)
        ended = ending.cumsum(0) - ending  # before each token, in the order of the pack
        return (torch.tensor(entering) + ended[start]).repeat_interleave(end - start) - ended

    def run_ends(self, tokens: Tensor) -> Tensor:
        """Where each token's run of `both_ways` ends. A token outside them is a run of its own."""
        start, end = torch.tensor([(0, 0), *sorted(self.both_ways)]).T.contiguous()
        return end[torch.searchsorted(start, tokens, right=True) - 1].maximum(tokens + 1)

    def positions(self, tokens: Tensor) -> Tensor:
        """How many tokens come before each of these on its own path."""
        start, _, _, first = self.table
        return tokens + (first - start)[self.segment_of(tokens)]
