"""Packs a step's examples into micro-batches for the data-parallel groups. Every rank works out the same answer."""

import bisect
import heapq
import itertools
import math
import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from framework.config import Config
from framework.data.example import Example
from framework.data.trie import Trie
from framework.packing.collator import Collator, with_prompts
from framework.system.process import paused_collections

# Neighbours are bundled only if the prefix is at least this share of the smaller one. Loose units fill packs better.
_WORTH_BUNDLING = 0.01
# Each sequence keeps its own targets in what it shares, and they take memory too: this many for a token of the budget.
_TARGETS_PER_TOKEN = 4


class Unit(NamedTuple):
    """The continuations of one example that must be in the same pack."""

    index: int  # type: ignore[assignment]  # of the example in the step
    places: tuple[int, ...]  # of the continuations in the example
    longest: int  # the tokens in its longest sequence
    size: int  # as the collator counts it, alone in a pack
    targets: int


class Bundle(NamedTuple):
    """Neighbouring units that go into a pack together."""

    first: int
    end: int
    size: int
    cost: float
    targets: int


def places_by_example(units: Iterable[Unit]) -> list[tuple[int, list[int]]]:
    """Each example that the units are of, with their continuations, in the step's order."""
    places: dict[int, list[int]] = {}
    for unit in units:
        places.setdefault(unit.index, []).extend(unit.places)
    return [(index, sorted(its)) for index, its in sorted(places.items())]


class Units:
    """A step's units in the order of their trie, and what each shares with the next.

    All that it knows about sharing comes from the collator's `size`: two units share what they save by being in one
    pack. So `packed` shares nothing, and `padded` less than nothing.
    """

    def __init__(self, examples: Sequence[Example], whole: Sequence[bool], prompts: bool, packer: "Packer") -> None:
        self._examples, self.packer = [example.keyed() for example in examples], packer
        units, trunks = list[Unit](), list[Example]()
        for index, example in enumerate(self._examples):
            if own := list(self._units_of(index, whole[index], prompts)):
                units += [unit for unit, _ in own]
                trunks.append(example.part([trunk for _, trunk in own]))
        order = list(Trie(trunks).order())
        self.all = [units[number] for number, _ in order]
        self._shared: dict[tuple[int, int], tuple[int, float]] = {}
        self._joints = sorted(self._joints_between([common for _, common in order]), key=lambda joint: -joint[1])

    def size(self, units: Iterable[Unit]) -> int:
        """The tokens that these units take in one pack."""
        return self._size_of(*[self._examples[index].part(places) for index, places in places_by_example(units)])

    def shared(self, first: int, second: int) -> tuple[int, float]:
        """The tokens, and the cost, that two units save by being in one pack."""
        if (first, second) not in self._shared:
            one, other = self.all[first], self.all[second]
            tokens = one.size + other.size - self.size((one, other))
            self._shared[first, second] = tokens, self.packer.cost(tokens, min(one.longest, other.longest))
        return self._shared[first, second]

    def padded_packs(self) -> list[Bundle] | None:
        """For a collator that pads, and None for any other: runs of units of like length, which are a pack each.

        They fill as few rounds as the budget allows, and cost as nearly the same as they can.
        """
        units, packer = sorted(self.all, key=lambda unit: -unit.longest), self.packer
        if len(units) == 1 or self.size((units[0], units[-1])) <= units[0].size + units[-1].size:
            return None
        self._shared, self._joints = {}, []  # they go by the old order
        self.all, rows = units, [0, *itertools.accumulate(len(unit.places) for unit in units)]

        def runs(most_cost: float) -> list[Bundle]:
            found, first = [], 0
            while first < len(units):
                width = units[first].size // len(units[first].places)
                cost = packer.cost(width, width)
                room = min(packer.budget / width, most_cost / cost)
                end = max(bisect.bisect_right(rows, rows[first] + room) - 1, first + 1)
                count = rows[end] - rows[first]
                found.append(Bundle(first, end, count * width, count * cost, 0))
                first = end
            return found

        fullest = runs(math.inf)
        slots = len(fullest) + -len(fullest) % packer.groups
        costs = range(math.ceil(max(run.cost for run in fullest)) + 1)
        least = bisect.bisect_left(costs, True, key=lambda cost: len(runs(cost)) <= slots)
        return [bundle for run in runs(least) for bundle in self._measured(run)]

    def bundles(self, most_cost: float) -> list[Bundle]:
        """Runs of units that fit a pack, and that cost at most `most_cost` beyond the prefix common to the run.

        Neighbours are joined in the order of what they share, the most first. What stays cut is therefore where the
        least is repeated. With room for three of these five, which share 900, 100, 500 and 500 tokens in turn:

            a b c d e  ->  ab c d e  ->  ab cd e  ->  ab cde
        """
        # Each run is kept at the places of both its first and its last unit.
        runs = [self._alone(place) for place in range(len(self.all))]
        for after, tokens, saved in self._joints:
            left, right = runs[after - 1], runs[after]
            size, cost = left.size + right.size - tokens, left.cost + right.cost - saved
            targets = left.targets + right.targets
            fits = self.packer.has_room(size, targets) and cost - saved <= most_cost
            if fits and tokens >= _WORTH_BUNDLING * min(left.size, right.size):
                runs[left.first] = runs[right.end - 1] = Bundle(left.first, right.end, size, cost, targets)
        found, place = list[Bundle](), 0
        while place < len(runs):
            found += self._measured(runs[place])
            place = runs[place].end
        return found

    def _units_of(self, index: int, whole: bool, prompts: bool) -> Iterator[tuple[Unit, int]]:
        """An example's units, each with the place of its longest continuation, by which it is sorted."""
        example = self._examples[index]
        lengths = [len(example.prompt) + len(c.ids) for c in example.continuations]
        targets = [int(np.count_nonzero(c.trained)) for c in example.continuations]
        if not (kept := tuple(place for place, count in enumerate(targets) if count)):
            return
        targets[kept[0]] += example.prompt_targets if prompts else 0
        if whole:
            trunk = max(kept, key=lengths.__getitem__)
            yield Unit(index, kept, lengths[trunk], self._size_of(example.part(kept)), sum(targets)), trunk
            return
        for place in kept:
            yield Unit(index, (place,), lengths[place], self._size_of(example.part((place,))), targets[place]), place

    def _size_of(self, *examples: Example) -> int:
        return self.packer.collator.size(with_prompts(examples))

    def _joints_between(self, commons: Sequence[int]) -> Iterator[tuple[int, int, float]]:
        """Each unit that shares tokens with the one before it: its place, those tokens, and their cost.

        The collator is asked once about all samples of a group that part ways at the same depth.
        """
        asked: dict[tuple[int, int, int], tuple[int, float]] = {}
        for after in range(1, len(self.all)):
            if (key := (self.all[after - 1].index, self.all[after].index, commons[after])) not in asked:
                asked[key] = self.shared(after - 1, after)
            if asked[key][0] > 0:
                yield after, *asked[key]

    def _alone(self, place: int) -> Bundle:
        unit = self.all[place]
        return Bundle(place, place + 1, unit.size, self.packer.cost(unit.size, unit.longest), unit.targets)

    def _measured(self, run: Bundle) -> Iterator[Bundle]:
        """A run with its true size, which its pairs of neighbours only estimate. It is cut if it does not fit."""
        if run.end - run.first == 1:
            yield run
            return
        first = run.first
        while first < run.end:
            end = run.end
            while (size := self.size(self.all[first:end])) > self.packer.budget and end - first > 1:
                end = first + max((end - first) * self.packer.budget // size, 1)
            targets = sum([unit.targets for unit in self.all[first:end]])
            yield Bundle(first, end, size, run.cost * size / run.size, targets)
            first = end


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
    """The pieces that one pack will hold."""

    pieces: Sequence[Piece] = ()

    @property
    def examples(self) -> list[Example]:
        return [piece.example for piece in self.pieces]


@dataclass(frozen=True)
class MicroBatch:
    """The contents of one pack, by number alone. It suits any examples with the same tokens and masks."""

    units: Sequence[Unit] = ()
    cost: float = 0.0

    def contents(self, examples: Sequence[Example]) -> PackContents:
        """The pack's pieces: one for each example, so that no collator gets a prompt twice."""
        pieces = [
            Piece(examples[index].part(places), tuple((index, place) for place in places))
            for index, places in places_by_example(self.units)
        ]
        return PackContents(pieces)


Rounds = list[list[MicroBatch]]  # those of a round run at once, one in each data-parallel group


@dataclass(frozen=True)
class Packer:
    """Cuts a step into packs that fit the budget, and balances those that run at the same time.

    It bundles the units that begin alike, and spreads the bundles over packs. Its time is about linear in the step.
    """

    collator: Collator
    budget: int  # tokens in a pack
    groups: int  # data-parallel
    pairs_per_token: float  # query-key pairs that cost as much as one token's matrix products

    def cost(self, tokens: int, longest: int) -> float:
        """The time that tokens take, in tokens: their own, and their attention along paths of at most `longest`."""
        return tokens * (1 + min(abs(tokens), longest) / 2 / self.pairs_per_token)

    def has_room(self, tokens: int, targets: int) -> bool:
        return tokens <= self.budget and targets <= _TARGETS_PER_TOKEN * self.budget

    def packs(
        self, examples: Sequence[Example], keep_whole: bool | Sequence[bool] = False, prompts: bool = False
    ) -> list[list[PackContents]]:
        """The step as rounds, each with a pack for every group.

        The packs of a round run at once, and cost about the same. `keep_whole` forbids splitting an example: any, or
        each in turn. A continuation with no trained token is left out. `prompts` says that prompts are targets too.
        """
        return [
            [batch.contents(examples) for batch in batches]
            for batches in self.micro_batches(examples, keep_whole, prompts)
        ]

    @paused_collections()
    def micro_batches(
        self, examples: Sequence[Example], keep_whole: bool | Sequence[bool] = False, prompts: bool = False
    ) -> Rounds:
        """The rounds of `packs`, without the examples."""
        whole = [keep_whole] * len(examples) if isinstance(keep_whole, bool) else keep_whole
        units = Units(examples, whole, prompts, self)
        if not units.all:
            return []
        if padded := units.padded_packs():
            return self._dealt([MicroBatch(units.all[run.first : run.end], run.cost) for run in padded])
        bundles = units.bundles(math.inf)
        best = self._rounds(units, bundles)
        fair, count = sum(batch.cost for batches in best for batch in batches) / self.groups, len(best)
        for share in _FINER:
            if _duration(best) * (1 - _WORTH_SPLITTING) <= fair or len(bundles) == len(units.all):
                break
            if (finer := units.bundles(share * fair / count)) != bundles:
                bundles, other = finer, self._rounds(units, finer)
                if _duration(other) < _duration(best) * (1 - _WORTH_SPLITTING):
                    best = other
        return best

    def _rounds(self, units: Units, bundles: Sequence[Bundle]) -> Rounds:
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
        return self._dealt([MicroBatch(pack.held, pack.cost) for pack in packs])

    def _dealt(self, batches: list[MicroBatch]) -> Rounds:
        """The packs in rounds, each beside those that cost about as much."""
        batches = sorted(batches, key=lambda batch: -batch.cost) + [MicroBatch()] * (-len(batches) % self.groups)
        rounds = [batches[first : first + self.groups] for first in range(0, len(batches), self.groups)]
        # Every other round is reversed, for the ZeRO stages in which groups do not wait for each other between packs.
        return [batches[::-1] if index % 2 else batches for index, batches in enumerate(rounds) if batches[0].units]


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
        size, targets = self.size + bundle.size - tokens, self.targets + bundle.targets
        if self.bundles and not self.units.packer.has_room(size, targets):
            return False
        self.bundles.append(bundle)
        self.size, self.cost, self.targets = size, self.cost + max(bundle.cost - saved, 0), targets
        return True

    def excess(self) -> int:
        """The tokens by which the collator finds it over the budget, in spite of the estimate."""
        return max(self.units.size(self.held) - self.units.packer.budget, 0) if len(self.bundles) > 1 else 0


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


def _duration(rounds: Rounds) -> float:
    return sum(max(batch.cost for batch in batches) for batches in rounds)


class PackingCache:
    """The micro-batches of the batches that are still in memory, so that all passes over one pack it once.

    Adding log-probs or advantages makes new examples around the same arrays of tokens and masks, which nothing writes
    to. So a batch is known by the identity of those arrays, and is forgotten as soon as one of them is freed, before
    another could take its address.
    """

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[Rounds, list[weakref.ref[Any]]]] = {}

    def micro_batches(
        self, packer: Packer, examples: Sequence[Example], whole: Sequence[bool], prompts: bool
    ) -> Rounds:
        """What `packer.micro_batches` gives for these arguments."""
        arrays: list[Any] = [e.prompt for e in examples]
        arrays += [array for e in examples for c in e.continuations for array in (c.ids, c.trained)]
        shapes = tuple((len(e.continuations), e.first_turn) for e in examples)
        key = tuple(map(id, arrays)), shapes, tuple(whole), prompts, packer.budget
        if key not in self._known:
            watched = [weakref.ref(array, lambda _: self._known.pop(key, None)) for array in arrays]
            self._known[key] = packer.micro_batches(examples, whole, prompts), watched
        return self._known[key][0]


# A rank's share of a pack, where the data asks for no more.
_MICRO_TOKENS = {"cpu": 2048, "cuda": 8192}


def pack_budget(config: Config, longest_example: int, online: bool, degree: int, device_type: str) -> int:
    """The tokens in a pack, over all `degree` ranks of an SP group. Online, an example is a prompt alone."""
    if config.train.micro_tokens is not None:
        return config.train.micro_tokens * degree
    needed = longest_example
    if online:
        # Room for samples as long in all as the prompt: then repeating the prompt is at most half of the work.
        room = config.rollout_tokens
        needed += min(config.algo.num_generations * room, longest_example + room)
    return max(needed, _MICRO_TOKENS.get(device_type, _MICRO_TOKENS["cpu"]) * degree)
