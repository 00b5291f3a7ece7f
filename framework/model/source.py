"""What is known of a model before its weights load."""

import copy
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoConfig, AutoModelForSequenceClassification

from framework.config import registry
from framework.config.model import ModelConfig
from framework.config.section import unknown_key
from framework.errors import UserError, first_line
from framework.model import attention
from framework.model.family import Family
from framework.model.stored import StoredAdapter, check_quantization
from framework.system.model_files import expanded, fetch_file, split_revision

_WEIGHT_SUFFIXES = (".safetensors", ".bin")
_LOADER = 2  # raise it whenever the same files come to load as another model, so that cached log-probs are not used


@dataclass(frozen=True)
class ModelSource:
    """A model as it is stored: where its weights are, its config and its family."""

    key: str  # the config key that named it
    path: str  # of the full weights: a folder, or a hub id that may end in @revision
    stored_adapter: StoredAdapter | None  # on top of them
    config: Any  # transformers', with the user's overrides
    family: Family
    stored_config: Any  # as its files have it
    classifier: bool = False  # whether it is loaded with one score in place of an LM head

    @classmethod
    def describe(
        cls, model: ModelConfig, path: str | None = None, key: str = "model.path", group: str = "model"
    ) -> "ModelSource":
        """Reads the model at `path`, by default `model.path`. An adapter leads to its base model.

        `group` is where the user gives the settings in `model`.
        """
        path = path or model.pinned_path
        try:
            adapter = StoredAdapter.find(path := expanded(path), key)
            name, revision = split_revision(path := adapter.base if adapter else path)
            stored = AutoConfig.from_pretrained(name, revision=revision)
            stored.get_text_config()  # which fails where a model has several
        except UserError:
            raise
        except Exception as error:  # configs validate with several libraries' exceptions
            raise UserError(
                f"{key}={path} cannot be read ({first_line(error)}); give a model's folder or its hub id"
            ) from error
        config = _overridden(stored, model.config_overrides, f"{group}.config_overrides")
        name = model.family or (config.model_type if config.model_type in registry.installed("models") else "default")
        family = registry.load("models", name, f"{group}.family")(config)
        return cls(key, path, adapter, config, family, stored)

    def as_classifier(self) -> "ModelSource":
        """The same model with one score. A language model gets a new layer for that."""
        if self.stores_classifier and self.config.num_labels != 1:
            raise UserError(
                f"{self.key}={self.path} is a classifier of {self.config.num_labels} outputs, and a reward is one; "
                "start from a language model, or from a classifier of one"
            )
        if type(self.config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            raise UserError(
                f"{self.key}: transformers has no classifier for `{self.config.model_type}`, so the reward model could "
                "not be loaded; use another family"
            )
        config = copy.deepcopy(self.config)
        config.num_labels = 1
        return replace(self, config=config, classifier=True)

    @property
    def stores_classifier(self) -> bool:
        return any(name.endswith("ForSequenceClassification") for name in self.config.architectures or ())

    @property
    def model_class(self) -> Any:
        return AutoModelForSequenceClassification if self.classifier else self.family.model_class

    @property
    def adapter(self) -> str | None:
        """The path of the adapter, if there is one."""
        return None if self.stored_adapter is None else self.stored_adapter.path

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config()

    @property
    def layer_configs(self) -> list[Any]:
        """The text config as each layer has it, if they differ; then the config itself gives no head sizes."""
        text = self.text_config
        return list(text.per_layer_config) if getattr(text, "is_heterogeneous", False) else [text]

    @property
    def context(self) -> int | None:
        return getattr(self.text_config, "max_position_embeddings", None)

    @cached_property
    def adapter_vocabulary(self) -> int | None:
        """The rows that the embeddings need under the adapter, if that says."""
        return None if self.stored_adapter is None else self.stored_adapter.vocabulary_rows(self.base_skeleton())

    @cached_property
    def names_as_stored(self) -> tuple[str, ...]:
        """The weights of the stored model, if the overrides have cut layers off it. Those are not to be exported."""
        ours, stored = (getattr(c.get_text_config(), "num_hidden_layers", 0) for c in (self.config, self.stored_config))
        return tuple(replace(self, config=self.stored_config).base_skeleton().state_dict()) if ours < stored else ()

    @cached_property
    def position_limit(self) -> int | None:
        """The context, if the model looks positions up in a table that ends there."""
        if self.context is None or getattr(self.text_config, "rope_parameters", None):
            return None
        model = self.base_skeleton()
        body, tokens = self.family.body(model), model.get_input_embeddings()
        tables = [
            module.weight for module in body.modules() if isinstance(module, nn.Embedding) and module is not tokens
        ]
        # Some tables have two rows in front that no token reaches.
        rows = {len(table) for table in (*tables, *body.buffers()) if table.ndim == 2}
        return self.context if rows & {self.context, self.context + 2} else None

    def base_skeleton(self, vocabulary: int | None = None) -> Any:
        """The model that the config describes, on the meta device."""
        config = copy.deepcopy(self.config)
        if vocabulary is not None:
            config.get_text_config().vocab_size = vocabulary
        try:
            with torch.device("meta"):
                return self.model_class.from_config(config, attn_implementation=attention.register())
        except (KeyError, ValueError) as error:
            raise UserError(
                f"{self.key}: `{self.config.model_type}` is not a causal language model that lets its attention be "
                f"replaced ({first_line(error)}); use a family listed in docs/parallelism.md"
            ) from error
        except Exception as error:  # a family's constructor fails in its own way on a config that does not suit it
            raise UserError(
                f"{self.key}: no model can be built from the config of {self.path} ({first_line(error)}); check its "
                "config.json and model.config_overrides"
            ) from error

    def skeleton(self) -> Any:
        """The model without weights, once its family has accepted it. It has the vocabulary of any adapter."""
        check_quantization(self.key, self.path, self.config)
        skeleton = self.base_skeleton(self.adapter_vocabulary)
        if self.classifier and not isinstance(getattr(skeleton, "score", None), nn.Linear):
            raise UserError(
                f"{self.key}: the classifier of `{self.config.model_type}` has no layer `score`; use another family"
            )
        try:
            self.family.check(skeleton)
        except UserError as refusal:  # a family does not know whether it describes the policy or the reference
            raise UserError(f"{self.key}: {refusal}") from refusal
        return skeleton

    def fingerprint(self) -> str:
        """A digest of the weights' content, the config and the code that runs them."""
        files = [_version(self.path, "config.json"), self.adapter and _version(self.adapter, "adapter_config.json")]
        kind = type(self.family)
        family = kind.__module__, kind.__qualname__, self.family.logit_scale, self.family.logit_softcap
        described = [files, self.config.to_json_string(), family, transformers.__version__, _LOADER]
        return hashlib.sha256(json.dumps(described, default=str).encode()).hexdigest()


def _version(path: str, config_file: str) -> list[str]:
    """What identifies the weights: digests of a folder's, or a hub model's commit, as they may not be here yet."""
    if not Path(path).is_dir():
        return [fetch_file(path, config_file).parent.name]
    digests = []
    for file in sorted(Path(path).iterdir()):
        if file.suffix in _WEIGHT_SUFFIXES or file.name == "adapter_config.json":
            with file.open("rb") as content:
                digests.append(hashlib.file_digest(content, "sha256").hexdigest())
    return digests


def _overridden(config: Any, overrides: Mapping[str, Any], setting: str) -> Any:
    """The config with the overrides of `setting`. In a multimodal config, keys find the text part.

    It is rebuilt, not assigned to, so that the config's own checks run.
    """
    if not overrides:
        return config
    values = config.to_dict()
    text = values.get("text_config") or values
    for key, value in overrides.items():
        if key == "rope_scaling" and isinstance(value, Mapping):  # as model cards still write it
            key, value = "rope_parameters", {"rope_type" if k == "type" else k: v for k, v in value.items()}
        if key not in text and key not in values:
            raise unknown_key(f"{setting}.{key}", [*text, *values])
        target = text if key in text else values
        target[key] = _merged(target[key], value)
    try:
        return type(config).from_dict(values)
    except Exception as error:  # configs validate with several libraries' exceptions
        reason = " ".join(str(error).split())
        raise UserError(f"{setting} gives a config that transformers rejects: {reason}") from error


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        return {**old, **{key: _merged(old.get(key), value) for key, value in new.items()}}
    return new
