"""Generation with stock `vllm serve` processes."""

import asyncio
import hashlib
import itertools
import shutil
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from framework.config import Config
from framework.errors import UserError
from framework.model.runner import ModelRunner
from framework.online.generation import Request, Sample, Sampling
from framework.online.worker import allowed_gap
from framework.parallel.mesh import on_all, stop_if_signalled
from framework.system.bounds import NonNegative, NonNegativeInt, Positive, PositiveInt
from framework.system.libraries import require
from framework.system.terminal import say
from framework_plugins.generation.vllm.client import (
    POLL_SECONDS,
    RunNeeds,
    ServedModel,
    Server,
    ServerFault,
    ServerInfo,
    fault_if_signalled,
    open_session,
)
from framework_plugins.generation.vllm.sampling import check_reloadable
from framework_plugins.generation.vllm.transfer import ServerWeights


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


class VllmServer:
    """The back end that sends weights and requests to servers.

    Every rank sends its own requests. One that was submitted only fails; in `update` and `generate`, whatever one rank
    meets, all ranks retry together or fail together.
    """

    whole_groups = True
    sampling_options = ("top_k", "min_p")

    def __init__(
        self,
        policy: ModelRunner,
        longest: int,
        url: str | list[str] = "http://127.0.0.1:8000",
        sync: Literal["auto", "nccl", "folder", "adapter"] = "auto",
        folder: str | None = None,
        host: str | None = None,
        wait_seconds: NonNegative = 120,
        timeout_seconds: Positive = 1200,
        retries: NonNegativeInt = 2,
        max_requests: PositiveInt = 64,
        max_logp_gap: Positive | None = None,
        needs: RunNeeds | None = None,  # configure() works it out
    ) -> None:
        assert folder is not None, "configure() chooses it"
        needs = needs or RunNeeds()
        self._world, self._folder, self._retries = policy.mesh.world, Path(folder), retries
        servers = [Server(address, timeout_seconds) for address in _addresses(url)]

        def inspect(server: Server) -> ServerInfo:
            server.wait(wait_seconds)
            return ServerInfo.inspect(server, policy, longest, needs)

        self._weights = ServerWeights(policy, servers, inspect, sync, self._folder, host, needs.lagged)
        self._submitted_fault: tuple[list[ServedModel], ServerFault] | None = None
        self._clear_folder()
        self._with_retries(self._weights.connect)
        for server, info in zip(servers, self._weights.infos, strict=True):
            if needs.episodes and not info.prefix_cache and self._world.index == 0:
                say(f"warning: {server} reads an episode anew at each turn; start it with `--enable-prefix-caching`")
        self.max_logp_gap = max_logp_gap or allowed_gap(policy, all(info.exact for info in self._weights.infos))
        placement = Placement(len(servers), first=self._world.index)
        self._dispatcher = Dispatcher(placement, groups=max_requests, calls=max_requests * needs.group_size)

    @staticmethod
    def configure(config: Config, options: dict[str, Any]) -> dict[str, Any]:
        _addresses(options["url"])
        if options["sync"] == "nccl":
            require("vllm", "vllm", "generation.sync=nccl")
        if options["sync"] == "adapter" and config.peft.name == "none":
            raise UserError("generation.sync=adapter, but the run trains no adapter; set peft=lora, or remove it")
        if config.peft.name == "none" and config.task.trains:  # otherwise the server's own are still right
            check_reloadable(config, "use generation=local, or peft=lora, which leaves them as they are")
        run = config.run_dir.resolve()
        # A folder of this run's own, which can be emptied without a look at what else is there.
        own = f"weights-for-servers-{hashlib.sha256(bytes(run)).hexdigest()[:8]}"
        return options | {
            "needs": RunNeeds.of(config),
            "folder": str(Path(options["folder"] or run).expanduser().resolve() / own),
            # Ranks that wait for this one must outlast it, to hear why it failed.
            "timeout_seconds": min(options["timeout_seconds"], 0.8 * config.run.timeout_seconds),
            "wait_seconds": min(options["wait_seconds"], 0.8 * config.run.timeout_seconds),
        }

    def update(self) -> None:
        self._weights.renew()
        self._with_retries(self._weights.supply)

    def submit(self, request: Request, sampling: Sampling) -> Future[list[Sample]]:
        served = self._weights.served

        def note_fault(future: Future[list[Sample]]) -> None:
            if served is not None and not future.cancelled() and isinstance(fault := future.exception(), ServerFault):
                self._submitted_fault = served, fault

        future = self._dispatcher.submit(served, request, sampling)
        future.add_done_callback(note_fault)
        return future

    def end_episodes(self, episodes: Sequence[int]) -> None:
        self._dispatcher.end_episodes(episodes)

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Sample]]:
        # The ranks take turns at the servers, so that each server gets as many groups as the next.
        first = sum(self._world.gather_objects(len(requests))[: self._world.index])
        turns = dict(enumerate(requests, first))
        groups: dict[int, list[Sample]] = {}

        def attempt() -> None:
            on_all(self._world, self._raise_submitted_fault)
            self._weights.supply()
            on_all(self._world, partial(self._complete, turns, sampling, groups))

        self._with_retries(attempt)
        return [groups[turn] for turn in turns]

    def close(self) -> None:
        self._dispatcher.close()
        self._weights.close()
        self._clear_folder()

    def _with_retries(self, action: Callable[[], None]) -> None:
        """Runs `action`, and after a ServerFault runs it again, up to `retries` times."""
        faults: list[ServerFault] = []
        while len(faults) <= self._retries:
            try:
                return action()
            except ServerFault as fault:
                faults.append(fault)
                self._weights.distrust()
                stop_if_signalled(self._world)
        raise UserError(
            f"{faults[-1]}, on the last of {len(faults)} attempts (generation.retries={self._retries}); see the "
            "server's log, raise generation.timeout_seconds if it is only slow, and run the command again to resume"
        ) from faults[-1]

    def _raise_submitted_fault(self) -> None:
        """Lets a submitted request that failed count as the first attempt, unless weights were sent after it began."""
        if (noted := self._submitted_fault) is not None and noted[0] is self._weights.served:
            raise noted[1]

    def _complete(self, requests: dict[int, Request], sampling: Sampling, groups: dict[int, list[Sample]]) -> None:
        """Adds to `groups` those that it lacks. The first fault, or a signal, drops the requests that are left."""
        waiting = {
            self._dispatcher.submit(self._weights.served, request, sampling, turn): turn
            for turn, request in requests.items()
            if turn not in groups
        }
        try:
            while waiting:
                fault_if_signalled()
                for future in wait(waiting, POLL_SECONDS, FIRST_EXCEPTION).done:
                    groups[waiting.pop(future)] = future.result()
        finally:
            for future in waiting:
                future.cancel()

    def _clear_folder(self) -> None:
        if self._world.index == 0:
            shutil.rmtree(self._folder, ignore_errors=True)


def _addresses(url: str | list[str]) -> list[str]:
    """`generation.url` as a list of checked base URLs."""
    addresses = [text.rstrip("/").removesuffix("/v1") for text in ([url] if isinstance(url, str) else url)]
    addresses = [text if "://" in text else f"http://{text}" for text in addresses]
    try:
        sound = all(
            parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
            for parts in map(urlsplit, addresses)
        )
    except ValueError:
        sound = False
    if not addresses or not sound or len(set(addresses)) < len(addresses):
        raise UserError(f"generation.url={url} is not allowed; give http://host:port, or a list of different ones")
    return addresses
