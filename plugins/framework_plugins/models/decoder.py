"""Decoders whose tokens meet only in attention: the default family, and those whose attention must be told more."""

import inspect
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from framework.errors import UserError
from framework_plugins.models.rerouting import modules_named, reroute

__all__ = ["Decoder"]

_ELSEWHERE = "use a family listed in docs/parallelism.md, or describe this one in a model plugin"
# The types that `python -m tests.model.survey pictures` finds exact.
_PROVEN_WITH_PICTURES = {
    *("aria", "aya_vision", "cosmos3_omni", "deepseek_vl", "exaone4_5", "gemma3", "gemma4", "glm46v", "glm4v"),
    *("glm4v_moe", "glm5_next", "glm_ocr", "glmga", "granite_docling", "hyperclovax_vision_v2", "idefics3"),
    *("internvl", "janus", "kimi_k25", "lfm2_vl", "lfm3_vl", "lighton_ocr", "llama4", "llava", "llava_next"),
    *("llava_next_video", "llava_onevision", "llava_onevision1_5", "minimax_m3_vl", "mistral3", "muse_glimmer"),
    *("muse_spark", "paddleocr_vl", "qwen2_5_vl", "qwen2_vl", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"),
    *("qwen4", "qwen4_exp", "qwen4_moe", "smolvlm", "video_llama_3", "video_llava", "vipllava"),
}


class Decoder:
    """The default family. Subclass it for one of your own, and register that under its config's `model_type`."""

    layer_types: ClassVar[frozenset[str]] = frozenset({"full_attention", "sliding_attention"})
    convolutions: ClassVar[tuple[str, ...]] = ()  # the endings of the names of those that `prepare` takes care of

    def __init__(self, config: Any) -> None:
        self.config, self.text = config, config.get_text_config()

    @property
    def model_class(self) -> Any:
        """The stock class. A multimodal checkpoint loads whole, with its towers."""
        sees = self.config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        return AutoModelForImageTextToText if sees and self.text is not self.config else AutoModelForCausalLM

    @property
    def logit_scale(self) -> float:
        factor = getattr(self.text, "logit_scale", None) or getattr(self.text, "output_multiplier", None) or 1.0
        return factor / (getattr(self.text, "logits_scaling", None) or 1.0)

    @property
    def logit_softcap(self) -> float | None:
        return getattr(self.text, "final_logit_softcapping", None)

    @property
    def exact_length(self) -> int | None:
        """The length past which dynamic RoPE or LongRoPE would depend on the positions that a rank holds."""
        rope = getattr(self.text, "rope_parameters", None) or {}
        limits = []
        for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):
            kind = parameters.get("rope_type", "")
            if "dynamic" in kind:
                limits.append(self.text.max_position_embeddings)
            elif kind == "longrope" or (kind != "default" and "long_mscale" in parameters):  # the latter is PhiMoE's
                limits.append(parameters["original_max_position_embeddings"])
        return min(limits, default=None)

    @property
    def both_ways(self) -> tuple[str, ...]:
        """The kinds of layer in which a picture's tokens all see one another."""
        if self.config.model_type == "gemma3":
            return "full_attention", "sliding_attention"
        return ("sliding_attention",) * (getattr(self.text, "use_bidirectional_attention", None) == "vision")

    @property
    def proven_with_pictures(self) -> bool:
        return self.config.model_type in _PROVEN_WITH_PICTURES

    def check(self, skeleton: Any) -> None:
        name = f"`{self.config.model_type}`"
        both_ways = getattr(self.text, "use_bidirectional_attention", None)  # Gemma 4 may have it among images alone
        if getattr(self.config, "is_encoder_decoder", False) or (both_ways and both_ways != "vision"):
            raise UserError(f"{name} is not a causal decoder; {_ELSEWHERE}")
        pixels = inspect.signature(skeleton.forward).parameters.get("pixel_values")
        if pixels and pixels.default is pixels.empty:
            raise UserError(f"{name} cannot run on text alone; {_ELSEWHERE}")
        for kind in getattr(self.text, "layer_types", None) or ():
            if kind not in self.layer_types:
                raise UserError(f"{name} has `{kind}` layers, which are not handled; {_ELSEWHERE}")
        for where, module in self.body(skeleton).named_modules():
            if isinstance(module, nn.Conv1d | nn.RNNBase) and not self.handles(where):
                raise UserError(f"{name} mixes tokens in `{where}`, which is not handled; {_ELSEWHERE}")

    def handles(self, module_name: str) -> bool:
        """Whether `prepare` takes care of this convolution."""
        return module_name.endswith(self.convolutions)

    def prepare(self, model: Any) -> None:
        pass

    def body(self, model: Any) -> nn.Module:
        return model.get_decoder()


class DropsKeywords(Decoder):
    """StableLM and Nemotron, whose layers keep the mixer from their attention."""

    def prepare(self, model: Any) -> None:
        for layer in modules_named(self.body(model), "DecoderLayer"):
            reroute(layer, _handing_down)


def _handing_down(layer: Any, *inputs: Any, **keywords: Any) -> Any:
    def add(_: nn.Module, own_inputs: Any, own_keywords: dict[str, Any]) -> Any:
        return own_inputs, own_keywords | {"mixer": keywords["mixer"]}

    with layer.self_attn.register_forward_pre_hook(add, with_kwargs=True):
        return type(layer).forward(layer, *inputs, **keywords)


class Llama4(Decoder):
    """Llama 4. Most layers attend within chunks of a path, and the others scale a query by its position."""

    layer_types = Decoder.layer_types | {"chunked_attention"}

    def prepare(self, model: Any) -> None:
        for layer in modules_named(self.body(model), "TextDecoderLayer"):
            reroute(layer, _with_positions)
            reroute(layer.self_attn, _chunked_or_tempered)
            if layer.is_moe_layer:  # it adds to this output in place, which ZeRO-3's hook on a chunked MLP forbids
                layer.feed_forward.shared_expert.stays_whole = True

    def body(self, model: Any) -> nn.Module:
        return next(modules_named(model, "TextModel"))


def _with_positions(layer: Any, *inputs: Any, **keywords: Any) -> Any:
    return type(layer).forward(layer, *inputs, **keywords, positions=keywords["position_ids"])


def _chunked_or_tempered(attention: Any, *inputs: Any, positions: Tensor, **keywords: Any) -> Any:
    """The stock layer has its chunks only in a mask, and takes a token's place on this rank for its position."""
    config, tuning = attention.config, attention.attn_temperature_tuning
    if config.layer_types[attention.layer_idx] == "chunked_attention":
        keywords["attention_chunk"] = config.attention_chunk_size
    if tuning and not attention.use_rope:
        stretches = torch.div(positions + 1, attention.floor_scale, rounding_mode="floor")
        keywords["query_factor"] = 1 + attention.attn_scale * stretches.float().log1p()
    attention.attn_temperature_tuning = False
    try:
        return type(attention).forward(attention, *inputs, **keywords)
    finally:
        attention.attn_temperature_tuning = tuning
