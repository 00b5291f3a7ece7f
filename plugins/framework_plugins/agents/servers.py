"""The tools of MCP servers, reached at a URL or started by a command.

What a tool says of a call goes to the model, errors too. What goes wrong with the server or the way to it does not: the
call is sent again where that is safe, and otherwise its episode fails.
"""

import asyncio
import json
import os
import shlex
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any

from tenacity import retry, retry_if_exception, stop_after_attempt

from framework.errors import UserError, first_line
from framework.online.user_code import BACKOFF, innermost
from framework.plugin import redacted
from framework_plugins.agents.toolbox import Tool

START_SECONDS = 120  # a command such as npx may first download the server
_ATTEMPTS = 6


class ServerLost(ConnectionError):
    """A server has failed a call. That is not the model's doing, so its episode is not scored."""

    def __init__(self, message: str, retriable: bool) -> None:
        super().__init__(message)
        self.retriable = retriable


async def connect(address: str, stack: AsyncExitStack, sees: bool = False) -> list[Tool]:
    """The tools of a server, which stays connected until `stack` is closed. With `sees`, they give pictures too."""
    server = _Server(address, sees)
    stack.push_async_callback(server.close)
    try:
        async with asyncio.timeout(START_SECONDS), server.connection().used() as client:
            pages = [await client.list_tools()]
            while pages[-1].next_cursor:
                pages.append(await client.list_tools(cursor=pages[-1].next_cursor))
    except Exception as error:
        raise UserError(
            f"{server.origin} does not answer as an MCP server ({first_line(innermost(error))}); give the URL of one "
            "that is running, or a command that serves on its standard input and output"
        ) from error
    tools = []
    for tool in (tool for page in pages for tool in page.tools):
        function = {"name": tool.name, "description": tool.description or "", "parameters": tool.input_schema}
        tools.append(Tool({"type": "function", "function": function}, partial(server.call, tool), server.origin))
    if not tools:
        raise UserError(f"{server.origin} has no tools; leave it out")
    return tools


class _Server:
    """One server, whose connection all of a rank's episodes share. A lost connection is replaced."""

    def __init__(self, address: str, sees: bool) -> None:
        self._address, self._sees, self.origin = address, sees, f"env.mcp={redacted(address)}"
        self._connections: list[_Connection] = []  # the last is in use, and the others still have calls to finish

    def connection(self) -> "_Connection":
        if not self._connections or self._connections[-1].retired:
            self._connections = [*(old for old in self._connections if not old.life.done()), _Connection(self._address)]
        return self._connections[-1]

    async def close(self) -> None:
        await asyncio.gather(*(connection.close() for connection in self._connections))

    async def call(self, tool: Any, /, **arguments: Any) -> str | list[dict[str, str]]:
        """A tool's result as text, or as content parts if it has pictures. The model is told of any other part."""
        result = await self._send(tool, arguments)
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

        connection, sent = self.connection(), False
        try:
            async with connection.used() as client:
                sent = True
                return await client.call_tool(tool.name, arguments)
        except Exception as error:
            if sent and _is_about_the_call(error):
                raise
            # An HTTP client outlives a failed request, but a command does not outlive its pipe.
            pipe_closed = isinstance(error, ConnectionClosedError) and not _is_url(self._address)
            if pipe_closed or isinstance(error, SessionNotFoundError):
                connection.retire()
            cause = first_line(innermost(error.__cause__ or error))
            retriable = not sent or _may_repeat(tool, error)
            raise ServerLost(f"{self.origin} failed a call of {tool.name} ({cause})", retriable) from error


class _Connection:
    """A client, held open by a task of its own, since it must be closed by the task that opened it."""

    def __init__(self, address: str) -> None:
        loop = asyncio.get_running_loop()
        self.retired = False  # it then takes no new calls, and closes after its last
        self._client: asyncio.Future[Any] = loop.create_future()
        self._users, self._closing = 0, asyncio.Event()
        # Not `create_task`, whose task would count as part of the episode that happened to need the connection.
        self.life = asyncio.run_coroutine_threadsafe(self._hold(address), loop)

    @asynccontextmanager
    async def used(self) -> AsyncIterator[Any]:
        self._users += 1
        try:
            yield await asyncio.shield(self._client)
        finally:
            self._users -= 1
            if self.retired:
                self.retire()

    def retire(self) -> None:
        self.retired = True
        if not self._users:
            self._closing.set()

    async def close(self) -> None:
        self._closing.set()
        if not self._client.done():
            self.life.cancel()
        await asyncio.wait([asyncio.wrap_future(self.life)])

    async def _hold(self, address: str) -> None:
        try:
            async with asyncio.timeout(START_SECONDS) as limit, _client(address) as client:
                limit.reschedule(None)
                self._client.set_result(client)
                await self._closing.wait()
        except Exception as error:
            with suppress(asyncio.InvalidStateError):  # once connected, its calls get errors of their own
                self._client.set_exception(error)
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
async def _client(address: str) -> AsyncIterator[Any]:
    import httpx2
    from mcp import Client, StdioServerParameters
    from mcp.client.streamable_http import streamable_http_client

    async with AsyncExitStack() as stack:
        way: Any
        if _is_url(address):
            # The episodes' own limits bound the number of calls, their time and the length of their results.
            http = httpx2.AsyncClient(
                limits=httpx2.Limits(max_connections=None, keepalive_expiry=1),
                timeout=httpx2.Timeout(30, read=None),
                event_hooks={"response": [_raise_for_status]},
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
