"""Attention for a batch of small tiles under an explicit mask, with no gradient: what decoding needs."""

import torch
from torch import Tensor

from framework.parallel.kernels import DEFAULT_KERNEL, obstacle
from framework.parallel.kernels.base import Qkv, Scoring
from framework.parallel.kernels.plain import float32_product

# What a mask adds to a hidden score. It is finite, so that a query that sees nothing gets a low log-sum-exp, not NaN.
HIDDEN = -(2.0**24)
KEYS_MULTIPLE = 16  # CUDA's kernel wants the rows of a mask aligned


def masked_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scoring: Scoring, kernel: str = DEFAULT_KERNEL
) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp, for tensors of [tiles, heads, tokens, size]. Scores are float32.

    `mask` is [tiles, 1, queries, keys] in the dtype of `q`: 0 or HIDDEN. It must hold the window, if there is one.
    The flash-attention libraries take no masks, so each `kernel` but the tiled one stands for PyTorch's own.
    """
    if kernel == "tiled" or obstacle(DEFAULT_KERNEL, q, v, scoring):
        return _plain(q, k, v, mask, scoring)
    qkv, aten = Qkv(q, k, v).of_one_size(), torch.ops.aten
    if q.device.type == "cpu":
        out, lse = aten._scaled_dot_product_flash_attention_for_cpu(*qkv, attn_mask=mask, scale=scoring.scale)
    else:
        out, lse, _, _ = aten._scaled_dot_product_efficient_attention(
            *qkv, mask.expand(-1, q.shape[1], -1, -1), compute_log_sumexp=True, scale=scoring.scale
        )
    return out[..., : v.shape[3]], lse[:, :, : q.shape[2]]  # CUDA's kernel pads the latter


def _plain(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
    scores = float32_product(q.flatten(0, 1), k.flatten(0, 1)).unflatten(0, q.shape[:2])
    if scoring.softcap is None:
        scores.mul_(scoring.scale)
    else:
        scores.mul_(scoring.scale / scoring.softcap).tanh_().mul_(scoring.softcap)
    lse = scores.add_(mask).logsumexp(3)
    return scores.softmax(3).to(v.dtype) @ v, lse
