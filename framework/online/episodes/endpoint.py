"""The recording endpoint: an HTTP server whose requests, in any of the `dialects`, become episodes' model calls."""

import asyncio
import ipaddress
import json
import os
import re
import resource
import secrets
import socket
import threading
import urllib.request
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any, NamedTuple, Protocol, Unpack

from aiohttp import web

from framework.data.read.raw_row import BadRow
from framework.data.rows.messages import Message
from framework.errors import UserError, first_line
from framework.online.episodes.chat import CallOptions, Reply
from framework.online.episodes.dialects import ChatCompletions, Completions, Dialect, Json, Messages, Refusal, Responses
from framework.online.episodes.episode import TOO_LONG, EpisodeOver
from framework.online.event_loop import network_loop
from framework.online.generation import BadConstraint, Sampling

LOOPBACK = "127.0.0.1"
_KEY_PREFIX = "sk-longrein-"
_ADDRESS = re.compile(rf"(?:(?:http://[^/\s]+)?/)?{_KEY_PREFIX}[0-9a-f]+")
_MOST_BYTES = 2**28
_BACKLOG = 4096  # all of a rank's episodes connect at once
_OPEN_FILES = 2**16  # an episode holds both ends of its connection, and the usual limit is 1,024
_CLOSING_SECONDS = 1

_COUNTING: dict[str, type[Dialect]] = {"v1/messages/count_tokens": Messages, "v1/responses/input_tokens": Responses}
_ROUTES: dict[str, type[Dialect]] = {
    "v1/chat/completions": ChatCompletions,
    "v1/completions": Completions,
    "v1/responses": Responses,
    "v1/messages": Messages,
    **_COUNTING,
}
# With the keys of both OpenAI's model object and Anthropic's.
_MODEL = {"id": "policy", "object": "model", "created": 0, "owned_by": "longrein"}
_MODEL |= {"type": "model", "display_name": "policy", "created_at": "1970-01-01T00:00:00Z"}


class Model(Protocol):
    """What the endpoint needs of an episode's `LLM`."""

    @property
    def sampling(self) -> Sampling: ...

    def mark(self, picture: Any) -> str: ...

    def count_tokens(self, messages: list[Message], tools: list[Json] | None) -> int: ...

    async def respond(self, messages: list[Message], tools: Any, **options: Unpack[CallOptions]) -> Reply: ...

    async def complete(self, prompt: str | Sequence[int], **options: Unpack[CallOptions]) -> Reply: ...


class _Episode(NamedTuple):
    """An episode whose key is in force."""

    llm: Model
    # Calls whose client hung up, by request. A retry takes its call over, so a client's time-out trains nothing twice.
    abandoned: dict[tuple[str, bytes], list[asyncio.Task[Reply]]]
    memory: Json  # the dialects' own


class Endpoint:
    """One rank's server, which any thread may use. It starts at `listen`, or on loopback at the first `open`."""

    def __init__(self, warn_once: Callable[[str], None]) -> None:
        self._warn_once, self._lock, self._closing = warn_once, threading.Lock(), asyncio.Event()
        self._episodes: dict[str, _Episode] = {}
        self._serving: Future[None] | None = None
        self._origin = ""

    def listen(self, host: str, advertised: str | None = None) -> None:
        """Starts the server on `host`, unless it runs already. URLs will name it by `advertised`."""
        with self._lock:
            if self._serving is not None:
                return
            try:
                # Clients wait in the socket's backlog until the loop serves it.
                family = socket.AF_INET6 if ":" in host else socket.AF_INET
                listener = socket.create_server((host, 0), family=family, backlog=_BACKLOG)
            except OSError as error:
                raise UserError(
                    f"the endpoint cannot listen on {host} ({error}); set env.endpoint_host to an address that each "
                    "node has"
                ) from None
            address, port = listener.getsockname()[:2]
            name = advertised or (socket.gethostname() if ipaddress.ip_address(address).is_unspecified else host)
            _bypass_proxies(name)
            soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            if 0 <= soft < _OPEN_FILES:  # a negative limit is none
                resource.setrlimit(resource.RLIMIT_NOFILE, (hard if 0 <= hard < _OPEN_FILES else _OPEN_FILES, hard))
            self._origin = f"http://{f'[{name}]' if ':' in name else name}:{port}"
            self._serving = network_loop().submit(self._serve(listener))

    def open(self, llm: Model) -> tuple[str, str]:
        """The base URL and the key of a new episode, whose requests go to `llm`."""
        key = _KEY_PREFIX + secrets.token_hex(16)
        self.listen(LOOPBACK)
        self._episodes[key] = _Episode(llm, {}, {})
        return f"{self._origin}/{key}/v1", key

    def revoke(self, api_key: str) -> None:
        del self._episodes[api_key]

    def close(self) -> None:
        if self._serving is not None:
            network_loop().call(self._closing.set)
            wait([self._serving], 3 * _CLOSING_SECONDS)

    async def _serve(self, listener: socket.socket) -> None:
        app = web.Application(client_max_size=_MOST_BYTES)
        app.router.add_route("*", "/{path:.*}", self._handle)
        # No access log, since paths hold keys.
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=_CLOSING_SECONDS)
        await runner.setup()
        await web.SockSite(runner, listener, backlog=_BACKLOG).start()
        await self._closing.wait()
        await runner.cleanup()

    async def _handle(self, request: web.Request) -> web.Response:
        parts = list(filter(None, request.match_info["path"].split("/")))
        key = parts.pop(0) if parts[:1] not in ([], ["v1"]) else None
        dialect = _ROUTES.get(route := "/".join(parts))
        try:
            episode = self._episode_of(request, key)  # before the body is read
            if dialect and request.method == "POST":
                return await self._answer(episode, route, await request.read())
            if (request.method, route) == ("GET", "v1/models"):
                return web.json_response({"object": "list", "data": [_MODEL], "has_more": False})
            served = ", ".join(f"/{route}" for route in _ROUTES)
            message = f"the endpoint serves GET /v1/models and POST {served}; llm.base_url ends in /v1 already"
            raise Refusal(message, "unknown_url", status=404)
        except Exception as error:  # the harness is told, and its agent fails or goes on as it sees fit
            refusal = _as_refusal(error)
            shape = dialect or (Messages if "anthropic-version" in request.headers else Dialect)
            body = shape.error(refusal, without_address(str(refusal)))
            # Both makers' clients obey this header, whatever the status.
            return web.json_response(body, status=refusal.status, headers={"x-should-retry": "false"})

    def _episode_of(self, request: web.Request, in_url: str | None) -> _Episode:
        """The episode that the URL or a header names. A harness may send a key of its own too, but not another's."""
        sent = (request.headers.get(name, "").rpartition(" ")[2] for name in ("Authorization", "x-api-key"))
        keys = {*filter(None, [in_url]), *(key for key in sent if key.startswith(_KEY_PREFIX))}
        if len(keys) != 1 or (episode := self._episodes.get(keys.pop())) is None:
            raise Refusal(
                "the key is wrong, or its episode has ended; build each episode's client from its own llm.base_url "
                "and llm.api_key",
                "invalid_api_key",
                status=401,
            )
        return episode

    async def _answer(self, episode: _Episode, route: str, body: bytes) -> web.Response:
        llm, asked = episode.llm, _ROUTES[route].read(body)
        warnings, request = [*asked.warnings(llm.sampling)], asked.request(llm.mark, episode.memory)
        if route in _COUNTING:
            tokens = llm.count_tokens(request.messages, request.tools)
            return web.json_response({"object": "response.input_tokens", "input_tokens": tokens})
        for warning in warnings:
            self._warn_once(warning)
        if earlier := episode.abandoned.get((route, body)):
            call = earlier.pop(0)
        elif request.text is None:
            call = asyncio.create_task(llm.respond(request.messages, request.tools, **request.options))
        else:
            call = asyncio.create_task(llm.complete(request.text, **request.options))
        try:
            reply = await asyncio.shield(call)
        except asyncio.CancelledError:  # the client hung up
            episode.abandoned.setdefault((route, body), []).append(call)
            call.add_done_callback(asyncio.Task.exception)  # or asyncio would log one that no retry has taken
            raise
        answer = asked.answer(request.reply_id(reply), reply, episode.memory)
        if asked.stream:
            return web.Response(text=_event_stream([*asked.events(answer)]), content_type="text/event-stream")
        return web.json_response(answer)


def without_address(text: str) -> str:
    """`text` without any episode's URL or key, which an HTTP client's exception may quote."""
    return _ADDRESS.sub("<endpoint>", text)


def _bypass_proxies(host: str) -> None:
    """Keeps clients, and programs that the agent starts, from sending their keys and prompts to the user's proxy."""
    proxies = urllib.request.getproxies_environment()
    if proxies and not urllib.request.proxy_bypass(host):
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(filter(None, (proxies.get("no"), host)))


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, EpisodeOver):
        return Refusal(str(error), "context_length_exceeded" if error.ending == "context" else "episode_over")
    if isinstance(error, UserError | BadRow | BadConstraint):
        return Refusal(str(error), "invalid_value", "messages" if isinstance(error, BadRow) else None)
    if isinstance(error, web.HTTPRequestEntityTooLarge):
        return Refusal(f"{TOO_LONG} far below a request of {_MOST_BYTES:,} bytes", "context_length_exceeded")
    return Refusal(first_line(error), "server_error", status=500)


def _event_stream(events: list[Json]) -> str:
    """Server-sent events. Either each is named by its `type`, or a last one says that the stream is over."""
    if "type" in events[0]:
        return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
    return "".join(f"data: {text}\n\n" for text in (*map(json.dumps, events), "[DONE]"))
