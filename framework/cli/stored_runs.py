"""What a command takes from the runs on disk: the folder in which it has begun, and a branch's settings.

A default folder's name holds a hash of the settings, which changes whenever a release adds a key. So a run is found
by comparing the settings that it has stored. A branch gets those of `run.resume_from`, as overrides beneath its own.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from framework.checkpoint.folders import MANIFEST, first_record, saved_in
from framework.checkpoint.migrate import FORMER_DEFAULTS, completed
from framework.config import Config, dotted, naming_settings
from framework.config.options import option_file, overrides_for
from framework.config.registry import reward_names
from framework.errors import UserError
from framework.report.run_folder import RunFolder
from framework.report.samples_file import SamplesFile
from framework.system.model_files import expanded
from framework.system.redaction import lost_keys, may_equal, stored_settings, texts_in

Settings = Mapping[str, Mapping[str, Any]]

# These say what one command does, and where.
_NOT_TAKEN = re.compile(r"(task|launcher)\..*|run\.(dir|resume_from|inherit|allow_edits|sweep|notes|profile)")
# A setting, and those that lose their meaning when it changes.
_DEPENDENTS = {
    "data.path": ("data.subset", "data.split", "data.revision", "data.encoding"),
    "model.path": ("model.revision",),
    "reward.functions": ("reward.weights",),
    "algo.loss": ("algo.params",),
}
_NAMED_PARAMS = {"reward": "functions", "callbacks": "names"}


class RunFinder:
    """Finds the folders of configs that have no `run.dir`. It reads each stored run once, however many jobs ask."""

    def __init__(self) -> None:
        self._settings = cache(_settings_in)

    def folder(self, config: Config, parent: Path = Path("runs")) -> Path:
        """The folder in `parent` in which these settings have begun; or else the one that is named for them.

        Starting a run in the answer does not change the answer, so all ranks and a requeued job agree.
        """
        own = parent / config.folder_name
        if self._settings(own):
            return own
        ours = naming_settings(dotted(stored_settings(config.to_dict())))
        # A sweep adds a job's number to the name if another job has the same naming settings.
        pattern = re.compile(rf"({re.escape(own.name.rpartition('-')[0])}-[0-9a-f]{{10}})(-\d+)?")
        names = filter(None, (pattern.fullmatch(path.name) for path in sorted(parent.glob("*-*"))))
        runs = {found[1]: run for found in names if _matches(run := self._settings(parent / found[0]), ours)}
        if len(runs) > 1 and any(map(lost_keys, runs.values())):
            raise UserError(
                f"the runs {' and '.join(runs)} in {parent} differ from this command only in what was redacted; name "
                "one of them, or a new folder, as run.dir"
            )
        # Of several, the one that is spelt most alike: 0 is not 0.0, nor a former default today's.
        spelling = {(key, repr(value)) for key, value in ours.items()}
        alike = {name: sum((key, repr(own)) in spelling for key, own in dotted(runs[name]).items()) for name in runs}
        return parent / max(alike, key=alike.__getitem__, default=own.name)

    def placed(self, config: Config, chosen: Path | None = None) -> Config:
        """The config in the folder that it is to run in. `chosen` is the one that Hydra's settings name."""
        if config.run.dir is not None:
            return config
        folder = unless_begun(self.folder(config), chosen)
        return config if folder == config.run_dir else replace(config, run=replace(config.run, dir=str(folder)))


def unless_begun(default: Path, chosen: Path | None) -> Path:
    """`chosen`, unless there is none or a run has begun in the default folder."""
    present = RunFolder(default)
    return default if chosen is None or present.begun or present.finished else chosen


def _settings_in(path: Path) -> Settings:
    """The settings of the run, the evaluation or the samples that a folder holds; empty if it holds none."""
    with suppress(UserError, OSError):  # at a samples.jsonl of the user's own, or another user's private folder
        if progress := path.name.startswith("generate-") and SamplesFile(path).progress():
            return dict(progress.identity["config"])
        return identity["config"] if (identity := RunFolder(path).identity()) else RunFolder(path).config() or {}
    return {}


def _matches(stored: Settings, ours: Mapping[str, Any]) -> bool:
    """Whether a command with the naming settings `ours` has stored these."""
    if not stored or not (theirs := naming_settings(dotted(stored))).keys() <= ours.keys():
        return False
    differing = {key for key, value in theirs.items() if not may_equal(value, ours[key])}
    if differing - FORMER_DEFAULTS.keys():  # as most runs do, which spares completing them
        return False
    today = completed(stored)
    return all(key in today and today[key] == ours[key] for key in differing | (ours.keys() - theirs.keys()))


def inherited(given: Mapping[str, Any]) -> list[str]:
    """The overrides that repeat the first run's settings, less those that the `given` options and keys replace."""
    if (settings := _stored(given["run.resume_from"]) or _stored(given.get("run.dir"))) is None:
        return []
    settings["run"]["demo"] = settings["data"]["path"] is None
    for group, key in _NAMED_PARAMS.items():
        if isinstance(named := given.get(f"{group}.{key}"), list) and group in settings:
            # The rewards of a source or an evaluation set take their options from the run's too.
            own_rewards = [text for text, keys in texts_in(settings) if (group, keys[-1]) == ("reward", "rewards")]
            names = {*reward_names(list(map(str, named))), *reward_names(own_rewards)}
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

    return [word for word in overrides_for(config, is_taken) if word.partition("=")[0] not in given]


def _stored(given: Any) -> dict[str, dict[str, Any]] | None:
    """The settings of a checkpoint, or of a run's newest. For one that has since been deleted, its run's serve."""
    if not isinstance(given, str):
        return None
    with suppress(OSError, ValueError):  # text that is no path is reported once it has been composed
        path = Path(expanded(given))
        parents = RunFolder(path).checkpoints, path, *[path.parent] * (path.parent.name == "checkpoints")
        checkpoints = path, *(checkpoint for parent in parents for checkpoint in saved_in(parent))
        if manifest := first_record(checkpoint / MANIFEST for checkpoint in checkpoints):
            today = completed(stored := manifest["config"])
            return {group: {name: today[f"{group}.{name}"] for name in section} for group, section in stored.items()}
    return None
