"""`generation=vllm_server`: generation with stock `vllm serve` processes."""

import asyncio
import hashlib
import itertools
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from framework.errors import UserError
from framework.online.generation import Request, Sample, Sampling
from framework.plugin import Config, NonNegative, NonNegativeInt, Positive, PositiveInt, require, say
from framework.plugin.generation import ModelRunner, allowed_gap, model_type, network_loop, on_all, stop_if_signalled
from framework_plugins.generation.vllm.client import ServedModel, Server, ServerFault, ServerInfo, results, start
from framework_plugins.generation.vllm.sampling import PROCESSED, RAW
from framework_plugins.generation.vllm.transfer import ServerWeights


class VllmServer:
    """The back end that sends weights and requests to servers.

    Every rank sends its own requests. One that was submitted only fails; in `update` and `generate`, whatever one rank
    meets, all ranks retry together or fail together.
    """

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
        run: Any = None,  # the run's Config, which configure() adds
    ) -> None:
        algo, home, modes = run.algo, run.run_dir.resolve(), logprobs_modes(run)
        self._world, self._retries = policy.mesh.world, retries
        # A folder of this run's own, which can be emptied without a look at what else is there.
        own = f"weights-for-servers-{hashlib.sha256(bytes(home)).hexdigest()[:8]}"
        self._folder = Path(folder or home).expanduser().resolve() / own
        most = 0.8 * run.run.timeout_seconds  # ranks that wait for this one must outlast it, to hear why it failed
        servers = [Server(address, min(timeout_seconds, most)) for address in _addresses(url)]

        def inspect() -> list[ServerInfo]:
            asking = start(ServerInfo.ask(server, min(wait_seconds, most)) for server in servers)
            for info in (infos := results(asking, until_signal=True)):
                info.check(policy, longest, modes)
            return infos

        # With one step for each batch, a batch in flight is finished before the optimizer changes the weights.
        lagged = algo.rollout_lag > 0 and algo.steps_per_generation * algo.num_iterations > 1
        self._weights = ServerWeights(policy, servers, inspect, sync, self._folder, host, lagged)
        self._last_fault: tuple[list[ServedModel], ServerFault] | None = None
        self._clear_folder()
        self._with_retries(self._weights.connect)
        infos = self._weights.infos
        for server in (info.server for info in infos if not info.prefix_cache):
            if run.env.episodes and self._world.index == 0:
                say(f"warning: {server} reads an episode anew at each turn; start it with `--enable-prefix-caching`")
        self.max_logp_gap = max_logp_gap or allowed_gap(policy, all(info.exact for info in infos))
        self.whole_groups = len(servers) == 1  # otherwise a few prompts should reach them all
        self.reports_routing = all(info.routing for info in infos)
        self.takes_grammars = all(info.grammars for info in infos)
        self.takes_pictures = policy.tower is not None
        self._in_flight: set[Future[list[Sample]]] = set()
        # These are used only on the network loop. An episode holds no place between its calls.
        self._group_places = asyncio.Semaphore(max_requests)
        self._call_places = asyncio.Semaphore(max_requests * algo.num_generations)
        self._turns = itertools.count(self._world.index)
        self._homes: list[set[int]] = [set() for _ in servers]  # the episodes that stay on each server

    @staticmethod
    def configure(config: Config, options: dict[str, Any]) -> dict[str, Any]:
        _addresses(options["url"])
        if options["sync"] == "nccl":
            require("vllm", "vllm", "generation.sync=nccl")
        if options["sync"] == "adapter" and config.peft.name == "none":
            raise UserError("generation.sync=adapter, but the run trains no adapter; set peft=lora, or remove it")
        if config.peft.name == "none" and config.task.trains and model_type(config) == "gpt_oss":
            raise UserError(
                "generation=vllm_server: a server drops new attention sinks of `gpt_oss`, so it would not run the "
                "policy; use generation=vllm, or peft=lora, which leaves them as they are"
            )
        logprobs_modes(config)
        return options | {"run": config}

    def update(self) -> None:
        self._weights.renew()
        self._with_retries(self._weights.supply)

    def submit(self, request: Request, sampling: Sampling) -> Future[list[Sample]]:
        return self._submit(request, sampling)

    def end_episodes(self, episodes: Sequence[int]) -> None:
        for home in self._homes:
            network_loop().call(home.difference_update, tuple(episodes))

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Sample]]:
        futures: dict[int, Future[list[Sample]]] = {}

        def ask_for_missing() -> None:
            for place, request in enumerate(requests):
                if place not in futures or futures[place].cancelled() or futures[place].exception():
                    futures[place] = self._submit(request, sampling)
            results(futures.values(), until_signal=True)

        def attempt() -> None:
            on_all(self._world, self._raise_last_fault)
            self._weights.supply()
            on_all(self._world, ask_for_missing)

        self._with_retries(attempt)
        return [future.result() for future in futures.values()]

    def close(self) -> None:
        for future in list(self._in_flight):
            future.cancel()
        self._weights.close()
        self._clear_folder()

    def _submit(self, request: Request, sampling: Sampling) -> Future[list[Sample]]:
        """Starts a request under the weights that the servers hold now."""
        future = network_loop().submit(self._complete(self._weights.served, request, sampling))
        self._in_flight.add(future)
        future.add_done_callback(self._in_flight.discard)
        return future

    async def _complete(self, models: list[ServedModel] | None, request: Request, sampling: Sampling) -> list[Sample]:
        """A request's samples: a group's from one server, and each episode's from its own."""
        if models is None:
            raise ServerFault("the servers do not hold the policy's weights")

        async def ask(places: asyncio.Semaphore, server: int, asked: Request) -> list[Sample]:
            try:
                async with places:
                    return await models[server].complete(asked, sampling)
            except ServerFault as fault:
                self._last_fault = models, fault
                raise

        if not request.episodes:
            return await ask(self._group_places, next(self._turns) % len(models), request)
        calls = [
            asyncio.create_task(ask(self._call_places, self._home(episode), replace(request, seeds=(seed,))))
            for seed, episode in zip(request.seeds, request.episodes, strict=True)
        ]
        try:
            return [sample for (sample,) in await asyncio.gather(*calls)]
        finally:
            for call in calls:
                call.cancel()

    def _home(self, episode: int) -> int:
        """An episode's server: the one that was least busy when it first asked. Ties are settled in turn."""
        homes = self._homes
        if not any(episode in home for home in homes):
            turn = next(self._turns) % len(homes)
            min(homes[turn:] + homes[:turn], key=len).add(episode)
        return next(server for server, home in enumerate(homes) if episode in home)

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

    def _raise_last_fault(self) -> None:
        """Lets a submitted request that failed count as the first attempt, unless weights were sent after it began."""
        if (noted := self._last_fault) is not None and noted[0] is self._weights.served:
            raise noted[1]

    def _clear_folder(self) -> None:
        if self._world.index == 0:
            shutil.rmtree(self._folder, ignore_errors=True)


def logprobs_modes(config: Config) -> tuple[str, ...]:
    """The servers' modes that give the log-probs that a run needs, the best first. Raises UserError if none does."""
    generation = config.generation
    unset = {"top_p": (1,), "top_k": (0, None), "min_p": (0, None)}
    truncating = [f"generation.{key}={value}" for key in unset if (value := getattr(generation, key)) not in unset[key]]
    corrects = config.algo.vllm_importance_sampling_correction and config.task.trains
    if generation.temperature == 1:
        return (RAW,) if truncating and corrects else (RAW, PROCESSED)
    if truncating and corrects:
        raise UserError(
            f"{truncating[0]} with generation.temperature={generation.temperature}: a vLLM server's log-probs either "
            "ignore the temperature or cover only the tokens that it keeps, which would bias the importance "
            "correction; use generation.temperature=1, or generation=vllm, which has no such limit, or set "
            "algo.vllm_importance_sampling_correction=false"
        )
    return (PROCESSED,)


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
