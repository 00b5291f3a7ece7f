"""The arithmetic that a training pass needs, and the share of a GPU's peak rate that this is."""

from collections.abc import Sequence

import torch

from framework.planning.shape import ModelShape
from framework.planning.workload import PackSize

# Dense bfloat16 FLOP/s from NVIDIA's data sheets, by a part of the device's name. The first that matches counts.
_PEAKS = {
    "GB200": 2500e12,
    "B200": 2250e12,
    "H200 NVL": 835e12,
    "H200": 989e12,
    "H100 NVL": 835e12,
    "H100 PCIe": 756e12,
    "H100": 989e12,
    "A100": 312e12,
    "L40S": 362e12,
}


def training_flops(shape: ModelShape, packs: Sequence[PackSize], adapter: bool) -> float:
    """Of the products in one forward and one backward pass: not what checkpointing repeats, nor an adapter's own.

    Backward costs two forward passes, but for a frozen weight, which needs no gradient of its own.
    """
    windows = [layer.window for layer in shape.layers if layer.attends]
    weights = sum(layer.active for layer in shape.layers)
    products = sum(pack.tokens * weights + pack.targets * shape.head for pack in packs)
    pairs = sum(windows.count(window) * pack.pairs(window) for window in set(windows) for pack in packs)
    return 2 * products * (2 if adapter else 3) + 12 * pairs * shape.query_width


def peak_flops(device: torch.device, dtype: torch.dtype) -> float | None:
    """The device's peak rate, if it is known."""
    if device.type != "cuda" or dtype != torch.bfloat16:
        return None
    name = torch.cuda.get_device_name(device)
    return next((peak for part, peak in _PEAKS.items() if part in name and "MIG" not in name), None)
