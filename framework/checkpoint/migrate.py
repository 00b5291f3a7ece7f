"""Brings what an earlier release stored up to date as it is read, so that all other code knows one format.

| Stored | Is read through |
|---|---|
| config.yaml | `upgraded_settings`; `completed` adds the keys and defaults that have come since |
| A manifest, .identity.json, the progress of samples | `upgraded_record` |
| position.json | `upgraded_state` |
| A digest of the training set | `reading_of` |
| A vocabulary that was not stored | `unstored_vocabulary`, `note_tokens_added_by_runs` |

The first release, db095f4, wrote format 1, and f8ab4ad formats 1 and 2. Nothing here imports torch.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from framework.config import Config, dotted
from framework.config.data import DataConfig, SourceConfig
from framework.config.options import file_defaults
from framework.data.tokenize.vocabulary import ADDED, Vocabulary, load_vocabulary, note_added, special_tokens
from framework.errors import UserError
from framework.system.model_files import expanded, find_file
from framework.system.redaction import HIDDEN, LOST, is_text, lost_keys, map_texts, may_equal

if TYPE_CHECKING:
    from framework.data.dataset import DataNeeds

Settings = Mapping[str, Mapping[str, Any]]

# Defaults that have changed with format 3, with the values that they had.
FORMER_DEFAULTS = {
    "reward.fallback": 0.0,
    "eval.pass_reward": 1.0,
    "sampler.solved_reward": 1.0,
    "generation.name": "local",
    "generation.gpu_memory_utilization": 0.4,
}
_FORMER_FIELDS = ("ref_logp", "old_logp", "sampler_logp", "token_advantages")


def upgraded_settings(stored: Settings) -> dict[str, dict[str, Any]]:
    """A run's settings as they would be stored today. Keys that have come since stay absent, but for `run.inherit`."""
    first_release, earlier = "env" not in stored, _is_earlier(stored)

    def marked(text: str, keys: tuple[str, ...]) -> str:
        """Redaction left a mark that a user's text may hold too. The first release also redacted prompts."""
        return text.replace(HIDDEN, LOST) if HIDDEN in text and (first_release or not is_text(keys)) else text

    def whole(source: Any) -> Any:
        return vars(SourceConfig(path="")) | source if isinstance(source, dict) else source

    settings: dict[str, dict[str, Any]] = map_texts(stored, marked if earlier else lambda text, keys: text)
    data = settings["data"]
    if isinstance(data.get("path"), list):
        data["path"] = list(map(whole, data["path"]))
    if isinstance(data.get("eval_path"), dict):
        data["eval_path"] = {name: whole(source) for name, source in data["eval_path"].items()}
    if earlier and settings["run"].get("resume_from") is not None:
        settings["run"]["inherit"] = False  # a branch took no settings from its run
    return settings


def completed(stored: Settings) -> dict[str, Any]:
    """Upgraded settings under dotted keys, as their command would give them today.

    A key that has come since has its default, and a former default becomes today's. The command may have spelt that
    former value out, so whoever compares settings accepts the stored value too.
    """
    own, fields = dotted(stored), dotted(Config().to_dict())
    values = fields | file_defaults(fields | own) | own
    for key, former in FORMER_DEFAULTS.items() if _is_earlier(stored) else ():
        if own.get(key) == former:
            # One may be another's value. An option's own file does not know which option is the default.
            values[key] = fields[key] if key.endswith(".name") else file_defaults(values).get(key, former)
    return values


def upgraded_record(stored: Mapping[str, Any]) -> dict[str, Any]:
    """An identity, or a manifest, which holds one. The first release stored no code, and no vocabulary."""
    optional = {"vocabulary": None, "classifier": False} if "format" in stored else {}
    return {"contents": {}, "code": {}, **optional, **stored, "config": upgraded_settings(stored["config"])}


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


def unstored_vocabulary(manifest: Path, model_path: str, stored: DataConfig, given: DataConfig) -> Vocabulary:
    """The vocabulary of a checkpoint that holds none, from its settings. What those have lost must be `given`."""
    for name in ("chat_template", "special_tokens", "eos_token"):
        old, new = getattr(stored, name), getattr(given, name)
        if lost_keys({"data": {name: old}}):
            if not may_equal(old, new) or lost_keys({"data": {name: new}}):
                raise UserError(
                    f"{manifest.parent} holds data.{name} only with a part redacted; give it as the run had it"
                )
            stored = replace(stored, **{name: new})
    if stored.chat_template is not None and not re.search(r"\{[{%]", stored.chat_template):  # a file, by name alone
        file = Path(stored.chat_template).expanduser()
        if given.chat_template not in (None, stored.chat_template):
            stored = replace(stored, chat_template=given.chat_template)
        elif file.is_file() and file.stat().st_mtime > manifest.stat().st_mtime:
            raise UserError(
                f"{file} has been written since {manifest.parent} was saved; put the template that was trained with "
                "into another file, and give that as data.chat_template"
            )
    return load_vocabulary(model_path, stored)


def _is_earlier(settings: Settings) -> bool:
    """Whether these settings were stored before format 3."""
    return "demo" not in settings["run"]
