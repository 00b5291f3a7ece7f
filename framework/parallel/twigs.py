"""Deals many short twigs to the ranks together, so that they are not each cut into a crumb for every rank.

The twigs are laid end to end in two rows, one of those that predict targets and one of the rest, each in the order of
their positions. A row is cut into equal rounds, and each round is dealt as one chain. Every rank so gets as many
tokens and targets, cheap and dear ones alike, and a round cuts only 2 x degree twigs.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from framework.parallel.rectangles import spread

CRUMB = 128  # tokens: a piece that is shorter leaves a kernel's tile partly empty
_TWIGS_IN_A_ROUND = 4  # with fewer, dealing them together saves too little
_STRETCH = 32  # tokens: a twig is split where its targets begin or end, if both sides are this long
# How far twigs may lift a rank above the mean: as a share of its attention, and in targets for each of its tokens.
_ATTENTION_SLACK, _TARGET_SLACK = 0.01, 0.02


def deal_together(
    start: Tensor, lengths: Tensor, seen: Tensor, targets: Tensor, rule: Callable[[Tensor, int], Tensor], degree: int
) -> tuple[Tensor, Tensor] | None:
    """The twigs' tokens and their owners, in the fewest rounds that are balanced; None if they are best dealt alone.

    For each token of the pack, `seen` is how many keys it sees, and `targets` how many labels it predicts.
    """
    slacks = (seen, _ATTENTION_SLACK * float(seen.sum()) / degree), (targets, _TARGET_SLACK * len(seen) / degree)
    tokens, rounds = spread(start, lengths), 1
    heads = _stretch_heads(targets[tokens] > 0, lengths)
    while rounds * _TWIGS_IN_A_ROUND <= len(lengths):
        # Positions rise within a twig, so one that is longer than a rank's piece is sorted in parts.
        longest = max(len(tokens) // (2 * degree * rounds), CRUMB)
        rows = _rows(tokens, heads, longest, seen, targets)
        sizes = torch.cat([(torch.arange(rounds + 1) * len(row) // rounds).diff() for row in rows])
        dealt, owner = torch.cat(rows), rule(sizes, degree)
        loads = ((torch.bincount(owner, cost[dealt].double(), minlength=degree), slack) for cost, slack in slacks)
        if all(load.max() - load.mean() <= slack for load, slack in loads):
            return dealt, owner
        rounds += max(rounds // 2, 1)
    return None


def _stretch_heads(predicts: Tensor, lengths: Tensor) -> Tensor:
    """Where each twig begins among the twigs' tokens, and each long stretch of it with targets or without."""
    firsts = lengths.cumsum(0) - lengths
    edges = torch.cat([firsts, predicts.diff().nonzero()[:, 0] + 1]).unique()
    long = edges.diff(append=torch.tensor([len(predicts)])) >= _STRETCH
    return edges[torch.isin(edges, firsts) | (long & long.roll(1))]


def _rows(tokens: Tensor, heads: Tensor, longest: int, seen: Tensor, targets: Tensor) -> list[Tensor]:
    """The tokens of the parts that mostly predict targets, and of the others. No part is longer than `longest`."""
    lengths = heads.diff(append=torch.tensor([len(tokens)]))
    counts = -(-lengths // longest)
    stretch = torch.repeat_interleave(counts)
    firsts = heads[stretch] + spread(torch.zeros_like(counts), counts) * lengths[stretch] // counts[stretch]
    sizes = firsts.diff(append=torch.tensor([len(tokens)]))
    trained = torch.bincount(torch.repeat_interleave(sizes), targets[tokens].double()) >= sizes / 2
    order = seen[tokens[firsts + sizes // 2]].argsort(stable=True)
    return [tokens[spread(firsts[parts], sizes[parts])] for parts in (order[trained[order]], order[~trained[order]])]
