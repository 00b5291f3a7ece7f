"""Samplers that go by the rewards that rows have had."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from framework.bounds import BelowOne, PositiveInt
from framework.data.dataset import Dataset


class Unsolved:
    """Goes through the rows shuffled, again and again, and passes over those that are always solved.

    A row is solved if all its scored samples reached `solved_reward`, the last `patience` times that it was drawn. It
    still comes with the chance `revisit`, in case the model has forgotten it. Solved rows also fill a short batch.
    """

    goes_by_solved = True  # so `observe` gets the scores of `eval.pass_function`, and not the sums of all rewards

    def __init__(
        self,
        dataset: Dataset,
        seed: int,
        solved_reward: float = 1.0,
        patience: PositiveInt = 1,
        revisit: BelowOne = 0.1,
    ) -> None:
        self._seed, self._solved_reward, self._patience, self._revisit = seed, solved_reward, patience, revisit
        self._streaks = np.zeros(len(dataset), np.int32)
        self._passes, self._left = 0, np.zeros(0, np.int64)  # the rows that this pass has still to give

    def next_batch(self, size: int) -> list[int]:
        while len(self._left) < size:
            draw = np.random.default_rng([self._seed, self._passes])
            wanted = (self._streaks < self._patience) | (draw.random(len(self._streaks)) < self._revisit)
            order = draw.permutation(len(self._streaks))
            order = order[~np.isin(order, self._left)]
            # Solved rows go last, and only as many as a whole batch needs.
            count = max(int(wanted[order].sum()), size - len(self._left))
            self._left = np.concatenate([self._left, order[np.argsort(~wanted[order], kind="stable")][:count]])
            self._passes += 1
        batch, self._left = self._left[:size], self._left[size:]
        return list(batch.tolist())

    def observe(self, index: int, rewards: Sequence[float | None]) -> None:
        if scored := [reward for reward in rewards if reward is not None]:
            self._streaks[index] = self._streaks[index] + 1 if min(scored) >= self._solved_reward else 0

    def state_dict(self) -> dict[str, Any]:
        return {"streaks": self._streaks, "passes": self._passes, "left": self._left}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._streaks, self._passes, self._left = state["streaks"].copy(), state["passes"], state["left"]
