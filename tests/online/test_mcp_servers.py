"""What becomes of a tool's call when its MCP server, or the way to it, fails."""

import asyncio
import re
import socket
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
from aiohttp import web

from framework.cli.compose import compose
from framework.system.redaction import stored_settings
from framework_plugins.agents.servers import Server as Client
from framework_plugins.agents.servers import ServerLost
from tests.online.test_tool_agent import SERVER
from tests.online.toys import connect


class Server:
    """Speaks MCP with sessions. Each call takes the next of `faults`: a status, or a JSON-RPC error's code."""

    def __init__(self, faults=(), together=1, **annotations):
        self.faults, self.session, self.ran = list(faults), 0, 0
        self.barrier = asyncio.Barrier(together)
        self.tool = {"name": "echo", "inputSchema": {"type": "object"}, "annotations": annotations}

    async def handle(self, request):
        asked = await request.json()

        def answer(**fields):
            body = {"jsonrpc": "2.0", "id": asked["id"], **fields}
            return web.json_response(body, headers={"mcp-session-id": str(self.session)})

        if "id" not in asked:
            return web.Response(status=202)
        if asked["method"] == "initialize":
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "test", "version": "1"}}
            return answer(result={"protocolVersion": "2025-06-18", **about})
        if asked["method"] == "tools/list":
            return answer(result={"tools": [self.tool]})
        if asked["method"] != "tools/call":
            return answer(error={"code": -32601, "message": "no such method"})
        if request.headers["mcp-session-id"] != str(self.session):
            return web.Response(status=404)
        if self.faults:
            fault = self.faults.pop(0)
            return web.Response(status=fault) if fault > 0 else answer(error={"code": fault, "message": "refused"})
        await self.barrier.wait()
        self.ran += 1
        return answer(result={"content": [{"type": "text", "text": asked["params"]["arguments"]["text"]}]})

    @asynccontextmanager
    async def served(self):
        app = web.Application()
        app.router.add_post("/mcp", self.handle)
        app.router.add_delete("/mcp", self.handle)
        runner, listener = web.AppRunner(app, shutdown_timeout=0.1), socket.create_server(("127.0.0.1", 0))
        await runner.setup()
        await web.SockSite(runner, listener, backlog=512).start()
        async with asyncio.timeout(60), AsyncExitStack() as stack:
            stack.push_async_callback(runner.cleanup)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", stack

    @asynccontextmanager
    async def echo(self):
        async with self.served() as (url, stack):
            (tool,) = await connect({"url": url, "session": "shared"}, stack)
            yield tool.function


class Notebook(Server):
    """Wants a header, and keeps each session's texts until that is ended."""

    def __init__(self):
        super().__init__()
        self.notes = {}

    async def handle(self, request):
        if request.headers.get("X-Team") != "blue-0123456789":
            return web.Response(status=401)
        session = request.headers.get("mcp-session-id")
        if session is not None and session not in self.notes:
            return web.Response(status=404)
        if request.method == "DELETE":
            del self.notes[session]
            return web.Response()
        asked = await request.json()
        if asked["method"] == "initialize":
            self.session += 1
            self.notes[str(self.session)] = ""
        if asked["method"] != "tools/call":
            answer = await super().handle(request)
            answer.headers["mcp-session-id"] = session or str(self.session)
            return answer
        self.notes[session] += asked["params"]["arguments"]["text"]
        result = {"content": [{"type": "text", "text": self.notes[session]}]}
        return web.json_response({"jsonrpc": "2.0", "id": asked["id"], "result": result})


def outcomes(server, count=1, lose_session=False):
    async def call_all():
        async with server.echo() as echo:
            server.session += lose_session
            return await asyncio.gather(*(echo(text=str(n)) for n in range(count)), return_exceptions=True)

    return asyncio.run(call_all())


@pytest.mark.slow
def test_calls_that_get_429_or_5xx_are_sent_again():
    assert outcomes(server := Server([429, 500, 502, 503]), 4) == ["0", "1", "2", "3"]
    assert server.ran == 4


def test_a_lost_session_is_replaced_for_all_calls_in_flight():
    assert outcomes(Server(), 8, lose_session=True) == list("01234567")


@pytest.mark.slow
def test_more_than_a_hundred_calls_are_in_flight_at_once():
    assert outcomes(Server(together=110), 110) == list(map(str, range(110)))


@pytest.mark.parametrize(("fault", "is_the_models"), [(-32602, True), (-32603, False), (504, False)])
def test_a_call_that_is_not_sent_again_is_the_models_error_only_if_its_arguments_were_refused(fault, is_the_models):
    (error,) = outcomes(Server([fault], idempotentHint=False))
    assert isinstance(error, Exception)
    assert isinstance(error, ServerLost) != is_the_models


def test_a_server_with_state_gets_its_headers_and_a_session_for_each_episode_which_is_not_replaced():
    async def episode(client, text, lose=False):
        async with AsyncExitStack() as stack:
            (tool,) = client.for_episode(stack).tools
            await tool.function(text=text)
            if lose:
                notebook.notes.clear()
            return await tool.function(text=text)

    async def use():
        async with notebook.served() as (url, _):
            client = Client({"url": url, "headers": {"X-Team": "blue-0123456789"}})
            await client.start()
            assert await asyncio.gather(*(episode(client, text) for text in "abc")) == ["aa", "bb", "cc"]
            assert notebook.notes == {}
            with pytest.raises(ServerLost, match="its state"):
                await episode(client, "d", lose=True)

    notebook = Notebook()
    asyncio.run(use())


def test_headers_stay_out_of_what_a_run_stores():
    entry = "{url:'http://127.0.0.1:1/mcp',headers:{X-Team:blue-0123456789,Authorization:'Basic green'}}"
    settings = compose(["algo=grpo", "env=tools", f"env.mcp=[{entry}]", "data.path=a"]).to_dict()
    assert not re.search("blue|green", str(stored_settings(settings)))


@pytest.mark.slow
def test_a_command_that_has_crashed_is_started_again():
    async def use():
        async with AsyncExitStack() as stack:
            tools = {tool.name: tool.function for tool in await connect(SERVER, stack)}
            with pytest.raises(ServerLost):
                await tools["crash"]()
            return await tools["root"](name=81)

    assert asyncio.run(use()) == "9"
