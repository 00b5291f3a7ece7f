"""Python functions as tools, how the event loop calls them, and TRL's environments with their pools."""

import asyncio
import contextvars
import copy
import inspect
import re
import sqlite3
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

from tenacity import retry, retry_if_exception, stop_after_attempt

from framework.errors import UserError, first_line
from framework.online.user_code import BACKOFF, AgentThread, described
from framework.plugin import load

# What Python says of code that works only in one thread.
WRONG_THREAD = re.compile(r"only works in main thread|objects created in a thread can only be used in that same thread")


class WrongThread(UserError):
    """The user's code cannot run in the thread that it was called in, whatever the model asks of it."""


class Tool(NamedTuple):
    """Something that the model can call."""

    schema: dict[str, Any]  # in OpenAI's form
    function: Callable[..., Any]
    origin: str  # the setting that it comes from
    thread: AgentThread | None = None  # its environment's

    @property
    def name(self) -> str:
        return str(self.schema["function"]["name"])


def function_tool(function: Any, origin: str) -> Tool:
    """The tool of a function or method, whose type hints and Google-style docstring make its schema."""
    from transformers.utils import get_json_schema

    name = getattr(function, "__name__", None)
    if name is None or not callable(function) or inspect.isclass(function):
        raise UserError(f"{origin} is not a function; give a function, or a class as env.factory")
    try:
        return Tool(get_json_schema(function), function, origin)
    except Exception as error:  # transformers has exceptions of its own, and evaluating a hint may raise any
        raise UserError(
            f"{origin}: {name} cannot be described to the model ({first_line(error)}); give each argument a type hint, "
            "and a line under `Args:` in the docstring"
        ) from error


def by_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    """Raises UserError if two have one name."""
    named: dict[str, Tool] = {}
    for tool in tools:
        if tool.name in named:
            raise UserError(
                f"two tools are called {tool.name}, from {named[tool.name].origin} and {tool.origin}; "
                "rename one, or leave it out"
            )
        named[tool.name] = tool
    return named


async def call(work: Callable[[], Any], thread: AgentThread | None = None) -> Any:
    """Calls the user's code. Unless it is async, that is in `thread` or a new one, so it holds up no other episode."""

    def guarded() -> Any:
        try:
            return work()
        except StopIteration as error:  # a future cannot hold it, and would never finish
            raise RuntimeError("StopIteration") from error

    try:
        if inspect.iscoroutinefunction(work):
            result = guarded()
        elif thread is None:
            result = await asyncio.to_thread(guarded)
        else:
            result = await asyncio.wrap_future(thread.submit(partial(contextvars.copy_context().run, guarded)))
        return await result if inspect.isawaitable(result) else result
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RuntimeError("cancelled") from error  # something that it waited for was, but not the episode
    except SystemExit as error:  # as from argparse; it would end the event loop
        raise RuntimeError(f"exited with {error.code}") from error
    except (ValueError, sqlite3.ProgrammingError) as error:
        if not WRONG_THREAD.search(str(error)):
            raise
        raise WrongThread(
            f"a tool or an environment raised {described(error)}. Episodes run at once, so none has the main thread; "
            "open a connection inside the tool or in an environment, which keeps one thread, and limit time with "
            "subprocess.run(timeout=...) or env.timeout_seconds in place of signals"
        ) from error


class Environment:
    """An instance, with the thread that makes it and runs its methods, since a connection may be tied to one."""

    def __init__(self) -> None:
        self.thread = AgentThread()
        self.instance: Any = None
        weakref.finalize(self, self.thread.close)

    async def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """What a method returns, or None if the instance lacks it."""
        if not hasattr(self.instance, method):
            return None
        return await call(partial(getattr(self.instance, method), *args, **kwargs), self.thread)


class Pool:
    """The instances of one factory. Each is made once, and reset for one episode after another."""

    def __init__(self, factory: Callable[[], Any], origin: str) -> None:
        if not callable(factory):
            raise UserError(f"{origin} is not callable; give a class, a function without arguments, or a dict of them")
        self._factory, self._origin = factory, origin
        self._free: list[Environment] = []
        self._methods: Callable[[type], dict[str, Tool]] = cache(self._described)

    def declared_tools(self) -> list[Tool]:
        """The tools that are known without making an instance: a class's, but not a function's."""
        return list(self._methods(self._factory).values()) if inspect.isclass(self._factory) else []

    async def probe(self) -> list[Tool]:
        """The tools of a first instance, which stays in the pool."""
        try:
            environment = await self._take()
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"{self._origin} raised {described(error)}; it is called with no arguments") from error
        self.give_back(environment)
        return self.tools(environment)

    # The model has done nothing yet, so it is safe to try again with another instance.
    @retry(
        retry=retry_if_exception(lambda error: isinstance(error, Exception) and not isinstance(error, UserError)),
        stop=stop_after_attempt(3),
        wait=BACKOFF,
        reraise=True,
    )
    async def reset(self, arguments: Mapping[str, Any]) -> tuple[Environment, Any]:
        """An instance that has been reset for an episode, and what its `reset` returned."""
        environment = await self._take()
        return environment, await environment.call("reset", **copy.deepcopy(arguments))

    def give_back(self, environment: Environment) -> None:
        """Any thread may call it. One whose episode has failed is not given back, since it may be broken or busy."""
        self._free.append(environment)

    def tools(self, environment: Environment) -> list[Tool]:
        return [
            tool._replace(function=getattr(environment.instance, name), thread=environment.thread)
            for name, tool in self._methods(type(environment.instance)).items()
        ]

    async def _take(self) -> Environment:
        if self._free:
            return self._free.pop()
        environment = Environment()
        environment.instance = await call(self._factory, environment.thread)
        return environment

    def _described(self, kind: type) -> dict[str, Tool]:
        """A class's tools. They are listed on the class, since listing an instance would evaluate its properties."""
        methods = dict(inspect.getmembers(kind, inspect.isfunction))
        if "reset" not in methods:
            raise UserError(f"{self._origin}: {kind.__name__} has no reset; add `def reset(self, **row)`")
        names = [name for name in methods if not name.startswith("_") and name not in ("reset", "get_reward")]
        return {name: function_tool(methods[name], self._origin) for name in names}


def pools_of(factory: str | Mapping[str, str]) -> dict[str | None, Pool]:
    """The pools of `env.factory`: one under None, or several under the names by which a row chooses."""
    if isinstance(factory, Mapping):
        keys = {name: f"env.factory.{name}" for name in factory}
        return {str(name): Pool(load_named(factory[name], key), f"{key}={factory[name]}") for name, key in keys.items()}
    if isinstance(loaded := load_named(factory, "env.factory"), Mapping):
        return {str(name): Pool(each, f"env.factory={factory}[{name!r}]") for name, each in loaded.items()}
    return {None: Pool(loaded, f"env.factory={factory}")}


def load_named(path: Any, key: str) -> Any:
    """What the setting `key` names. Tools and environments have no registry, so it must say where that is."""
    if not (isinstance(path, str) and ":" in path):
        raise UserError(f"{key}={path} names no Python object; give it as file.py:name or package.module:name")
    return load("agents", path, key)
