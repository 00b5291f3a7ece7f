"""Deals a step's examples into packs for the data-parallel groups. Every rank works out the same answer."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from framework.data.example import Example
from framework.packing.collator import Collator
from framework.packing.units import Bundle, Limits, Unit, Units, places_by_example
from framework.system.garbage_collection import paused_collections

# Smaller bundles repeat prefixes, so they must shorten the step by at least this share.
_WORTH_SPLITTING = 0.03
# The bundles to try when groups would wait for each other, as shares of a pack's even cost.
_FINER = (1, 1 / 2, 1 / 4, 1 / 8)


@dataclass(frozen=True)
class Piece:
    """An example, with some or all of its continuations."""

    example: Example
    origins: tuple[tuple[int, int], ...]  # for each continuation: (example in the step, continuation in that example)


@dataclass(frozen=True)
class PackContents:
    """The pieces that one pack will hold, and their estimated cost."""

    pieces: Sequence[Piece] = ()
    cost: float = 0.0

    @property
    def examples(self) -> list[Example]:
        return [piece.example for piece in self.pieces]


@dataclass(frozen=True)
class Hand:
    """What one pack is dealt, by number alone. It suits any examples with the same tokens and masks."""

    units: Sequence[Unit] = ()
    cost: float = 0.0

    def contents(self, examples: Sequence[Example]) -> PackContents:
        """The pack's pieces: one for each example, so that no collator gets a prompt twice."""
        pieces = [
            Piece(examples[index].part(places), tuple((index, place) for place in places))
            for index, places in places_by_example(self.units)
        ]
        return PackContents(pieces, self.cost)


@dataclass(frozen=True)
class Dealer:
    """Cuts a step into packs that fit the budget, and balances those that run at the same time.

    It bundles the units that begin alike, and spreads the bundles over packs. Its time is about linear in the step.
    """

    collator: Collator
    budget: int  # tokens in a pack
    groups: int  # data-parallel
    pairs_per_token: float  # query-key pairs that cost as much as one token's matrix products

    def deal(
        self, examples: Sequence[Example], keep_whole: bool | Sequence[bool] = False, prompts: bool = False
    ) -> list[list[PackContents]]:
        """The step as rounds, each with a pack for every group.

        The packs of a round run at once, and cost about the same. `keep_whole` forbids splitting an example: any, or
        each in turn. A continuation with no trained token is left out. `prompts` says that prompts are targets too.
        """
        return [[hand.contents(examples) for hand in hands] for hands in self.hands(examples, keep_whole, prompts)]

    @paused_collections()
    def hands(
        self, examples: Sequence[Example], keep_whole: bool | Sequence[bool] = False, prompts: bool = False
    ) -> list[list[Hand]]:
        """The rounds of `deal`, without the examples."""
        whole = [keep_whole] * len(examples) if isinstance(keep_whole, bool) else keep_whole
        units = Units(examples, whole, prompts, self.collator, Limits(self.budget, self.pairs_per_token))
        if not units.all:
            return []
        bundles = units.bundles(math.inf)
        best = self._rounds(units, bundles)
        fair, count = sum(hand.cost for hands in best for hand in hands) / self.groups, len(best)
        for share in _FINER:
            if _duration(best) * (1 - _WORTH_SPLITTING) <= fair or len(bundles) == len(units.all):
                break
            if (finer := units.bundles(share * fair / count)) != bundles:
                bundles, other = finer, self._rounds(units, finer)
                if _duration(other) < _duration(best) * (1 - _WORTH_SPLITTING):
                    best = other
        return best

    def _rounds(self, units: Units, bundles: Sequence[Bundle]) -> list[list[Hand]]:
        """The bundles in as few rounds as `_spread` can fit them."""
        bundles = sorted(bundles, key=lambda bundle: -bundle.cost)
        tokens = sum(min(bundle.size, self.budget) for bundle in bundles)
        large = sum(2 * bundle.size > self.budget for bundle in bundles)
        count = math.ceil(max(tokens / self.budget, large) / self.groups)
        while True:
            packs = [_OpenPack(units) for _ in range(count * self.groups)]
            if not (excess := _spread(bundles, packs, self.budget) or sum(pack.excess() for pack in packs)):
                break
            # Growing by a share of the count bounds the attempts, however large the step.
            count += max(math.ceil(excess / (self.budget * self.groups)), count // 50)
        hands = sorted((Hand(pack.held, pack.cost) for pack in packs), key=lambda hand: -hand.cost)
        rounds = [hands[first : first + self.groups] for first in range(0, len(hands), self.groups)]
        # Every other round is reversed, for the ZeRO stages in which groups do not wait for each other between packs.
        return [hands[::-1] if index % 2 else hands for index, hands in enumerate(rounds) if hands[0].units]


@dataclass
class _OpenPack:
    """A pack that is being filled. What a bundle shares with it is estimated from its first unit alone."""

    units: Units
    bundles: list[Bundle] = field(default_factory=list)
    size: int = 0
    cost: float = 0.0
    targets: int = 0

    @property
    def held(self) -> list[Unit]:
        return [unit for bundle in self.bundles for unit in self.units.all[bundle.first : bundle.end]]

    def take(self, bundle: Bundle) -> bool:
        """Adds the bundle, if the pack is empty or has room for it."""
        tokens, saved = self.units.shared(self.bundles[0].first, bundle.first) if self.bundles else (0, 0.0)
        size, targets, limits = self.size + bundle.size - tokens, self.targets + bundle.targets, self.units.limits
        if self.bundles and (size > limits.tokens or targets > limits.targets):
            return False
        self.bundles.append(bundle)
        self.size, self.cost, self.targets = size, self.cost + max(bundle.cost - saved, 0), targets
        return True

    def excess(self) -> int:
        """The tokens by which the collator finds it over the budget, in spite of the estimate."""
        return max(self.units.size(self.held) - self.units.limits.tokens, 0) if len(self.bundles) > 1 else 0


def _spread(bundles: Sequence[Bundle], packs: Sequence[_OpenPack], budget: int) -> int:
    """Puts each bundle in turn into the cheapest pack with room, and gives the tokens of those that found none.

    A pack without room is set aside until a bundle comes that is small enough, so that it is not asked again and again.
    """
    cheapest = [(0.0, number) for number in range(len(packs))]
    aside: list[tuple[int, int]] = []  # the roomiest first, as (-room, number)
    left_over = 0
    for bundle in bundles:
        while aside and -aside[0][0] >= bundle.size:
            _, number = heapq.heappop(aside)
            heapq.heappush(cheapest, (packs[number].cost, number))
        while cheapest:
            pack = packs[number := heapq.heappop(cheapest)[1]]
            if pack.bundles and budget - pack.size < bundle.size:
                heapq.heappush(aside, (pack.size - budget, number))
            elif pack.take(bundle):
                heapq.heappush(cheapest, (pack.cost, number))
                break
            # A pack that has the room and still refuses is full of padding or of targets, and is asked no more.
        else:
            left_over += min(bundle.size, budget)
    return left_over


def _duration(rounds: Sequence[Sequence[Hand]]) -> float:
    return sum(max(hand.cost for hand in hands) for hands in rounds)
