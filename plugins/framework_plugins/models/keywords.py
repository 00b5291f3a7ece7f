"""Families whose decoder layers do not tell attention all that it needs in a pack."""

from typing import Any

import torch
from torch import Tensor, nn

from framework_plugins.models.decoder import Decoder
from framework_plugins.models.rerouting import modules_named, reroute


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
    tunes_temperature = True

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
