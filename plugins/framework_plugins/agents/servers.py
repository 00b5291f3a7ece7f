"""The tools of MCP servers, reached at a URL or started by a command.

What a tool says of a call goes to the model, errors too. What goes wrong with the server or the way to it does not: the
call is sent again where that is safe, and otherwise its episode fails.
"""

import asyncio
import copy
import json
import os
import shlex
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any

from tenacity import retry, retry_if_exception, stop_after_attempt

from framework.errors import UserError, first_line
from framework.online.user_code import BACKOFF, innermost
from framework.plugin import redacted
from framework_plugins.agents.toolbox import Tool

START_SECONDS = 120  # a command such as npx may first download the server
_LAST_CALLS_SECONDS = 120  # for which a lost connection stays open, so that its calls get errors that tell the cause
_CLOSING_SECONDS = 8
_ATTEMPTS = 6


class ServerLost(ConnectionError):
    """A server has failed a call. That is not the model's doing, so its episode is not scored."""

    def __init__(self, message: str, retriable: bool) -> None:
        super().__init__(message)
        self.retriable = retriable


class Server:
    """One entry of `env.mcp`, and a connection to it, which is opened at its first use and replaced if it is lost.

    A rank's episodes share it, unless the server keeps state: then each gets a copy, with a session of its own.
    """

    def __init__(self, entry: str | Mapping[str, Any]) -> None:
        given: dict[str, Any] = dict(entry) if isinstance(entry, Mapping) else {"url": entry}
        self.address = str(given.pop("url", None) or given.pop("command", ""))
        self.headers, self._session = given.pop("headers", {}), given.pop("session", "auto")
        fits = isinstance(self.headers, Mapping) and (_is_url(self.address) or not self.headers)
        if given or not (self.address and fits) or self._session not in ("auto", "episode", "shared"):
            raise UserError(  # it quotes nothing, since a misspelt key may hold a secret
                "an entry of env.mcp is not valid; give a `command`, or a `url` and perhaps a dict of `headers`, and "
                "perhaps a `session` of auto, episode or shared"
            )
        self.headers = {str(name): str(value).strip() for name, value in self.headers.items()}
        self.origin, self.has_sessions = f"env.mcp={redacted(self.address)}", False
        self._sees, self._listed, self._has_state = False, list[Any](), False
        self._open: _Connection | None = None

    async def start(self, sees: bool = False) -> None:
        """Lists the tools. With `sees`, they give pictures too."""
        try:
            async with asyncio.timeout(START_SECONDS):
                client = await asyncio.shield(self._connection().client)
                pages = [await client.list_tools()]
                while pages[-1].next_cursor:
                    pages.append(await client.list_tools(cursor=pages[-1].next_cursor))
        except Exception as error:
            cause = first_line(innermost(error))
            raise UserError(
                f"{self.origin} does not answer as an MCP server ({cause}); give the URL of one that is running, or a "
                "command that serves on its standard input and output"
            ) from error
        self._sees, self._listed = sees, [tool for page in pages for tool in page.tools]
        if not self._listed:
            raise UserError(f"{self.origin} has no tools; leave it out")
        if self._session == "auto":
            self._session = "episode" if self.has_sessions else "shared"
        if self._session == "episode":
            await self.close()

    @property
    def tools(self) -> list[Tool]:
        def schema(tool: Any) -> dict[str, Any]:
            function = {"name": tool.name, "description": tool.description or "", "parameters": tool.input_schema}
            return {"type": "function", "function": function}

        return [Tool(schema(tool), partial(self.call, tool), self.origin) for tool in self._listed]

    def for_episode(self, stack: AsyncExitStack) -> "Server":
        """The server as one episode uses it, until `stack` is closed."""
        if self._session == "shared":
            return self
        own = copy.copy(self)
        own._open = None
        stack.push_async_callback(own.close)
        return own

    async def close(self) -> None:
        if self._open is not None:
            await self._open.close()

    def _connection(self) -> "_Connection":
        if self._open is None or self._open.retired:
            if self._has_state:
                raise ServerLost(f"{self.origin} has lost an episode's session, and its state", retriable=False)
            self._open = _Connection(self)
        return self._open

    async def call(self, tool: Any, /, **arguments: Any) -> str | list[dict[str, str]]:
        """A tool's result as text, or as content parts if it has pictures. The model is told of any other part."""
        result = await self._send(tool, arguments)
        self._has_state = self._session == "episode"
        parts = [_part(part, self._sees and not result.is_error) for part in result.content]
        if any(part["type"] == "image" for part in parts):
            return [own for part in parts for own in ({"type": "text", "text": "\n"}, part)][1:]
        text = "\n".join(part["text"] for part in parts)
        if not parts and result.structured_content is not None:
            text = json.dumps(result.structured_content, ensure_ascii=False)
        if result.is_error:
            raise RuntimeError(text)
        return text

    @retry(
        retry=retry_if_exception(lambda error: isinstance(error, ServerLost) and error.retriable),
        stop=stop_after_attempt(_ATTEMPTS),
        wait=BACKOFF,
        reraise=True,
    )
    async def _send(self, tool: Any, arguments: dict[str, Any]) -> Any:
        from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

        connection, sent = self._connection(), False
        try:
            client, sent = await asyncio.shield(connection.client), True
            return await client.call_tool(tool.name, arguments)
        except Exception as error:
            if sent and _is_about_the_call(error):
                raise
            # An HTTP client outlives a failed request, but a command does not outlive its pipe.
            pipe_closed = isinstance(error, ConnectionClosedError) and not _is_url(self.address)
            if pipe_closed or isinstance(error, SessionNotFoundError):
                connection.retire()
            cause = first_line(innermost(error.__cause__ or error))
            retriable = not sent or _may_repeat(tool, error)
            raise ServerLost(f"{self.origin} failed a call of {tool.name} ({cause})", retriable) from error


class _Connection:
    """A client, held open by a task of its own, since it must be closed by the task that opened it."""

    def __init__(self, server: Server) -> None:
        loop = asyncio.get_running_loop()
        self.retired, self._closing = False, asyncio.Event()  # once retired, it takes no new calls
        self.client: asyncio.Future[Any] = loop.create_future()
        # Not `create_task`, whose task would count as part of the episode that happened to need the connection.
        self._life = asyncio.run_coroutine_threadsafe(self._hold(server), loop)

    def retire(self) -> None:
        self.retired = True
        asyncio.get_running_loop().call_later(_LAST_CALLS_SECONDS, self._closing.set)

    async def close(self) -> None:
        self._closing.set()
        if not self.client.done():
            self._life.cancel()
        await asyncio.wait([asyncio.wrap_future(self._life)], timeout=_CLOSING_SECONDS)
        self._life.cancel()

    async def _hold(self, server: Server) -> None:
        try:
            async with asyncio.timeout(START_SECONDS) as limit, _client(server) as client:
                limit.reschedule(None)
                self.client.set_result(client)
                await self._closing.wait()
        except Exception as error:
            with suppress(asyncio.InvalidStateError):  # once connected, its calls get errors of their own
                self.client.set_exception(error)
        finally:
            self.retired = True


def _part(part: Any, sees: bool) -> dict[str, str]:
    """A part of a result, or the resource embedded in it, as a content part."""
    inner = getattr(part, "resource", part)
    encoded = getattr(inner, "data", None) or getattr(inner, "blob", None)
    if sees and encoded and str(inner.mime_type).startswith("image/"):
        return {"type": "image", "image": f"data:;base64,{encoded}"}
    return {"type": "text", "text": getattr(inner, "text", f"[{part.type} left out]")}


def _is_url(address: str) -> bool:
    return address.startswith(("http://", "https://"))


@asynccontextmanager
async def _client(server: Server) -> AsyncIterator[Any]:
    import httpx2
    from mcp import Client, StdioServerParameters
    from mcp.client.streamable_http import streamable_http_client

    async def note_session(response: Any) -> None:
        server.has_sessions |= "mcp-session-id" in response.headers

    async with AsyncExitStack() as stack:
        way: Any
        if _is_url(address := server.address):
            # The episodes' own limits bound the number of calls, their time and the length of their results.
            http = httpx2.AsyncClient(
                headers=server.headers,
                limits=httpx2.Limits(max_connections=None, keepalive_expiry=1),
                timeout=httpx2.Timeout(30, read=None),
                event_hooks={"response": [_raise_for_status, note_session]},
            )
            await stack.enter_async_context(http)
            way = streamable_http_client(
                address, http_client=http, max_sse_event_size=None, keep_open_on_network_error=True
            )
        else:
            command, *arguments = shlex.split(address)
            way = StdioServerParameters(command=command, args=arguments, env=dict(os.environ))
        yield await stack.enter_async_context(Client(way))


async def _raise_for_status(response: Any) -> None:
    """Fails a tool's call that got status 429 or 5xx. MCP's client would not tell that from the server's own answer."""
    import httpx2

    status, request = response.status_code, response.request
    if (status == 429 or status >= 500) and json.loads(request.content or "{}").get("method") == "tools/call":
        error = httpx2.RequestError(f"status {status}", request=request)
        vars(error)["status"] = status
        raise error


def _is_about_the_call(error: Exception) -> bool:
    """Whether the server refused the arguments, or gave an error of the tool's own, outside JSON-RPC's range."""
    from mcp.shared.exceptions import MCPError

    invalid_params = -32602
    return type(error) is MCPError and (error.code == invalid_params or not -32768 <= error.code <= -32000)


def _may_repeat(tool: Any, error: Exception) -> bool:
    """Whether a failed call can be sent again: if it was not run, or else by what the tool declares of itself."""
    import httpx2
    from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

    status, hints = getattr(error.__cause__, "status", None), tool.annotations
    unsent = isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout)
    if unsent or status in (429, 503) or isinstance(error, SessionNotFoundError):
        return True
    idempotent = None if hints is None else hints.read_only_hint or hints.idempotent_hint
    if status is not None:  # most often a gateway's
        return idempotent is not False
    return isinstance(error, ConnectionClosedError) and bool(idempotent)
