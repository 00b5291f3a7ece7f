"""The recording endpoint: an OpenAI-compatible server on loopback, whose requests become episodes' model calls."""

import asyncio
import os
import socket
import threading
import urllib.request
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

from aiohttp import web

from framework.data.read.raw_row import BadRow
from framework.data.rows.messages import Message
from framework.errors import UserError, first_line
from framework.online.episodes.chat import Reply
from framework.online.episodes.endpoint_address import HOST, KEY_PREFIX, base_url, new_key, without_address
from framework.online.episodes.endpoint_request import ChatRequest, Refusal, read_request
from framework.online.episodes.endpoint_response import completion, event_stream
from framework.online.episodes.live import TOO_LONG, EpisodeOver
from framework.online.generation import Sampling

_MOST_BYTES = 2**28
_BACKLOG = 4096  # all of a rank's episodes connect at once
_CLOSING_SECONDS = 1


class Model(Protocol):
    """What the endpoint needs of an episode's `LLM`."""

    @property
    def sampling(self) -> Sampling: ...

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
    """One rank's server, which starts at the first `open` on a thread of its own. Any thread may call its methods."""

    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self._warned: set[str] = set()
        self._episodes: dict[str, _Episode] = {}
        self._lock = threading.Lock()
        self._closed: Future[None] = Future()
        self._thread: threading.Thread | None = None
        self._port = 0

    def open(self, llm: Model) -> tuple[str, str]:
        """The base URL and the key of a new episode, whose requests go to `llm`."""
        key = new_key()
        with self._lock:
            if self._closed.done():
                raise RuntimeError("the endpoint is closed")
            if self._thread is None:
                _bypass_proxies()
                # Clients wait in the socket's backlog until the thread serves it.
                listener = socket.create_server((HOST, 0), backlog=_BACKLOG)
                self._port = listener.getsockname()[1]
                self._thread = threading.Thread(
                    target=asyncio.run, args=(self._serve(listener),), name="endpoint", daemon=True
                )
                self._thread.start()
            self._episodes[key] = _Episode(llm)
        return base_url(self._port, key), key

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
        if self._thread is not None:
            self._thread.join(3 * _CLOSING_SECONDS)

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
        if episode is None or (sent.startswith(KEY_PREFIX) and sent != key):
            raise Refusal(
                "the key is wrong, or its episode has ended; build each episode's client from its own llm.base_url "
                "and llm.api_key",
                "invalid_api_key",
                status=401,
            )
        return episode

    async def _complete(self, episode: _Episode, body: bytes) -> web.Response:
        request = read_request(body, episode.llm.sampling)
        for name in sorted(request.overridden.keys() - self._warned):
            self._warned.add(name)
            self._note(request.overridden[name])
        reply = await _reply(episode, request, body)
        if request.stream:
            return web.Response(text=event_stream(request, reply), content_type="text/event-stream")
        return web.json_response(completion(request, reply))


def _bypass_proxies() -> None:
    """Keeps clients, and programs that the agent starts, from sending their keys and prompts to the user's proxy."""
    proxies = urllib.request.getproxies_environment()
    if proxies and not urllib.request.proxy_bypass(HOST):
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(filter(None, (proxies.get("no"), HOST)))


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

    def wake(_: Future[Any]) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(done.set)

    for future in futures:
        future.add_done_callback(wake)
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
