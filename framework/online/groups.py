"""A rollout, which is an episode with its reward, and the group of them that one prompt has."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from framework.data.example import Continuation, Example
from framework.online.episodes.record import Episode
from framework.online.rewards import SampleReward


@dataclass(frozen=True)
class Rollout:
    """One episode, which may be a single turn, with the text of its last sample and its reward."""

    episode: Episode
    text: str
    score: SampleReward


@dataclass(frozen=True)
class RolloutGroup:
    """The rollouts of one prompt."""

    example: Example
    rollouts: tuple[Rollout, ...]
    by_agent: bool = False  # otherwise each is one turn after the example's prompt

    @property
    def trainable(self) -> list[Rollout]:
        """The rollouts that did not fail. The others reach no loss, and count in none of its denominators."""
        return [rollout for rollout in self.rollouts if rollout.score.failure is None]

    def examples(
        self, branches: Callable[[Episode], tuple[Continuation, ...]] = lambda episode: episode.branches
    ) -> list[Example]:
        """The group as examples, whose entries are its trainable rollouts: one for single turns, or one an episode."""
        example, episodes = self.example, [rollout.episode for rollout in self.trainable]
        if not self.by_agent:
            return [replace(example, continuations=tuple(branches(episode)[0] for episode in episodes))]
        # An episode that never called the model still counts as a sequence, as one whose tokens are masked does.
        nothing = (Continuation(example.prompt[:0], np.zeros(0, bool)),)
        return [
            replace(example, prompt=example.prompt[: e.shared], continuations=branches(e) or nothing, first_turn=0)
            for e in episodes
        ]

    def as_one_example(self, branches: Callable[[Episode], tuple[Continuation, ...]]) -> Example:
        """The group as one example, for a loss that compares its samples. Each knows its number and its reward."""
        parts, prompt, rollouts = self.examples(branches), self.example.prompt, self.trainable
        shared = min(len(part.prompt) for part in parts)
        entries = [(prompt[shared : len(part.prompt)], entry) for part in parts for entry in part.entries]
        continuations = tuple(
            replace(
                c,
                ids=np.concatenate([rest, c.ids]),
                trained=np.concatenate([np.zeros(len(rest), bool), c.trained]),
                sample=number,
                reward=rollouts[number].score.reward,
            )
            for number, (rest, entry) in enumerate(entries)
            for c in entry
        )
        return replace(parts[0], prompt=prompt[:shared], continuations=continuations)
