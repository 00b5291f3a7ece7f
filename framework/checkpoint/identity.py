"""What makes two runs the same experiment."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from framework.checkpoint.migrate import todays_defaults
from framework.checkpoint.user_code import code_digests, option_defaults
from framework.config import Config, dotted
from framework.config.roles import Role
from framework.data.tokenize.vocabulary import Vocabulary
from framework.job import Job
from framework.model.source import ModelSource
from framework.system.disk import samples
from framework.system.model_files import fetch_file
from framework.system.redaction import may_equal, stored_settings, without_digests

_SHAPING_EXAMPLES = ("model.path", "algo.name", "algo.loss", "generation.max_new_tokens")
# These shape episodes, made-up rows and the saved model too, so equal examples do not make up for a change.
_BEYOND_EXAMPLES = ("max_length", "chat_template", "chat_template_kwargs", "date", "special_tokens", "eos_token")
_CHANGED_DATA = {
    "data.": {"data.path": "its rows or their tokens have changed"},
    "data.chat_template": {"data.chat_template": "its text has changed"},
}
_TO_GO_ON = " (run.allow_edits=true goes on with it anyway)"
_SAMPLES = 64
_UNSET = object()


@dataclass(frozen=True)
class Identity:
    """The settings and contents that a run must share with a checkpoint to resume from it."""

    config: Mapping[str, Mapping[str, Any]]
    # Digests of what a key, or a group of keys, stands for. Where both sides have one, it counts instead of the
    # settings: files may move, but not change.
    contents: Mapping[str, str] = field(default_factory=dict)
    # Digests of the user's own code. An edit may be a repair, so `run.allow_edits` lets a run go on with it.
    code: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of_config(cls, config: Config) -> "Identity":
        return cls(stored_settings(config.to_dict()), code=code_digests(config))

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Identity":
        """The identity in a checkpoint's manifest, whose keys are these fields. The first release had no `code`."""
        return cls(stored["config"], stored["contents"], stored.get("code", {}))

    @classmethod
    def of(cls, job: Job, loaded: bool) -> "Identity":
        """A job's identity. A hub model's weights count only once they are `loaded`, as they may not be here before."""
        digests = digests_of([job.source, *job.frozen_sources()], loaded)
        contents = {key: digest for key, digest in digests.items() if digest}
        contents |= {"data.": job.splits.train.fingerprint, "data.chat_template": template_digest(job.vocabulary)}
        return replace(cls.of_config(job.config), contents=contents)

    def changes_from(self, old: "Identity") -> dict[str, str]:
        """Each key of the experiment that differs, and each piece of code that was edited, and how."""
        allow_edits, changes = self.config["run"].get("allow_edits"), {}
        for key, (before, now) in self._settings_beside(old).items():
            if not may_equal(before, now):
                only_hidden = may_equal(without_digests(before), without_digests(now))
                if not (only_hidden and allow_edits):
                    changes[key] = f"was {_shown(before)}, is {_shown(now)}" + _TO_GO_ON * only_hidden
        for prefix in sorted(self.contents.keys() & old.contents.keys(), reverse=True):  # the examples last
            if self.contents[prefix] == old.contents[prefix]:
                changes = {key: how for key, how in changes.items() if not _is_covered(key, prefix)}
            elif any(key.startswith(prefix) for key in changes):
                continue
            elif not prefix.startswith("data."):
                changes[prefix] = "its weights have changed"
            elif not any(key.startswith(_SHAPING_EXAMPLES) for key in changes):
                changes |= _CHANGED_DATA[prefix]
        return changes | dict.fromkeys(() if allow_edits else self.edited_since(old), f"has been edited{_TO_GO_ON}")

    def edited_since(self, old: "Identity") -> list[str]:
        """The user's files and objects whose code has changed."""
        return [name for name, digest in self.code.items() if old.code.get(name, digest) != digest]

    def _settings_beside(self, old: "Identity") -> dict[str, tuple[Any, Any]]:
        """Each key of the experiment, with its old value and ours. A side that lacks it has its default."""
        ours = dotted(self.config)
        theirs = {key: value for key, value in Config.defaults_for(ours).items() if key in ours} | dotted(old.config)
        # A default that has changed since is no change of the user's.
        theirs |= {key: value for key, value in todays_defaults(old.config).items() if ours.get(key) == value}
        pairs = {}
        for key in filter(lambda key: Config.role(key) is Role.EXPERIMENT, ours | theirs):
            group = key.partition(".")[0]
            if key in ours and key in theirs:
                pairs[key] = theirs[key], ours[key]
            elif all(ours.get(f"{group}.{name}") == theirs.get(f"{group}.{name}") for name in ("name", "loss")):
                default = option_defaults(group, self.config.get(group, {})).get(key, _UNSET)
                pairs[key] = theirs.get(key, default), ours.get(key, default)
        return pairs


def template_digest(vocabulary: Vocabulary) -> str:
    """A digest of the chat template's text, wherever that came from."""
    return hashlib.sha256(json.dumps(vocabulary.tokenizer.chat_template, sort_keys=True).encode()).hexdigest()


def _is_covered(key: str, prefix: str) -> bool:
    """Whether the digest of this entry of `contents` stands for the setting."""
    if prefix == "data.":
        return key.startswith(prefix) and key.removeprefix(prefix) not in _BEYOND_EXAMPLES
    return key == prefix


def digests_of(sources: Iterable[ModelSource], loaded: bool) -> dict[str, str | None]:
    """A digest for each setting that names models, or None where it cannot be had. Several teachers share one."""
    found: dict[str, list[str | None]] = {}
    for source in sorted(sources, key=lambda source: source.key):
        group, key, *name = source.key.split(".", 2)
        digest = weights_digest(source) if loaded or is_local(source) else None
        found.setdefault(f"{group}.{key}", []).append(digest and ":".join([*name, digest]))
    return {key: " ".join(filter(None, own)) if all(own) else None for key, own in found.items()}


def weights_digest(source: ModelSource) -> str | None:
    """A digest of a model's weights, as checkpoints store it; None if it has no files of weights.

    It covers samples spread through the files, since reading all of a large model would delay every start.
    """
    folders = [fetch_file(source.path, "config.json").parent]
    if source.adapter is not None:
        folders.append(fetch_file(source.adapter, "adapter_config.json").parent)
    files = [file for at in folders for file in sorted(at.glob("*.safetensors")) or sorted(at.glob("*.bin"))]
    digest = hashlib.sha256()
    for file in files:
        digest.update(b"".join(samples(file, _SAMPLES)))
    return digest.hexdigest() if files else None


def is_local(source: ModelSource) -> bool:
    """Whether a model's weights are in folders, and not on the hub."""
    return all(Path(path).is_dir() for path in (source.path, source.adapter) if path is not None)


def _shown(value: Any) -> str:
    if value is _UNSET:
        return "not set"
    text = value if isinstance(value, str) and value.isprintable() else json.dumps(value)
    return text if len(text) <= 100 else f"{text[:40]}...{text[-57:]}"
