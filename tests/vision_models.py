"""Tiny random models that see, each with a tokenizer, a chat template and its processor's files; and pictures for them.

A picture has 4 to 20 tokens, and their number goes with its size in the families where it does so.
"""

import io
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText

from framework.testing.tiny import tiny_tokenizer

_TEXT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_TEXT |= {"num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 512, "initializer_range": 0.15}
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "initializer_range": 0.15, "patch_size": 4}
_SIGLIP = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16}
_QWEN = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 32}
_ALTERNATING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 3, "linear_num_value_heads": 6}
_DELTA |= {"linear_key_head_dim": 8, "linear_value_head_dim": 4, "head_dim": 16}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
_TEMPLATE = (
    "{% for message in messages %}<turn>{{ message.role[0] }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}PICTURE{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<eos>{% endfor %}"
    "{% if add_generation_prompt %}<turn>a\n{% endif %}"
)


class Family(NamedTuple):
    text: dict[str, Any]
    vision: dict[str, Any]
    config: dict[str, Any]  # in which a token stands for its id
    written: str  # by the template, for a picture
    processor: dict[str, Any]
    image_processor: dict[str, Any]
    named: dict[str, str] = {}  # noqa: RUF012 (never changed); the tokenizer's attributes
    tokens: tuple[str, ...] = ()  # any others


def _idefics(name: str) -> Family:
    """A picture is its tiles and its whole: 12 tokens if it is narrow, or else 20, with others between them."""
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    return Family(
        {"model_type": "llama"},
        _SIGLIP,
        {"image_token_id": "<image>", "scale_factor": 2, "pad_token_id": 0},
        "<image>",
        {"processor_class": f"{name}Processor", "image_seq_len": 4},
        {"image_processor_type": f"{name}ImageProcessor", **sizes},
        tokens=("<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles),
    )


def _qwen(processor: str, text: dict[str, Any], vision: dict[str, Any]) -> Family:
    names = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    size = {"shortest_edge": 4 * 64, "longest_edge": 20 * 64}
    return Family(
        text,
        _QWEN | vision,
        {f"{name}_token_id": f"<|{token}|>" for name, token in names.items()},
        "<|vision_start|><|image_pad|><|vision_end|>",
        {"processor_class": processor},
        {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "merge_size": 2, "size": size},
    )


_GEMMA3 = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
_GEMMA4 = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>", "video_token": "<|video|>"}
_GEMMA4 |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
VISION_FAMILIES = {
    "smolvlm": _idefics("SmolVLM"),
    "idefics3": _idefics("Idefics3"),
    "llava": Family(
        {"model_type": "llama"},
        _SIGLIP | {"model_type": "clip_vision_model", "image_size": 12},
        {"image_token_index": "<image>", "image_seq_length": 9},
        "<image>\n",
        {"processor_class": "LlavaProcessor", "patch_size": 4, "num_additional_image_tokens": 1}
        | {"vision_feature_select_strategy": "default"},
        {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 12}}
        | {"crop_size": {"height": 12, "width": 12}},
    ),
    "qwen2_5_vl": _qwen(
        "Qwen2_5_VLProcessor", {"rope_parameters": _MROPE}, {"window_size": 16, "fullatt_block_indexes": [1]}
    ),
    "qwen3_vl": _qwen(
        "Qwen3VLProcessor",
        {"rope_parameters": _MROPE, "num_hidden_layers": 3},
        {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]},
    ),
    "qwen3_vl_moe": _qwen(
        "Qwen3VLProcessor",
        {"rope_parameters": _MROPE, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
        {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
    ),
    "qwen3_5": _qwen(
        "Qwen3VLProcessor",
        _DELTA | {"rope_parameters": _MROPE | {"partial_rotary_factor": 0.5}},
        {"num_position_embeddings": 16},
    ),
    "gemma3": Family(
        _ALTERNATING | {"query_pre_attn_scalar": 6},
        _SIGLIP | {"image_size": 24, "vision_use_head": False},
        {f"{name}_index": token for name, token in _GEMMA3.items()} | {"mm_tokens_per_image": 9},
        "<start_of_image>",
        {"processor_class": "Gemma3Processor", "image_seq_length": 9},
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 24, "width": 24}},
        _GEMMA3,
    ),
    # Its processor takes no budget below 70 tokens, so a picture has about 60.
    "gemma4": Family(
        _ALTERNATING
        | {"use_bidirectional_attention": "vision", "global_head_dim": 16, "hidden_size_per_layer_input": 16},
        _TOWER
        | {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
        | {"patch_size": 2, "pooling_kernel_size": 2, "position_embedding_size": 160},
        {f"{name}_id": token for name, token in _GEMMA4.items() if name != "eoa_token"},
        "<|image|>",
        {"processor_class": "Gemma4Processor", "image_seq_length": 70},
        {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 2, "pooling_kernel_size": 2}
        | {"max_soft_tokens": 70},
        _GEMMA4,
    ),
    "mistral3": Family(
        {"model_type": "mistral", "sliding_window": None},
        _SIGLIP | {"model_type": "pixtral", "image_size": 32, "head_dim": 8},
        {"image_token_index": "[IMG]", "tie_word_embeddings": False},
        "[IMG]",
        {"processor_class": "PixtralProcessor", "patch_size": 4, "spatial_merge_size": 2},
        {"image_processor_type": "PixtralImageProcessor", "size": {"longest_edge": 32}, "patch_size": 4},
        tokens=("[IMG_BREAK]", "[IMG_END]"),
    ),
}


def tiny_vision_model(folder: Path, family: str, seed: int = 0, **settings: Any) -> Path:
    """Saves a model of that family in `folder`. `settings` configure its text, and `vision_config` its tower."""
    own, tokenizer = VISION_FAMILIES[family], tiny_tokenizer()
    tokens = [token for token in own.config.values() if isinstance(token, str)]
    tokenizer.add_tokens(list(dict.fromkeys([*tokens, *own.named.values(), *own.tokens])), special_tokens=True)
    tokenizer.chat_template = _TEMPLATE.replace("PICTURE", own.written)
    ids = {"vocab_size": len(tokenizer), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    ids |= {"vocab_size_per_layer_input": len(tokenizer)} if family == "gemma4" else {}
    config = AutoConfig.for_model(
        family,
        vision_config=own.vision | settings.pop("vision_config", {}),
        text_config=_TEXT | ids | own.text | settings,
        **{key: tokenizer.convert_tokens_to_ids(v) if isinstance(v, str) else v for key, v in own.config.items()},
    )
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
        for parameter in model.parameters():
            # Norms start at one, and biases and Gemma's projection at zero, which would hide their mistakes.
            if parameter.ndim == 1 or parameter.std() < 0.05:
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    named = json.loads((folder / "tokenizer_config.json").read_text()) | own.named
    (folder / "tokenizer_config.json").write_text(json.dumps(named))
    (folder / "processor_config.json").write_text(json.dumps(own.processor))
    (folder / "preprocessor_config.json").write_text(json.dumps(own.image_processor))
    return folder


def tiny_picture(seed: int, width: int = 24, height: int = 16) -> bytes:
    """A PNG of coloured blocks, which stays unlike another seed's however it is scaled."""
    blocks = np.random.default_rng(seed).integers(0, 256, (3, 3, 3), np.uint8)
    stream = io.BytesIO()
    Image.fromarray(blocks).resize((width, height), Image.Resampling.NEAREST).save(stream, "PNG")
    return stream.getvalue()
