"""DeepSeek-V3.2, GLM and Qwen4, whose attention sees only the keys that an indexer selects.

A family's `indexer` takes the place of the stock one's forward, and selects among the keys of a token's own path.
"""

import inspect
import sys
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from framework.errors import UserError
from framework.parallel.mixer import Budget, Index, Mixer, convolve, select
from framework_plugins.models.decoder import Decoder
from framework_plugins.models.gated_delta import GatedDelta
from framework_plugins.models.rerouting import along_paths, modules_named, reroute

_MASK_BUILDER = "build_attention_mask_from_topk"


class Sparse(Decoder):
    """The family of models with DeepSeek's sparse attention. A subclass may have another `indexer`."""

    layer_types = Decoder.layer_types | {"indexed_attention"}
    selects_keys = True
    span_key: str | None = None  # of the config, for the positions in a block of keys, if there are several

    def check(self, skeleton: Any) -> None:
        super().check(skeleton)
        for attention in _attentions(skeleton):
            if _MASK_BUILDER not in inspect.unwrap(type(attention).forward).__code__.co_names:
                raise UserError(
                    f"this release of transformers gives `{self.config.model_type}` a sparse attention that cannot "
                    "be replaced; install the one in constraints.txt"
                )

    def prepare(self, model: Any) -> None:
        super().prepare(model)
        span = getattr(self.text, self.span_key) if self.span_key else 1
        for attention in _attentions(model):
            reroute(attention, partial(_without_mask(attention), selection_span=span))
            if attention.indexer is not None:  # or it takes an earlier layer's selection
                reroute(attention.indexer, self.indexer)
                attention.indexer.requires_grad_(False)  # a selection has no gradient

    @staticmethod
    @torch.no_grad()
    def indexer(layer: Any, hidden_states: Tensor, *, mixer: Mixer, **given: Any) -> Tensor:
        """The forward of the stock indexer. It gives the selected blocks, as [rows, length, blocks]."""
        q = layer.wq_b(given["q_resid"]).unflatten(2, (layer.n_heads, -1))
        k = layer.k_norm(layer.wk(hidden_states))[:, :, None]
        stock, size = _stock_functions(layer), layer.qk_rope_head_dim
        interleaved = layer.config.model_type.startswith("glm")
        rotate = stock.apply_rotary_pos_emb_interleave if interleaved else stock.apply_rotary_pos_emb
        turned = rotate(q[..., :size], k[..., :size], *given["position_embeddings"], unsqueeze_dim=2)
        q, k = (torch.cat([front, whole[..., size:]], dim=3) for front, whole in zip(turned, (q, k), strict=True))
        return _selected(layer, mixer, q, k[:, :, 0], _head_weights(layer, hidden_states), Budget(layer.index_topk))


def _selected(layer: nn.Module, mixer: Mixer, q: Tensor, k: Tensor, weights: Tensor, budget: Budget) -> Tensor:
    """`select` for tensors of [rows, length, ...]. The stock scores also have a positive factor, which ranks alike."""
    index = Index(q.flatten(0, 1), k.flatten(0, 1), weights.flatten(0, 1).float())
    return select(mixer, layer, index, budget).unflatten(0, q.shape[:2])


def _head_weights(indexer: Any, hidden_states: Tensor) -> Tensor:
    """Each head's weight in a score, from a projection that the stock class may keep in float32."""
    widened = next(indexer.weights_proj.parameters()).dtype == torch.float32
    return indexer.weights_proj(hidden_states.float() if widened else hidden_states)


def _stock_functions(layer: nn.Module) -> Any:
    """The module of transformers that the layer's class is from."""
    return sys.modules[type(layer).__module__]


def _attentions(model: nn.Module) -> list[Any]:
    return [module for module in modules_named(model, "Attention") if hasattr(module, "indexer")]


def _without_mask(attention: nn.Module) -> FunctionType:
    """The stock forward, but for the mask of [queries, keys] that it builds from a selection."""
    stock = inspect.unwrap(type(attention).forward)
    names = stock.__globals__ | {_MASK_BUILDER: lambda *_, **__: None}
    return FunctionType(stock.__code__, names, stock.__name__, stock.__defaults__, stock.__closure__)


class Glm5Next(Sparse, GatedDelta):
    """The family of GLM-5 Next."""

    layer_types = Sparse.layer_types | GatedDelta.layer_types
    span_key = "index_kpool"

    def check(self, skeleton: Any) -> None:
        super().check(skeleton)
        if not self.text.index_kpool_always_select_tail:
            raise UserError(
                "without index_kpool_always_select_tail a sequence's first tokens see no key, which is not handled; "
                "set model.config_overrides.index_kpool_always_select_tail=true"
            )

    @staticmethod
    @torch.no_grad()
    def indexer(layer: Any, hidden_states: Tensor, *, mixer: Mixer, **given: Any) -> Tensor:
        """Each channel of a block's key is a weighted mean of its tokens', by their gates and their places in it."""
        span = layer.index_kpool

        def pooled(signal: Tensor) -> Tensor:
            keys, gates = signal.unfold(1, span, 1).chunk(2, dim=2)  # each [batch, length, size, span]
            shares = (gates.float() + layer.index_kpool_compress_ape.T).softmax(3)
            return (shares.to(keys.dtype) * keys).sum(3)

        parts = layer.k_norm(layer.wk(hidden_states)), hidden_states @ layer.index_kpool_compress_gate.T
        k = convolve(mixer, layer, pooled, torch.cat(parts, dim=2).flatten(0, 1), span - 1).view(parts[0].shape)
        q = layer.wq_b(given["q_resid"]).unflatten(2, (layer.n_heads, -1))
        return _selected(
            layer, mixer, q, k, _head_weights(layer, hidden_states), Budget(layer.index_topk // span, span)
        )


class Qwen4(Sparse, GatedDelta):
    """The family of Qwen4's dense and MoE models."""

    layer_types = Sparse.layer_types | GatedDelta.layer_types
    convolutions = (*GatedDelta.convolutions, "ple.conv1d")
    span_key = "indexer_compress_ratio"

    def prepare(self, model: Any) -> None:
        super().prepare(model)
        for layer in modules_named(self.body(model), "PLELayer"):
            reroute(layer.ple_embedding, _ngrams)
            reroute(layer.conv1d, along_paths)
            layer._short_conv = MethodType(_ngram_convolution, layer)

    @staticmethod
    @torch.no_grad()
    def indexer(layer: Any, hidden_states: Tensor, *, mixer: Mixer, **given: Any) -> Tensor:
        """A block's key is the mean of its tokens', and is rotated as its first token would be."""
        span, size, (cos, sin) = layer.compress_ratio, layer.index_head_dim, given["position_embeddings"]
        q, k = layer.index_qk_proj(hidden_states).unflatten(2, (-1, size)).split([layer.index_n_heads, 1], dim=2)

        def pooled(signal: Tensor) -> Tensor:
            blocks = signal.unfold(1, span, 1)  # [batch, length, channels, span]
            mean = blocks[:, :, :size].mean(3, dtype=torch.float32).to(signal.dtype)
            return torch.cat([mean, blocks[:, :, size:, 0]], dim=2)

        each = torch.cat([k[:, :, 0], cos, sin], dim=2).flatten(0, 1)
        ending_here = convolve(mixer, layer, pooled, each, span - 1).unflatten(0, q.shape[:2])
        k, first_cos, first_sin = ending_here.split([size, cos.shape[2], sin.shape[2]], dim=2)
        rotate = _stock_functions(layer).apply_rotary_pos_emb
        q = rotate(layer.q_layernorm(q), cos=cos, sin=sin, unsqueeze_dim=2)
        k = rotate(layer.k_layernorm(k)[:, :, None], cos=first_cos, sin=first_sin, unsqueeze_dim=2)[:, :, 0]
        return _selected(layer, mixer, q, k, q.new_ones(q.shape[:3]), Budget(layer.token_budget // span, span))


def _ngrams(layer: Any, ids: Tensor, *_: Any, mixer: Mixer, **__: Any) -> Tensor:
    """Gives the stock layer each token's n-gram as a sequence of its own. EOS stands before a path's first token."""
    size, eos = layer.ngram_size, layer.eos_token_id
    grams = convolve(mixer, layer, lambda signal: signal[..., 0].unfold(1, size, 1), ids.reshape(-1, 1) - eos, size - 1)
    return type(layer).forward(layer, grams + eos, None)[:, -1].unflatten(0, ids.shape)


def _ngram_convolution(layer: Any, values: Tensor, *others: Any, mixer: Mixer | None = None, **keywords: Any) -> Tensor:
    if mixer is None:
        return type(layer)._short_conv(layer, values, *others, **keywords)
    return layer.conv1d(values, mixer=mixer, activation="silu")
