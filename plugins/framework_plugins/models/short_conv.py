"""LFM2 and its kin, whose layers are mostly a short convolution between two gates."""

from typing import Any

from torch import Tensor

from framework.parallel.mixer import Mixer
from framework_plugins.models.decoder import Decoder
from framework_plugins.models.rerouting import along_paths, modules_named, reroute


class ShortConv(Decoder):
    """The family of models with gated short convolutions."""

    layer_types = Decoder.layer_types | {"conv"}
    convolutions = ("conv.conv",)

    def prepare(self, model: Any) -> None:
        for layer in modules_named(self.body(model), "ShortConv"):
            reroute(layer, _gated)
            reroute(layer.conv, along_paths)


def _gated(layer: Any, hidden_states: Tensor, *, mixer: Mixer, **_: Any) -> Tensor:
    before, after, values = layer.in_proj(hidden_states).chunk(3, dim=-1)
    return layer.out_proj(after * layer.conv(before * values, mixer=mixer))
