"""The command line that gives a config's experiment and layout, however that config was put together."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from framework.config import Config, dotted
from framework.config.naming import file_defaults
from framework.config.roles import Role

_OPTIONLESS = {"generation": "custom"}  # the option beneath a plugin that has none, where that is not the default


def overrides_for(config: Config) -> list[str]:
    """The options and keys that differ from the defaults. Those that only say how the run is operated are left out."""
    settings, unset = dotted(config.to_dict()), dotted(Config().to_dict())
    in_files = file_defaults(settings)
    choices = dict(_choices(settings, unset, in_files))
    words = [f"{group}={option}" for group, option in choices.items()]
    for key, value in settings.items():
        if key == "algo.name" or Config.role(key) is Role.OPERATION:
            continue
        defaults = in_files if key in in_files else unset
        if key not in defaults or value != defaults[key]:
            words.append(f"{'' if key in in_files or key.endswith('.name') else '++'}{key}={_spelt(value)}")
    return words


def _choices(settings: Mapping[str, Any], unset: Mapping[str, Any], in_files: Mapping[str, Any]) -> Iterator[Any]:
    """Each group that is not at its default option, with the one that it has."""
    yield "algo", settings["algo.name"]
    for key, name in settings.items():
        group, _, field = key.partition(".")
        if field != "name" or group == "algo" or name == unset[key] or Config.role(key) is Role.OPERATION:
            continue
        if in_files.get(key) == name:
            yield group, name
        elif group in _OPTIONLESS:
            yield group, _OPTIONLESS[group]
    if settings["zero.stage"] != unset["zero.stage"]:
        yield "zero", f"stage{settings['zero.stage']}"


def _spelt(value: Any) -> str:
    """A plain value in Hydra's grammar."""
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_spelt(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_spelt, value)) + "]"
    if not isinstance(value, str):
        return "null" if value is None else str(value).lower()
    if re.fullmatch(r"[A-Za-z/][\w./-]*", value, re.ASCII) and value.lower() not in (
        "null",
        "true",
        "false",
        "inf",
        "nan",
    ):
        return value
    return '"' + re.sub(r'(\\*)("|\Z)', lambda found: 2 * found[1] + '\\"' * bool(found[2]), value) + '"'
