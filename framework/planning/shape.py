"""The sizes of a model, read off its skeleton on the meta device."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from framework.config.model import PeftConfig
from framework.errors import UserError
from framework.model.activations import gated_mlps, norms_beside_mlps
from framework.model.adapter import Adapter, head_of
from framework.model.family import Family
from framework.model.loading import matching, trained_names
from framework.model.source import ModelSource
from framework.model.tower import tower_parameters, tower_parts

_MIXER_WORDS = ("attn", "attention", "mixer", "mamba", "conv")
_ATTENDING = ("full_attention", "sliding_attention", "chunked_attention", "indexed_attention", "hybrid")
_ROUTES = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")  # as configs name the experts of a token
_MERGES = ("spatial_merge_size", "scale_factor", "pooling_kernel_size")  # and the side of a placeholder, in patches
_NF4_BYTES = 0.516  # four bits, and a share of the scales


class LayerShape(NamedTuple):
    """One decoder layer. A width is a count of numbers for each token."""

    active: int  # the parameters that one token meets: of the experts, only its own
    active_trained: int  # those of them that get a gradient
    idle: int  # those of the other experts
    query_width: int
    mixer_width: int  # into and out of attention or the recurrence
    mlp_width: int  # into and out of the activation function
    norm_width: int  # of all norms together
    chunkable_norm_width: int  # of those that run in chunks when the MLP does
    chunkable: bool  # its MLP is a dense gated one
    experts: int
    routes: int  # experts that a token is sent to; 0 in a dense layer
    attends: bool  # False in a recurrent layer
    window: int | None
    tiled: bool  # no flash kernel takes its attention


class TowerShape(NamedTuple):
    """A vision tower that the run uses."""

    parameters: int
    trained: int
    layers: int
    hidden: int
    layer_parameters: int
    patches: int  # for each placeholder
    tile: float  # the most patches that attend to one another

    @classmethod
    def of(cls, model: Any, family: Family) -> "TowerShape":
        parameters, parts = tower_parameters(model, family), tower_parts(model, family)
        inside = (m for part in parts if isinstance(part, nn.Module) for m in part.modules())
        lists = (m for m in inside if isinstance(m, nn.ModuleList))
        layers = max(lists, key=lambda own: (len(own), _count(own)), default=nn.ModuleList())
        vision = model.config.vision_config
        given = vision.to_dict() | model.config.to_dict()
        side = given.get("image_size")
        tile = (side // vision.patch_size) ** 2 if isinstance(side, int) else math.inf
        patches = next((given[name] ** 2 for name in _MERGES if given.get(name)), 1)
        return cls(
            parameters=sum(parameter.numel() for parameter in parameters),
            trained=sum(parameter.numel() for parameter in parameters if parameter.requires_grad),
            layers=len(layers),
            hidden=given.get("embed_dim") or getattr(vision, "hidden_size", 1),
            layer_parameters=_count(layers[:1]),
            patches=int(tile) // given["mm_tokens_per_image"] if "mm_tokens_per_image" in given else patches,
            tile=tile,
        )


@dataclass(frozen=True)
class ModelShape:
    """A model as a run holds it, with its adapter."""

    parameters: int
    trained: Counter[int]  # how many of the parameters that get a gradient have each size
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
    checkpointable: bool
    selects_keys: bool  # so Ulysses cannot serve it
    tower: TowerShape | None

    @classmethod
    def of(
        cls,
        source: ModelSource,
        peft: PeftConfig,
        added_tokens: bool = False,
        freeze: Sequence[str] = (),
        sees: bool = False,
        tiled: Sequence[str | None] = (None,),
    ) -> "ModelShape":
        """`freeze` has the patterns of `model.freeze`. A vision tower is run and trained only if the run `sees`.

        `tiled` says, for each of the source's layer configs, why no flash kernel takes its attention.
        """
        model, configs = source.skeleton(), source.layer_configs
        body, head = source.family.body(model), head_of(model)
        tied = head.weight is model.get_input_embeddings().weight
        vocabulary, hidden = head.weight.shape
        layers = max((m for m in body.modules() if isinstance(m, nn.ModuleList)), key=_count)
        _freeze(model, freeze if peft.name == "none" else ["*"])
        each = zip(layers, itertools.cycle(configs), itertools.cycle(tiled))
        shapes = tuple(_layer_shape(layer, n, text, hidden, bool(why)) for n, (layer, text, why) in enumerate(each))
        linear = sum(m.weight.numel() for m in body.modules() if isinstance(m, nn.Linear) and m is not head)

        tower = tower_parameters(model, source.family) if sees else []
        used = {*body.parameters(), *head.parameters(), *tower}
        if peft.name != "none":
            _attach(model, source, peft, added_tokens)
            _freeze(model, freeze)
            used = set(model.parameters())
        if not (trained := [parameter for parameter in used if parameter.requires_grad]):
            raise UserError("model.freeze leaves nothing to train; take some patterns out")
        text = configs[0]
        heads = getattr(text, "num_attention_heads", 1)
        return cls(
            parameters=_count(model),
            trained=Counter(parameter.numel() for parameter in trained),
            quantized=linear if peft.name == "qlora" else 0,
            layers=shapes,
            hidden=hidden,
            heads=heads,
            kv_heads=getattr(text, "num_key_value_heads", None) or heads,
            head_size=_head_size(text, hidden),
            vocabulary=vocabulary,
            tied=tied,
            head_trained=any(parameter.shape == (vocabulary, hidden) for parameter in trained),
            norms_trained=any(layer.active_trained for layer in shapes),
            checkpointable=any(isinstance(module, GradientCheckpointingLayer) for module in body.modules()),
            selects_keys=getattr(source.family, "selects_keys", False),
            tower=TowerShape.of(model, source.family) if tower else None,
        )

    @cached_property
    def kinds(self) -> Counter[LayerShape]:
        """How many layers there are of each shape."""
        return Counter(self.layers)

    @property
    def active(self) -> int:
        """The parameters without the experts that a token is not sent to."""
        return self.parameters - sum(layer.idle for layer in self.layers)

    @cached_property
    def trained_parameters(self) -> int:
        return sum(self.trained.elements())

    @property
    def head(self) -> int:
        """The parameters of the LM head."""
        return self.vocabulary * self.hidden

    @property
    def query_width(self) -> int:
        return self.heads * self.head_size

    @property
    def passing_width(self) -> int:
        """What a token needs while it passes through a layer without gradient."""
        return max(layer.mlp_width for layer in self.kinds) + 4 * self.hidden

    def kv_width(self, ulysses_degree: int = 1) -> int:
        """The width of keys and values together. Ulysses repeats KV heads where there are fewer than ranks."""
        return 2 * max(self.kv_heads, ulysses_degree) * self.head_size

    def weight_bytes(self, itemsize: int) -> float:
        return (self.parameters - self.quantized) * itemsize + self.quantized * _NF4_BYTES


def _freeze(model: Any, patterns: Sequence[str]) -> None:
    named = trained_names(model)
    for pattern in patterns:
        for parameter in matching(named, pattern, "model.freeze"):
            parameter.requires_grad_(False)


def _head_size(text: Any, hidden: int) -> int:
    given = getattr(text, "qk_head_dim", None) or getattr(text, "head_dim", None)
    return int(given or hidden // getattr(text, "num_attention_heads", 1))


def _attach(model: Any, source: ModelSource, peft: PeftConfig, added_tokens: bool) -> None:
    """Puts an empty adapter on the skeleton: one like the source's if it has one, or else the new one."""
    from peft import LoraConfig, get_peft_model

    with torch.device("meta"):
        if source.stored_adapter is None:
            Adapter.attach(model, source, peft, added_tokens)
        else:
            get_peft_model(model, LoraConfig.from_pretrained(source.stored_adapter.folder, inference_mode=False))


def _layer_shape(layer: nn.Module, index: int, text: Any, hidden: int, tiled: bool) -> LayerShape:
    """Widths come from the matrices: a projection from or to the hidden state has `size / hidden` on its other side."""
    heads = getattr(text, "num_attention_heads", 1)
    routes = next((k for name in _ROUTES if isinstance(k := getattr(text, name, None), int)), 0)
    mixer = mlp = norms = experts = active = trained = 0
    kinds = getattr(text, "layer_types", None)
    kind = kinds[index] if kinds else "sliding_attention"
    for name, parameter in layer.named_parameters():
        size = parameter.numel()
        if parameter.ndim == 1 and name.endswith("weight"):
            shared_by = heads if "q_norm" in name else getattr(text, "num_key_value_heads", heads)
            norms += size * (shared_by if size == getattr(text, "head_dim", None) != hidden else 1)
        elif kind not in ("mlp", "moe") and any(word in name.partition(".")[0] for word in _MIXER_WORDS):
            mixer += size // hidden
        elif parameter.ndim == 3 and routes:  # [experts, ...]
            size = size * routes // len(parameter)
            mlp, experts = mlp + size // hidden, len(parameter)
        else:
            mlp += size // hidden
        active, trained = active + size, trained + size * parameter.requires_grad

    window = getattr(text, "sliding_window", None) if kind == "sliding_attention" else None
    if kind == "chunked_attention":  # a query sees half a chunk, on average
        window = text.attention_chunk_size // 2
    return LayerShape(
        active=active,
        active_trained=trained,
        idle=_count(layer) - active,
        query_width=heads * _head_size(text, hidden),
        mixer_width=mixer,
        mlp_width=mlp,
        norm_width=norms,
        chunkable_norm_width=sum(map(_count, norms_beside_mlps(layer))),
        chunkable=bool(gated_mlps(layer)) and not experts,
        experts=experts,
        routes=routes * bool(experts),
        attends=kind in _ATTENDING,
        window=window,
        tiled=tiled,
    )


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
