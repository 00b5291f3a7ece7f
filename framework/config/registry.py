"""Finds plugins: by entry point, as `file.py:name` or as `package.module:name`.

A plugin is imported only when a run chooses it. The core knows none by name, so a reward or a generation back end tells
it about its options through hooks: optional attributes of its class or function, each of which lists some options.

- `model_options`: those that name a model, which `task=prepare` downloads;
- `memory_options`: those whose lower values save memory, which a run that has run out of it suggests.

A plugin's `state_dict` is checked here too, for what a checkpoint can hold.
"""

import copy
import hashlib
import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from importlib.metadata import EntryPoints, entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from framework.config import Config
from framework.errors import UserError, first_line, users_code

HOOKS = ("model_options", "memory_options")
_FILE_PREFIX = "_framework_file_"


def registered(kind: str) -> EntryPoints:
    """The entry points in the group `framework.<kind>`.

    A scan opens a file of every installed package, so it is repeated only once a folder on the path has changed.
    """
    stamps = []
    for folder in map(Path, sys.path):
        with suppress(OSError):
            stamps.append((folder.absolute(), folder.stat().st_mtime_ns))
    return _scan(tuple(stamps)).select(group=f"framework.{kind}")


@lru_cache(maxsize=1)
def _scan(_stamps: tuple[tuple[Path, int], ...]) -> EntryPoints:
    found = entry_points()
    return EntryPoints(
        entry for group in found.groups if group.startswith("framework.") for entry in found.select(group=group)
    )


def installed(kind: str) -> list[str]:
    """The names that are registered as `kind`."""
    return sorted(registered(kind).names)


def load(kind: str, name: str, key: str) -> Any:
    """The plugin `name`: one registered as `kind`, `file.py:name` or `package.module:name`. Errors call it `key`."""
    where, colon, attribute = name.rpartition(":")
    if not colon:
        return _load_registered(kind, name, key)
    if not where.endswith(".py") and all(part.isidentifier() for part in where.split(".")):
        remedy = "give a registered name, file.py:name or package.module:name"
        with users_code(f"{key}={name} cannot be imported", remedy):
            return pkgutil.resolve_name(name)
    module = _import_file(Path(where).expanduser().resolve(), f"{key}={name}")
    if not hasattr(module, attribute):
        raise UserError(f"{key}={name}: {where} defines no `{attribute}`; check the name after the colon")
    return getattr(module, attribute)


def forget_edited_files() -> None:
    """Has the next `load` import anew each file that has changed. One process may make several runs."""
    for name in [name for name in sys.modules if name.startswith(_FILE_PREFIX)]:
        module = sys.modules[name]
        with suppress(OSError):
            if Path(str(module.__file__)).read_bytes() != module.__imported_source__:
                del sys.modules[name]


def _load_registered(kind: str, name: str, key: str) -> Any:
    found = {entry.value: entry for entry in registered(kind).select(name=name)}
    if not found:
        raise UserError(
            f"{key}={name} is not installed; use one of {', '.join(installed(kind))}, or give your own as "
            "file.py:name or package.module:name"
        )
    if len(found) > 1:
        raise UserError(f"{key}={name} is registered twice, as {' and '.join(sorted(found))}; uninstall one of them")
    (entry,) = found.values()
    with users_code(f"{key}={name}: the plugin {entry.value} cannot be imported", "repair or reinstall it"):
        return entry.load()


def _import_file(path: Path, setting: str) -> ModuleType:
    """Imports a file once, under a name made from its path, so that files of one name do not collide."""
    name = f"{_FILE_PREFIX}{hashlib.sha256(str(path).encode()).hexdigest()[:16]}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path) if path.is_file() else None
    if spec is None or spec.loader is None:
        raise UserError(f"{setting}: {path} is not a Python file; give the plugin as path/to/file.py:name")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # The file may import its neighbours, as a script may. Last on the path, they cannot shadow a library.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:
        # From the source, since cached bytecode misses an edit of the same length within the same second.
        source = vars(module)["__imported_source__"] = path.read_bytes()
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        del sys.modules[name]
        raise UserError(f"{setting}: {path} cannot be imported ({first_line(error)}); repair that file") from error
    return module


def check_hooks(config: Config) -> None:
    """Raises UserError if a hook of an online run's plugins lists something that is not an option."""
    for hook in HOOKS:
        list(_listed(config, hook))


def plugin_models(config: Config) -> dict[str, str]:
    """The folder or hub id of each model that an online run's plugins load, under the key that names it."""
    return {key: str(value) for key, value in _listed(config, "model_options") if value is not None}


def plugin_memory_keys(config: Config) -> list[str]:
    """The keys of an online run's plugins whose lower values save memory."""
    return [key for key, _ in _listed(config, "memory_options")]


def reward_names(functions: Sequence[str]) -> dict[str, str]:
    """Each entry of `reward.functions` under its name: what follows its colon, with a number if that is taken."""
    named: dict[str, str] = {}
    for entry in functions:
        name, number = entry.rpartition(":")[2], len(named)
        while name in named:
            name, number = f"{entry.rpartition(':')[2]}_{number}", number + 1
        named[name] = entry
    return named


def _listed(config: Config, hook: str) -> Iterator[tuple[str, Any]]:
    """The config key and the value of each option that the back end or a reward lists in `hook`."""
    plugins = {"generation": (load("generation", config.generation.name, "generation"), config.generation.options)}
    for name, entry in reward_names(config.reward.functions).items():
        options = config.reward.params.get(name, {})
        plugins[f"reward.params.{name}"] = load("rewards", options.get("function", entry), "reward.functions"), options
    for prefix, (plugin, options) in plugins.items():
        names = getattr(plugin, hook, ())
        for name in [names] if isinstance(names, str) else names:
            if (parameter := inspect.signature(plugin).parameters.get(name)) is None:
                raise UserError(f"{prefix}: the plugin's {hook} lists `{name}`, which is not its option; correct that")
            default = None if parameter.default is parameter.empty else parameter.default
            yield f"{prefix}.{name}", options.get(name, default)


def plugin_state(plugin: Any, who: str) -> dict[str, Any]:
    """A copy of the plugin's `state_dict()`, or else an empty one. Raises UserError if it cannot be stored."""
    if hasattr(plugin, "state_dict") != hasattr(plugin, "load_state_dict"):
        raise UserError(f"{who} has only one of state_dict and load_state_dict; give it both")
    return plain_state(plugin.state_dict() if hasattr(plugin, "state_dict") else {}, f"the state_dict of {who}")


def plain_state(state: Any, what: str) -> dict[str, Any]:
    """A copy of a user's state. Raises UserError, which calls it `what`, if it cannot be stored."""
    if (found := _unstorable(state) if isinstance(state, dict) else f"a {type(state).__name__}") is not None:
        raise UserError(
            f"{what} has {found}, which a checkpoint would not give back; use a dict of numbers, "
            "text, lists, tuples, NumPy arrays of numbers, and dicts with text as keys"
        )
    return copy.deepcopy(state)


def _unstorable(value: Any) -> str | None:
    if isinstance(value, dict):
        keys = (f"the key {key!r}" for key in value if not isinstance(key, str))
        return next(keys, None) or _unstorable(list(value.values()))
    if isinstance(value, list | tuple):
        return next(filter(None, map(_unstorable, value)), None)
    numbers = isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.itemsize <= 8
    return None if numbers or isinstance(value, str | int | float | None) else f"a {type(value).__name__}"
