"""Python functions as tools, and how the user's code is called from the agents' event loop."""

import asyncio
import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from framework.errors import UserError, first_line


class Tool(NamedTuple):
    """Something that the model can call."""

    schema: dict[str, Any]  # in OpenAI's form
    function: Callable[..., Any]
    origin: str  # the setting that it comes from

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


async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls the user's code: in a thread unless it is async, so that it holds up no other episode."""

    def in_thread() -> Any:
        try:
            return function(*args, **kwargs)
        except StopIteration as error:  # a future cannot hold it, and would never finish
            raise RuntimeError("StopIteration") from error

    try:
        result = in_thread() if inspect.iscoroutinefunction(function) else await asyncio.to_thread(in_thread)
        return await result if inspect.isawaitable(result) else result
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RuntimeError("cancelled") from error  # something that it waited for was, but not the episode
    except SystemExit as error:  # as from argparse; it would end the event loop
        raise RuntimeError(f"exited with {error.code}") from error
