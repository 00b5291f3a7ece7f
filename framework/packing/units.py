"""What the dealer moves about: units, which are never cut, and bundles of units that begin alike."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from framework.data.example import Example
from framework.data.trie import Trie
from framework.packing.collator import Collator, with_prompts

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


@dataclass(frozen=True)
class Limits:
    """What a pack may hold, and what its tokens cost."""

    tokens: int
    pairs_per_token: float  # query-key pairs that cost as much as one token's matrix products

    @property
    def targets(self) -> int:
        return _TARGETS_PER_TOKEN * self.tokens

    def cost(self, tokens: int, longest: int) -> float:
        """The time that tokens take, in tokens: their own, and their attention along paths of at most `longest`."""
        return tokens * (1 + min(abs(tokens), longest) / 2 / self.pairs_per_token)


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

    def __init__(
        self, examples: Sequence[Example], whole: Sequence[bool], prompts: bool, collator: Collator, limits: Limits
    ) -> None:
        self._examples, self._collator, self.limits = examples, collator, limits
        units, trunks = list[Unit](), list[Example]()
        for index, example in enumerate(examples):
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
            self._shared[first, second] = tokens, self.limits.cost(tokens, min(one.longest, other.longest))
        return self._shared[first, second]

    def bundles(self, most_cost: float) -> list[Bundle]:
        """Runs of units that fit a pack, and that cost at most `most_cost` beyond the prefix common to the run.

        Neighbours are joined in the order of what they share, the most first. What stays cut is therefore where the
        least is repeated. With room for three of these five, which share 900, 100, 500 and 500 tokens in turn:

            a b c d e  ->  ab c d e  ->  ab cd e  ->  ab cde
        """
        limits = self.limits
        # Each run is kept at the places of both its first and its last unit.
        runs = [self._alone(place) for place in range(len(self.all))]
        for after, tokens, saved in self._joints:
            left, right = runs[after - 1], runs[after]
            size, cost = left.size + right.size - tokens, left.cost + right.cost - saved
            targets = left.targets + right.targets
            fits = size <= limits.tokens and targets <= limits.targets and cost - saved <= most_cost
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
        return self._collator.size(with_prompts(examples))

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
        return Bundle(place, place + 1, unit.size, self.limits.cost(unit.size, unit.longest), unit.targets)

    def _measured(self, run: Bundle) -> Iterator[Bundle]:
        """A run with its true size, which its pairs of neighbours only estimate. It is cut if it does not fit."""
        if run.end - run.first == 1:
            yield run
            return
        first = run.first
        while first < run.end:
            end = run.end
            while (size := self.size(self.all[first:end])) > self.limits.tokens and end - first > 1:
                end = first + max((end - first) * self.limits.tokens // size, 1)
            targets = sum([unit.targets for unit in self.all[first:end]])
            yield Bundle(first, end, size, run.cost * size / run.size, targets)
            first = end
