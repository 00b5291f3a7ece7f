"""What a server is running, and whether the policy's weights fit it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig

from framework.errors import UserError
from framework.model.adapter import TRAINED, lora_layers
from framework.model.policy import Policy
from framework_plugins.generation.vllm_client import Server
from framework_plugins.generation.vllm_sampling import LOGPROBS_MODE

# vLLM's label for the weights that a server started with.
AS_LOADED = "default"
_SHAPE = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads"),
)


@dataclass(frozen=True)
class Served:
    name: str  # what requests call the model
    root: str  # what it was started from
    version: str
    dtype: torch.dtype
    workers: int
    transfer: str | None  # the back end of its weight-transfer protocol
    lora_rank: int | None  # the largest that it takes; None if it takes no adapters

    @classmethod
    def inspect(cls, server: Server, policy: Policy, longest: int) -> "Served":
        """Raises UserError if rollouts from this server would be wrong."""
        try:
            card = next(card for card in server.get("/v1/models")["data"] if not card.get("parent"))
            settings = server.get("/server_info", config_format="json")["vllm_config"]
            model = settings["model_config"]
            served = cls(
                name=card["id"],
                root=card["root"],
                version=server.get("/weight_info")["weight_version"],
                dtype=torch.int8 if model["quantization"] else getattr(torch, model["dtype"].removeprefix("torch.")),
                workers=server.get("/get_world_size")["world_size"],
                transfer=(settings["weight_transfer_config"] or {}).get("backend"),
                lora_rank=(settings["lora_config"] or {}).get("max_lora_rank"),
            )
            # The config comes as transformers prints it: a class name and then JSON.
            config = json.loads(model["hf_config"][model["hf_config"].index("{") :])
            mode, context = model["logprobs_mode"], card["max_model_len"]
        except (AttributeError, KeyError, StopIteration, TypeError, ValueError) as error:
            raise UserError(
                f"{server} does not describe itself as vLLM 0.32 does ({error!r}); check generation.url and its version"
            ) from error

        _check_model(server, served.root, config, policy)
        if mode != LOGPROBS_MODE:
            raise UserError(
                f"{server} gives {mode}, which ignore the temperature; start it with `--logprobs-mode {LOGPROBS_MODE}`"
            )
        if context < longest:
            raise UserError(
                f"{server} takes {context} tokens, and the longest prompt and its sample have {longest}; start it "
                f"with `--max-model-len {longest}`, or lower data.max_length"
            )
        return served

    def adapter_obstacle(self, policy: Policy) -> str | None:
        """Why the adapter alone would not give this server the policy."""
        if policy.adapter is None:
            return "the run trains no adapter"
        config, model = policy.adapter.wrapper.peft_config[TRAINED], policy.scorer.model
        layers = lora_layers(model)
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        if config.modules_to_save or config.bias != "none":
            return "vLLM's adapters cannot hold whole modules, such as the embeddings of added tokens"
        if config.rank_pattern or config.alpha_pattern or any(layer.lora_variant for layer in layers):
            return "vLLM takes only plain LoRA, with one rank and one alpha"
        if any(layer in ends or hasattr(layer, "parameter_name") for layer in layers):
            return "the adapter is on embeddings, the LM head or experts"
        if getattr(model, "is_loaded_in_4bit", False):
            return "the adapter is trained on 4-bit weights, which the server does not have"
        if self.lora_rank is None or self.lora_rank < config.r:
            return f"the server needs `--enable-lora` and a `--max-lora-rank` of {config.r} or more"
        if self.version != AS_LOADED:
            return "an earlier run has replaced the server's weights"
        return None


def _check_model(server: Server, root: str, config: Mapping[str, Any], policy: Policy) -> None:
    theirs, ours = config.get("text_config") or config, json.loads(policy.source.text_config.to_json_string(False))
    stored = json.loads(AutoConfig.from_pretrained(policy.source.path).get_text_config().to_json_string(False))
    overridden = {key: value for key, value in ours.items() if stored.get(key) != value and key[0] != "_"}
    if any(not _holds(theirs.get(key), value) for key, value in overridden.items()):
        raise UserError(
            f"{server} lacks model.config_overrides; start it with `--hf-overrides '{json.dumps(overridden)}'`"
        )
    for key in _SHAPE:
        if key in ours and key in theirs and ours[key] != theirs[key]:
            if key == "vocab_size" and theirs[key] == policy.scorer.model.config.get_text_config().vocab_size:
                continue
            raise UserError(
                f"{server} serves {root}, whose {key} is {theirs[key]}, and not model.path={policy.source.path}, "
                f"whose {key} is {ours[key]}; serve that model, or correct generation.url"
            )
    rows = policy.scorer.model.config.get_text_config().vocab_size
    if theirs.get("vocab_size", rows) != rows:
        raise UserError(
            f"added tokens have grown the vocabulary to {rows}, and {server} has {theirs['vocab_size']}; serve a copy "
            "of the model that has them, such as a run's final/, or use generation=vllm"
        )


def _holds(theirs: Any, ours: Any) -> bool:
    """vLLM adds keys of its own to mappings such as `rope_parameters`."""
    if isinstance(theirs, Mapping) and isinstance(ours, Mapping):
        return all(_holds(theirs.get(key), value) for key, value in ours.items())
    return bool(theirs == ours)
