"""Qwen3.5 and Qwen3-Next, whose layers are mostly Gated DeltaNet: a short convolution, then a recurrence."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv1d, softplus
from transformers.activations import ACT2FN

from framework.parallel.mixer import Mixer, State
from framework_plugins.models import delta_rule
from framework_plugins.models.decoder import Decoder


class GatedDelta(Decoder):
    """The family of models with Gated DeltaNet layers."""

    layer_types = Decoder.layer_types | {"linear_attention"}

    def handles(self, module_name: str) -> bool:
        return module_name.endswith("linear_attn.conv1d")

    def check_kernels(self, device: torch.device, training: bool) -> str | None:
        return delta_rule.check(device, training) if "linear_attention" in self.text.layer_types else None

    def prepare(self, model: Any) -> None:
        """Reroutes each such layer to the mixer. transformers has no interface for them, as it has for attention."""
        for layer in model.modules():
            if type(layer).__name__.endswith("GatedDeltaNet"):
                layer.forward = MethodType(_layer_forward, layer)
                layer.conv1d.forward = MethodType(_convolution_forward, layer.conv1d)


def _layer_forward(layer: Any, hidden_states: Tensor, mixer: Mixer | None = None, **others: Any) -> Tensor:
    if mixer is None:
        return type(layer).forward(layer, hidden_states, **others)
    *qkv, gate, write, decay = (part.flatten(0, 1) for part in _projections(layer, hidden_states))
    log_decay = -layer.A_log.float().exp() * softplus(decay.float() + layer.dt_bias)
    # One message carries all inputs between ranks, in their common dtype, so the decay travels as two halves.
    coarse = log_decay.to(write.dtype)
    gates = torch.stack([write.sigmoid(), coarse, (log_decay - coarse).to(write.dtype)], dim=-1)
    out = layer.conv1d(*qkv, gates, mixer=mixer, rule=_Rule(layer.activation))
    size = layer.head_v_dim
    return layer.out_proj(layer.norm(out.reshape(-1, size), gate.reshape(-1, size)).view(*hidden_states.shape[:2], -1))


def _projections(layer: Any, hidden: Tensor) -> tuple[Tensor, ...]:
    """Query, key, value and output gate as [rows, length, heads, size]; write strength and decay for each head."""
    if hasattr(layer, "in_proj_qkvz"):
        return layer.fix_query_key_value_ordering(layer.in_proj_qkvz(hidden), layer.in_proj_ba(hidden))
    q, k, v = layer.in_proj_qkv(hidden).split([layer.key_dim, layer.key_dim, layer.value_dim], dim=-1)
    by_head = [part.unflatten(-1, (layer.num_k_heads, -1)) for part in (q, k)]
    by_head += [part.unflatten(-1, (layer.num_v_heads, -1)) for part in (v, layer.in_proj_z(hidden))]
    return *by_head, layer.in_proj_b(hidden), layer.in_proj_a(hidden)


def _convolution_forward(convolution: Any, *inputs: Tensor, mixer: Mixer, rule: "_Rule") -> Tensor:
    """Runs the scan inside the convolution's call, because that is when ZeRO-3 has its weight whole."""
    qkv = inputs[:3]
    filters = convolution.weight.split([part.shape[1] * part.shape[2] for part in qkv])
    by_head = [taps.reshape(part.shape[1], -1).clone() for taps, part in zip(filters, qkv, strict=True)]
    return mixer.scan(convolution, rule, inputs, by_head)


@dataclass(frozen=True)
class _Rule:
    """The convolution and the delta rule as a `Recurrence`. The state is the last inputs and the rule's matrix."""

    activation: str

    def __call__(
        self, inputs: Sequence[Tensor], weights: Sequence[Tensor], state: State | None
    ) -> tuple[Tensor, State]:
        *qkv, gates = inputs
        signal = torch.cat([part.flatten(2) for part in qkv], dim=2).transpose(1, 2)  # [batch, channels, length]
        batch, channels, length = signal.shape
        taps = torch.cat([weight.flatten() for weight in weights]).view(channels, 1, -1)
        history, matrix = state or (signal.new_zeros(batch, channels, taps.shape[2] - 1), None)
        signal = torch.cat([history, signal], dim=2)
        mixed = ACT2FN[self.activation](conv1d(signal, taps, groups=channels)).transpose(1, 2)

        pieces = mixed.split([part.shape[2] * part.shape[3] for part in qkv], dim=2)
        q, k, v = (piece.reshape(part.shape) for piece, part in zip(pieces, qkv, strict=True))
        q, k = (part.repeat_interleave(v.shape[2] // part.shape[2], dim=2) for part in (q, k))
        out, matrix = delta_rule.run(q, k, v, gates[..., 1].float() + gates[..., 2], gates[..., 0], matrix)
        return out, (signal[:, :, length:].clone(), matrix)  # a view would keep the whole segment's inputs alive
