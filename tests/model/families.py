"""A tiny model of each supported family. Windows are shorter than the test prompts and than their shards."""

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from framework.testing import tiny_model
from framework.testing.tiny import tiny_tokenizer
from tests.model.long_families import LONG_FAMILIES, TEXT_PARTS

_ALTERNATING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 4,
    "head_dim": 16,
}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}

FAMILIES = {
    "llama": {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}},
    "qwen2": {"use_sliding_window": True, **_ALTERNATING},
    "qwen3": {"attention_dropout": 0.3},
    "mistral": {"sliding_window": 5},
    "mixtral": {"num_local_experts": 4, "router_jitter_noise": 0.3},
    "gemma2": {
        "attn_logit_softcapping": 1.0,
        "final_logit_softcapping": 2.0,
        "query_pre_attn_scalar": 6,
        **_ALTERNATING,
    },
    "gemma3_text": {"query_pre_attn_scalar": 6, **_ALTERNATING},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, **_ALTERNATING},
    "granite": {
        "logits_scaling": 3.0,
        "attention_multiplier": 0.2,
        "embedding_multiplier": 2.0,
        "residual_multiplier": 0.7,
    },
    "olmo2": {},
    "phi3": {"sliding_window": 5, "resid_pdrop": 0.2},
    "qwen3_moe": _EXPERTS,
    "qwen3_5_text": {**_DELTA, "rope_parameters": _MROPE},
    "qwen3_next": {**_DELTA, **_EXPERTS, "shared_expert_intermediate_size": 16},
}

_VISION = {
    "gemma3": {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "image_size": 28,
    },
    "qwen3_5": {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1, "out_hidden_size": 32},
    "glm5_next": {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1, "out_hidden_size": 32},
    "qwen4": {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1, "out_hidden_size": 32},
    "llama4": {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    | {"vision_output_dim": 8, "projector_input_dim": 8, "projector_output_dim": 8, "image_size": 28},
    "gemma4": None,
}
_SHARED = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
_SHARED += ["initializer_range", "vocab_size", "pad_token_id", "eos_token_id"]


def build(name, folder):
    if name in LONG_FAMILIES:
        return tiny_model(folder, name, **LONG_FAMILIES[name])
    if name in FAMILIES:
        return tiny_model(folder, name, **FAMILIES[name])
    if name in TEXT_PARTS:
        text = AutoConfig.from_pretrained(build("olmo2", folder / "text")).to_dict()
        text = {key: text[key] for key in _SHARED} | TEXT_PARTS[name]
    else:
        text = AutoConfig.from_pretrained(build(f"{name}_text", folder / "text")).to_dict()
    extra = {"mm_tokens_per_image": 4} if name == "gemma3" else {}
    config = AutoConfig.for_model(name, text_config=text, vision_config=_VISION[name], **extra)
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config, dtype=torch.float32).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder
