"""What must be known of earlier releases to take up the runs that they stored. It does not import torch."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from framework.config import Config, dotted
from framework.config.data import DataConfig
from framework.config.naming import file_defaults
from framework.data.tokenize.vocabulary import ADDED, Vocabulary, note_added, special_tokens
from framework.errors import UserError
from framework.report.run_folder import RunFolder
from framework.system.model_files import expanded, find_file
from framework.system.redaction import marked

if TYPE_CHECKING:
    from framework.data.dataset import DataNeeds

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


def reading_of(
    digest: str | None, data: DataConfig, vocabulary: Vocabulary, needs: "DataNeeds"
) -> tuple[DataConfig, Vocabulary]:
    """The settings and vocabulary that give a stored run's training set its `digest`; if none do, those that are given.

    Before format 3, the shape alone decided on the chat template, and a message could spell any token. What is now
    refused was then left out, so each of the steps that the refusals name is tried until the rows are accepted.
    """
    from framework.data.dataset import prepare_data  # too slow an import for composing a command

    if digest is None:
        return data, vocabulary
    with suppress(UserError):
        if prepare_data(data, vocabulary, needs, quiet=True).train.fingerprint == digest:
            return data, vocabulary
    former = replace(data, chat="by_shape") if data.chat == "auto" else data
    whole = replace(vocabulary, kept=tuple(special_tokens(vocabulary.tokenizer)))
    for own in (
        former,
        replace(former, split=data.split or "train"),
        replace(former, chat_template_kwargs={"enable_thinking": False} | data.chat_template_kwargs),
        *(replace(former, columns=data.columns | {"_": name}) for name in ("tools", "system", "context")),
    ):
        with suppress(UserError):
            same = prepare_data(own, whole, needs, quiet=True).train.fingerprint == digest
            return (own, whole) if same else (data, vocabulary)
    return data, vocabulary


def note_tokens_added_by_runs(vocabulary: Vocabulary, model_path: str) -> None:
    """Lists in the tokenizer what the first release's runs added to a model, which only their config.yaml says."""

    def special_in(model: str) -> set[str]:
        tokens = json.loads(Path(find_file(model, "tokenizer.json") or "").read_bytes())["added_tokens"]
        return {token["content"] for token in tokens if token["special"]}

    model = Path(expanded(model_path))
    with suppress(OSError, ValueError, LookupError, TypeError, yaml.YAMLError):  # at a model that no run of ours made
        for _ in range(16):  # runs in a chain, each of which trained the last one's model
            model = model.resolve(strict=True)
            exported = model.parent.name == "exports"
            listed = ADDED in json.loads((model / "tokenizer_config.json").read_bytes())
            if listed or not (exported or model.name in ("final", "best")):
                return
            settings = yaml.safe_load((model.parents[exported] / "config.yaml").read_text("utf-8"))
            note_added(vocabulary.tokenizer, map(str, settings["data"]["special_tokens"]))
            base = expanded(settings["model"]["path"])
            if settings["data"]["chat_template"]:
                note_added(vocabulary.tokenizer, special_in(str(model)) - special_in(base))
            model = Path(base)
