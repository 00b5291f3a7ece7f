"""Gives a branch the settings of the run that `run.resume_from` names, as overrides beneath the user's own."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from framework.checkpoint.migrate import settings_of
from framework.cli.user_file import TEXTS
from framework.config import Config, dotted
from framework.config.command import overrides_for
from framework.config.naming import option_file
from framework.config.registry import reward_names
from framework.report.run_folder import RunFolder

Recipes = Callable[[str], Mapping[str, Any]]  # the contents of an option of `experiment`, by its name

# These say what one command does, and where.
_NOT_TAKEN = re.compile(r"(task|launcher)\..*|run\.(dir|resume_from|allow_edits|sweep|notes|profile)")
# A setting, and those that lose their meaning when it changes.
_DEPENDENTS = {
    "data.path": ("data.subset", "data.split", "data.revision", "data.encoding"),
    "model.path": ("model.revision",),
    "reward.functions": ("reward.weights",),
    "algo.loss": ("algo.params",),
}
_NAMED_PARAMS = {"reward": "functions", "callbacks": "names"}


def given_settings(overrides: Sequence[str], recipes: Recipes) -> dict[str, Any]:
    """The options and keys that a command sets, itself or through its file, with their values."""
    given, parser = {}, OverridesParser.create()
    for text in overrides:
        with suppress(HydraException):  # a flag, or a mistake that Hydra is about to report
            override = parser.parse_overrides([text])[0]
            given[override.key_or_group] = override if override.is_sweep_override() else override.value()
    given = {key: getattr(value, "text", value) for key, value in given.items()}
    recipe = given.get("experiment")
    return (dict(_in_recipe(recipe, recipes)) if isinstance(recipe, str) else {}) | given


def inherited(given: Mapping[str, Any]) -> list[str]:
    """The overrides that repeat the first run's settings, less those that the `given` ones replace."""
    if (settings := _stored(given["run.resume_from"]) or _stored(given.get("run.dir"))) is None:
        return []
    settings["run"]["demo"] = settings["data"]["path"] is None
    for group, key in _NAMED_PARAMS.items():
        if isinstance(named := given.get(f"{group}.{key}"), list) and group in settings:
            names = reward_names(list(map(str, named)))
            settings[group]["params"] = {name: own for name, own in settings[group]["params"].items() if name in names}
    config = Config.from_dict(settings)
    stored = dotted(config.to_dict()) | {"zero.name": f"stage{config.zero.stage}"}
    changed = {key for key, value in given.items() if value != stored.get(key if "." in key else f"{key}.name")}
    dropped = {*given, *(key for cause in changed for key in _DEPENDENTS.get(cause, ()))}
    dropped |= {"train.steps"} if "train.epochs" in given else set()  # or it would win
    dropped |= {f"{group}.name" for group in changed}

    def is_taken(key: str) -> bool:
        group = key.partition(".")[0]
        if key in dropped or _NOT_TAKEN.fullmatch(key):
            return False
        if group in changed:  # another option takes over the keys that it has too
            return group not in ("sp", "zero") and key in option_file(group, str(given[group]))
        return not (Config.is_plugin_option(key) and changed & {f"{group}.name", f"{group}.function"})

    words = (word for word in overrides_for(config, is_taken) if word.partition("=")[0] not in given)
    # A stored ${ is text. In TEXTS it is escaped later, as a user's is.
    return [word if word.partition("=")[0] in TEXTS else re.sub(r"(\\*)\$\{", r"\1\1\\${", word) for word in words]


def _in_recipe(name: str, recipes: Recipes) -> Iterator[tuple[str, Any]]:
    values = dict(recipes(name))
    for entry in values.pop("defaults", ()):
        if not isinstance(entry, str):
            yield from ((re.sub(r"^override +|/", "", group), option) for group, option in entry.items())
        elif entry != "_self_":
            yield from _in_recipe(entry, recipes)
    yield from dotted({group: section for group, section in values.items() if isinstance(section, dict)}).items()


def _stored(given: Any) -> dict[str, dict[str, Any]] | None:
    """The settings of a checkpoint, or of a run's newest. For one that has since been deleted, its run's serve."""
    if not isinstance(given, str):
        return None
    path = Path(os.path.expanduser(given))  # noqa: PTH111 (pathlib raises for an unknown user)
    with suppress(OSError, ValueError):
        folders = RunFolder(path).checkpoints, path, *[path.parent] * (path.parent.name == "checkpoints")
        for checkpoint in (path, *(at for folder in folders for at in sorted(folder.glob("step-*"), reverse=True))):
            with suppress(OSError, ValueError, KeyError, TypeError):
                return settings_of(json.loads((checkpoint / "checkpoint.json").read_bytes()))
    return None
