"""Environments as TRL's `environment_factory` has them: objects with `reset`, whose public methods are tools."""

import copy
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from tenacity import retry, retry_if_exception, stop_after_attempt

from framework.errors import UserError
from framework.online.episodes.threads import AgentThread
from framework.online.failures import BACKOFF, described
from framework.registry import load
from framework_plugins.agents.toolbox import Tool, call, function_tool

COLUMN = "environment"  # chooses among several factories


class Environment:
    """An instance, with the thread that makes it and runs its methods, since a connection may be tied to one."""

    def __init__(self) -> None:
        self.thread = AgentThread()
        self.instance: Any = None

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
        self._described: dict[type, dict[str, Tool]] = {}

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
        try:
            return environment, await environment.call("reset", **copy.deepcopy(arguments))
        except BaseException:
            environment.thread.close()
            raise

    def give_back(self, environment: Environment) -> None:
        """Any thread may call it."""
        self._free.append(environment)

    def close(self) -> None:
        while self._free:
            self._free.pop().thread.close()

    def tools(self, environment: Environment) -> list[Tool]:
        return [
            tool._replace(function=getattr(environment.instance, name), thread=environment.thread)
            for name, tool in self._methods(type(environment.instance)).items()
        ]

    async def _take(self) -> Environment:
        if self._free:
            return self._free.pop()
        environment = Environment()
        try:
            environment.instance = await call(self._factory, environment.thread)
        except BaseException:
            environment.thread.close()
            raise
        return environment

    def _methods(self, kind: type) -> dict[str, Tool]:
        """They are listed on the class, since listing an instance would evaluate its properties."""
        if kind not in self._described:
            methods = dict(inspect.getmembers(kind, inspect.isfunction))
            if "reset" not in methods:
                raise UserError(f"{self._origin}: {kind.__name__} has no reset; add `def reset(self, **row)`")
            names = [name for name in methods if not name.startswith("_") and name not in ("reset", "get_reward")]
            self._described[kind] = {name: function_tool(methods[name], self._origin) for name in names}
        return self._described[kind]


class Environments:
    """The pools of `env.factory`: one, or several that a row chooses among."""

    def __init__(self, factory: str | Mapping[str, str]) -> None:
        self.pools: dict[str | None, Pool] = {}
        if isinstance(factory, Mapping):
            for name, path in factory.items():
                key = f"env.factory.{name}"
                self.pools[str(name)] = Pool(load_named(path, key), f"{key}={path}")
        elif isinstance(loaded := load_named(factory, "env.factory"), Mapping):
            self.pools = {str(name): Pool(each, f"env.factory={factory}[{name!r}]") for name, each in loaded.items()}
        else:
            self.pools[None] = Pool(loaded, f"env.factory={factory}")

    def choose(self, row: Mapping[str, Any]) -> tuple[Pool, dict[str, Any]]:
        """A row's pool, and the arguments of its `reset`."""
        if None in self.pools:
            return self.pools[None], dict(row)
        if (pool := self.pools.get(str(row.get(COLUMN)))) is None:
            raise UserError(
                f"a row has {COLUMN}={row.get(COLUMN)!r}, which env.factory lacks; give each row one of "
                f"{', '.join(map(str, self.pools))} in that column"
            )
        return pool, {name: value for name, value in row.items() if name != COLUMN}


def load_named(path: Any, key: str) -> Any:
    """What the setting `key` names. Tools and environments have no registry, so it must say where that is."""
    if not (isinstance(path, str) and ":" in path):
        raise UserError(f"{key}={path} names no Python object; give it as file.py:name or package.module:name")
    return load("agents", path, key)
