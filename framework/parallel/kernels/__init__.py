"""Attention over a plan's rectangles: the only code that depends on the device.

- `base`: what all kernels take and give.
- `totals`, `triton_combine`: how the calls' partial results become one.
- `flash`: the flash-attention libraries on CUDA.
- `plain`: PyTorch's fused CPU kernel, and tiles in plain torch for all that the fused kernels lack.
- `check`: a fused kernel against the tiled one, on a small tree.

Here are the choice among them, and attention under an explicit mask, which decoding needs.
"""

import torch
from torch import Tensor

from framework.parallel.kernels.base import Kernel, Qkv, Scoring
from framework.parallel.kernels.flash import FLASH
from framework.parallel.kernels.plain import FusedCpu, Tiled, float32_product

DEFAULT_KERNEL = "torch"  # needs nothing installed, and nothing set up
WIDEST_HEAD = 256  # that the fused kernels take on CUDA
# What a mask adds to a hidden score. It is finite, so that a query that sees nothing gets a low log-sum-exp, not NaN.
HIDDEN = -(2.0**24)
KEYS_MULTIPLE = 16  # CUDA's kernel wants the rows of a mask aligned


def kernel_for(q: Tensor, v: Tensor, scoring: Scoring, name: str = DEFAULT_KERNEL) -> Kernel:
    """The kernel that `sp.kernel` calls `name`, or the tiled one for tensors that it does not take."""
    if name == "tiled" or obstacle(name, q, v, scoring):
        return Tiled()
    return FusedCpu() if q.device.type == "cpu" else FLASH[name]


def obstacle(name: str, q: Tensor, v: Tensor, scoring: Scoring) -> str | None:
    """Why the fused kernel `name` does not take such tensors, if it does not."""
    kernel, size = FLASH[name], max(q.shape[-1], v.shape[-1])
    if scoring.selection is not None:
        return "takes no selection of keys"
    if scoring.softcap is not None and not kernel.soft_caps:
        return "has no soft caps"
    if q.device.type != "cuda":
        return None if (name, q.device.type) == ("torch", "cpu") else "needs a CUDA device"
    if q.dtype == torch.float32:
        return "needs model.dtype=bfloat16"
    if size % 8 or size > WIDEST_HEAD:
        return f"takes no heads of size {size}"
    major, minor = torch.cuda.get_device_capability(q.device)
    return None if major in kernel.generations else f"is not for GPUs of compute capability {major}.{minor}"


def masked_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scoring: Scoring, kernel: str = DEFAULT_KERNEL
) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp of a batch of small tiles, each [tiles, heads, tokens, size], with no gradient.

    `mask` is [tiles, 1, queries, keys] in the dtype of `q`: 0 or HIDDEN. It must hold the window, if there is one.
    The flash-attention libraries take no masks, so each `kernel` but the tiled one stands for PyTorch's own.
    """
    if kernel == "tiled" or obstacle(DEFAULT_KERNEL, q, v, scoring):
        return _plain_masked(q, k, v, mask, scoring)
    qkv, aten = Qkv(q, k, v).of_one_size(), torch.ops.aten
    if q.device.type == "cpu":
        out, lse = aten._scaled_dot_product_flash_attention_for_cpu(*qkv, attn_mask=mask, scale=scoring.scale)
    else:
        out, lse, _, _ = aten._scaled_dot_product_efficient_attention(
            *qkv, mask.expand(-1, q.shape[1], -1, -1), compute_log_sumexp=True, scale=scoring.scale
        )
    return out[..., : v.shape[3]], lse[:, :, : q.shape[2]]  # CUDA's kernel pads the latter


def _plain_masked(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
    scores = float32_product(q.flatten(0, 1), k.flatten(0, 1)).unflatten(0, q.shape[:2])
    if scoring.softcap is None:
        scores.mul_(scoring.scale)
    else:
        scores.mul_(scoring.scale / scoring.softcap).tanh_().mul_(scoring.softcap)
    lse = scores.add_(mask).logsumexp(3)
    return scores.softmax(3).to(v.dtype) @ v, lse
