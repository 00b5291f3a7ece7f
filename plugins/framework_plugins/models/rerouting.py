"""Sends a stock layer's tokens through the mixer. transformers has an interface for that only in attention.

Only the one module is changed, never its class. Called without a mixer it stays the stock layer, to compare with.
"""

import functools
import importlib
from collections.abc import Callable, Iterator
from functools import partial
from types import MethodType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import conv1d
from transformers.activations import ACT2FN

from framework.errors import first_line
from framework.parallel.mixer import Mixer, convolve
from framework.plugin import install_command


def modules_named(model: nn.Module, *endings: str) -> Iterator[Any]:
    """The modules whose class's name has one of these endings."""
    return (module for module in model.modules() if type(module).__name__.endswith(endings))


def reroute(module: nn.Module, forward: Callable[..., Any]) -> None:
    """Makes `forward(module, ..., mixer=mixer)` serve each call of the module that has a mixer."""
    module.forward = MethodType(partial(_either, forward), module)


def _either(ours: Callable[..., Any], module: nn.Module, /, *inputs: Any, **keywords: Any) -> Any:
    return (type(module).forward if keywords.get("mixer") is None else ours)(module, *inputs, **keywords)


def along_paths(layer: Any, values: Tensor, *, mixer: Mixer, activation: str | None = None) -> Tensor:
    """The forward of a causal `nn.Conv1d`, on [rows, length, channels].

    It is the convolution's own, because ZeRO-3 has a weight whole only inside its module's call.
    """

    def convolution(signal: Tensor) -> Tensor:
        weight = layer.weight  # some families keep it in float32
        mixed = conv1d(signal.mT.to(weight.dtype), weight, layer.bias, dilation=layer.dilation, groups=layer.groups)
        return mixed.mT.to(signal.dtype)

    reach = (layer.kernel_size[0] - 1) * layer.dilation[0]
    mixed = convolve(mixer, layer, convolution, values.flatten(0, 1), reach).view(values.shape)
    return ACT2FN[activation](mixed) if activation else mixed


@functools.cache
def load(module: str) -> ModuleType | Exception:
    """The module, or what importing it raised."""
    try:
        return importlib.import_module(module)
    except Exception as error:  # it starts Triton, which has errors of its own
        return error


def kernels_for(tensor: Tensor, module: str) -> ModuleType | None:
    """A library of Triton kernels, if the tensor is on a GPU and the library imports."""
    return found if tensor.device.type == "cuda" and isinstance(found := load(module), ModuleType) else None


def slow_without(what: str, library: str, error: Exception, extra: str) -> str:
    """The warning for a GPU on which a recurrence's library of kernels does not import."""
    return (
        f"{what} runs in plain torch, which is exact but slow, since {library} does not import "
        f"({first_line(error)}); run `{install_command(extra)}`"
    )
