"""PyTorch's fused CPU kernel, one call for each rectangle."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from framework.parallel.kernels.base import Merged, Qkv, Scoring, Upstream
from framework.parallel.kernels.tiling import tiles
from framework.parallel.plan import Plan
from framework.parallel.rectangles import Shape

_MASKED_QUERIES = 256


class FusedCpu:
    """The CPU's flash attention. The public function hides the log-sum-exp, so this calls the operators beneath it."""

    def forward(self, qkv: Qkv, plan: Plan, scoring: Scoring, merged: Merged) -> None:
        q, k, v = map(_batched, qkv.of_one_size())
        for rows, keys, arguments in _calls(plan, scoring, q):
            out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                q[:, :, rows], k[:, :, keys], v[:, :, keys], **arguments
            )
            merged.add(rows, out[0].transpose(0, 1), lse[0].T)

    def backward(self, qkv: Qkv, plan: Plan, scoring: Scoring, upstream: Upstream, grads: Qkv) -> None:
        q, k, v = map(_batched, qkv.of_one_size())
        for rows, keys, arguments in _calls(plan, scoring, q):
            grad, out, lse = map(_batched, upstream.select(rows).widened(v.shape[-1]))
            parts = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                grad, q[:, :, rows], k[:, :, keys], v[:, :, keys], out, lse, **arguments
            )
            for total, where, part in zip(grads, (rows, keys, keys), parts, strict=True):
                total[where].add_(part[0, :, :, : total.shape[-1]].transpose(0, 1))


def _batched(tensor: Tensor) -> Tensor:
    """[tokens, heads, ...] as [1, heads, tokens, ...]. The operators take the last stride to be 1."""
    return (tensor if tensor.stride(-1) == 1 else tensor.contiguous()).transpose(0, 1)[None]


def _calls(plan: Plan, scoring: Scoring, like: Tensor) -> Iterator[tuple[slice, slice, dict[str, Any]]]:
    common = {"dropout_p": 0.0, "scale": scoring.scale}
    for rectangle in plan.rectangles:
        q_start, q_end, k_start, k_end, shape, window = rectangle
        if shape != Shape.TRAILING and not window:
            yield slice(q_start, q_end), slice(k_start, k_end), common | {"is_causal": shape == Shape.CAUSAL}
            continue
        if window:  # which hides nothing from the first queries, so that they need no mask
            yield slice(q_start, q_start + window), slice(k_start, k_start + window), common | {"is_causal": True}
        for rows, keys, hidden in tiles(rectangle, _MASKED_QUERIES, None, like.device, skip=window):
            mask = None if hidden is None else like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
            yield rows, keys, common | {"is_causal": False, "attn_mask": mask}
