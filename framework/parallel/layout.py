"""Which rank of an SP group owns which token.

Each chain of the forest is dealt on its own, and so is the part of a chain that holds targets, so that the work of
attention and of the LM head spreads over all ranks. The tokens that do not divide go to the ranks in turn, from chain
to chain. Where many twigs are too short to cut so finely, they are dealt together, and most stay whole.
`adaptive_layout` first chooses the ranks of each tree, and then deals it over those in the same way.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from framework.parallel.forest import ROOT, Forest, Segment
from framework.parallel.rectangles import spread

# (lengths of chains, degree) -> the owner of each token
OwnerRule = Callable[[Tensor, int], Tensor]

CRUMB = 128  # tokens: a piece that is shorter leaves a kernel's tile partly empty
_TWIGS_IN_A_ROUND = 4  # with fewer, dealing them together saves too little
_SLACK = 0.005  # how far twigs may lift a rank's attention above the mean, as a share of it
_PLACING_SLACK = 0.025  # above the mean, in cost and in tokens; a cut is never worth less than a crumb's cost
_WORTH_A_CUT, _WORTH_MORE_RANKS = 0.01, 0.002  # the load that each must save, where no choice is within the slack


@dataclass(frozen=True)
class TokenLayout:
    """The owner of each token of a pack, among the ranks of an SP group."""

    owner: Tensor  # [pack tokens]
    degree: int

    @classmethod
    def of(
        cls,
        forest: Forest,
        owner_rule: OwnerRule,
        ring_degree: int,
        ulysses_degree: int = 1,
        predictors: Tensor | None = None,
    ) -> "TokenLayout":
        """Deals tokens to the members of the ring, and stripes each member's over its Ulysses group.

        `predictors` are the tokens that predict the pack's targets. Without them, only leaves are taken to hold any.
        """
        if ring_degree == 1 or owner_rule in (striped, unbroken):  # these take no notice of chains
            members = cls(owner_rule(torch.tensor([forest.size]), ring_degree), ring_degree)
        else:
            members = cls(_owners(forest, predictors, owner_rule, ring_degree), ring_degree)
        if ulysses_degree == 1:
            return members
        owner = members.owner * ulysses_degree + members.local_index % ulysses_degree
        return cls(owner, ring_degree * ulysses_degree)

    @cached_property
    def counts(self) -> list[int]:
        return torch.bincount(self.owner, minlength=self.degree).tolist()

    @cached_property
    def sizes(self) -> list[int]:
        """The length of each rank's tensors: a rank with no token holds a dummy, which no plan mentions."""
        return [max(count, 1) for count in self.counts]

    @cached_property
    def tokens(self) -> tuple[Tensor, ...]:
        """Each rank's tokens, as rising indices into the pack."""
        return self.owner.to(torch.int16).argsort(stable=True).split(self.counts)

    @cached_property
    def local_index(self) -> Tensor:
        """Each token's place among its owner's: [pack tokens]."""
        index = torch.empty_like(self.owner)
        index[torch.cat(self.tokens)] = torch.cat([torch.arange(count) for count in self.counts])
        return index

    def padded_index(self) -> Tensor:
        """Each token's place when all ranks' tensors are padded to one length and joined: [pack tokens]."""
        return self.owner * max(self.sizes) + self.local_index


def _owners(forest: Forest, predictors: Tensor | None, owner_rule: OwnerRule, degree: int) -> Tensor:
    heads, trained = _cuts(forest, predictors)
    start, _, parent, first = forest.table[:, heads]
    lengths = start.diff(append=torch.tensor([forest.size]))
    # Roots are never twigs: padded rows and ring-flash-attn need every sequence to be dealt alike.
    short = (parent != ROOT) & (lengths < 2 * degree * CRUMB)
    middle = first + lengths / 2  # the keys that a token sees, on average
    slack = _SLACK * float((middle.double() * lengths).sum()) / degree
    owner, alone, dealt = torch.empty(forest.size, dtype=torch.long), torch.ones_like(short), 0
    for kind in (trained[heads], ~trained[heads]):  # apart, so that targets balance too
        twigs = (short & kind).nonzero()[:, 0]
        twigs = twigs[middle[twigs].argsort(stable=True)]
        together = _in_rounds(first[twigs], lengths[twigs], degree, slack)
        if together is not None:
            owner[spread(start[twigs], lengths[twigs])] = (together + dealt) % degree
            alone[twigs], dealt = False, dealt + len(together)
    owner[alone.repeat_interleave(lengths)] = (owner_rule(lengths[alone], degree) + dealt) % degree
    return owner


def _cuts(forest: Forest, predictors: Tensor | None) -> tuple[Tensor, Tensor]:
    """For each segment, whether it is dealt apart from the one before it, and whether it lies among targets.

    A chain is cut before its first segment with targets and after its last. A segment's last token does not count,
    since it predicts for the segment's children.
    """
    start, end, _, _ = forest.table
    holds = forest.leaves.clone()
    if predictors is not None:
        segment = forest.segment_of(predictors)
        holds[segment[predictors + 1 < end[segment]]] = True
    heads = torch.isin(start, forest.chains.start)
    chain, through = heads.cumsum(0) - 1, holds.cumsum(0)
    before = through - holds.long()
    trained = (through > before[heads][chain]) & (before < through[heads.roll(-1)][chain])
    return heads | (trained != trained.roll(1)), trained


def _in_rounds(first: Tensor, lengths: Tensor, degree: int, slack: float) -> Tensor | None:
    """Owners for twigs that are laid end to end, in the order of their positions; None if they are best dealt alone.

    The row of twigs is cut into equal rounds, each dealt by `zigzag`. Every rank so gets as many tokens, cheap and
    dear ones alike, and a round cuts at most 2 x degree twigs. It takes the fewest rounds that balance attention.
    """
    seen, rounds = spread(first, lengths).double(), 1
    while rounds * _TWIGS_IN_A_ROUND <= len(lengths):
        owner = zigzag((torch.arange(rounds + 1) * len(seen) // rounds).diff(), degree)
        work = torch.bincount(owner, seen, minlength=degree)
        if work.max() - work.mean() <= slack:
            return owner
        rounds += max(rounds // 2, 1)
    return None


def contiguous(lengths: Tensor, degree: int) -> Tensor:
    """One piece of each chain for each rank."""
    turn = lengths.cumsum(0) - lengths
    ranks = torch.arange(degree)
    extra = (ranks - turn[:, None]) % degree < (lengths % degree)[:, None]
    return ranks.repeat(len(lengths)).repeat_interleave((lengths[:, None] // degree + extra).flatten())


def zigzag(lengths: Tensor, degree: int) -> Tensor:
    """Two pieces of each chain for each rank, as far from the chain's middle on one side as on the other."""
    pieces = torch.arange(2 * degree)
    left_over = lengths % (2 * degree)
    # The earliest pieces take the tokens left over, since they see the fewest keys. Rotating the ranks makes the
    # ones that get more than the others begin where the previous chain's ended.
    first_favoured = torch.where(left_over > degree, 2 * degree - left_over, 0)
    rotation = lengths.cumsum(0) - lengths - first_favoured
    owners = (torch.minimum(pieces, pieces.flip(0)) + rotation[:, None]) % degree
    sizes = lengths[:, None] // (2 * degree) + (pieces < left_over[:, None])
    return owners.flatten().repeat_interleave(sizes.flatten())


def striped(lengths: Tensor, degree: int) -> Tensor:
    """One token at a time, in turn."""
    return torch.arange(int(lengths.sum())) % degree


def unbroken(lengths: Tensor, degree: int) -> Tensor:
    """One piece of the whole pack for each rank, whatever its chains."""
    return contiguous(lengths.sum()[None], degree)


def adaptive_layout(
    forest: Forest, degree: int, predictors: Tensor | None, pairs_per_token: float, room: int
) -> TokenLayout:
    """The layout of `sp=adaptive`: each tree goes to as few ranks as balance allows, and most stay whole on one.

    `pairs_per_token` is a token's cost outside attention, in query-key pairs. `room` is a rank's share of a pack.
    """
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
    """The ranks of each tree, from its tokens and its cost. Trees are placed from the costliest down.

    One goes to the fewest of 1, 2, 4 or more ranks that stay near the mean cost, and within their room for tokens. A
    rank keeps enough cost free for the short rows to come, or a long row's ranks would be left with too few tokens.
    """
    mean_cost, mean_tokens = costs.sum() / degree, tokens.sum() / degree
    most_tokens, allowed = max(room, mean_tokens), 1 + max(_PLACING_SLACK, least_gain / mean_cost)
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
