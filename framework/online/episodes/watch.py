"""Watches the agents' event loop from outside: which episodes are at work, for how long, and whether it is blocked."""

import asyncio
import math
import threading
from collections import defaultdict
from collections.abc import Collection
from concurrent.futures import Future, wait
from time import monotonic
from typing import Any

from framework.errors import UserError
from framework.online.episodes.episode import Call, LiveEpisode
from framework.online.episodes.host import AgentHost
from framework.online.episodes.task_tree import Task

Working = dict[LiveEpisode, list[Task]]

_LOOK_SECONDS = 0.05
_LOOP_TURNS = 12  # enough for an answer to wake its task, and that task's end to wake its parents
_BLOCKED_SECONDS = 1.0
_STUCK_SECONDS = 30.0  # beyond an episode's own limit
PATIENCE_SECONDS = 10.0  # with a task that has never called the model, while a call of its episode waits


class Watch:
    """Keeps the clocks of a batch's episodes, and tells when a round can begin."""

    def __init__(self, host: AgentHost, limit_seconds: float) -> None:
        self._host, self._limit_seconds = host, limit_seconds
        self._asked: Future[Working] | None = None
        self._held_up: dict[LiveEpisode, float] = defaultdict(float)
        self._blocked = 0.0
        self._looked = monotonic()

    def resume(self) -> None:
        """Starts the clocks again. The time since the last look went to generation, or to other ranks."""
        self._looked = monotonic()

    def note_call(self, call: Call, in_rounds: bool) -> None:
        self._blocked = 0.0
        if call.task is not None and self._host.tasks.note_call(call.task) and in_rounds:
            self._host.warn_once(
                f"warning: a task of the agent ran for over {PATIENCE_SECONDS:g} s before its first call, while "
                "another call of its episode waited; the round began without it, so a rerun may differ by rounding"
            )

    def look(self, live: Collection[LiveEpisode], lock: threading.RLock) -> bool:
        """Adds the time since the last look to the episodes that are at work, and tells whether none is."""
        fresh = self._asked is None
        asked = self._asked or asyncio.run_coroutine_threadsafe(self._working(live, lock), self._host.loop)
        wait([asked], _LOOK_SECONDS)
        self._asked = None if asked.done() else asked
        passed, self._looked = monotonic() - self._looked, monotonic()
        with lock:
            if self._asked is not None:
                return self._while_blocked(live, passed)
            self._blocked, working = 0.0, asked.result()
            # With no call and no work anywhere, they wait for a lock that will not come.
            idle = not working and not any(episode.unanswered for episode in live)
            for episode in live:
                episode.seconds += passed * (idle or episode in working)
                self._held_up[episode] += passed
                if episode not in working or not episode.unanswered:
                    self._held_up[episode] = 0
                elif self._held_up[episode] > PATIENCE_SECONDS:
                    self._host.loop.call_soon_threadsafe(self._host.tasks.pass_over, working[episode])
        return not working if fresh else self.look(live, lock)  # a late answer may be out of date

    async def _working(self, live: Collection[LiveEpisode], lock: threading.RLock) -> Working:
        for _ in range(_LOOP_TURNS):
            await asyncio.sleep(0)
        with lock:
            calls = {episode: [c for c in episode.unanswered if not c.future.cancelled()] for episode in live}
        found = self._host.tasks.working({call.task for own in calls.values() for call in own})
        # Which task waits for a call that came over HTTP, or from a shared task, is not known. Each stands for one.
        return {
            episode: tasks
            for episode, own in calls.items()
            if len(tasks := found.get(episode, [])) > sum(not call.traced for call in own)
        }

    def _while_blocked(self, live: Collection[LiveEpisode], passed: float) -> bool:
        """Charges the episode whose code holds the loop. If it waits for the endpoint, only a round can free it."""
        self._blocked += passed
        episode: Any = self._host.tasks.episode_of.get(asyncio.current_task(self._host.loop))  # type: ignore[arg-type]
        remedy = "run code that blocks with `await asyncio.to_thread(...)`"
        if episode in live and any(call.task is None for call in episode.unanswered):
            if self._blocked > _BLOCKED_SECONDS or self._host.blocks:
                self._host.blocks = True
                self._host.warn_once(f"warning: the agent blocks its event loop, so episodes take turns; {remedy}")
                return True
        elif episode in live:
            episode.seconds += passed
        if math.isfinite(self._limit_seconds) and self._blocked > self._limit_seconds + _STUCK_SECONDS:
            raise UserError(f"the agent has blocked its event loop for longer than env.timeout_seconds; {remedy}")
        return False
