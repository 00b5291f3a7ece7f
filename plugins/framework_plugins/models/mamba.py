"""Nemotron-H, Granite 4, Falcon-H1 and Bamba, which mix Mamba-2 layers with attention."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from framework.parallel.mixer import Mixer
from framework_plugins.models import state_space
from framework_plugins.models.decoder import Decoder
from framework_plugins.models.rerouting import along_paths, modules_named, reroute


class Mamba(Decoder):
    """The family of hybrids with Mamba-2 layers."""

    layer_types = Decoder.layer_types | {"linear_attention", "hybrid", "mlp", "moe"}

    @property
    def logit_scale(self) -> float:
        return super().logit_scale * getattr(self.text, "lm_head_multiplier", 1.0)

    def handles(self, module_name: str) -> bool:
        return module_name.endswith(("mamba.conv1d", "mixer.conv1d"))

    def check_kernels(self, device: torch.device, training: bool) -> str | None:
        return state_space.check(device)

    def prepare(self, model: Any) -> None:
        for layer in modules_named(self.body(model), "Mixer", "MambaLayer"):
            reroute(layer, _mamba)
            reroute(layer.conv1d, along_paths)


def _mamba(layer: Any, hidden_states: Tensor, *, mixer: Mixer, **_: Any) -> Tensor:
    if hasattr(layer, "mup_vector"):  # Falcon-H1 scales what goes into the projection, and each part that comes out
        projected = layer.in_proj(hidden_states * layer.ssm_in_multiplier) * layer.mup_vector
    else:
        projected = layer.in_proj(hidden_states)
    width, heads = layer.intermediate_size, layer.num_heads
    gate, signal, rate = projected.split([width, layer.conv_dim, heads], dim=2)
    signal = layer.conv1d(signal, mixer=mixer, activation=layer.activation).flatten(0, 1)
    values, both = signal.split([width, layer.conv_dim - width], dim=1)
    values, (keys, queries) = values.unflatten(1, (heads, -1)), both.unflatten(1, (2, layer.n_groups, -1)).unbind(1)
    step = softplus(rate.flatten(0, 1).float() + layer.dt_bias).clamp(*layer.time_step_limit)

    inputs, decay_rate = [queries, keys, values, step[..., None]], -layer.A_log.float().exp()
    out = mixer.scan(layer, state_space.Rule(layer.chunk_size), inputs, [decay_rate[:, None]])
    out = (out.float() + layer.D[:, None] * values).view(gate.shape)
    gated = layer.norm(out, gate) if getattr(layer, "mamba_rms_norm", True) else out * silu(gate)
    return layer.out_proj(gated.to(hidden_states.dtype))
