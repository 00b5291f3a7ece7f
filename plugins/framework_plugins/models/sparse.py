"""DeepSeek-V3.2 and GLM, whose attention sees only the keys that an indexer selects."""

import inspect
import sys
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from framework.errors import UserError
from framework.parallel.mixer import Budget, Index, Mixer, select
from framework_plugins.models.decoder import Decoder
from framework_plugins.models.rerouting import modules_named, reroute

_MASK_BUILDER = "build_attention_mask_from_topk"


class Sparse(Decoder):
    """The family of models with DeepSeek's sparse attention. A subclass may have another `indexer`."""

    layer_types = Decoder.layer_types | {"indexed_attention"}
    selects_keys = True
    span = 1  # the positions in a block of keys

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
        for attention in _attentions(model):
            reroute(attention, partial(_without_mask(attention), selection_span=self.span))
            if attention.indexer is not None:  # or it takes an earlier layer's selection
                reroute(attention.indexer, self.indexer)
                attention.indexer.requires_grad_(False)  # a selection has no gradient

    @staticmethod
    @torch.no_grad()
    def indexer(layer: Any, hidden_states: Tensor, *, mixer: Mixer, **given: Any) -> Tensor:
        """The forward of the stock indexer. It gives the selected blocks, as [rows, length, blocks]."""
        q = layer.wq_b(given["q_resid"]).unflatten(2, (layer.n_heads, -1))
        k = layer.k_norm(layer.wk(hidden_states))[:, :, None]
        stock, size = stock_functions(layer), layer.qk_rope_head_dim
        interleaved = layer.config.model_type.startswith("glm")
        rotate = stock.apply_rotary_pos_emb_interleave if interleaved else stock.apply_rotary_pos_emb
        turned = rotate(q[..., :size], k[..., :size], *given["position_embeddings"], unsqueeze_dim=2)
        q, k = (torch.cat([front, whole[..., size:]], dim=3) for front, whole in zip(turned, (q, k), strict=True))
        return selected(layer, mixer, q, k[:, :, 0], head_weights(layer, hidden_states), Budget(layer.index_topk))


def selected(layer: nn.Module, mixer: Mixer, q: Tensor, k: Tensor, weights: Tensor, budget: Budget) -> Tensor:
    """`select` for tensors of [rows, length, ...]. The stock scores also have a positive factor, which ranks alike."""
    index = Index(q.flatten(0, 1), k.flatten(0, 1), weights.flatten(0, 1).float())
    return select(mixer, layer, index, budget).unflatten(0, q.shape[:2])


def head_weights(indexer: Any, hidden_states: Tensor) -> Tensor:
    """Each head's weight in a score, from a projection that the stock class may keep in float32."""
    widened = next(indexer.weights_proj.parameters()).dtype == torch.float32
    return indexer.weights_proj(hidden_states.float() if widened else hidden_states)


def stock_functions(layer: nn.Module) -> Any:
    """The module of transformers that the layer's class is from."""
    return sys.modules[type(layer).__module__]


def _attentions(model: nn.Module) -> list[Any]:
    return [module for module in modules_named(model, "Attention") if hasattr(module, "indexer")]


def _without_mask(attention: nn.Module) -> FunctionType:
    """The stock forward, but for the mask of [queries, keys] that it builds from a selection."""
    stock = inspect.unwrap(type(attention).forward)
    names = stock.__globals__ | {_MASK_BUILDER: lambda *_, **__: None}
    return FunctionType(stock.__code__, names, stock.__name__, stock.__defaults__, stock.__closure__)
