"""Which rank of an SP group owns which token.

Each chain of the forest is dealt on its own, and so is the part of a chain that holds targets, so that the work of
attention and of the LM head spreads over all ranks. The tokens that do not divide go to the ranks in turn, from chain
to chain. Where many twigs are too short to cut so finely, they are dealt together, and most stay whole.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from framework.parallel.forest import ROOT, Forest
from framework.parallel.twigs import CRUMB, deal_together

# (lengths of chains, degree) -> the owner of each token
OwnerRule = Callable[[Tensor, int], Tensor]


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
    everything = torch.arange(forest.size)
    if predictors is None:
        predictors = everything[forest.leaves[forest.segment_of(everything)]]
    start, _, parent, _ = forest.table[:, _heads(forest, predictors)]
    lengths = start.diff(append=torch.tensor([forest.size]))
    # Roots are never twigs: padded rows and ring-flash-attn need every sequence to be dealt alike.
    short = (parent != ROOT) & (lengths < 2 * degree * CRUMB)
    seen, targets = forest.positions(everything) + 1, predictors.bincount(minlength=forest.size)
    together = deal_together(start[short], lengths[short], seen, targets, zigzag, degree)
    if together is None:
        return owner_rule(lengths, degree)
    tokens, owners = together
    owner = torch.empty_like(everything).index_copy_(0, tokens, owners)
    owner[~short.repeat_interleave(lengths)] = (owner_rule(lengths[~short], degree) + len(tokens)) % degree
    return owner


def _heads(forest: Forest, predictors: Tensor) -> Tensor:
    """For each segment, whether it is dealt apart from the one before it.

    A chain is cut before its first segment with targets and after its last. A segment's last token does not count,
    since it predicts for the segment's children.
    """
    start, end, _, _ = forest.table
    segment = forest.segment_of(predictors)
    holds = torch.zeros_like(start).index_fill_(0, segment[predictors + 1 < end[segment]], 1)
    heads = torch.isin(start, forest.chains.start)
    chain, through = heads.cumsum(0) - 1, holds.cumsum(0)
    before = through - holds
    trained = (through > before[heads][chain]) & (before < through[heads.roll(-1)][chain])
    return heads | (trained != trained.roll(1))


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
