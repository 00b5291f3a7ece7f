"""Qwen3.5, Qwen3-Next, OLMo hybrid and Kimi Linear, whose layers are mostly a short convolution and a delta rule."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from framework.parallel.mixer import Mixer
from framework_plugins.models import delta_rule
from framework_plugins.models.decoder import Decoder
from framework_plugins.models.rerouting import along_paths, modules_named, reroute


class GatedDelta(Decoder):
    """The family of models with Gated DeltaNet layers, or with Kimi's form of them."""

    layer_types = Decoder.layer_types | {"linear_attention"}

    def handles(self, module_name: str) -> bool:
        return module_name.endswith("_attn.conv1d")

    def check_kernels(self, device: torch.device, training: bool) -> str | None:
        return delta_rule.check(device, training) if "linear_attention" in self.text.layer_types else None

    def prepare(self, model: Any) -> None:
        for layer in modules_named(self.body(model), "GatedDeltaNet", "DeltaAttention", "TextLinearAttention"):
            reroute(layer, _kimi if hasattr(layer, "forget_gate") else _olmo if hasattr(layer, "q_proj") else _qwen)
            reroute(layer.conv1d, along_paths)


def _qwen(layer: Any, hidden_states: Tensor, *, mixer: Mixer, **_: Any) -> Tensor:
    if hasattr(layer, "in_proj_qkvz"):
        joined = layer.in_proj_qkvz(hidden_states), layer.in_proj_ba(hidden_states)
        *parts, gate, write, rate = layer.fix_query_key_value_ordering(*joined)
        qkv = torch.cat([part.flatten(2) for part in parts], dim=2)
    else:
        projections = layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_b, layer.in_proj_a
        qkv, gate, write, rate = (projection(hidden_states) for projection in projections)
    out = _gated_delta_net(layer, mixer, qkv, rate, write.sigmoid())
    return layer.out_proj(layer.norm(out, gate.reshape(out.shape)).view(*hidden_states.shape[:2], -1))


def _olmo(layer: Any, hidden_states: Tensor, *, mixer: Mixer, **_: Any) -> Tensor:
    write = layer.b_proj(hidden_states).sigmoid() * (2.0 if layer.allow_neg_eigval else 1.0)
    out = _gated_delta_net(layer, mixer, _joined_qkv(layer, hidden_states), layer.a_proj(hidden_states), write)
    gate = layer.g_proj(hidden_states).view(out.shape)
    return layer.o_proj(layer.o_norm(out, gate).view(*hidden_states.shape[:2], -1))


def _kimi(layer: Any, hidden_states: Tensor, *, mixer: Mixer, **_: Any) -> Tensor:
    """Here each channel of a key has a decay of its own."""
    qkv, shapes = _joined_qkv(layer, hidden_states), [(layer.num_heads, layer.head_dim)] * 3
    out = _mixed(layer, mixer, qkv, shapes, layer.forget_gate(hidden_states), layer.b_proj(hidden_states).sigmoid())
    gate = layer.g_b_proj(layer.g_a_proj(hidden_states)).view(out.shape)
    return layer.o_proj(layer.o_norm(out, gate).view(*hidden_states.shape[:2], -1))


def _joined_qkv(layer: Any, hidden: Tensor) -> Tensor:
    return torch.cat([projection(hidden) for projection in (layer.q_proj, layer.k_proj, layer.v_proj)], dim=2)


def _gated_delta_net(layer: Any, mixer: Mixer, qkv: Tensor, rate: Tensor, write: Tensor) -> Tensor:
    log_decay = -layer.A_log.float().exp() * softplus(rate.float() + layer.dt_bias)
    keys, values = (layer.num_k_heads, layer.head_k_dim), (layer.num_v_heads, layer.head_v_dim)
    return _mixed(layer, mixer, qkv, (keys, keys, values), log_decay[..., None], write)


def _mixed(
    layer: Any, mixer: Mixer, qkv: Tensor, shapes: Sequence[tuple[int, int]], log_decay: Tensor, write: Tensor
) -> Tensor:
    """The convolution and then the rule, as [tokens * heads, value size]. `shapes` are the heads of q, k and v."""
    convolved = layer.conv1d(qkv, mixer=mixer, activation=layer.activation).flatten(0, 1)
    parts = convolved.split([heads * size for heads, size in shapes], dim=1)
    inputs = [part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True)]
    gates = log_decay.flatten(0, 1), write.flatten(0, 1)[..., None]
    return mixer.scan(layer, delta_rule.Rule(), [*inputs, *gates], []).flatten(0, 1)
