"""The layout of `sp=adaptive`: each tree goes to as few ranks as balance allows, and most stay whole on one.

Trees are placed from the costliest down. One goes to 1, 2, 4 or more ranks: the fewest that stay within
two limits: a little above the mean cost, and the tokens that a rank has room for. A rank must also keep enough cost
free for the short rows that it will be given, or a long row's ranks would be left with too few tokens, and the others
with too many. A tree that is split is dealt over its ranks as zigzag would deal it.
"""

import numpy as np
import torch
from torch import Tensor

from framework.parallel.forest import ROOT, Forest, Segment
from framework.parallel.layout import CRUMB, TokenLayout, zigzag

_SLACK = 0.025  # above the mean, in cost and in tokens; a cut is never worth less than a crumb's cost
_WORTH_A_CUT, _WORTH_MORE_RANKS = 0.01, 0.002  # the load that each must save, where no choice is within the slack


def adaptive_layout(
    forest: Forest, degree: int, predictors: Tensor | None, pairs_per_token: float, room: int
) -> TokenLayout:
    """`pairs_per_token` is a token's cost outside attention, in query-key pairs. `room` is a rank's share of a pack."""
    start, end, _, first = forest.table.double()
    tokens, pairs = (
        forest.trees.bincount(values).numpy()
        for values in (end - start, (end - start) * (first + (end - start + 1) / 2))
    )
    ranks_of = _place(tokens, pairs_per_token * tokens + pairs, degree, CRUMB * pairs_per_token, room)

    tree = forest.trees.repeat_interleave((end - start).long())
    owner = torch.tensor([ranks[0] for ranks in ranks_of])[tree]
    split = [number for number, ranks in enumerate(ranks_of) if len(ranks) > 1]
    members = tree.argsort(stable=True).split(tokens.astype(int).tolist()) if split else ()
    for number in split:
        own, ranks = members[number], torch.from_numpy(ranks_of[number])
        asked = None if predictors is None else torch.searchsorted(own, predictors[tree[predictors] == number])
        owner[own] = ranks[TokenLayout.of(_alone(forest, number), zigzag, len(ranks), predictors=asked).owner]
    return TokenLayout(owner, degree)


def _place(tokens: np.ndarray, costs: np.ndarray, degree: int, least_gain: float, room: int) -> list[np.ndarray]:
    """The ranks of each tree, from its tokens and its cost."""
    mean_cost, mean_tokens = costs.sum() / degree, tokens.sum() / degree
    most_tokens, allowed = max(room, mean_tokens), 1 + max(_SLACK, least_gain / mean_cost)
    fewest_tokens = 2 * mean_tokens - most_tokens
    light = costs / tokens <= max(mean_cost / mean_tokens, (costs / tokens).min())
    filling = costs[light].sum() / tokens[light].sum()  # what a token of a short row costs

    # Powers of two nest in one another, so they leave no odd ranks that no long row can use.
    counts = np.unique([degree, *2 ** np.arange(degree.bit_length())])
    cost, held, found = np.zeros(degree), np.zeros(degree), [counts[:0]] * len(tokens)
    for tree in np.argsort(-costs, kind="stable").tolist():
        # [counts, ranks]: the load that a rank would be heading for, with its part of this tree. 1 is the mean.
        then = held + tokens[tree] / counts[:, None]
        heading = cost + costs[tree] / counts[:, None] + np.maximum(fewest_tokens - then, 0) * filling
        loads = np.maximum(heading / mean_cost, then / most_tokens)
        worst = np.sort(loads)[np.arange(len(counts)), counts - 1]
        limits = np.maximum(worst.min() + np.where(counts == 1, _WORTH_A_CUT, _WORTH_MORE_RANKS), allowed)
        choice = int((worst <= limits).argmax())
        found[tree] = ranks = np.sort(np.lexsort((cost, loads[choice] > limits[choice]))[: counts[choice]])
        cost[ranks] += costs[tree] / len(ranks)
        held[ranks] += tokens[tree] / len(ranks)
    return found


def _alone(forest: Forest, tree: int) -> Forest:
    """One tree as a pack of its own."""
    places, segments, reached = {ROOT: ROOT}, list[Segment](), 0
    for index in (forest.trees == tree).nonzero()[:, 0].tolist():
        start, end, parent = forest.segments[index]
        places[index] = len(segments)
        segments.append(Segment(reached, reached + end - start, places[parent]))
        reached += end - start
    return Forest(tuple(segments))
