"""An example: one row, tokenized."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

__all__ = ["Continuation", "Example"]

Ids = NDArray[np.int32]
Logps = NDArray[np.float32]

# What an objective trains on: completions (SFT), pairs (DPO), labelled completions (KTO) or prompts alone (GRPO).
RowKind = Literal["completions", "pairs", "labelled", "prompts"]


@dataclass(frozen=True, eq=False)
class Continuation:
    """What follows a prompt. It may hold several turns, of which only some tokens are trained."""

    ids: Ids  # [tokens]
    trained: NDArray[np.bool_]  # [tokens]
    label: bool | None = None  # desirable or not, in labelled rows

    # The loop fills in those that the objective needs.
    advantage: float | None = None
    ref_logp: Logps | None = None  # [trained tokens]
    old_logp: Logps | None = None  # [trained tokens]
    sampler_logp: Logps | None = None  # [trained tokens]
    token_advantages: Logps | None = None  # [trained tokens], where they differ; `advantage` is then their mean
    # For a loss on whole groups: the number of the sample that it is, or is a branch of, and that sample's reward.
    sample: int | None = None
    reward: float | None = None

    @property
    def has_advantage(self) -> bool:
        return bool(self.advantage if self.token_advantages is None else self.token_advantages.any())


@dataclass(frozen=True, eq=False)
class Example:
    """A prompt and its continuations. A pair's are (chosen, rejected).

    Only an episode's prompt may be empty, and then the first token of each continuation is not trained.
    """

    row: int  # zero-based index in its source, before any rows were dropped
    prompt: Ids  # [tokens]
    continuations: tuple[Continuation, ...] = ()
    # The row's other columns. A row of kind "prompts" also keeps `prompt`, as text or messages, for rewards.
    columns: Mapping[str, Any] = field(default_factory=dict)
    source: int | None = None  # its source's place in data.path, where that has several
    source_name: str | None = None  # where the row's number alone would not say which row it is
    # Set if the continuations are the sequences that one conversation or episode became, which a loss sees as one. It
    # is 0 unless this is a later part of the conversation, and then the number of that part's first sequence.
    first_turn: int | None = None

    @property
    def entries(self) -> list[tuple[Continuation, ...]]:
        """The continuations, grouped as a loss counts sequences: each alone, or a conversation's together."""
        if self.first_turn is None:
            return [(c,) for c in self.continuations]
        return [tuple(own) for _, own in itertools.groupby(self.continuations, key=lambda c: c.sample)] or [()]

    @property
    def opening(self) -> int:
        """The place of the first continuation with a trained token, along which a loss gets the prompt; or else 0."""
        return next((place for place, c in enumerate(self.continuations) if c.trained.any()), 0)

    @property
    def prompt_targets(self) -> int:
        """How many tokens a loss gets as the prompt: all from the second on, and none in a conversation's later part.

        A conversation's prompt runs up to its first trained token, which may lie beyond what its sequences share.
        """
        if self.first_turn is None:
            return len(self.prompt) - 1
        if self.first_turn:
            return 0
        trained = self.continuations[self.opening].trained
        return max(len(self.prompt) - 1 + (int(trained.argmax()) if len(trained) else 0), 0)

    def part(self, places: Sequence[int]) -> "Example":
        """The example with only these of its continuations, which are given in ascending order."""
        if len(places) == len(self.continuations):
            return self
        turn = self.first_turn
        if turn is not None and (turn or self.opening not in places):
            turn += max(places[0], 1 - turn)
        continuations = tuple([self.continuations[place] for place in places])
        # The dealer makes many parts, and `replace` takes four times as long.
        return Example(self.row, self.prompt, continuations, self.columns, self.source, self.source_name, turn)
