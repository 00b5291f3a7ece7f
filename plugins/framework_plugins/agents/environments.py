"""Environments as TRL's `environment_factory` has them: objects with `reset`, whose public methods are tools."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from framework.errors import UserError, first_line
from framework.registry import load
from framework_plugins.agents.toolbox import Tool, call, function_tool

COLUMN = "environment"  # chooses among several factories


class Pool:
    """The instances of one factory. Each is made once, and reset for one episode after another."""

    def __init__(self, factory: Callable[[], Any], origin: str) -> None:
        if not callable(factory):
            raise UserError(f"{origin} is not callable; give a class, a function without arguments, or a dict of them")
        self._factory, self._origin = factory, origin
        self._free: list[Any] = []
        self._described: dict[type, dict[str, Tool]] = {}

    def declared_tools(self) -> list[Tool]:
        """The tools that are known without making an instance: a class's, but not a function's."""
        return list(self._methods(self._factory).values()) if inspect.isclass(self._factory) else []

    async def probe(self) -> list[Tool]:
        """The tools of a first instance, which stays in the pool."""
        try:
            instance = await self.take()
        except Exception as error:
            raise UserError(f"{self._origin} raised {first_line(error)}; it is called with no arguments") from error
        self.give_back(instance)
        return self.tools(instance)

    async def take(self) -> Any:
        return self._free.pop() if self._free else await call(self._factory)

    def give_back(self, instance: Any) -> None:
        """Any thread may call it."""
        self._free.append(instance)

    def tools(self, instance: Any) -> list[Tool]:
        return [tool._replace(function=getattr(instance, name)) for name, tool in self._methods(type(instance)).items()]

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
