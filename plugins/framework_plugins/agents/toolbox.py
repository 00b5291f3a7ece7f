"""Python functions as tools, and how the user's code is called from the agents' event loop."""

import asyncio
import contextvars
import inspect
import re
import sqlite3
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from framework.errors import UserError, first_line
from framework.online.episodes.threads import AgentThread
from framework.online.failures import described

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
