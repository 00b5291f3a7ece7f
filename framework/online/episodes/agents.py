"""Finds the agent that the `env` group names, and checks it before any weights load."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from framework.config import registry
from framework.config.section import bind_options
from framework.config.training import EnvConfig
from framework.errors import UserError
from framework.online.failures import described
from framework.online.rewards.spec import is_async

Agent = Callable[[dict[str, Any], Any], Awaitable[Any]]


@dataclass(frozen=True)
class AgentSpec:
    """An agent's plugin, with its options checked: an async function, or a class whose instances are one."""

    setting: str  # for messages
    plugin: Any
    options: dict[str, Any]

    @classmethod
    def of(cls, env: EnvConfig) -> "AgentSpec | None":
        """The run's agent, or None for single turns."""
        if not env.episodes:
            return None
        key, name = ("env", env.name) if env.function is None else ("env.function", env.function)
        plugin = registry.load("agents", name, key)
        is_class = inspect.isclass(plugin)
        if not callable(plugin) or not is_async(plugin.__call__ if is_class else plugin):
            raise UserError(
                f"{key}={name} is not an async function; define it as `async def agent(row, llm)`, and run code that "
                "blocks with `await asyncio.to_thread(...)`"
            )
        try:
            inspect.signature(partial(plugin.__call__, None) if is_class else plugin).bind_partial("row", "llm")
        except TypeError:
            raise UserError(f"{key}={name} must take `row` and `llm` as its first two parameters") from None
        return cls(f"{key}={name}", plugin, bind_options(plugin, env.options, "env", skip=0 if is_class else 2))

    def build(self) -> Agent:
        if not inspect.isclass(self.plugin):
            return partial(self.plugin, **self.options)
        try:
            return cast(Agent, self.plugin(**self.options))
        except UserError:
            raise
        except Exception as error:  # it is the user's code
            raise UserError(f"{self.setting} could not be set up: {described(error)}") from error
