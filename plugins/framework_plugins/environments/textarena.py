"""`env=textarena`: a game of TextArena, in which the policy takes every seat."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np

from framework.errors import UserError
from framework.online.episodes import LLM
from framework.plugin import NonNegativeInt, PositiveInt, require
from framework_plugins.environments import numbers, problem

_MOST_PLAYERS = 16


class TextArena:
    """Each move is one call, on all that the game shows that player. With several players, each is a role."""

    def __init__(
        self,
        task: str,
        args: dict[str, Any] | None = None,
        players: PositiveInt | None = None,
        system_prompt: str | None = None,
        size: PositiveInt = 2000,
        held_out: NonNegativeInt = 100,
    ) -> None:
        require("textarena", "textarena", "env=textarena")
        self._task, self._args, self._size, self._held_out = task, args or {}, size, held_out
        self._system = [{"role": "system", "content": system_prompt}] if system_prompt else []
        # A game tells how many may play it only by refusing other numbers.
        for self._players in [players] if players else range(1, _MOST_PLAYERS + 1):
            try:
                _, shown = _Dice(0).run(self._begun, 0).get_observation()
                break
            except (AssertionError, ImportError, TypeError, ValueError) as error:
                cause = error
        else:
            raise UserError(f"TextArena cannot start {task}: {cause}; check env.task, env.args and env.players")
        if not isinstance(shown, str):
            raise UserError(f"env.task={task} gives observations that are not text; name the game without -raw")

    def rows(self, split: str) -> list[dict[str, int]]:
        return [{"seed": seed} for seed in numbers(split, self._held_out, self._size)]

    async def __call__(self, row: dict[str, Any], llm: LLM) -> dict[int, float] | float:
        dice, done = _Dice(seed := problem(row, "seed")), False
        game = dice.run(self._begun, seed)
        while not done:
            player, shown = dice.run(game.get_observation)
            seat = llm.role(player) if self._players > 1 else llm
            move = await seat.chat([*self._system, {"role": "user", "content": shown}])
            done, _ = dice.run(game.step, move["content"])
        rewards, players = game.close()
        llm.count("forfeits", sum(bool(own.get("invalid_move")) for own in players.values()))
        return rewards if self._players > 1 else rewards[0]

    def _begun(self, seed: int) -> Any:
        import textarena

        game = textarena.make(self._task, **self._args)
        game.reset(num_players=self._players, seed=seed)
        return game


class _Dice:
    """One game's own random numbers. Games draw from the global generators, which all episodes share."""

    def __init__(self, seed: int) -> None:
        self._states: tuple[Any, Any] = random.Random(seed).getstate(), np.random.RandomState(seed).get_state()

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self._swap()
        try:
            return function(*arguments)
        finally:
            self._swap()

    def _swap(self) -> None:
        (python, numpy), self._states = self._states, (random.getstate(), np.random.get_state())
        random.setstate(python)
        np.random.set_state(numpy)
