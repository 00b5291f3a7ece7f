"""The sizes of a model, read off its skeleton on the meta device."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from framework.config.model import PeftConfig
from framework.model.activations import gated_mlps, norms_beside_mlps
from framework.model.adapter import Adapter, head_of
from framework.model.source import ModelSource

_MIXER_WORDS = ("attn", "attention", "mixer", "mamba", "conv")
_ATTENDING = ("full_attention", "sliding_attention", "chunked_attention", "indexed_attention", "hybrid")
_NF4_BYTES = 0.516  # four bits, and a share of the scales


@dataclass(frozen=True)
class LayerShape:
    """One decoder layer. A width is a count of numbers for each token."""

    active: int  # the parameters that one token meets: of the experts, only its own
    mixer_width: int  # into and out of attention or the recurrence
    mlp_width: int  # into and out of the activation function
    norm_width: int  # of all norms together
    chunkable_norm_width: int  # of those that run in chunks when the MLP does
    chunkable: bool  # its MLP is a dense gated one
    routes: int  # experts that a token is sent to; 0 in a dense layer
    attends: bool  # False in a recurrent layer
    window: int | None


@dataclass(frozen=True)
class ModelShape:
    """A model as a run holds it, with its adapter."""

    parameters: int
    trained: tuple[int, ...]  # the size of each parameter that gets a gradient
    quantized: int  # parameters held in four bits
    layers: tuple[LayerShape, ...]
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    tied: bool  # the head is the embedding
    head_trained: bool
    norms_trained: bool
    selects_keys: bool  # so Ulysses cannot serve it

    @classmethod
    def of(cls, source: ModelSource, peft: PeftConfig, added_tokens: bool = False) -> "ModelShape":
        model, configs = source.skeleton(), source.layer_configs
        body, head = source.family.body(model), head_of(model)
        tied = head.weight is model.get_input_embeddings().weight
        vocabulary, hidden = head.weight.shape
        layers = max((m for m in body.modules() if isinstance(m, nn.ModuleList)), key=_count)
        shapes = tuple(_layer_shape(layer, n, configs[n % len(configs)], hidden) for n, layer in enumerate(layers))
        linear = sum(m.weight.numel() for m in model.modules() if isinstance(m, nn.Linear) and m is not head)

        trained = list({*body.parameters(), *head.parameters()})
        if peft.name != "none":
            _attach(model, source, peft, added_tokens)
            trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        text = configs[0]
        heads = getattr(text, "num_attention_heads", 1)
        return cls(
            parameters=_count(model),
            trained=tuple(parameter.numel() for parameter in trained),
            quantized=linear if peft.name == "qlora" else 0,
            layers=shapes,
            hidden=hidden,
            heads=heads,
            kv_heads=getattr(text, "num_key_value_heads", None) or heads,
            head_size=getattr(text, "qk_head_dim", None) or getattr(text, "head_dim", None) or hidden // heads,
            vocabulary=vocabulary,
            tied=tied,
            head_trained=any(parameter.shape == (vocabulary, hidden) for parameter in trained),
            norms_trained=peft.name == "none",
            selects_keys=getattr(source.family, "selects_keys", False),
        )

    @property
    def head(self) -> int:
        """The parameters of the LM head."""
        return self.vocabulary * self.hidden

    @property
    def query_width(self) -> int:
        return self.heads * self.head_size

    def kv_width(self, ulysses_degree: int = 1) -> int:
        """The width of keys and values together. Ulysses repeats KV heads where there are fewer than ranks."""
        return 2 * max(self.kv_heads, ulysses_degree) * self.head_size

    def weight_bytes(self, itemsize: int) -> float:
        return (self.parameters - self.quantized) * itemsize + self.quantized * _NF4_BYTES


def _attach(model: Any, source: ModelSource, peft: PeftConfig, added_tokens: bool) -> None:
    """Puts an empty adapter on the skeleton: one like the source's if it has one, or else the new one."""
    from peft import LoraConfig, get_peft_model

    with torch.device("meta"):
        if source.stored_adapter is None:
            Adapter.attach(model, source, peft, added_tokens, keep_start=False)
        else:
            get_peft_model(model, LoraConfig.from_pretrained(source.stored_adapter.folder, inference_mode=False))


def _layer_shape(layer: nn.Module, index: int, text: Any, hidden: int) -> LayerShape:
    """Widths come from the matrices: a projection from or to the hidden state has `size / hidden` on its other side."""
    heads = getattr(text, "num_attention_heads", 1)
    routes = getattr(text, "num_experts_per_tok", None) or 0
    mixer = mlp = norms = idle = 0
    routed, kinds = False, getattr(text, "layer_types", None)
    kind = kinds[index] if kinds else "sliding_attention"
    for name, parameter in layer.named_parameters():
        size = parameter.numel()
        if parameter.ndim == 1 and name.endswith("weight"):
            shared_by = heads if "q_norm" in name else getattr(text, "num_key_value_heads", heads)
            norms += size * (shared_by if size == getattr(text, "head_dim", None) != hidden else 1)
        elif kind not in ("mlp", "moe") and any(word in name.partition(".")[0] for word in _MIXER_WORDS):
            mixer += size // hidden
        elif parameter.ndim == 3 and routes:  # [experts, ...]
            own, routed = size * routes // len(parameter), True
            mlp, idle = mlp + own // hidden, idle + size - own
        else:
            mlp += size // hidden

    window = getattr(text, "sliding_window", None) if kind == "sliding_attention" else None
    if kind == "chunked_attention":  # a query sees half a chunk, on average
        window = text.attention_chunk_size // 2
    active, attends = _count(layer) - idle, kind in _ATTENDING
    chunkable_norms, chunkable = sum(map(_count, norms_beside_mlps(layer))), bool(gated_mlps(layer)) and not routed
    return LayerShape(active, mixer, mlp, norms, chunkable_norms, chunkable, routes * routed, attends, window)


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
