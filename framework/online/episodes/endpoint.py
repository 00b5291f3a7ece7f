"""The recording endpoint: an OpenAI-compatible server on loopback, whose requests become episodes' model calls.

In order: the server, reading a request, and writing a reply.
"""

import asyncio
import hashlib
import json
import os
import re
import secrets
import socket
import threading
import time
import urllib.request
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any, Protocol

from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from framework.data.read.raw_row import BadRow, quoted
from framework.data.rows.messages import Message, read_messages, read_tools
from framework.errors import UserError, first_line
from framework.online.episodes.chat import Reply
from framework.online.episodes.episode import TOO_LONG, EpisodeOver
from framework.online.event_loop import network_loop
from framework.online.generation import Sampling

_HOST = "127.0.0.1"
_KEY_PREFIX = "sk-longrein-"
_ADDRESS = re.compile(rf"(?:(?:http://{re.escape(_HOST)}:\d+)?/)?{_KEY_PREFIX}[0-9a-f]+")
_MOST_BYTES = 2**28
_BACKLOG = 4096  # all of a rank's episodes connect at once
_CLOSING_SECONDS = 1

# These concern OpenAI's billing, storage or speed, and never what is sampled.
_IMMATERIAL = (
    *("user", "safety_identifier", "metadata", "store", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
# The values with which a field asks for what happens anyway.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "modalities": (["text"],),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "parallel_tool_calls": (True,),
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none"),  # under "none" the model is not shown the tools
}
# A harness would not get the kind of answer that these ask for.
_REFUSED = {
    "n": "send a request for each choice",
    **dict.fromkeys(("logprobs", "top_logprobs"), "`llm.generate` gives the sampled tokens' log-probs"),
    **dict.fromkeys(("functions", "function_call"), "give `tools` instead"),
    **dict.fromkeys(("audio", "modalities"), "the model writes only text"),
    **dict.fromkeys(("web_search_options", "moderation"), "give the model a tool that does this"),
}
_RUNS_OWN = ("temperature", "top_p", "top_k", "min_p")
# Why a field is overridden. Any other field is one that nothing here implements.
_OVERRIDDEN = {
    **{name: f"the run's generation.{name} (or eval's) holds for every call" for name in _RUNS_OWN},
    **dict.fromkeys(
        ("frequency_penalty", "presence_penalty", "repetition_penalty", "logit_bias"),
        "tokens must come from the policy's own distribution",
    ),
    **dict.fromkeys(("tool_choice", "parallel_tool_calls", "response_format"), "sampling is never constrained"),
    **dict.fromkeys(("reasoning_effort", "chat_template_kwargs"), "set data.chat_template_kwargs instead"),
    "seed": "a call's seed comes from train.seed and its episode",
}


class Refusal(Exception):
    """An error that the endpoint answers with. `code` and `param` are those of OpenAI's error object."""

    def __init__(self, message: str, code: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.code, self.param, self.status = code, param, status


@dataclass(frozen=True)
class ChatRequest:
    """What a request asks of the model, and how it wants to be answered."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None
    max_new_tokens: int | None
    stop: tuple[str, ...]
    model: str
    stream: bool
    stream_usage: bool
    overridden: dict[str, str]  # each field that is not obeyed, and the warning that says so


class Model(Protocol):
    """What the endpoint needs of an episode's `LLM`."""

    @property
    def sampling(self) -> Sampling: ...

    def mark(self, picture: Any) -> str: ...

    def submit_chat(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]] | None,
        *,
        max_new_tokens: int | None = None,
        stop: Sequence[str] = (),
    ) -> Future[Reply]: ...


@dataclass(frozen=True)
class _Episode:
    """An episode whose key is in force."""

    llm: Model
    ended: Future[None] = field(default_factory=Future)
    # Calls whose client hung up, by request. A retry takes its call over, so a client's time-out trains nothing twice.
    abandoned: dict[bytes, list[Future[Reply]]] = field(default_factory=dict)


class Endpoint:
    """One rank's server, which starts at the first `open`. Any thread may call its methods."""

    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self._warned: set[str] = set()
        self._episodes: dict[str, _Episode] = {}
        self._lock = threading.Lock()
        self._closed: Future[None] = Future()
        self._serving: Future[None] | None = None
        self._port = 0

    def open(self, llm: Model) -> tuple[str, str]:
        """The base URL and the key of a new episode, whose requests go to `llm`."""
        key = _KEY_PREFIX + secrets.token_hex(16)
        with self._lock:
            if self._closed.done():
                raise RuntimeError("the endpoint is closed")
            if self._serving is None:
                _bypass_proxies()
                # Clients wait in the socket's backlog until the loop serves it.
                listener = socket.create_server((_HOST, 0), backlog=_BACKLOG)
                self._port = listener.getsockname()[1]
                self._serving = network_loop().submit(self._serve(listener))
            self._episodes[key] = _Episode(llm)
        return f"http://{_HOST}:{self._port}/{key}/v1", key

    def revoke(self, api_key: str) -> None:
        """Ends an episode's key, and refuses its requests that still wait."""
        if episode := self._episodes.pop(api_key, None):
            episode.ended.set_result(None)

    def close(self) -> None:
        """Ends all keys, and stops the server."""
        with self._lock:
            for key in list(self._episodes):
                self.revoke(key)
            if not self._closed.done():
                self._closed.set_result(None)
        if self._serving is not None:
            wait([self._serving], 3 * _CLOSING_SECONDS)

    async def _serve(self, listener: socket.socket) -> None:
        app = web.Application(client_max_size=_MOST_BYTES)
        app.router.add_route("*", "/{key}/{route:.*}", self._handle)
        # No access log, since paths hold keys.
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=_CLOSING_SECONDS)
        await runner.setup()
        await web.SockSite(runner, listener, backlog=_BACKLOG).start()
        await _first_done(self._closed)
        await runner.cleanup()

    async def _handle(self, request: web.Request) -> web.Response:
        try:
            episode = self._episode_of(request)
            route = request.method, "/".join(filter(None, request.match_info["route"].split("/")))
            if route == ("POST", "v1/chat/completions"):
                return await self._complete(episode, await request.read())
            if route == ("GET", "v1/models"):
                model = {"id": "policy", "object": "model", "created": 0, "owned_by": "longrein"}
                return web.json_response({"object": "list", "data": [model]})
            raise Refusal(
                "llm.base_url serves POST /chat/completions and GET /models; have the harness use chat completions",
                "unknown_url",
                status=404,
            )
        except Exception as error:  # the harness is told, and its agent fails or goes on as it sees fit
            return _error_response(_as_refusal(error))

    def _episode_of(self, request: web.Request) -> _Episode:
        """The episode that the URL names. A harness may send a key of its own too, but not another episode's."""
        key, sent = request.match_info["key"], request.headers.get("Authorization", "").rpartition(" ")[2]
        episode = self._episodes.get(key)
        if episode is None or (sent.startswith(_KEY_PREFIX) and sent != key):
            raise Refusal(
                "the key is wrong, or its episode has ended; build each episode's client from its own llm.base_url "
                "and llm.api_key",
                "invalid_api_key",
                status=401,
            )
        return episode

    async def _complete(self, episode: _Episode, body: bytes) -> web.Response:
        request = _read_request(body, episode.llm)
        for name in sorted(request.overridden.keys() - self._warned):
            self._warned.add(name)
            self._note(request.overridden[name])
        reply = await _reply(episode, request, body)
        if request.stream:
            return web.Response(text=_event_stream(request, reply), content_type="text/event-stream")
        return web.json_response(_completion(request, reply))


def without_address(text: str) -> str:
    """`text` without any episode's URL or key, which an HTTP client's exception may quote."""
    return _ADDRESS.sub("<endpoint>", text)


def _bypass_proxies() -> None:
    """Keeps clients, and programs that the agent starts, from sending their keys and prompts to the user's proxy."""
    proxies = urllib.request.getproxies_environment()
    if proxies and not urllib.request.proxy_bypass(_HOST):
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(filter(None, (proxies.get("no"), _HOST)))


async def _reply(episode: _Episode, request: ChatRequest, body: bytes) -> Reply:
    if earlier := episode.abandoned.get(body):
        call = earlier.pop(0)
    else:
        call = episode.llm.submit_chat(
            request.messages, request.tools, max_new_tokens=request.max_new_tokens, stop=request.stop
        )
    try:
        await _first_done(call, episode.ended)
    except asyncio.CancelledError:  # the client hung up
        episode.abandoned.setdefault(body, []).append(call)
        raise
    if not call.done() or call.cancelled():
        raise Refusal("the episode ended before the model answered; make no more calls in it", "episode_over")
    return call.result()


async def _first_done(*futures: Future[Any]) -> None:
    """Waits for any of other threads' `futures`. Unlike `asyncio.wrap_future`, it passes no cancellation on."""
    loop, done = asyncio.get_running_loop(), asyncio.Event()
    for future in futures:
        future.add_done_callback(lambda _: loop.call_soon_threadsafe(done.set))
    await done.wait()


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, EpisodeOver):
        return Refusal(str(error), "context_length_exceeded" if error.ending == "context" else "episode_over")
    if isinstance(error, UserError | BadRow):
        return Refusal(str(error), "invalid_value")
    if isinstance(error, web.HTTPRequestEntityTooLarge):
        return Refusal(f"{TOO_LONG} far below a request of {_MOST_BYTES:,} bytes", "context_length_exceeded")
    return Refusal(first_line(error), "server_error", status=500)


def _error_response(refusal: Refusal) -> web.Response:
    kind = "invalid_request_error" if refusal.status < 500 else "server_error"
    error = {"message": without_address(str(refusal)), "type": kind, "param": refusal.param, "code": refusal.code}
    # OpenAI's clients obey this header, whatever the status.
    return web.json_response({"error": error}, status=refusal.status, headers={"x-should-retry": "false"})


class _Used(BaseModel):
    """The fields that are used. Pydantic keeps the others in `model_extra`."""

    model_config = ConfigDict(extra="allow", strict=True)

    messages: list[dict[str, Any]] = Field(min_length=1)
    model: str = ""
    tools: list[dict[str, Any]] = []
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: str | list[str] = []
    stream: bool = False
    stream_options: dict[str, Any] = {}


def _read_request(body: bytes, llm: Model) -> ChatRequest:
    """The request in `body`, for an episode's `llm`, which takes its pictures. Raises Refusal."""
    used = _validated(body)
    others = used.model_extra or {}
    neutral = _NEUTRAL | {name: (getattr(llm.sampling, name),) for name in _RUNS_OWN}
    asked = {k: v for k, v in others.items() if k not in _IMMATERIAL and v not in neutral.get(k, ())}
    _refuse_unanswerable(asked, used.tools)
    try:
        # A harness may send an empty reply back with null for its content.
        messages = read_messages([_with_content(message) for message in used.messages], "messages", set(), llm.mark)
        tools = read_tools(used.tools) if others.get("tool_choice") != "none" else []
    except BadRow as error:
        raise Refusal(str(error), "invalid_value", "messages") from None
    return ChatRequest(
        messages=messages,
        tools=tools or None,
        max_new_tokens=min(filter(None, (used.max_tokens, used.max_completion_tokens)), default=None),
        stop=tuple(filter(None, [used.stop] if isinstance(used.stop, str) else used.stop)),
        model=used.model,
        stream=used.stream,
        stream_usage=bool(used.stream_options.get("include_usage")),
        overridden={name: _warning(name, value) for name, value in asked.items()},
    )


def _validated(body: bytes) -> _Used:
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise Refusal(f"the request is not JSON ({error}); send a JSON object", "invalid_json") from None
    if not isinstance(fields, dict):
        raise Refusal(f"the request is {quoted(fields)}; send a JSON object with `messages`", "invalid_json")
    try:
        return _Used.model_validate({name: value for name, value in fields.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0]) if first["loc"] else None
        raise Refusal(f"`{name}` is not valid: {first['msg']}", "invalid_value", name) from None


def _refuse_unanswerable(asked: dict[str, Any], tools: list[dict[str, Any]]) -> None:
    remedies = {name: _REFUSED[name] for name in asked if name in _REFUSED}
    if asked.get("response_format") not in (None, {"type": "json_object"}):
        remedies["response_format"] = "sampling is never constrained, so describe the format in the prompt"
    if any(tool.get("type", "function") != "function" for tool in tools):
        raise Refusal("`tools` may hold only functions; give each the type `function`", "unsupported_value", "tools")
    for name, remedy in remedies.items():
        raise Refusal(f"{name}={quoted(asked[name])} is not supported; {remedy}", "unsupported_parameter", name)


def _with_content(message: dict[str, Any]) -> dict[str, Any]:
    return message | {"content": ""} if message.get("content") is None and not message.get("refusal") else message


def _warning(name: str, value: Any) -> str:
    if name not in _OVERRIDDEN:  # its value is left out, since it could be a secret
        return f"warning: the endpoint does not apply a request's {quoted(name)}: it knows no such setting"
    return f"warning: the endpoint does not apply a request's {name}={quoted(value)}: {_OVERRIDDEN[name]}"


def _completion(request: ChatRequest, reply: Reply) -> dict[str, Any]:
    """The `chat.completion` object."""
    choice = {"index": 0, "message": _message(request, reply), "logprobs": None, "finish_reason": _finish(reply)}
    return _head("chat.completion", request, reply) | {"choices": [choice], "usage": _usage(reply)}


def _event_stream(request: ChatRequest, reply: Reply) -> str:
    """The server-sent events of a finished reply: its text, each tool call, why it ended, and perhaps its usage."""
    head, message = _head("chat.completion.chunk", request, reply), _message(request, reply)
    calls = message.pop("tool_calls", ())
    deltas = [message, *({"tool_calls": [{"index": index, **call}]} for index, call in enumerate(calls))]
    choices: list[dict[str, Any]] = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
    choices.append({"index": 0, "delta": {}, "finish_reason": _finish(reply)})
    chunks = [head | {"choices": [choice]} for choice in choices]
    if request.stream_usage:
        chunks.append(head | {"choices": [], "usage": _usage(reply)})
    return "".join(f"data: {event}\n\n" for event in (*map(json.dumps, chunks), "[DONE]"))


def _head(kind: str, request: ChatRequest, reply: Reply) -> dict[str, Any]:
    # A harness may put the id into a later prompt, so it depends on content alone.
    digest = hashlib.sha256(reply.prompt.tobytes() + reply.sample.ids.tobytes()).hexdigest()
    return {"id": f"chatcmpl-{digest[:24]}", "object": kind, "created": int(time.time()), "model": request.model}


def _message(request: ChatRequest, reply: Reply) -> dict[str, Any]:
    content = reply.message.get("content") or ""
    for string in request.stop:  # the sample keeps its stop string, but OpenAI's content does not
        content = content.partition(string)[0]
    message: dict[str, Any] = {"role": "assistant", "content": content}
    if reasoning := reply.message.get("reasoning_content"):
        message["reasoning_content"] = reasoning
    if calls := reply.message.get("tool_calls"):
        message |= {"content": content or None, "tool_calls": list(map(_call, calls))}
    return message


def _call(call: dict[str, Any]) -> dict[str, Any]:
    name, arguments = call["function"]["name"], json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {"id": call["id"], "type": "function", "function": {"name": name, "arguments": arguments}}


def _finish(reply: Reply) -> str:
    if not reply.sample.finished:
        return "length"
    return "tool_calls" if reply.message.get("tool_calls") else "stop"


def _usage(reply: Reply) -> dict[str, int]:
    prompt, sampled = len(reply.prompt), len(reply.sample.ids)
    return {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled}
