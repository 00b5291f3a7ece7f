"""`env=openenv`: an environment behind an OpenEnv server, which keeps a session for each WebSocket.

It speaks the protocol itself: the package needs mcp 1, and so cannot be installed beside MCP tools or verifiers.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

import aiohttp

from framework.errors import UserError
from framework.online.episodes import LLM
from framework.plugin import NonNegativeInt, PositiveInt
from framework_plugins.environments import numbers, problem

_INSTRUCTION = "You act in an environment. Answer each observation with one action: a JSON object of this schema."
_CLOSING_SECONDS = 5
_TOOL_ACTIONS = ("Action", "CallToolAction", "ListToolsAction")  # the titles of the schemas of servers that have tools


@dataclass(eq=False)
class OpenEnv:
    """The model reads observations and writes actions, as JSON. Each step's reward goes to the call that chose it."""

    url: str
    args: dict[str, Any] | None = None
    system_prompt: str = _INSTRUCTION
    max_turns: PositiveInt = 16
    size: PositiveInt = 2000
    held_out: NonNegativeInt = 100

    def rows(self, split: str) -> list[dict[str, int]]:
        return [{"seed": seed} for seed in numbers(split, self.held_out, self.size)]

    async def start(self, chat: object) -> None:
        self._http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), raise_for_status=True)
        try:
            async with self._http.get(f"{self.url.rstrip('/')}/schema") as response:
                self._schema = (await response.json())["action"]
        except (aiohttp.ClientError, KeyError) as error:
            raise UserError(f"no OpenEnv server answers at env.url ({type(error).__name__}); start it first") from None

    async def aclose(self) -> None:
        await self._http.close()

    async def __call__(self, row: dict[str, Any], llm: LLM) -> None:
        async with self._session() as ask:
            state, schema = await ask("reset", {**(self.args or {}), "seed": problem(row, "seed")}), self._schema
            if schema.get("title") in _TOOL_ACTIONS:
                schema = _schema_of_calls((await ask("step", {"type": "list_tools"}))["observation"]["tools"])
            messages = [{"role": "system", "content": f"{self.system_prompt}\n{_text(schema)}"}]
            for _ in range(self.max_turns):
                messages.append({"role": "user", "content": _text(state["observation"])})
                messages.append(await llm.chat(messages))
                try:
                    state = await ask("step", _action(messages[-1]["content"], schema))
                except _Invalid as error:  # the model's doing, so it is told
                    llm.count("invalid_actions")
                    state = {"observation": {"error": str(error)}}
                llm.reward(state.get("reward") or 0.0)
                if state.get("done"):
                    return
            llm.truncate("turns")

    @asynccontextmanager
    async def _session(self) -> AsyncIterator[Callable[[str, Any], Awaitable[Any]]]:
        """Gives a function that sends one of the protocol's messages, and returns the data of its answer."""
        answers: asyncio.Queue[dict[str, Any]] = asyncio.Queue()

        async def listen() -> None:
            async for message in socket:  # this also answers the server's pings while the model generates
                answers.put_nowait(message.json())
            answers.put_nowait({"type": "error", "data": {"code": "CLOSED", "message": "the session has ended"}})

        async def ask(kind: str, data: Any) -> Any:
            with suppress(ConnectionError):  # a server that is full says so, and hangs up
                await socket.send_json({"type": kind, "data": data})
            if (answer := await answers.get())["type"] != "error":
                return answer["data"]
            error = answer["data"]
            if error["code"] == "VALIDATION_ERROR":
                raise _Invalid("; ".join(f"{each['loc']}: {each['msg']}" for each in error["errors"]))
            remedy = "; lower env.concurrency, or raise its max_concurrent_envs" * (error["code"] == "CAPACITY_REACHED")
            raise RuntimeError(f"the OpenEnv server says: {error['message']}{remedy}")

        async with self._http.ws_connect(f"{self.url.rstrip('/')}/ws", max_msg_size=0) as socket:
            # Not by `create_task`, which would make it one of the episode's, and so one that rounds wait for.
            listener = asyncio.Task(listen())
            try:
                yield ask
            finally:
                with suppress(ConnectionError, TimeoutError):  # the server hangs up once the session's place is free
                    await socket.send_json({"type": "close"})
                    await asyncio.wait_for(listener, _CLOSING_SECONDS)


class _Invalid(ValueError):
    """An action that does not fit the schema."""


def _action(reply: str, schema: dict[str, Any]) -> dict[str, Any]:
    """The JSON object in a reply. Without one, the whole reply is the value of the action's only required field."""
    with suppress(ValueError):
        return dict(json.loads(reply[reply.index("{") : reply.rindex("}") + 1]))
    if len(required := schema.get("required", ())) != 1:
        raise _Invalid("the reply holds no JSON object")
    return {required[0]: reply.strip()}


def _schema_of_calls(tools: list[dict[str, Any]]) -> dict[str, Any]:
    """The schema of an action that calls one of these tools."""

    def call(name: str, description: str, input_schema: dict[str, Any], **_: Any) -> dict[str, Any]:
        fields = {"type": {"const": "call_tool"}, "tool_name": {"const": name}, "arguments": input_schema}
        return {"description": description, "properties": fields}

    return {"anyOf": [call(**tool) for tool in tools]}


def _text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
