"""An HTTP client for `vllm serve` processes. No call here waits without a limit."""

import json
import math
import os
import queue
import ssl
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import aiohttp
import requests
from requests.utils import DEFAULT_CA_BUNDLE_PATH, select_proxy, urldefragauth

from framework.errors import UserError
from framework.system import signals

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
