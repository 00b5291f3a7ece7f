"""Runs one rank's requests to the servers in the background, and chooses a server for each."""

import asyncio
import itertools
import threading
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace

from framework.online.generation import Request, Sample, Sampling
from framework_plugins.generation.vllm.client import ServerFault, open_session
from framework_plugins.generation.vllm.completions import ServedModel


class Placement:
    """The choice of servers: groups are dealt in turn, and an episode stays on the one that was least busy."""

    def __init__(self, servers: int, first: int) -> None:
        self._servers, self._turns = servers, itertools.count(first)
        self._homes: dict[int, int] = {}
        self._load: Counter[int] = Counter()

    def next_in_turn(self) -> int:
        return next(self._turns) % self._servers

    def home(self, episode: int) -> int:
        if episode not in self._homes:
            turn = self.next_in_turn()  # settles ties, in another way on each rank
            home = min(range(self._servers), key=lambda server: (self._load[server], (server - turn) % self._servers))
            self._homes[episode] = home
            self._load[home] += 1
        return self._homes[episode]

    def end(self, episodes: Sequence[int]) -> None:
        self._load.subtract(self._homes.pop(episode) for episode in episodes if episode in self._homes)


class Dispatcher:
    """An event loop on a thread of its own, on which all requests wait. Any thread may call its methods.

    At most `groups` groups are in flight, or `calls` calls of episodes. An episode holds no place between its calls.
    """

    def __init__(self, placement: Placement, groups: int, calls: int) -> None:
        self._placement = placement  # used only on the loop
        self._group_places, self._call_places = asyncio.Semaphore(groups), asyncio.Semaphore(calls)
        self._loop, self._lock, self._closed = asyncio.new_event_loop(), threading.Lock(), False
        self._thread = threading.Thread(target=self._loop.run_forever, name="vllm-requests", daemon=True)
        self._thread.start()
        self._session = asyncio.run_coroutine_threadsafe(open_session(), self._loop).result()

    def submit(
        self, models: Sequence[ServedModel] | None, request: Request, sampling: Sampling, turn: int | None = None
    ) -> Future[list[Sample]]:
        """The future of a request's samples. Cancelling it closes the connection, and the server drops the request.

        It fails at once without `models`. `turn` chooses a group's server.
        """
        with self._lock:
            if models is not None and not self._closed:
                return asyncio.run_coroutine_threadsafe(self._complete(models, request, sampling, turn), self._loop)
        failed: Future[list[Sample]] = Future()
        failed.set_exception(ServerFault("the servers do not hold the policy's weights"))
        return failed

    def end_episodes(self, episodes: Sequence[int]) -> None:
        with self._lock:
            if not self._closed:
                self._loop.call_soon_threadsafe(self._placement.end, tuple(episodes))

    def close(self) -> None:
        """Cancels whatever is in flight, and ends the thread."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
        asyncio.run_coroutine_threadsafe(self._cancel_all(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _complete(
        self, models: Sequence[ServedModel], request: Request, sampling: Sampling, turn: int | None
    ) -> list[Sample]:
        if not request.episodes:
            model = models[self._placement.next_in_turn() if turn is None else turn % len(models)]
            return await self._ask(self._group_places, model, request, sampling)
        calls = [
            asyncio.create_task(self._ask(self._call_places, model, replace(request, seeds=(seed,)), sampling))
            for seed, episode in zip(request.seeds, request.episodes, strict=True)
            for model in [models[self._placement.home(episode)]]
        ]
        try:
            return [sample for (sample,) in await asyncio.gather(*calls)]
        finally:
            for call in calls:
                call.cancel()

    async def _ask(
        self, places: asyncio.Semaphore, model: ServedModel, request: Request, sampling: Sampling
    ) -> list[Sample]:
        async with places:
            return await model.complete(self._session, request, sampling)

    async def _cancel_all(self) -> None:
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        await self._session.close()
