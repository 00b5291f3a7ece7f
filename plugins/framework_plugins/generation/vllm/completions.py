"""Asks one server for samples, and makes sure that they come from the weights that were meant."""

from dataclasses import dataclass
from typing import Any

from aiohttp import ClientSession

from framework.online.generation import Request, Sample, Sampling
from framework.online.stop_strings import StopStrings
from framework_plugins.generation.vllm.client import Server, ServerFault
from framework_plugins.generation.vllm.sampling import (
    distinct_seeds,
    for_each_seed,
    has_right_logps,
    read_sample,
    sampling_arguments,
)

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
