"""What a run's identity needs to know of the plugins that it names: their code, and their options' defaults."""

import ast
import dis
import hashlib
import importlib.util
import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType
from typing import Any

from framework import registry
from framework.config import Config
from framework.config.section import option_parameters
from framework.errors import UserError
from framework.loss.needs import Needs
from framework.system.redaction import texts_where

_NAMES_CODE = re.compile(r"(?P<where>.+\.py|\w+(?:\.\w+)*):(?P<name>[^\W\d][\w.]*)")
_OUR_PACKAGES = ("framework", "framework_plugins")  # an upgrade does not make a run another experiment
_MAIN = ("__main__", "__mp_main__")  # a script or a notebook, and the same script in a rank


def code_digests(config: Config) -> dict[str, str]:
    """A digest of each piece of a user's code that bears on what is learnt.

    A file counts whole, under its path, with the user's files that it imports. Of a script or a notebook, only the
    named object counts, under `__main__:name`.
    """
    digests: dict[str, str] = {}
    for found in filter(None, map(_NAMES_CODE.fullmatch, _named_code(config))):
        where = found["where"]
        with suppress(Exception):  # the file may be gone, and looking for a module runs its package's code
            if where == "__main__":
                parts = _described(vars(sys.modules[where])[found["name"].partition(".")[0]], set())
                digests[found[0]] = hashlib.sha256(repr(list(parts)).encode()).hexdigest()
            elif where.endswith(".py"):
                _add_file(where, Path(where).expanduser().parent, digests)
            elif where.partition(".")[0] not in _OUR_PACKAGES and (spec := importlib.util.find_spec(where)):
                depth = where.count(".") + bool(spec.submodule_search_locations)
                _add_file(str(spec.origin), Path(str(spec.origin)).parents[depth], digests)
    return digests


def _named_code(config: Config) -> Iterator[str]:
    """The settings that may name code. A registered plugin's name is given as `module:name`."""
    algo = config.algo
    named: dict[str, Sequence[Any]] = {
        "rewards": [*config.reward.functions, *(own.get("function") for own in config.reward.params.values())],
        "losses": [algo.loss or algo.name],
        "advantages": [algo.advantages],
        "group_filters": [algo.group_filter],
        "reward_shaping": algo.reward_shaping,
        "callbacks": config.callbacks.names,
        "samplers": [config.sampler.name],
        "optimizers": [config.optim.name],
        "models": [config.model.family, config.teacher.family],
        "agents": [config.env.name, config.env.function],
    }
    for kind, names in named.items():
        registered = {entry.name: entry.value for entry in registry.registered(kind)}
        yield from (registered.get(name, name) for name in names if isinstance(name, str))
    # A plugin's options may name code too, as `env.tools` does.
    yield from texts_where([config.env.options, config.reward.params, algo.params], lambda text, keys: True)


def _add_file(file: str, root: Path, digests: dict[str, str]) -> None:
    """Adds a file's digest, and those of the files under `root` that it imports. Nothing is run."""
    path = Path(file).expanduser()
    if file in digests or not path.is_file():
        return
    digests[file] = hashlib.sha256(source := path.read_bytes()).hexdigest()
    if root.name.endswith("-packages"):  # its neighbours are libraries
        return
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            level, modules = 0, [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            level, modules = node.level, [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
        else:
            continue
        folder = path.joinpath(*[".."] * level).resolve() if level else root
        for parts in (module.split(".") for module in modules):
            for count in range(len(parts)) if level or parts[0] not in _OUR_PACKAGES else ():
                module = folder.joinpath(*parts[: count + 1])
                _add_file(f"{module}.py", root, digests)
                _add_file(str(module / "__init__.py"), root, digests)


def _described(value: Any, seen: set[int]) -> Iterator[Any]:
    """Plain values that change whenever an object of `__main__` is defined otherwise, and are the same in any process.

    They cover its bytecode, and the functions, classes, numbers and texts that it refers to. Lists and dicts are left
    out, since running code fills them.
    """
    if isinstance(value, str | bytes | int | float | None):
        yield value
    elif isinstance(value, tuple | frozenset):
        for item in value if isinstance(value, tuple) else sorted(value, key=repr):
            yield from _described(item, seen)
    elif isinstance(value, CodeType):
        yield from _described((value.co_code, value.co_names, value.co_varnames, value.co_consts), seen)
    elif isinstance(value, partial):
        yield from _described((value.func, value.args, *value.keywords.items()), seen)
    elif isinstance(value, property):
        yield from _described(value.fget, seen)
    elif isinstance(value, MethodType | staticmethod | classmethod):
        yield from _described((value.__func__, getattr(value, "__self__", None)), seen)
    elif id(value) not in seen:
        seen.add(id(value))
        yield from _described(_parts_of(value), seen)


def _parts_of(value: Any) -> tuple[Any, ...]:
    """What a function, a class or an instance is made of. One of another module counts by its name."""
    if getattr(value, "__module__", None) not in _MAIN:
        return (getattr(value, "__qualname__", None),)
    if isinstance(value, FunctionType):
        steps = list(_instructions(value.__code__))
        changed = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
        read = [step.argval for step in steps if step.opname == "LOAD_GLOBAL"]
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        scope = {name: value.__globals__.get(name) for name in read} | {name: c.cell_contents for name, c in cells}
        used = (own for name, own in scope.items() if name not in changed)
        return value.__code__, value.__defaults__, *(value.__kwdefaults__ or {}).items(), *used
    members = [(name, own) for name, own in vars(value).items() if name not in ("__module__", "__firstlineno__")]
    return *members, value.__bases__ if isinstance(value, type) else type(value)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def option_defaults(group: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults of the options of the sampler, optimizer or loss that a group's values choose, under dotted keys."""
    parameters = {}
    with suppress(UserError):
        if group == "sampler":
            sampler = registry.load("samplers", values["name"], group)
            parameters = option_parameters(sampler, 2 if hasattr(sampler, "next_batch") else 3)
        elif group == "optim":
            parameters = option_parameters(registry.load("optimizers", values["name"], group), 1)
        elif group == "algo":
            loss = registry.load("losses", values["loss"] or values["name"], group)
            parameters = option_parameters(getattr(loss, "needs", Needs()).advantages, 1) | option_parameters(loss, 1)
    defaults = {f"{group}.{name}": p.default for name, p in parameters.items() if p.default is not p.empty}
    return dict(json.loads(json.dumps(defaults, default=repr)))
