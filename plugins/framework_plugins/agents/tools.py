"""`env=tools`: the model is called, the tools that it asks for are run, and it is called again, until it answers."""

import copy
import itertools
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from PIL.Image import Image

from framework.errors import UserError
from framework.online.episodes import LLM, ChatFormat, EpisodeOver, Message, prompt_messages, row_tools
from framework.plugin import masked, require
from framework_plugins.agents.command import Row, rows_sandbox
from framework_plugins.agents.servers import Server, ServerLost
from framework_plugins.agents.toolbox import (
    WRONG_THREAD,
    Environment,
    Tool,
    WrongThread,
    by_name,
    call,
    function_tool,
    load_named,
    pools_of,
)
from framework_plugins.isolation import Isolation, Sandbox, SandboxError

__all__ = ["EndEpisode", "ToolAgent"]

_USER_TURN = "_user_turn"  # an environment's method; TRL would take a public one for a tool
_PROGRAMS = {"shell": "bash", "python": "python3"}  # the built-in tools, and what each needs
_BUILT_IN = "the built-in tools"


class EndEpisode(Exception):
    """Raised by a tool to end its episode, as in `raise EndEpisode("Solved")`. The text is the call's result."""


class _Commands:
    """The built-in tools, which run in an episode's sandbox. The model reads their docstrings."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox

    def shell(self, command: str) -> str:
        """Runs a bash command, and gives its output. Files are kept between calls; variables and processes are not.

        Args:
            command: The command.
        """
        return str(self._sandbox.run(str(command)))

    def python(self, code: str) -> str:
        """Runs a Python script, and gives what it prints. Files are kept between calls; variables are not.

        Args:
            code: The script.
        """
        return str(self._sandbox.run(["python3", "-"], str(code)))


class ToolAgent:
    """The agent of `env=tools`. Its tools are functions, the methods of an environment, and those of MCP servers."""

    def __init__(
        self,
        tools: str | Sequence[str] | None = None,
        factory: str | Mapping[str, str] | None = None,
        mcp: str | Sequence[str | dict[str, Any]] | None = None,
        max_turns: int | None = None,
        isolation: Isolation | None = None,
    ) -> None:
        if not (tools or factory or mcp):
            raise UserError("env=tools has nothing to offer the model; set env.tools, env.factory or env.mcp")
        if max_turns is not None and (type(max_turns) is not int or max_turns < 1):
            raise UserError(f"env.max_turns={max_turns} is not a count of turns; give 1 or more, or null for no limit")
        if mcp:
            require("mcp", "mcp", "env.mcp")
        self._max_turns, self._servers = max_turns, [Server(server) for server in _listed(mcp)]
        self._isolation = isolation or Isolation()
        self._commands = [function_tool(getattr(_Commands, n), _BUILT_IN) for n in _listed(tools) if n in _PROGRAMS]
        if not self._commands and self._isolation != Isolation():
            raise UserError(
                "env.isolation holds only for the tools shell and python; add one to env.tools, or unset it"
            )
        self._shared = [
            function_tool(function, f"env.tools={path}")
            for path in _listed(tools)
            if path not in _PROGRAMS
            for function in _listed(load_named(path, "env.tools"))
        ]
        self._pools, self._feedback_role = pools_of(factory) if factory else {}, "tool"

    @staticmethod
    def check(chat: ChatFormat, options: Mapping[str, Any]) -> None:
        """Refuses all that can be seen to be wrong without making an environment or starting a server."""
        agent = ToolAgent(**options)
        agent._check_tools(chat, [pool.declared_tools() for pool in agent._pools.values()])
        if agent._commands:
            agent._isolation.check("env.isolation", *(_PROGRAMS[tool.name] for tool in agent._commands))

    async def start(self, chat: ChatFormat) -> None:
        for server in self._servers:
            await server.start(chat.sees)
        self._check_tools(chat, [await pool.probe() for pool in self._pools.values()])
        self._feedback_role = chat.feedback_role

    async def aclose(self) -> None:
        for server in self._servers:
            await server.close()

    def _check_tools(self, chat: ChatFormat, of_environments: list[list[Tool]]) -> None:
        shared = [*self._commands, *self._shared, *(tool for server in self._servers for tool in server.tools)]
        offers = [by_name([*shared, *own]) for own in of_environments or [[]]]
        if self._servers or any(offers):
            chat.require_tools()

    async def __call__(self, row: Row, llm: LLM) -> Any:
        """Plays one episode, and gives the environment's own reward if it has one."""
        return await self.play(row, llm, await rows_sandbox(row, llm, self._isolation) if self._commands else None)

    async def play(self, row: Row, llm: LLM, sandbox: Sandbox | None) -> Any:
        """As calling it, with the built-in tools in this sandbox."""
        for name in ("tool_calls", "tool_errors", "unknown_tools", "malformed_calls"):
            llm.count(name, 0)
        row = {name: value for name, value in row.items() if name != "prompt_ids"}  # TRL's reset gets no such argument
        prompt = prompt_messages(row) if "prompt" in row else []
        tools = [tool._replace(function=getattr(_Commands(sandbox), tool.name)) for tool in self._commands if sandbox]
        async with AsyncExitStack() as sessions:
            tools += [*self._shared, *(tool for server in self._servers for tool in server.for_episode(sessions).tools)]
            if not self._pools:
                return await self._converse(llm, prompt, _offered(tools, row), None)
            chosen = None if None in self._pools else str(row.pop("environment", None))
            if (pool := self._pools.get(chosen)) is None:
                raise UserError(
                    f"a row has environment={chosen}, which env.factory lacks; give each row one of "
                    f"{', '.join(map(str, self._pools))} in that column"
                )
            environment, observation = await pool.reset(row)
            llm.environment, prompt = environment.instance, _observed(prompt, observation, llm)
            await self._converse(llm, prompt, _offered([*tools, *pool.tools(environment)], row), environment)
            reward = await environment.call("get_reward")
            llm.on_scored(partial(pool.give_back, environment))
            return reward

    async def _converse(
        self, llm: LLM, prompt: list[Message], tools: dict[str, Tool], environment: Environment | None
    ) -> None:
        """The turns of an episode. It returns at any limit but time.

        As in TRL, the calls of the last turn are not run, and answers that a limit kept from the model are left out.
        """
        if not prompt:
            raise UserError("a row has no prompt, and no environment's reset gave one; set data.columns.prompt")
        later, answers = list[Message](), list[Message]()
        llm.transcript, schemas = (prompt, later), [tool.schema for tool in tools.values()] or None
        for turn in itertools.count(1):
            try:
                reply = await llm.respond([*prompt, *later, *answers], schemas)
            except EpisodeOver as over:
                if over.ending == "time":
                    raise
                return
            later += [*answers, reply.message]
            calls, answers = reply.message.get("tool_calls", ()), []
            llm.count("malformed_calls", int(reply.malformed is not None))
            if not reply.sample.finished:
                return
            if reply.malformed is not None:
                answers = [{"role": self._feedback_role, "content": _error(f"Malformed tool call: {reply.malformed}")}]
            elif not calls:
                if not environment or (said := await environment.call(_USER_TURN, reply.message["content"])) is None:
                    return
                answers = [{"role": "user", "content": _content(said, llm)}]
            if turn == self._max_turns:
                llm.truncate("turns")
                return
            for made in calls:  # one after another, since a call may rely on what the one before it did
                name = made["function"]["name"]
                content, ended = await _result(llm, tools, name, copy.deepcopy(made["function"]["arguments"]))
                answers.append({"role": "tool", "name": name, "tool_call_id": made["id"], "content": content})
                if ended:
                    later += answers
                    return


async def _result(llm: LLM, tools: dict[str, Tool], name: str, arguments: dict[str, Any]) -> tuple[Any, bool]:
    """What the model is told of a call, and whether that has ended the episode."""
    llm.count("tool_calls")
    if name not in tools:
        llm.count("unknown_tools")
        return _error(f"Tool {name} not found."), False
    tool, returned, ended = tools[name], False, False
    try:
        result, returned = await call(partial(tool.function, **arguments), tool.thread), True
        content = _content(result, llm)
    except EndEpisode as ending:
        content, ended = _content(ending, llm), True
    except Exception as error:
        if isinstance(error, UserError if returned else SandboxError | ServerLost | WrongThread):
            raise
        llm.count("tool_errors")
        content = _error(str(error))
    # A tool may catch that exception and return its text. It may also only be quoting, so the run goes on.
    if tool.origin != _BUILT_IN and isinstance(content, str) and (found := WRONG_THREAD.search(content)):
        raise RuntimeError(f"{name} answered '{found[0]}'; tools do not run in the main thread")
    return content, ended


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _observed(prompt: list[Message], observation: Any, llm: LLM) -> list[Message]:
    """`prompt` with what `reset` returned straight after its last message's content, as TRL has it."""
    if observation is None:
        return prompt
    if not isinstance(observation, str | list | Image):
        kind = type(observation).__name__
        raise UserError(f"the reset of env.factory returned a {kind}; return text, pictures, or None")
    prompt = prompt or [{"role": "user", "content": "" if isinstance(observation, str) else []}]
    given = prompt[-1]["content"]
    texts = isinstance(given, str) and isinstance(observation, str)
    content = given + observation if texts else [_part(own, llm) for own in _listed(given) + _listed(observation)]
    return [*prompt[:-1], prompt[-1] | {"content": content}]


def _offered(available: list[Tool], row: Row) -> dict[str, Tool]:
    """All tools by name, unless the row has schemas of its own, which then choose among them and describe them."""
    tools, offered = by_name(available), {}
    for schema in row_tools(row):
        if (name := schema.get("function", {}).get("name")) not in tools:
            raise UserError(
                f"a row's tools column offers {name}, which env.tools, env.factory and env.mcp lack; "
                "add that tool, or remove the column"
            )
        offered[name] = tools[name]._replace(schema=schema)
    return offered or tools


def _content(result: Any, llm: LLM) -> str | list[Any]:
    """A result as text, unless it has pictures or is a list of content parts. A broken picture raises ValueError."""
    parts = _listed(result)
    if any(map(_is_picture, parts)) or (isinstance(result, list) and parts and all(map(_is_text, parts))):
        return [_part(part, llm) for part in parts]
    return _text(result)


def _part(value: Any, llm: LLM) -> Any:
    if _is_picture(value):
        return llm.picture(value)
    return copy.deepcopy(value) if _is_text(value) else {"type": "text", "text": _text(value)}


def _is_text(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") == "text"


def _is_picture(value: Any) -> bool:
    """Whether it is a PIL image, or a content part that holds a picture. Data may merely say that it is an image."""
    if isinstance(value, dict) and value.get("type") in ("image", "image_url"):
        return bool(value.keys() & {"image", "image_url", "source", "mimeType"})
    return isinstance(value, Image)


def _text(value: Any) -> str:
    return str(value).encode(errors="replace").decode()  # half of a character cannot be tokenized


def _error(text: str) -> str:
    return str({"error": masked(text)})  # first, since quoting may respell a secret
