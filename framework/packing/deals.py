"""Remembers how a batch was dealt, so that all of its passes use one deal."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from framework.data.example import Example
from framework.packing.dealer import Hand

Rounds = list[list[Hand]]


class Deals:
    """The deals of the batches that are still in memory.

    Adding log-probs or advantages makes new examples around the same arrays of tokens and masks, which nothing writes
    to. So a batch is known by the identity of those arrays, and is forgotten as soon as one of them is freed, before
    another could take its address.
    """

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[Rounds, list[weakref.ref[Any]]]] = {}

    def of(self, examples: Sequence[Example], deal: Callable[[], Rounds]) -> Rounds:
        """The rounds of these examples, from `deal` if they are new."""
        arrays: list[Any] = [e.prompt for e in examples]
        arrays += [array for e in examples for c in e.continuations for array in (c.ids, c.trained)]
        key = tuple(map(id, arrays)), tuple((len(e.continuations), e.first_turn) for e in examples)
        if (found := self._known.get(key)) is None:

            def forget(_: object) -> None:
                self._known.pop(key, None)

            found = self._known[key] = deal(), [weakref.ref(array, forget) for array in arrays]
        return found[0]
