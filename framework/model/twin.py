"""A narrow float32 twin of a model, with random weights. It shows what the rounding of bfloat16 would hide.

It has all the layers of the model, and heads of the same size, but two heads, few experts and a small vocabulary.
"""

import re
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from framework.distributed.mesh import Mesh
from framework.model import attention
from framework.model.runner import ModelRunner
from framework.model.scorer import Scorer
from framework.model.source import ModelSource

_HEADS, _VOCABULARY, _MOST_PARAMETERS = 2, 256, 1_000_000_000
# The largest value of each size in a config. A size that is missed only makes the twin larger.
_LARGEST = {
    r"index\w*_n_heads": 16,  # with fewer, scores tie at zero
    r"heads?$|n_groups$": _HEADS,
    r"vocab_size": _VOCABULARY,
    r"intermediate_size|ffn_(dim|hidden_size)|^(n_inner|dff|d_ff)$|lora_rank$": 32,
    r"experts_per_tok|^(moe_k|moe_topk|top_k_experts)$": 2,
    r"^(moe_)?(num|n)_(local_|routed_)?experts$": 16,
}


def build_twin(source: ModelSource) -> ModelRunner:
    """The twin, on the CPU. Raises whatever the family's classes do if the narrower config does not suit them."""
    values = source.config.to_dict()
    _narrow(values.get("text_config") or values, source.layer_configs[0])
    config = type(source.config).from_dict(values)
    build_family: Any = type(source.family)
    family = build_family(config)
    with torch.device("meta"):
        model = family.model_class.from_config(config, attn_implementation=attention.register(), dtype=torch.float32)
    body, head = family.body(model), model.get_output_embeddings()
    used = nn.ModuleList([model] if config.get_text_config() is config else [body, head])  # not a vision tower
    if sum(parameter.numel() for parameter in used.parameters()) > _MOST_PARAMETERS:
        raise ValueError("the twin would be too large")
    used.to_empty(device="cpu")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model.initialize_weights()  # which also fills buffers, such as RoPE's frequencies
        for parameter in used.parameters():
            # Each layer must matter, whatever the family starts it at.
            if parameter.ndim > 1:
                parameter.normal_(std=0.5 * max(parameter.shape[-2:]) ** -0.5)
            else:
                parameter.add_(0.1 * torch.randn_like(parameter))
        _tame_scores(body)
        family.prepare(model)
    twin = replace(source, config=config, family=family, stored_adapter=None, classifier=False)
    return ModelRunner(Scorer(model, family, None, _VOCABULARY), twin, None, Mesh(torch.device("cpu")), torch.float32)


def _tame_scores(body: nn.Module) -> None:
    """Gemma 4 leaves the scale of scores to the queries' norm. At 1, each layer would multiply float32's rounding."""
    for module in body.modules():
        if getattr(module, "scaling", None) == 1 and isinstance(norm := getattr(module, "q_norm", None), nn.Module):
            for weight in norm.parameters():
                weight.mul_(len(weight) ** -0.5)


def _narrow(values: dict[str, Any], config: Any) -> None:
    heads = getattr(config, "num_attention_heads", None) or max(config.hidden_size // 64, 1)
    width = config.hidden_size // heads * min(heads, _HEADS)
    if values.get("head_dim"):  # the width is then free, and the experts' kernel wants its rows aligned
        width += -width % 8
    values[config.attribute_map.get("hidden_size", "hidden_size")] = width
    for name, value in values.items():
        largest = next((size for pattern, size in _LARGEST.items() if re.search(pattern, name)), None)
        if largest is not None:
            values[name] = [_capped(v, largest) for v in value] if isinstance(value, list) else _capped(value, largest)
        elif name == "pad_token_id" and value:
            values[name] = 0
    if "mamba_d_head" in values:  # Mamba's heads must fill its inner width
        if values.get("mamba_d_ssm"):
            values["mamba_d_ssm"] = values["mamba_expand"] * width
        values["mamba_d_head"] = values["mamba_expand"] * width // values["mamba_n_heads"]


def _capped(value: Any, largest: int) -> Any:
    return min(value, largest) if type(value) is int else value
