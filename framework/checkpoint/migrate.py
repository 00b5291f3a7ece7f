"""What must be known of earlier releases to take up the runs that they stored. It does not import torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from framework.config import Config, dotted
from framework.config.naming import file_defaults
from framework.report.run_folder import RunFolder
from framework.system.redaction import marked

Settings = Mapping[str, Mapping[str, Any]]

# Defaults that have changed since the last release of format 2, with the values that they had.
_FORMER_DEFAULTS = {"reward.fallback": 0.0, "eval.pass_reward": 1.0, "sampler.solved_reward": 1.0}
_FORMER_FIELDS = ("ref_logp", "old_logp", "sampler_logp", "token_advantages")


def is_earlier(settings: Settings) -> bool:
    """Whether an earlier release stored these settings. Its branches took none from the run that they came from."""
    return "demo" not in settings["run"]


def todays_defaults(settings: Settings) -> dict[str, Any]:
    """Today's default for each key that an earlier release stored with the default that it had then."""
    return _replacements(settings) if is_earlier(settings) else {}


def settings_of(manifest: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """A checkpoint's settings as its command would give them today, with what was redacted made plain."""
    settings = marked(manifest["config"], texts_too="vocabulary" not in manifest)
    return _updated(settings, todays_defaults(settings))


def earlier_folder(config: Config) -> Path | None:
    """The default folder of a run that this command began, if it spells out a value that was the default then."""
    settings = config.to_dict()
    if config.run.dir is not None or not (spelt := _replacements(settings)):
        return None
    folder = RunFolder(Config.from_dict(_updated(settings, spelt)).run_dir)  # a default is left out of the name
    stored = dotted(folder.config() or {})
    return folder.path if all(stored.get(key) == _FORMER_DEFAULTS[key] for key in spelt) else None


def upgraded_state(values: dict[str, Any], stored_format: int) -> dict[str, Any]:
    """The contents of a position.json, in today's format.

    Before format 3, a loader's rounds were records of their own, and four streams were fields of a continuation.
    """

    def upgraded(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(upgraded, value))
        if not isinstance(value, dict):
            return value
        ((kind, content),) = value.items()
        if not isinstance(content, dict):
            return {kind: upgraded(content)}
        fields = {name: upgraded(inner) for name, inner in content.items()}
        if kind == "Continuation":
            streams = {name: fields.pop(name, None) for name in _FORMER_FIELDS}
            fields["streams"] = {"mapping": {name: array for name, array in streams.items() if array}}
        elif kind == "Step":
            fields["examples"] = fields.pop("batch")["Batch"]["examples"]
        elif kind == "Cycle":
            fields["batches"] = fields.pop("steps")
        return {"mapping" if kind in ("Step", "Cycle") else kind: fields}

    if stored_format >= 3:
        return values
    return {"round" if key == "cycle" else key: upgraded(value) for key, value in values.items()}


def _replacements(settings: Settings) -> dict[str, Any]:
    """Today's default for each key that has another, former one."""
    values, found = dotted(settings), dict[str, Any]()
    for key in (key for key, former in _FORMER_DEFAULTS.items() if values.get(key) == former):
        if (default := file_defaults(values | found).get(key, values[key])) != values[key]:
            found[key] = default
    return found


def _updated(settings: Settings, values: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    return {
        group: {name: values.get(f"{group}.{name}", own) for name, own in section.items()}
        for group, section in settings.items()
    }
