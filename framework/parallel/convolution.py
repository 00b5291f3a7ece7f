"""Convolutions along a path: functions of a token and of a fixed number of those before it.

A rank's tokens fall into runs that follow on from one another. Each run gets the `reach` tokens before it on its path
put in front, from whichever ranks own them, and one plain convolution then serves all runs. At a reach of 2, a rank
that owns the tokens 0, 1 and 6, 7 of a sequence convolves `. . 0 1 4 5 6 7`, where a dot is zeros.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from framework.distributed.mesh import RankGroup, to_device
from framework.parallel.exchanges.all_to_all import trade
from framework.parallel.forest import ROOT, Forest
from framework.parallel.layout import TokenLayout
from framework.parallel.scanning import State

# [batch, reach + length, channels] -> [batch, length, any channels], where each result reads `reach + 1` neighbours
Convolution = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Halo:
    """What one rank needs, and gives, for the convolutions of one reach over a pack."""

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
