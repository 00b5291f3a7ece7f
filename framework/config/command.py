"""The command line that gives a config's experiment and layout, however that config was put together."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from framework.config import Config, dotted
from framework.config.naming import file_defaults
from framework.config.section import Role

_OPTIONLESS = {"generation": "custom"}  # the option beneath a plugin that has none, where that is not the default


def _names_the_run(key: str) -> bool:
    return Config.role(key) is not Role.OPERATION


def overrides_for(config: Config, wanted: Callable[[str], bool] = _names_the_run) -> list[str]:
    """The options and `wanted` keys that differ from the defaults: all but those that only operate the run."""
    settings, unset = dotted(config.to_dict()), dotted(Config().to_dict())
    in_files = file_defaults(settings)
    choices = dict(_choices(settings, unset, in_files))
    words = [f"{group}={option}" for group, option in choices.items() if wanted(f"{group}.name")]
    for key, value in settings.items():
        defaults = in_files if key in in_files else unset
        if key != "algo.name" and wanted(key) and (key not in defaults or value != defaults[key]):
            words.append(f"{'' if key in in_files or key.endswith('.name') else '++'}{key}={_spelt(value)}")
    return words


def _choices(settings: Mapping[str, Any], unset: Mapping[str, Any], in_files: Mapping[str, Any]) -> Iterator[Any]:
    """Each group that is not at its default option, with the one that it has."""
    yield "algo", settings["algo.name"]
    for key, name in settings.items():
        group, _, field = key.partition(".")
        if field != "name" or group == "algo" or name == unset[key]:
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
