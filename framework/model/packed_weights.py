"""Faster products for decoding on a CPU, from copies of the weights in oneDNN's own layout.

A plain matrix product rearranges its weight in each call, which for a few rows takes as long as the arithmetic.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from framework.model.head import Head

_SMALLEST = 2**16  # numbers in a weight; below that, the call costs more than it saves
_MOST_BYTES = 4 * 2**30  # of all copies; the weights that come after stay as they are
_TYPICAL_ROWS = 8  # only a hint for the layout


@contextmanager
def packed_weights(model: nn.Module, head: Head) -> Iterator[None]:
    """Inside, the large float32 linear layers of a model on an x86 CPU use such copies, and give no gradient.

    `head` stands for the model's output layer. The weights must not change meanwhile.
    """
    layers: list[Any] = [
        layer for layer in model.modules() if type(layer) is nn.Linear and "forward" not in vars(layer)
    ]
    replaced, room = [], _MOST_BYTES
    try:
        for layer in (head, *(layer for layer in layers if layer.weight is not head.weight)):
            if _gains(layer.weight) and layer.weight.nbytes <= room:
                room -= layer.weight.nbytes
                copy = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), _TYPICAL_ROWS)
                name, bias = ("product", None) if layer is head else ("forward", layer.bias)
                vars(layer)[name] = partial(_linear, copy, bias)
                replaced.append((layer, name))
        yield
    finally:
        for layer, name in replaced:
            del vars(layer)[name]


def _gains(weight: Tensor) -> bool:
    x86 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return x86 and weight.device.type == "cpu" and weight.dtype == torch.float32 and weight.numel() >= _SMALLEST


def _linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    if not inputs.numel():
        return inputs.new_empty(*inputs.shape[:-1], len(weight))
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
