"""Nemotron-H, Granite 4, Falcon-H1 and Bamba, which mix Mamba-2 layers with attention.

The recurrence (Dao and Gu, 2024) runs in the Mamba kernels on CUDA, and otherwise in plain torch. Each head has a
matrix S of [value size, key size] and a negative rate. The paper's C, B and x are q, k and v here:

    S = exp(step rate) S + (step v) k;    out = S q

q, k and v are [batch, length, heads, size], where q and k may have fewer heads, and the step is float32.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus

from framework.parallel.mixer import Mixer, State
from framework_plugins.models import rerouting
from framework_plugins.models.decoder import Decoder
from framework_plugins.models.rerouting import along_paths, modules_named, reroute

_KERNELS = "mamba_ssm.ops.triton.ssd_combined"
_CHUNK = 64


class Mamba(Decoder):
    """The family of hybrids with Mamba-2 layers."""

    layer_types = Decoder.layer_types | {"linear_attention", "hybrid", "mlp", "moe"}
    convolutions = ("mamba.conv1d", "mixer.conv1d")

    @property
    def logit_scale(self) -> float:
        return super().logit_scale * getattr(self.text, "lm_head_multiplier", 1.0)

    def check_kernels(self, device: torch.device, training: bool) -> str | None:
        if device.type == "cuda" and isinstance(error := rerouting.load(_KERNELS), Exception):
            return rerouting.slow_without("Mamba-2", "mamba-ssm", error, "mamba")
        return None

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
    out = mixer.scan(layer, Rule(layer.chunk_size), inputs, [decay_rate[:, None]])
    out = (out.float() + layer.D[:, None] * values).view(gate.shape)
    gated = layer.norm(out, gate) if getattr(layer, "mamba_rms_norm", True) else out * silu(gate)
    return layer.out_proj(gated.to(hidden_states.dtype))


@dataclass(frozen=True)
class Rule:
    """The `Recurrence` on the inputs q, k, v and step, whose one weight is the rate."""

    kernel_chunk: int
    ignores_zeros = True

    def __call__(
        self, inputs: Sequence[Tensor], weights: Sequence[Tensor], state: State | None
    ) -> tuple[Tensor, State]:
        (q, k, v, step), (rate,) = inputs, weights
        (matrix,) = state or (v.new_zeros(len(v), *v.shape[2:], k.shape[3], dtype=torch.float32),)
        if v.shape[1] > 1 and (kernels := rerouting.kernels_for(v, _KERNELS)):
            out, matrix = kernels.mamba_chunk_scan_combined(
                v, step[..., 0], rate[:, 0], k, q, self.kernel_chunk, initial_states=matrix, return_final_states=True
            )
            return out, (matrix.float(),)
        q, k = (part.repeat_interleave(v.shape[2] // part.shape[2], dim=2) for part in (q, k))
        parts = q.float(), k.float(), step * v, step * rate
        out, matrix = _by_chunks([part.transpose(1, 2) for part in parts], matrix)
        return out.transpose(1, 2).to(v.dtype, memory_format=torch.contiguous_format), (matrix,)


def _by_chunks(parts: Sequence[Tensor], matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The rule on tensors of [batch, heads, length, size]. Only the matrix passes from one chunk to the next."""
    length = parts[0].shape[2]
    side = min(_CHUNK, length)
    q, k, written, log_decay = (pad(part, (0, 0, 0, -length % side)).unflatten(2, (-1, side)) for part in parts)
    # [i, j] is the decay from token j to token i. Summing just those terms keeps a huge earlier one from rounding it.
    between = log_decay.expand(-1, -1, -1, -1, side).tril(-1).cumsum(3).exp().tril()
    since_start = log_decay.cumsum(3).exp()
    added = (written.mT * between[..., -1:, :]) @ k
    before = []
    for decay, more in zip(since_start[..., -1:, :].unbind(2), added.unbind(2), strict=True):
        before.append(matrix)
        matrix = torch.addcmul(more, decay, matrix)
    out = (q @ k.mT * between) @ written + since_start * (q @ torch.stack(before, dim=2).mT)
    return out.flatten(2, 3)[:, :, :length], matrix
