"""Calls to one `vllm serve` process: its routes, what it is running, and its samples. No call waits without a limit.

The calls are coroutines for the process's `network_loop`. The trainer's thread uses `start` and `results` on them.
"""

import asyncio
import base64
import io
import ipaddress
import json
import math
import os
import re
import shlex
import time
from collections.abc import Collection, Coroutine, Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import numpy as np
import tenacity
from huggingface_hub import try_to_load_from_cache
from transformers import AutoConfig

from framework.errors import UserError
from framework.online.generation import Request, Sample, Sampling
from framework.plugin.generation import ModelRunner, base_model, network_loop, pending_signal, plain_lora, policy_config
from framework_plugins.generation.vllm.sampling import (
    check_expanded,
    content_part,
    distinct_seeds,
    folded,
    for_each_seed,
    has_right_logps,
    is_exact,
    masks_as_trainer,
    read_sample,
    sampling_arguments,
)

T = TypeVar("T")
_Choice = tuple[Any, int | None]  # a sample as the server gives it, and where a stop string ends it as we see it

AS_LOADED = "default"  # vLLM's label for the weights that a server started with
INCOMPLETE = "incomplete"  # ours, while an update is under way
_POLL_SECONDS = 0.2  # between looks for a signal
_BRIEF_SECONDS = 10  # to connect, and for calls that a working server answers at once
_MOST_STOP_STRINGS = 4  # that a server takes
# A server or proxy that is starting, overloaded or dying.
_PASSING = (408, 429, 500, 502, 503, 504)
_WITH_PICTURES = "/inference/v1/generate"  # the only route that takes both token ids and pictures
_SWITCHES = {"/v1/load_lora_adapter": "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1", "/v1/models": None, "/v1/completions": None}
# Keys of a config that have no say in the log-probs.
_HARMLESS = re.compile(
    r"^_|_token_id$|drop|jitter|_loss_|^output_|^transformers|^unsloth"
    r"|^(architectures|dtype|initializer_range|quantization_config|use_cache|vocab_size)$"
)


class ServerFault(UserError):
    """A server's failure that another attempt might get past."""


@dataclass(frozen=True)
class Server:
    """One server's routes. A call raises ServerFault if it is worth repeating, and otherwise UserError."""

    url: str
    timeout_seconds: float

    def __str__(self) -> str:
        return f"the vLLM server at {self.url}"

    @property
    def briefly(self) -> "Server":
        return replace(self, timeout_seconds=min(self.timeout_seconds, _BRIEF_SECONDS))

    async def get(self, route: str, **query: str) -> Any:
        return await self._call("GET", route, params=query)

    async def post(self, route: str, **body: Any) -> Any:
        return await self._call("POST", route, json=body)

    async def wait(self, seconds: float) -> None:
        """Returns once the server is up, or raises UserError after `seconds`."""
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(ServerFault),
            stop=tenacity.stop_after_delay(seconds),
            wait=tenacity.wait_fixed(min(1, seconds)),
            reraise=True,
        )
        try:
            await retrying(self.briefly.get, "/health")
        except ServerFault as fault:
            raise UserError(
                f"{fault}, and was not up within generation.wait_seconds={seconds:g}; start it as docs/generation.md "
                "shows, or correct generation.url, and then run the same command again"
            ) from fault

    async def label(self) -> str:
        return str((await self.get("/weight_info"))["weight_version"])

    async def check_label(self, expected: str) -> None:
        """Raises ServerFault unless the server's weights still have the label that they were given."""
        if await self.label() != expected:
            raise ServerFault(f"{self} has lost this run's weights: it restarted, or another run is using it")

    async def _call(self, method: str, route: str, **content: Any) -> Any:
        """Makes a call on a connection of its own, since a server could close a kept one just as a request goes out.

        Cancelling the call closes the connection, and the server drops the request.
        """
        limits = aiohttp.ClientTimeout(total=self.timeout_seconds, sock_connect=_BRIEF_SECONDS)
        try:
            async with aiohttp.request(method, self.url + route, timeout=limits, **self._access, **content) as response:
                answer = await response.read()
        except aiohttp.ClientError as error:
            raise ServerFault(f"{self} cannot be reached ({type(error).__name__} on {route})") from error
        except TimeoutError as error:
            raise ServerFault(f"{self} did not answer {route} within {self.timeout_seconds:g} seconds") from error
        if response.status >= 400:
            raise self._refusal(route, response.status, answer.decode(errors="replace"))
        with suppress(ValueError):
            return json.loads(answer)

    @property
    def _access(self) -> dict[str, Any]:
        """The key and the proxy that the environment gives. A user name in the URL takes the key's place."""
        parts, key, proxies = urlsplit(self.url), os.environ.get("VLLM_API_KEY"), getproxies()
        direct = proxy_bypass(parts.netloc.rpartition("@")[2])
        for entry in proxies.get("no", "").split(","):  # urllib does not know ranges, such as 10.0.0.0/8
            with suppress(ValueError):
                direct |= ipaddress.ip_address(parts.hostname or "") in ipaddress.ip_network(entry.strip(), False)
        headers = {"Authorization": f"Bearer {key}"} if key and not parts.username else {}
        return {"headers": headers, "proxy": None if direct else proxies.get(parts.scheme)}

    def _refusal(self, route: str, status: int, text: str) -> UserError:
        """The error for an HTTP status, with the remedy where the status shows it."""
        found = f"{self} answered {route} with {status} {' '.join(text.split())[:300]!r}"
        # A server that has restarted no longer knows the adapter that a completion names.
        if status in _PASSING or (status == 404 and route in ("/v1/completions", _WITH_PICTURES)):
            return ServerFault(found)
        if (status, route) == (403, _WITH_PICTURES):
            return UserError(f"{found}; for pictures, start it with `--enable-scale-out`")
        if status == 401:
            return UserError(f"{found}; put its key in VLLM_API_KEY")
        if status == 404 and route == "/health":
            return UserError(f"{found}, so it is not vLLM; give generation.url as http://host:port, without /v1")
        switch = _SWITCHES.get(route, "VLLM_SERVER_DEV_MODE=1")
        if status == 404 and switch and '"error"' not in text:
            return UserError(f"{found}; start it with {switch} in its environment")
        return UserError(f"{found}; see the server's log")


def start(calls: Iterable[Coroutine[Any, Any, T]]) -> list[Future[T]]:
    """Starts calls on the network loop, all at once."""
    return [network_loop().submit(call) for call in calls]


def results(futures: Collection[Future[T]], seconds: float = math.inf, until_signal: bool = False) -> list[T]:
    """Waits for all futures. The first failure is raised at once, and cancels the others.

    With `until_signal`, a signal ends the wait with a ServerFault. The ranks then agree on that, and stop.
    """
    deadline = time.monotonic() + seconds
    try:
        while True:
            done, waiting = wait(futures, _POLL_SECONDS, FIRST_EXCEPTION)
            found = [future.result() for future in futures if future in done]
            if not waiting:
                return found
            if until_signal and pending_signal():
                raise ServerFault("the run was asked to stop")
            if time.monotonic() > deadline:
                raise ServerFault(f"nothing happened for {seconds:g} seconds")
    finally:
        for future in futures:
            future.cancel()


class ServerInfo:
    """What a server says of itself."""

    def __init__(self, server: Server, cards: list[Any], settings: Any, version: str, workers: int) -> None:
        card, model = next(card for card in cards if not card.get("parent")), settings["model_config"]
        self.server, self.version, self.workers = server, version, workers  # `version` is the label of its weights
        self.name: str = card["id"]  # what requests call the model
        self.root: str = card["root"]  # what it was started from
        self.revision: str | None = model.get("revision")
        self.context: int = card["max_model_len"]
        self.overrides = dict(model["hf_overrides"] or {})  # of the model's config
        self.exact, self.quantized = is_exact(model["dtype"], model["quantization"]), bool(model["quantization"])
        self.logprobs_mode: str = model["logprobs_mode"]
        self.prefix_cache: bool = settings.get("cache_config", {}).get("enable_prefix_caching", True)
        self.routing: bool = settings.get("aux_output_config", {}).get("enable_return_routed_experts", False)
        structured = settings.get("structured_outputs_config", {})
        self.grammars = masks_as_trainer(structured) and not model.get("skip_tokenizer_init")
        self.nccl = (settings["weight_transfer_config"] or {}).get("backend") == "nccl"
        self.lora_rank: int | None = (settings["lora_config"] or {}).get("max_lora_rank")  # None if it takes no adapter

    @classmethod
    async def ask(cls, server: Server, wait_seconds: float) -> "ServerInfo":
        """Waits for a server to be up, and asks it."""
        await server.wait(wait_seconds)
        try:
            cards, info = await server.get("/v1/models"), await server.get("/server_info", config_format="json")
            workers = (await server.get("/get_world_size"))["world_size"]
            return cls(server, cards["data"], info["vllm_config"], await server.label(), workers)
        except (AttributeError, KeyError, StopIteration, TypeError, ValueError) as error:
            raise UserError(
                f"{server} does not describe itself as vLLM 0.32 does ({error!r}); check generation.url and its version"
            ) from error

    def check(self, policy: ModelRunner, longest: int, logprobs_modes: Sequence[str]) -> None:
        """Raises UserError if rollouts from this server would be wrong."""
        _check_model(server := self.server, self, policy)
        if self.logprobs_mode not in logprobs_modes:
            raise UserError(
                f"{server} gives {self.logprobs_mode}, and with this run's temperature, top_p, top_k and min_p those "
                f"are not the log-probs that training needs; start it with `--logprobs-mode {logprobs_modes[0]}`"
            )
        if self.context < longest:
            raise UserError(
                f"{server} takes {self.context} tokens, and the longest prompt and its sample have {longest}; start "
                f"it with `--max-model-len {longest}`, or lower data.max_length"
            )

    def adapter_obstacle(self, policy: ModelRunner) -> str | None:
        """Why the adapter alone would not give this server the policy; None if it would."""
        if isinstance(rank := plain_lora(policy), str):
            return rank
        if self.lora_rank is None or self.lora_rank < rank:
            return f"the server needs `--enable-lora` and a `--max-lora-rank` of {rank} or more"
        name, revision = base_model(policy)
        if revision and self.root == name:
            commit = Path(str(try_to_load_from_cache(name, "config.json", revision=revision))).parent.name
            if (self.revision or "main") not in (revision, commit):
                return f"the server needs `--revision {revision}`"
        if self.version != AS_LOADED:
            return "an earlier run has replaced the server's weights"
        return None


def _check_model(server: Server, info: ServerInfo, policy: ModelRunner) -> None:
    """Raises UserError if the server's model has another config than the policy.

    A server does not tell its config. If its model cannot be read from here, only the first rollout shows a mismatch.
    """
    source, root, overrides = policy.source, info.root, info.overrides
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
    rows = policy_config(policy).get_text_config().vocab_size
    if known is not None and theirs["vocab_size"] != rows:
        raise UserError(
            f"{server} has a vocabulary of {theirs['vocab_size']} tokens, and the policy, with any that were added, "
            f"one of {rows}; serve a copy of the model that has them, such as a run's final/, or use generation=vllm"
        )


def _values(config: Any) -> dict[str, Any]:
    return dict(json.loads(config.get_text_config().to_json_string(use_diff=False)))


@dataclass(frozen=True)
class ServedModel:
    """One server, as an update has left it.

    An update's version is never used again, and a restart loses it. So a server that still has it after an answer has
    had it throughout.
    """

    policy: ModelRunner
    info: ServerInfo
    version: str
    adapter: bool  # which requests call by its version, while the server's own weights keep their label

    async def complete(self, request: Request, sampling: Sampling) -> list[Sample]:
        """One request's samples."""
        try:
            choices = await self._choices(request, sampling, _stop_hint(sampling))
            # The server may see a stop string where we see none, as when it keeps a space before the first token.
            if any(isinstance(own.get("stop_reason"), str) and end is None for own, end in choices):
                choices = await self._choices(request, sampling, {})
            await self.info.server.check_label(AS_LOADED if self.adapter else self.version)
            return for_each_seed([self._sample(*choice, request, sampling) for choice in choices], request)
        except (KeyError, TypeError) as error:
            raise ServerFault(f"{self.info.server} gave an answer without token ids and log-probs") from error

    async def _choices(self, request: Request, sampling: Sampling, more: dict[str, Any]) -> list[_Choice]:
        server, seeds = self.info.server, distinct_seeds(request, sampling)
        # Sample i gets the first seed plus i.
        settings = sampling_arguments(request, sampling) | more | {"n": len(seeds), "seed": seeds[0]}
        name = self.version if self.adapter else self.info.name
        # With the salt, even a cache outside the server, which no reset reaches, keeps versions apart.
        body = {"model": name, "cache_salt": self.version, "return_token_ids": True}
        ids, pictures = folded(self.policy, request)
        if pictures:
            parts = await asyncio.to_thread(list, map(content_part, pictures))
            body |= {"token_ids": ids, "content_parts": parts, "sampling_params": settings}
            answer = await server.post(_WITH_PICTURES, **body)
            check_expanded(request, answer.get("prompt_token_ids") or ())
        else:
            body |= {"prompt": ids, "return_tokens_as_token_ids": True}
            answer = await server.post("/v1/completions", **body, **settings)
        choices = sorted(answer["choices"], key=lambda choice: choice["index"])
        if [choice["finish_reason"] in ("stop", "length") for choice in choices] != [True] * len(seeds):
            raise ServerFault(f"{server} abandoned a request: it is stopping, or another run is using it")
        return [(choice, sampling.stop.end(choice["token_ids"]) if sampling.stop else None) for choice in choices]

    def _sample(self, choice: Any, end: int | None, request: Request, sampling: Sampling) -> Sample:
        ids, given = list(choice["token_ids"]), choice["logprobs"] or {}
        logps = given.get("token_logprobs") or [entry["logprob"] for entry in given["content"]]
        experts = np.load(io.BytesIO(base64.b64decode(text))) if (text := choice.get("routed_experts")) else None
        right = has_right_logps(self.info.logprobs_mode, sampling)
        return read_sample(self.policy, ids, logps if right else None, experts, request, sampling, end)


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
