"""Qwen4: Gated DeltaNet, sparse attention over blocks of keys, and in its MoE form embeddings of n-grams."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor

from framework.parallel.mixer import Budget, Mixer, convolve
from framework_plugins.models.gated_delta import GatedDelta
from framework_plugins.models.rerouting import along_paths, modules_named, reroute
from framework_plugins.models.sparse import Sparse, selected, stock_functions


class Qwen4(Sparse, GatedDelta):
    """The family of Qwen4's dense and MoE models."""

    layer_types = Sparse.layer_types | GatedDelta.layer_types

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.span = self.text.indexer_compress_ratio

    def handles(self, module_name: str) -> bool:
        return super().handles(module_name) or module_name.endswith("ple.conv1d")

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
        rotate = stock_functions(layer).apply_rotary_pos_emb
        q = rotate(layer.q_layernorm(q), cos=cos, sin=sin, unsqueeze_dim=2)
        k = rotate(layer.k_layernorm(k)[:, :, None], cos=first_cos, sin=first_sin, unsqueeze_dim=2)[:, :, 0]
        return selected(layer, mixer, q, k, q.new_ones(q.shape[:3]), Budget(layer.token_budget // span, span))


def _ngrams(layer: Any, ids: Tensor, *_: Any, mixer: Mixer, **__: Any) -> Tensor:
    """Gives the stock layer each token's n-gram as a sequence of its own. EOS stands before a path's first token."""
    size, eos = layer.ngram_size, layer.eos_token_id
    grams = convolve(mixer, layer, lambda signal: signal[..., 0].unfold(1, size, 1), ids.reshape(-1, 1) - eos, size - 1)
    return type(layer).forward(layer, grams + eos, None)[:, -1].unflatten(0, ids.shape)


def _ngram_convolution(layer: Any, values: Tensor, *others: Any, mixer: Mixer | None = None, **keywords: Any) -> Tensor:
    if mixer is None:
        return type(layer)._short_conv(layer, values, *others, **keywords)
    return layer.conv1d(values, mixer=mixer, activation="silu")
