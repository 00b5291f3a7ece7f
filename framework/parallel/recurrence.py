"""Recurrences and convolutions along all paths of a forest. `Scan` runs the first, and `Halo` the second.

A segment starts from its parent's last state, so a shared prefix is scanned once. Segments that are equally far from
their deepest leaf do not depend on one another, and make one batch: all leaves do, and so all samples of a prompt.

A trunk with n twigs would still take n calls, one after another. So it is first crossed in sqrt(n) strides, which only
give states, and then the segments of all strides run side by side. For a trunk of nine segments, in strides of three:

    call 1: 0-2    call 2: 3-5    call 3: 0, 3, 6    call 4: 1, 4, 7    call 5: 2, 5, 8    call 6: the twigs

Both need padding, so they are for a recurrence with `ignores_zeros = True`, whose state stays as it is at a token whose
inputs are all zero. For any other, only segments of equal length share a call.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from framework.parallel.exchanges import trade
from framework.parallel.forest import ROOT, Forest, Segment
from framework.parallel.layout import TokenLayout
from framework.parallel.mesh import RankGroup, to_device
from framework.parallel.rectangles import spread

State = tuple[Tensor, ...]  # each [batch, ...]

# A layer that carries a state from token to token, each head on its own:
# (inputs [batch, length, heads, size], weights [heads, size], state or None) -> ([batch, length, heads, size], state)
Recurrence = Callable[[Sequence[Tensor], Sequence[Tensor], State | None], tuple[Tensor, State]]
# [batch, reach + length, channels] -> [batch, length, any channels], where each result reads `reach + 1` neighbours
Convolution = Callable[[Tensor], Tensor]

_SHORT_TRUNK = 16  # segments: up to here, strides save too few calls to be worth scanning a trunk twice
_FREE_PADDING = 64  # tokens of a sequence: the kernels' chunk


class _Call(NamedTuple):
    """One batch. Its pieces are segments or strides."""

    pieces: list[int]
    parents: list[int]
    length: int


@dataclass(frozen=True)
class Scan:
    """The calls for one forest, which all layers share."""

    calls: Sequence[_Call]
    last_use: dict[int, int]  # for each piece with children, the last call that starts from its state
    tokens: Tensor  # [slots]: the token in each place of each call's batch
    padding: Tensor  # [slots, 1, 1]
    slots: Tensor  # [pack tokens]: where each token's output is

    @classmethod
    def of(cls, forest: Forest, pads: bool, device: torch.device) -> "Scan":
        pieces = _with_strides(forest) if pads else list(forest.segments)
        calls = [call for wave in _waves(pieces) for call in _batches(pieces, wave, pads)]
        order = torch.tensor([piece for call in calls for piece in call.pieces])
        widths = torch.tensor([call.length for call in calls for _ in call.pieces])
        start, end, _ = torch.tensor(pieces)[order].T
        tokens = spread(start, widths)
        padding = tokens >= end.repeat_interleave(widths)
        first_slots = (widths.cumsum(0) - widths)[order.argsort()[: len(forest.segments)]]
        slots = spread(first_slots, forest.table[1] - forest.table[0])
        last_use = {parent: number for number, call in enumerate(calls) for parent in call.parents}
        indices = tokens.masked_fill(padding, 0), padding[:, None, None], slots
        return cls(calls, last_use, *(to_device(index, device) for index in indices))

    def run(self, recurrence: Recurrence, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
        """The outputs for `inputs`, each [pack tokens or more, heads, size]."""
        # Gathered and split once: slicing for each call would make backward write a whole tensor for each.
        sizes = [len(call.pieces) * call.length for call in self.calls]
        batches = [part.index_select(0, self.tokens).masked_fill_(self.padding, 0).split(sizes) for part in inputs]
        states: dict[int, State] = {}
        outputs = []
        for number, (call, *parts) in enumerate(zip(self.calls, *batches, strict=True)):
            before = None
            if call.parents[0] != ROOT:
                before = tuple(map(torch.cat, zip(*(states[parent] for parent in call.parents), strict=True)))
                for parent in {parent for parent in call.parents if self.last_use[parent] == number}:
                    del states[parent]
            out, after = recurrence([part.unflatten(0, (-1, call.length)) for part in parts], weights, before)
            outputs.append(out.flatten(0, 1))
            for piece, *own in zip(call.pieces, *(part.split(1) for part in after), strict=True):
                if piece in self.last_use:
                    states[piece] = tuple(own)
        return torch.cat(outputs).index_select(0, self.slots)


def _with_strides(forest: Forest) -> list[Segment]:
    """The segments, and after them the strides. A segment that follows a stride's last has the stride as its parent."""
    pieces = list(forest.segments)
    heads = forest.segment_of(forest.chains.start).tolist()
    for first, end in itertools.pairwise([*heads, len(pieces)]):
        if end - first > _SHORT_TRUNK:
            for start, following in itertools.pairwise(range(first, end, math.isqrt(end - first))):
                pieces.append(pieces[start]._replace(end=pieces[following].start))
                pieces[following] = pieces[following]._replace(parent=len(pieces) - 1)
    return pieces


def _waves(pieces: Sequence[Segment]) -> list[list[int]]:
    """The pieces by their distance from their deepest leaf, the farthest first. Roots have no state, and go apart."""
    heights: dict[int, int] = defaultdict(int)
    waves: dict[tuple[int, bool], list[int]] = defaultdict(list)
    for index in sorted(range(len(pieces)), key=lambda index: -pieces[index].start):  # children before parents
        parent = pieces[index].parent
        heights[parent] = max(heights[parent], heights[index] + 1)
        waves[heights[index], parent == ROOT].append(index)
    return [waves[key] for key in sorted(waves, reverse=True)]


def _batches(pieces: Sequence[Segment], wave: Sequence[int], pads: bool) -> list[_Call]:
    """A wave's calls. Padding at most doubles a piece, or fills a kernel's chunk."""
    batches: list[_Call] = []
    for length, index in sorted(((pieces[index].end - pieces[index].start, index) for index in wave), reverse=True):
        if not batches or batches[-1].length > (max(2 * length, _FREE_PADDING) if pads else length):
            batches.append(_Call([], [], length))
        batches[-1].pieces.append(index)
        batches[-1].parents.append(pieces[index].parent)
    return batches


@dataclass(frozen=True)
class Halo:
    """What one rank needs, and gives, for a pack's convolutions: functions of a token and the `reach` before it.

    A rank's tokens fall into runs that follow on from one another. Each run gets the tokens before it on its path put
    in front, from whichever ranks own them, and one plain convolution then serves all runs. At a reach of 2, a rank
    that owns the tokens 0, 1 and 6, 7 of a sequence convolves `. . 0 1 4 5 6 7`, where a dot is zeros.
    """

    group: RankGroup
    counts: tuple[list[int], list[int]] | None  # the rows sent to each rank and received from it; None if none cross
    given: Tensor  # which of its own tokens it sends
    rows: Tensor  # the runs with their histories, as indices into: its own tokens, those received, a row of zeros
    results: Tensor  # [own tokens]: where each one's result is

    @classmethod
    def of(cls, forest: Forest, layout: TokenLayout, reach: int, group: RankGroup, device: torch.device) -> "Halo":
        owner, mine, size = layout.owner, layout.tokens[group.index], forest.size
        begins, history = _histories(forest, owner, reach)
        asker = owner[begins, None].expand_as(history)
        holder = torch.where(history == ROOT, asker, owner[history])
        crosses = asker != holder
        # Both sides list a message's tokens in the same order: by the other rank, and then by token.
        sent = (asker * size + history)[crosses & (holder == group.index)].unique()
        wanted = holder * size + history
        received = wanted[crosses & (asker == group.index)].unique()

        count = layout.sizes[group.index]
        found = torch.where(crosses, count + torch.searchsorted(received, wanted), layout.local_index[history])
        found = found.masked_fill(history == ROOT, count + len(received))[owner[begins] == group.index]
        own_begins = begins[mine] if len(mine) else torch.tensor([False])  # a dummy has only zeros before it
        places = torch.arange(count) + reach * own_begins.cumsum(0).clamp(min=1)
        rows = torch.full((int(places[-1]) + 1,), count + len(received))
        rows[places] = torch.arange(count)
        rows[places[own_begins, None] + torch.arange(-reach, 0)] = found

        to, of = ((message // size).bincount(minlength=group.size).tolist() for message in (sent, received))
        indices = layout.local_index[sent % size], rows, places - reach
        return cls(group, (to, of) if crosses.any() else None, *(to_device(index, device) for index in indices))

    def convolve(self, convolution: Convolution, values: Tensor) -> Tensor:
        """[own tokens, channels] in and out. Collective, in backward too."""
        received = [trade(values.index_select(0, self.given), *self.counts, self.group)] if self.counts else []
        signal = torch.cat([values, *received, torch.zeros_like(values[:1])]).index_select(0, self.rows)
        return convolution(signal[None])[0].index_select(0, self.results)


def _histories(forest: Forest, owner: Tensor, reach: int) -> tuple[Tensor, Tensor]:
    """Whether each token begins a run; and the tokens before each run, as [runs, reach], with ROOT for none."""
    start, end, parent, _ = forest.table
    neighbour = torch.arange(forest.size) - 1
    previous = torch.cat([neighbour, torch.tensor([ROOT])])  # so that before ROOT there is ROOT again
    previous[start] = torch.where(parent == ROOT, ROOT, end[parent] - 1)
    begins = (previous[:-1] == ROOT) | (previous[:-1] != neighbour) | (owner != owner.roll(1))
    history, tokens = torch.empty(int(begins.sum()), reach, dtype=torch.long), begins.nonzero()[:, 0]
    for column in reversed(range(reach)):
        history[:, column] = tokens = previous[tokens]
    return begins, history


@dataclass(frozen=True)
class AsRecurrence:
    """A convolution as a `Recurrence` of one head, whose state is the last inputs. Generation's caches run it so."""

    convolution: Convolution
    reach: int

    def __call__(self, inputs: Sequence[Tensor], _: Sequence[Tensor], state: State | None) -> tuple[Tensor, State]:
        values = inputs[0][:, :, 0]
        (history,) = state or (values.new_zeros(len(values), self.reach, values.shape[2]),)
        signal = torch.cat([history, values], dim=1)
        return self.convolution(signal)[:, :, None], (signal[:, values.shape[1] :],)
