"""Attention over a plan's rectangles: the only code that depends on the device.

- `base`: what all kernels take and give, and how partial results merge.
- `varlen`: how rectangles become the sequences of a flash-attention call on CUDA; `flash` has the libraries' calls.
- `cpu`: PyTorch's fused CPU kernel.
- `tiled`: plain torch, for all that those lack; `tiling` cuts its rectangles.
- `masked`: small tiles under an explicit mask, for decoding.
- `products`: 16-bit matrix products with a float32 result.
"""

import torch
from torch import Tensor

from framework.parallel.kernels.base import Kernel, Scoring
from framework.parallel.kernels.flash import FLASH
from framework.parallel.kernels.plain import FusedCpu, Tiled

DEFAULT_KERNEL = "torch"  # needs nothing installed, and nothing set up
WIDEST_HEAD = 256  # that the fused kernels take on CUDA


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
