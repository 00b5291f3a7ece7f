"""What a server is running, and whether the policy's weights fit it."""

import json
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from transformers import AutoConfig

from framework.errors import UserError
from framework.model.merging import TRAINED, lora_layers
from framework.model.runner import ModelRunner
from framework.system.model_files import fetch_file, split_revision
from framework_plugins.generation.vllm.client import Server
from framework_plugins.generation.vllm.needs import RunNeeds
from framework_plugins.generation.vllm.sampling import is_exact

# vLLM's label for the weights that a server started with.
AS_LOADED = "default"
# Ours, while an update is under way.
INCOMPLETE = "incomplete"
# Keys of a config that have no say in the log-probs.
_HARMLESS = re.compile(
    r"^_|_token_id$|drop|jitter|_loss_|^output_|^transformers|^unsloth"
    r"|^(architectures|dtype|initializer_range|quantization_config|use_cache|vocab_size)$"
)


@dataclass(frozen=True)
class ServerInfo:
    """What a server says of itself."""

    name: str  # what requests call the model
    root: str  # what it was started from
    revision: str | None  # of that, if it is a hub model
    version: str  # the label of its weights
    exact: bool  # it computes in float32
    logprobs_mode: str
    prefix_cache: bool
    workers: int
    transfer: str | None  # the back end of its weight-transfer protocol
    lora_rank: int | None  # the largest that it takes; None if it takes no adapters

    @classmethod
    def inspect(cls, server: Server, policy: ModelRunner, longest: int, needs: RunNeeds) -> "ServerInfo":
        """Asks a server, and raises UserError if rollouts from it would be wrong."""
        try:
            card = next(card for card in server.get("/v1/models")["data"] if not card.get("parent"))
            settings = server.get("/server_info", config_format="json")["vllm_config"]
            model = settings["model_config"]
            info = cls(
                name=card["id"],
                root=card["root"],
                revision=model.get("revision"),
                version=server.get("/weight_info")["weight_version"],
                exact=is_exact(model["dtype"], model["quantization"]),
                logprobs_mode=model["logprobs_mode"],
                prefix_cache=settings.get("cache_config", {}).get("enable_prefix_caching", True),
                workers=server.get("/get_world_size")["world_size"],
                transfer=(settings["weight_transfer_config"] or {}).get("backend"),
                lora_rank=(settings["lora_config"] or {}).get("max_lora_rank"),
            )
            overrides = dict(model["hf_overrides"] or {})
            context = card["max_model_len"]
        except (AttributeError, KeyError, StopIteration, TypeError, ValueError) as error:
            raise UserError(
                f"{server} does not describe itself as vLLM 0.32 does ({error!r}); check generation.url and its version"
            ) from error

        _check_model(server, info, overrides, policy)
        if info.logprobs_mode not in needs.logprobs_modes:
            raise UserError(
                f"{server} gives {info.logprobs_mode}, and with this run's temperature, top_p, top_k and min_p those "
                "are not the log-probs that training needs; start it with "
                f"`--logprobs-mode {needs.logprobs_modes[0]}`"
            )
        if context < longest:
            raise UserError(
                f"{server} takes {context} tokens, and the longest prompt and its sample have {longest}; start it "
                f"with `--max-model-len {longest}`, or lower data.max_length"
            )
        return info

    def adapter_obstacle(self, policy: ModelRunner) -> str | None:
        """Why the adapter alone would not give this server the policy; None if it would."""
        if policy.adapter is None:
            return "the run trains no adapter"
        config, model = policy.adapter.wrapper.peft_config[TRAINED], policy.scorer.model
        layers = lora_layers(model)
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        if config.modules_to_save or config.bias != "none":
            return "vLLM's adapters cannot hold whole modules, such as the embeddings of added tokens"
        stored = policy.source.stored_adapter
        if policy.adapter.carried or config.trainable_token_indices or (stored and stored.rewrites_base):
            return "the adapter also changes weights of the base model"
        if config.lora_bias:
            return "vLLM's adapters have no biases"
        if config.rank_pattern or config.alpha_pattern or any(layer.lora_variant for layer in layers):
            return "vLLM takes only plain LoRA, with one rank and one alpha"
        if any(layer in ends or hasattr(layer, "parameter_name") for layer in layers):
            return "the adapter is on embeddings, the LM head or experts"
        if getattr(model, "is_loaded_in_4bit", False):
            return "the adapter is trained on 4-bit weights, which the server does not have"
        if self.lora_rank is None or self.lora_rank < config.r:
            return f"the server needs `--enable-lora` and a `--max-lora-rank` of {config.r} or more"
        name, revision = split_revision(policy.source.path)
        if revision and self.root == name:
            commit = fetch_file(policy.source.path, "config.json").parent.name
            if (self.revision or "main") not in (revision, commit):
                return f"the server needs `--revision {revision}`"
        if self.version != AS_LOADED:
            return "an earlier run has replaced the server's weights"
        return None


def _check_model(server: Server, info: ServerInfo, overrides: Mapping[str, Any], policy: ModelRunner) -> None:
    """Raises UserError if the server's model has another config than the policy.

    A server does not tell its config. If its model cannot be read from here, only the first rollout shows a mismatch.
    """
    source, root = policy.source, info.root
    ours, stored = _values(source.config), _values(source.stored_config)
    try:
        known = _values(AutoConfig.from_pretrained(root, revision=info.revision, trust_remote_code=False))
    except (OSError, ValueError):
        known = None
    theirs = {**(known or stored), **overrides, **overrides.get("text_config", {})}
    compared = [key for key in ("model_type", *ours) if key in theirs and not _HARMLESS.search(key)]
    for key in (key for key in compared if ours[key] != theirs[key]):
        if ours[key] != stored.get(key):
            changed = {key: ours[key] for key in compared if ours[key] != stored.get(key)}
            flag = json.dumps(changed if source.config is source.text_config else {"text_config": changed})
            raise UserError(
                f"{server} lacks model.config_overrides; start it with `--hf-overrides {shlex.quote(flag)}`"
            )
        raise UserError(
            f"{server} serves {root}, whose {key} is {theirs[key]}, and not model.path={source.path}, whose {key} is "
            f"{ours[key]}; serve that model, or correct generation.url"
        )
    rows = policy.scorer.model.config.get_text_config().vocab_size
    if known is not None and theirs["vocab_size"] != rows:
        raise UserError(
            f"{server} has a vocabulary of {theirs['vocab_size']} tokens, and the policy, with any that were added, "
            f"one of {rows}; serve a copy of the model that has them, such as a run's final/, or use generation=vllm"
        )


def _values(config: Any) -> dict[str, Any]:
    return dict(json.loads(config.get_text_config().to_json_string(use_diff=False)))
