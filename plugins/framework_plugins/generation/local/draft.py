"""A sample while it is being drawn."""

from collections.abc import Hashable, Sequence

import numpy as np

from framework.data.example import Ids
from framework.online.generation import Sample, Sampling
from framework_plugins.generation.local.cache import Slots, States
from framework_plugins.generation.local.picker import Noise


class Draft:
    """A prompt, and the tokens drawn after it so far.

    While it runs, the cache has all of these but the very last, which is the next step's input.
    """

    def __init__(self, prompt: Ids, seed: int, limit: int, episode: int | None) -> None:
        self.prompt, self.limit, self.episode, self.noise = np.asarray(prompt, np.int32), limit, episode, Noise(seed)
        self.tokens: list[int] = []
        self.logps: list[float] = []
        self.finished = False
        self.slots: Slots = np.zeros(0, np.int64)
        self.states: States = {}

    @property
    def owner(self) -> Hashable:
        """Whom the cache keeps its sequence for."""
        return self if self.episode is None else self.episode

    @property
    def last_token(self) -> int:
        return self.tokens[-1] if self.tokens else int(self.prompt[-1])

    @property
    def remaining(self) -> int:
        """How many more tokens it may draw."""
        return 0 if self.finished else self.limit - len(self.tokens)

    def context(self) -> Ids:
        """All tokens but the last."""
        return np.concatenate([self.prompt, np.array(self.tokens, np.int32)])[:-1]

    def extend(self, tokens: Sequence[int], logps: Sequence[float], sampling: Sampling) -> int:
        """Adds tokens up to the first stop token or stop string, and says how many that was."""
        before = len(self.tokens)
        for token, logp in zip(tokens, logps, strict=True):
            self.tokens.append(token)
            self.logps.append(logp)
            if token in sampling.stop_ids:
                self.finished = True
                break
        if sampling.stop and (end := sampling.stop.end(self.tokens, before)) is not None:
            if end < len(self.tokens):
                self.states = {}  # they have seen tokens after the end
            self.tokens, self.logps, self.finished = self.tokens[:end], self.logps[:end], True
        return len(self.tokens) - before

    def sample(self) -> Sample:
        return Sample(np.array(self.tokens, np.int32), np.array(self.logps, np.float32), self.finished)
