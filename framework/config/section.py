"""What all config sections share: their settings' roles, and checking plain values with errors that name the key."""

import dataclasses
import difflib
import inspect
import typing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import cache
from typing import Annotated, Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from framework.errors import UserError

_RULES = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, arbitrary_types_allowed=True)


class Role(Enum):
    """What a change of a setting means for a run that has begun, and for the default folder's name.

    A setting declares it as `micro_tokens: Annotated[int, Role.LAYOUT]`. One that does not has the role of its group in
    `Config`, and a group that does not is part of the experiment.
    """

    # Changes what is learnt. A resume refuses another value.
    EXPERIMENT = "experiment"
    # Changes speed, memory or what is measured. A resume takes another value, but it still names the default folder,
    # so that the jobs of a sweep do not collide.
    LAYOUT = "layout"
    # Says where and how the run is operated. A resume takes another value, and the default folder ignores it.
    OPERATION = "operation"


@cache
def declared_roles(section: type) -> dict[str, Role]:
    """The fields of a dataclass that declare a role."""
    hints = typing.get_type_hints(section, include_extras=True)
    annotated = {name: hint for name, hint in hints.items() if typing.get_origin(hint) is Annotated}
    return {name: mark for name, hint in annotated.items() for mark in hint.__metadata__ if isinstance(mark, Role)}


@dataclass(frozen=True, kw_only=True)
class Choice:
    """A section that names a plugin. Keys that are not fields are the plugin's own, and gather in `options`."""

    name: str
    options: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def option_role(cls, name: str) -> Role | None:
        """The role of one of the plugin's own keys, where it is not that of the group."""
        return None


def checked(value: Any, annotation: Any, key: str) -> Any:
    """Converts `value` to the annotated type, or raises a UserError that names `key`."""
    try:
        # Only sections are remembered: other annotations can be equal and yet differ, as in the order of a union.
        adapter = (_adapter if dataclasses.is_dataclass(annotation) else _adapter.__wrapped__)(annotation)
        return adapter.validate_python((value,))[0]
    except ValidationError as error:
        problem = error.errors()[0]
        where = _key_path(key, value, problem["loc"][1:])
        if problem["type"] in ("unexpected_keyword_argument", "extra_forbidden"):
            raise unknown_key(where, _field_names(annotation) if where.rpartition(".")[0] == key else ()) from None
        if problem["type"] == "missing" and isinstance(problem["input"], list | tuple):
            raise UserError(f"{where}={_shown(problem['input'])} is not allowed: it has too few values") from None
        if problem["type"] == "missing":
            raise UserError(f"{key}.{problem['loc'][-1]} is missing; set it") from None
        reason = problem["msg"].replace("Input should", "it should").removeprefix("Value error, ")
        raise UserError(f"{where}={_shown(problem['input'])} is not allowed: {reason}") from None


def parse_section(section: Any, values: Any, key: str) -> Any:
    """Builds the dataclass `section` from plain values."""
    if issubclass(section, Choice) and isinstance(values, Mapping):
        own = set(_field_names(section)) - {"options"}
        options = {name: value for name, value in values.items() if name not in own}
        values = {name: value for name, value in values.items() if name in own} | {"options": options}
    return checked(values, section, key)


def unknown_key(key: str, known: Iterable[str]) -> UserError:
    """The error for a key that does not exist, with the nearest that does."""
    prefix, dot, name = key.rpartition(".")
    known = sorted(known)
    if close := difflib.get_close_matches(name, known, n=1):
        return UserError(f"{key} is not a known key; did you mean {prefix}{dot}{close[0]}?")
    return UserError(f"{key} is not a known key; " + (f"use one of {', '.join(known)}" if known else "remove it"))


def option_parameters(plugin: Callable[..., Any], skip: int) -> dict[str, inspect.Parameter]:
    """A plugin's options: its named parameters after the `skip` that the framework passes."""
    parameters = list(inspect.signature(plugin, eval_str=True).parameters.values())[skip:]
    return {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def bind_options(
    plugin: Callable[..., Any],
    options: Mapping[str, Any],
    key: str,
    skip: int = 0,
    keys: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """The keyword arguments for `plugin`: `options` checked against its annotations, and its defaults.

    Errors call an option `<key>.<name>`, unless `keys` has another name for it.
    """
    parameters = option_parameters(plugin, skip)
    for name in options:
        if name not in parameters:
            raise unknown_key(f"{key}.{name}", parameters)
    bound = {}
    for name, parameter in parameters.items():
        if name in options:
            annotation = Any if parameter.annotation is parameter.empty else parameter.annotation
            bound[name] = checked(options[name], annotation, (keys or {}).get(name, f"{key}.{name}"))
        elif parameter.default is parameter.empty:
            raise UserError(f"{key}.{name} is missing and has no default; set it")
        else:
            bound[name] = parameter.default
    return bound


@cache
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    """The validator for an annotation. It is wrapped in a tuple, since a plain dataclass cannot be given rules."""
    return TypeAdapter(tuple[annotation], config=_RULES)


def _shown(value: Any) -> str:
    """A value for a message, without the middle of a very long one."""
    text = repr(value)
    return text if len(text) <= 200 else f"{text[:100]}...{text[-20:]}"


def _field_names(annotation: Any) -> list[str]:
    return list(typing.get_type_hints(annotation)) if dataclasses.is_dataclass(annotation) else []


def _key_path(key: str, value: Any, location: tuple[int | str, ...]) -> str:
    """Pydantic's location, less the names of union members that it puts between the keys."""
    for part in location:
        if part in (value if isinstance(value, Mapping) else range(len(value)) if isinstance(value, list) else ()):
            key, value = f"{key}.{part}", value[part]
    return key
