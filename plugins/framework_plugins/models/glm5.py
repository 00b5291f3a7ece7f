"""GLM-5 Next: Kimi's delta rule, and sparse attention over blocks of keys."""

from typing import Any

import torch
from torch import Tensor

from framework.errors import UserError
from framework.parallel.mixer import Budget, Mixer, convolve
from framework_plugins.models.gated_delta import GatedDelta
from framework_plugins.models.sparse import Sparse, head_weights, selected


class Glm5Next(Sparse, GatedDelta):
    """The family of GLM-5 Next."""

    layer_types = Sparse.layer_types | GatedDelta.layer_types

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.span = self.text.index_kpool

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
        return selected(layer, mixer, q, k, head_weights(layer, hidden_states), Budget(layer.index_topk // span, span))
