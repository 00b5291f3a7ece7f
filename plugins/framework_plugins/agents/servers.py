"""The tools of MCP servers, reached at a URL or started by a command."""

import asyncio
import json
import os
import shlex
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from framework.errors import UserError, first_line
from framework_plugins.agents.toolbox import Tool

START_SECONDS = 120  # a command such as npx may first download the server


class ServerLost(ConnectionError):
    """The connection to a server has closed. That is not the model's doing, so its episode is not scored."""


async def connect(server: str, stack: AsyncExitStack) -> list[Tool]:
    """The tools of a server, which stays connected until `stack` is closed, in this same task."""
    origin = f"env.mcp={server}"
    try:
        async with asyncio.timeout(START_SECONDS):
            client = await stack.enter_async_context(_client(server))
            pages = [await client.list_tools()]
            while pages[-1].next_cursor:
                pages.append(await client.list_tools(cursor=pages[-1].next_cursor))
    except Exception as error:
        cause: BaseException = error
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        raise UserError(
            f"{origin} does not answer as an MCP server ({first_line(cause)}); give the URL of one that is running, or "
            "a command that serves on its standard input and output"
        ) from error
    tools = []
    for tool in (tool for page in pages for tool in page.tools):
        function = {"name": tool.name, "description": tool.description or "", "parameters": tool.input_schema}
        tools.append(
            Tool({"type": "function", "function": function}, partial(_call, client, tool.name, origin), origin)
        )
    if not tools:
        raise UserError(f"{origin} has no tools; leave it out")
    return tools


def _client(server: str) -> Any:
    from mcp import Client, StdioServerParameters

    if server.startswith(("http://", "https://")):
        return Client(server, keep_open_on_network_error=True)
    command, *arguments = shlex.split(server)
    return Client(StdioServerParameters(command=command, args=arguments, env=dict(os.environ)))


async def _call(client: Any, name: str, origin: str, /, **arguments: Any) -> str:
    """A tool's result as text. A model that reads only text is told of any other part."""
    from mcp.shared.exceptions import ConnectionClosedError

    try:
        result = await client.call_tool(name, arguments)
    except ConnectionClosedError as error:
        raise ServerLost(f"the connection to {origin} has closed ({first_line(error)})") from error
    parts = [getattr(getattr(part, "resource", part), "text", f"[{part.type} left out]") for part in result.content]
    text = "\n".join(parts)
    if not parts and result.structured_content is not None:
        text = json.dumps(result.structured_content, ensure_ascii=False)
    if result.is_error:
        raise RuntimeError(text)
    return text
