"""An HTTP client for `vllm serve` processes. No call here waits without a limit."""

import json
import math
import os
import queue
import re
import shlex
import ssl
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import aiohttp
import requests
from aiohttp import ClientSession
from requests.utils import DEFAULT_CA_BUNDLE_PATH, select_proxy, urldefragauth
from transformers import AutoConfig

from framework.config import Config
from framework.errors import UserError
from framework.model.adapter import TRAINED, lora_layers
from framework.model.runner import ModelRunner
from framework.online.generation import Request, Sample, Sampling, StopStrings
from framework.system import signals
from framework.system.model_files import fetch_file, split_revision
from framework_plugins.generation.vllm.sampling import (
    PROCESSED,
    RAW,
    distinct_seeds,
    for_each_seed,
    has_right_logps,
    is_exact,
    read_sample,
    sampling_arguments,
)

T = TypeVar("T")

POLL_SECONDS = 0.2  # between looks for a signal
_CONNECT_SECONDS = 10
# A server or proxy that is starting, overloaded or dying.
_PASSING = (408, 429, 500, 502, 503, 504)
_SWITCHES = {"/v1/load_lora_adapter": "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1", "/v1/models": None, "/v1/completions": None}


class ServerFault(UserError):
    """A server's failure that another attempt might get past."""


@dataclass(frozen=True)
class Server:
    """One server's routes. A call raises ServerFault if it is worth repeating, and otherwise UserError."""

    url: str
    timeout_seconds: float

    def __str__(self) -> str:
        return f"the vLLM server at {self.url}"

    def get(self, route: str, **query: str) -> Any:
        return self._call("GET", route, params=query)

    def post(self, route: str, **body: Any) -> Any:
        return self._call("POST", route, json=body)

    def wait(self, seconds: float) -> None:
        """Returns once the server is up, or raises UserError after `seconds`."""
        deadline, probe = time.monotonic() + seconds, Server(self.url, min(self.timeout_seconds, _CONNECT_SECONDS))
        while True:
            try:
                probe.get("/health")
                return
            except ServerFault as fault:
                if time.monotonic() >= deadline:
                    raise UserError(
                        f"{fault}, and was not up within generation.wait_seconds={seconds:g}; start it as "
                        "docs/generation.md shows, or correct generation.url, and then run the same command again"
                    ) from fault
                time.sleep(min(1, seconds))

    async def fetch(self, session: aiohttp.ClientSession, method: str, route: str, body: Any = None) -> Any:
        """A call on an event loop. Unlike the others it can be cancelled, which closes its connection."""
        limits = aiohttp.ClientTimeout(total=self.timeout_seconds, sock_connect=_CONNECT_SECONDS)
        try:
            address = urldefragauth(self.url) + route
            async with session.request(method, address, json=body, timeout=limits, **self._access) as response:
                content = await response.read()
        except aiohttp.ClientError as error:
            raise self._unreachable(route, error) from error
        except TimeoutError as error:
            raise self._silent(route) from error
        return self._answer(route, response.status, content)

    def check_label(self, weight_info: Any, expected: str) -> None:
        """Raises ServerFault unless the server's answer to /weight_info has the label that its weights were given."""
        if weight_info["weight_version"] != expected:
            raise ServerFault(f"{self} has lost this run's weights: it restarted, or another run is using it")

    def _call(self, method: str, route: str, **content: Any) -> Any:
        limits = min(self.timeout_seconds, _CONNECT_SECONDS), self.timeout_seconds
        try:
            response = requests.request(method, self.url + route, headers=_key_header(), timeout=limits, **content)
        except requests.ReadTimeout as error:
            raise self._silent(route) from error
        except requests.RequestException as error:
            raise self._unreachable(route, error) from error
        return self._answer(route, response.status_code, response.content)

    @cached_property
    def _access(self) -> dict[str, Any]:
        """The credentials, proxy and certificates that `requests` finds, so that `fetch` takes the same way."""
        with requests.Session() as session:
            headers = session.prepare_request(requests.Request("GET", self.url, _key_header())).headers
            found = session.merge_environment_settings(self.url, {}, None, None, None)
        credentials = {name: value for name, value in headers.items() if name == "Authorization"}
        access: dict[str, Any] = {"headers": credentials, "proxy": select_proxy(self.url, found["proxies"])}
        if self.url.startswith("https"):
            trusted = found["verify"] if isinstance(found["verify"], str) else DEFAULT_CA_BUNDLE_PATH
            place: dict[str, Any] = {"capath" if Path(trusted).is_dir() else "cafile": trusted}
            access["ssl"] = ssl.create_default_context(**place)
        return access

    def _answer(self, route: str, status: int, content: bytes) -> Any:
        if status >= 400:
            raise self._refusal(route, status, content.decode(errors="replace"))
        try:
            return json.loads(content)
        except ValueError:
            return None

    def _silent(self, route: str) -> ServerFault:
        return ServerFault(f"{self} did not answer {route} within {self.timeout_seconds:g} seconds")

    def _unreachable(self, route: str, error: Exception) -> ServerFault:
        return ServerFault(f"{self} cannot be reached ({type(error).__name__} on {route})")

    def _refusal(self, route: str, status: int, text: str) -> UserError:
        """The error for an HTTP status, with the remedy where the status shows it."""
        found = f"{self} answered {route} with {status} {' '.join(text.split())[:300]!r}"
        # A server that has restarted no longer knows the adapter that a completion names.
        if status in _PASSING or (status, route) == (404, "/v1/completions"):
            return ServerFault(found)
        if status == 401:
            return UserError(f"{found}; put its key in VLLM_API_KEY")
        if status == 404 and route == "/health":
            return UserError(f"{found}, so it is not vLLM; give generation.url as http://host:port, without /v1")
        switch = _SWITCHES.get(route, "VLLM_SERVER_DEV_MODE=1")
        if status == 404 and switch and '"error"' not in text:
            return UserError(f"{found}; start it with {switch} in its environment")
        return UserError(f"{found}; see the server's log")


def _key_header() -> dict[str, str]:
    key = os.environ.get("VLLM_API_KEY")
    return {"Authorization": f"Bearer {key}"} if key else {}


async def open_session() -> aiohttp.ClientSession:
    """The session for `Server.fetch`. It keeps no connection, which a server could close just as a request goes out."""
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, force_close=True))


def in_threads(tasks: Sequence[Callable[[], T]], seconds: float = math.inf, until_signal: bool = False) -> list[T]:
    """Runs each task on a thread, and gives their results in order.

    The first failure is raised at once, and a thread that is stuck is left behind, where an executor would wait for it.
    """
    done: queue.SimpleQueue[tuple[int, Any, Exception | None]] = queue.SimpleQueue()

    def work(index: int, task: Callable[[], T]) -> None:
        try:
            done.put((index, task(), None))
        except Exception as error:
            done.put((index, None, error))

    for entry in enumerate(tasks):
        threading.Thread(target=work, args=entry, daemon=True).start()
    results: dict[int, T] = {}
    deadline = time.monotonic() + seconds
    while len(results) < len(tasks):
        if until_signal:
            fault_if_signalled()
        if time.monotonic() > deadline:
            raise ServerFault(f"nothing happened for {seconds:g} seconds")
        with suppress(queue.Empty):
            index, results[index], error = done.get(timeout=POLL_SECONDS)
            if error is not None:
                raise error
    return [results[index] for index in range(len(tasks))]


def fault_if_signalled() -> None:
    """Ends a wait once a signal has come. The ranks then agree on the fault, and stop."""
    if signals.requested():
        raise ServerFault("the run was asked to stop")


@dataclass(frozen=True)
class RunNeeds:
    """The settings outside the back end's own options that bear on `generation=vllm_server`."""

    logprobs_modes: tuple[str, ...] = (PROCESSED,)  # the servers' modes that will do, the best first
    group_size: int = 1
    episodes: bool = False
    lagged: bool = False  # the policy changes while its older weights are still sampled from

    @classmethod
    def of(cls, config: Config) -> "RunNeeds":
        """Raises UserError if no server could give the log-probs that training needs."""
        algo = config.algo
        # With one step for each batch, a batch in flight is finished before the optimizer changes the weights.
        lagged = algo.rollout_lag > 0 and algo.steps_per_generation * algo.num_iterations > 1
        return cls(_logprobs_modes(config), algo.num_generations, config.env.episodes, lagged)


def _logprobs_modes(config: Config) -> tuple[str, ...]:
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


# vLLM's label for the weights that a server started with.
AS_LOADED = "default"
# Ours, while an update is under way.
INCOMPLETE = "incomplete"
# Keys of a config that have no say in the log-probs.
_HARMLESS = re.compile(
    r"^_|_token_id$|drop|jitter|_loss_|^output_|^transformers|^unsloth"
    r"|^(architectures|dtype|initializer_range|quantization_config|use_cache|vocab_size)$"
)


@dataclass(frozen=True)
class ServerInfo:
    """What a server says of itself."""

    name: str  # what requests call the model
    root: str  # what it was started from
    revision: str | None  # of that, if it is a hub model
    version: str  # the label of its weights
    exact: bool  # it computes in float32
    logprobs_mode: str
    prefix_cache: bool
    workers: int
    transfer: str | None  # the back end of its weight-transfer protocol
    lora_rank: int | None  # the largest that it takes; None if it takes no adapters

    @classmethod
    def inspect(cls, server: Server, policy: ModelRunner, longest: int, needs: RunNeeds) -> "ServerInfo":
        """Asks a server, and raises UserError if rollouts from it would be wrong."""
        try:
            card = next(card for card in server.get("/v1/models")["data"] if not card.get("parent"))
            settings = server.get("/server_info", config_format="json")["vllm_config"]
            model = settings["model_config"]
            info = cls(
                name=card["id"],
                root=card["root"],
                revision=model.get("revision"),
                version=server.get("/weight_info")["weight_version"],
                exact=is_exact(model["dtype"], model["quantization"]),
                logprobs_mode=model["logprobs_mode"],
                prefix_cache=settings.get("cache_config", {}).get("enable_prefix_caching", True),
                workers=server.get("/get_world_size")["world_size"],
                transfer=(settings["weight_transfer_config"] or {}).get("backend"),
                lora_rank=(settings["lora_config"] or {}).get("max_lora_rank"),
            )
            overrides = dict(model["hf_overrides"] or {})
            context = card["max_model_len"]
        except (AttributeError, KeyError, StopIteration, TypeError, ValueError) as error:
            raise UserError(
                f"{server} does not describe itself as vLLM 0.32 does ({error!r}); check generation.url and its version"
            ) from error

        _check_model(server, info, overrides, policy)
        if info.logprobs_mode not in needs.logprobs_modes:
            raise UserError(
                f"{server} gives {info.logprobs_mode}, and with this run's temperature, top_p, top_k and min_p those "
                "are not the log-probs that training needs; start it with "
                f"`--logprobs-mode {needs.logprobs_modes[0]}`"
            )
        if context < longest:
            raise UserError(
                f"{server} takes {context} tokens, and the longest prompt and its sample have {longest}; start it "
                f"with `--max-model-len {longest}`, or lower data.max_length"
            )
        return info

    def adapter_obstacle(self, policy: ModelRunner) -> str | None:
        """Why the adapter alone would not give this server the policy; None if it would."""
        if policy.adapter is None:
            return "the run trains no adapter"
        config, model = policy.adapter.wrapper.peft_config[TRAINED], policy.model
        layers = lora_layers(model)
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        if config.modules_to_save or config.bias != "none":
            return "vLLM's adapters cannot hold whole modules, such as the embeddings of added tokens"
        stored = policy.source.stored_adapter
        if policy.adapter.carried or config.trainable_token_indices or (stored and stored.rewrites_base):
            return "the adapter also changes weights of the base model"
        if config.lora_bias:
            return "vLLM's adapters have no biases"
        if config.rank_pattern or config.alpha_pattern or any(layer.lora_variant for layer in layers):
            return "vLLM takes only plain LoRA, with one rank and one alpha"
        if any(layer in ends or hasattr(layer, "parameter_name") for layer in layers):
            return "the adapter is on embeddings, the LM head or experts"
        if getattr(model, "is_loaded_in_4bit", False):
            return "the adapter is trained on 4-bit weights, which the server does not have"
        if self.lora_rank is None or self.lora_rank < config.r:
            return f"the server needs `--enable-lora` and a `--max-lora-rank` of {config.r} or more"
        name, revision = split_revision(policy.source.path)
        if revision and self.root == name:
            commit = fetch_file(policy.source.path, "config.json").parent.name
            if (self.revision or "main") not in (revision, commit):
                return f"the server needs `--revision {revision}`"
        if self.version != AS_LOADED:
            return "an earlier run has replaced the server's weights"
        return None


def _check_model(server: Server, info: ServerInfo, overrides: Mapping[str, Any], policy: ModelRunner) -> None:
    """Raises UserError if the server's model has another config than the policy.

    A server does not tell its config. If its model cannot be read from here, only the first rollout shows a mismatch.
    """
    source, root = policy.source, info.root
    ours, stored = _values(source.config), _values(source.stored_config)
    try:
        known = _values(AutoConfig.from_pretrained(root, revision=info.revision, trust_remote_code=False))
    except (OSError, ValueError):
        known = None
    theirs = {**(known or stored), **overrides, **overrides.get("text_config", {})}
    compared = [key for key in ("model_type", *ours) if key in theirs and not _HARMLESS.search(key)]
    for key in (key for key in compared if ours[key] != theirs[key]):
        if ours[key] != stored.get(key):
            changed = {key: ours[key] for key in compared if ours[key] != stored.get(key)}
            flag = json.dumps(changed if source.config is source.text_config else {"text_config": changed})
            raise UserError(
                f"{server} lacks model.config_overrides; start it with `--hf-overrides {shlex.quote(flag)}`"
            )
        raise UserError(
            f"{server} serves {root}, whose {key} is {theirs[key]}, and not model.path={source.path}, whose {key} is "
            f"{ours[key]}; serve that model, or correct generation.url"
        )
    rows = policy.model.config.get_text_config().vocab_size
    if known is not None and theirs["vocab_size"] != rows:
        raise UserError(
            f"{server} has a vocabulary of {theirs['vocab_size']} tokens, and the policy, with any that were added, "
            f"one of {rows}; serve a copy of the model that has them, such as a run's final/, or use generation=vllm"
        )


def _values(config: Any) -> dict[str, Any]:
    return dict(json.loads(config.get_text_config().to_json_string(use_diff=False)))


_MOST_STOP_STRINGS = 4  # that a server takes


@dataclass(frozen=True)
class ServedModel:
    """One server, as an update has left it.

    An update's version is never used again, and a restart loses it. So a server that still has it after an answer has
    had it throughout.
    """

    server: Server
    logprobs_mode: str
    version: str
    name: str  # what requests call the model; an adapter is called by its version
    label: str  # of the server's own weights: the version, unless that is an adapter's

    async def complete(self, session: ClientSession, request: Request, sampling: Sampling) -> list[Sample]:
        """One request's samples."""
        hint = _stop_hint(sampling)
        choices = await self._choices(session, request, sampling, hint)
        # The server may see a stop string where we see none, as when it keeps a space before the first token.
        if any(choice.at_stop_string and choice.end is None for choice in choices):
            choices = await self._choices(session, request, sampling, {})
        self.server.check_label(await self.server.fetch(session, "GET", "/weight_info"), self.label)
        right = has_right_logps(self.logprobs_mode, sampling)
        samples = [read_sample(c.ids, c.logps if right else None, request, sampling, c.end) for c in choices]
        return for_each_seed(samples, request)

    async def _choices(
        self, session: ClientSession, request: Request, sampling: Sampling, more: dict[str, Any]
    ) -> list["_Choice"]:
        seeds = distinct_seeds(request, sampling)
        body = {
            "model": self.name,
            "prompt": request.prompt.tolist(),
            "n": len(seeds),
            "seed": seeds[0],  # sample i gets this plus i
            "cache_salt": self.version,  # also a cache outside the server, which no reset reaches, keeps versions apart
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        arguments = body | sampling_arguments(request, sampling) | more
        answer = await self.server.fetch(session, "POST", "/v1/completions", arguments)
        try:
            choices = sorted(answer["choices"], key=lambda choice: choice["index"])
            if [choice["finish_reason"] in ("stop", "length") for choice in choices] != [True] * len(seeds):
                raise ServerFault(f"{self.server} abandoned a request: it is stopping, or another run is using it")
            return [_Choice.read(choice, sampling.stop) for choice in choices]
        except (KeyError, TypeError) as error:
            raise ServerFault(f"{self.server} gave an answer without token ids and log-probs") from error


@dataclass(frozen=True)
class _Choice:
    """One sample, as the server gave it."""

    ids: list[int]
    logps: list[float]
    at_stop_string: bool  # as the server sees it
    end: int | None  # where a stop string ends it, as we see it

    @classmethod
    def read(cls, choice: dict[str, Any], stop: StopStrings | None) -> "_Choice":
        ids, logps = list(choice["token_ids"]), choice["logprobs"]["token_logprobs"]
        return cls(ids, logps, isinstance(choice.get("stop_reason"), str), stop.end(ids) if stop else None)


def _stop_hint(sampling: Sampling) -> dict[str, Any]:
    """Arguments that let a server stop at our strings, to save time. `StopStrings` decides where a sample ends.

    A server may miss a string, as one without a tokenizer does, and then it merely samples on.
    """
    if sampling.stop is None:
        return {}
    return {
        "stop": list(sampling.stop.strings[:_MOST_STOP_STRINGS]),
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
    }
