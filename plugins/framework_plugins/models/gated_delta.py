"""Qwen3.5, Qwen3-Next, OLMo hybrid and Kimi Linear, whose layers are mostly a short convolution and a delta rule.

The gated delta rule (Yang et al., 2024) runs in flash-linear-attention's kernels on CUDA, and otherwise in plain torch.
Each head has a matrix S of [key size, value size]. With q and k of unit length, a token does

    S = exp(log_decay) S;    S = S + k (write (v - k S));    out = q S / sqrt(key size)

q, k and v are [batch, length, heads, size], and the two gates [batch, length, heads]. In Kimi's form, `log_decay` has
a value for each row of S, and so the shape of k.
"""

import importlib
import importlib.util
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from framework.errors import UserError
from framework.parallel.mixer import Mixer, State
from framework_plugins.models import rerouting
from framework_plugins.models.decoder import Decoder
from framework_plugins.models.rerouting import along_paths, modules_named, reroute

_KERNELS, _KIMI_KERNELS = "fla.ops.gated_delta_rule", "fla.ops.kda"
_CHUNK, _KIMI_CHUNK = 64, 16  # Kimi's form holds [chunk, chunk, key size] decays for each


class GatedDelta(Decoder):
    """The family of models with Gated DeltaNet layers, or with Kimi's form of them."""

    layer_types = Decoder.layer_types | {"linear_attention"}
    convolutions: ClassVar[tuple[str, ...]] = ("_attn.conv1d",)

    def check_kernels(self, device: torch.device, training: bool) -> str | None:
        """Warns if a GPU will run the plain rule. Raises UserError where the kernels' backward pass would fail."""
        if device.type != "cuda" or "linear_attention" not in self.text.layer_types:
            return None
        if isinstance(error := rerouting.load(_KERNELS), Exception):
            return rerouting.slow_without("The delta rule", "flash-linear-attention", error, "fla")
        triton = importlib.import_module("triton").__version__
        faulty = (3, 4, 0) <= tuple(map(int, triton.partition("+")[0].split(".")[:3])) < (3, 7, 1)
        hopper = torch.cuda.get_device_capability(device)[0] == 9
        if training and faulty and hopper and importlib.util.find_spec("tilelang") is None:
            raise UserError(
                f"flash-linear-attention refuses Gated DeltaNet's backward pass on Hopper GPUs with Triton {triton}, "
                "which computes it wrongly; run `pip install tilelang`, or install a torch with Triton 3.7.1 or later"
            )
        return None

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
    return mixer.scan(layer, Rule(), [*inputs, *gates], []).flatten(0, 1)


class Rule:
    """The `Recurrence` on q, k, v and the two gates, each [batch, length, heads, size]. Values may have more heads."""

    ignores_zeros = True

    def __call__(self, inputs: Sequence[Tensor], _: Sequence[Tensor], state: State | None) -> tuple[Tensor, State]:
        q, k, v, log_decay, write = inputs
        q, k = (part.repeat_interleave(v.shape[2] // part.shape[2], dim=2) for part in (q, k))
        out, matrix = run(q, k, v, log_decay.squeeze(3), write[..., 0], state[0] if state else None)
        return out, (matrix,)


def run(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, write: Tensor, matrix: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The outputs and the last matrix, in float32. With no `matrix`, it starts from zeros."""
    decoding, kimi = q.shape[1] == 1 and not torch.is_grad_enabled(), log_decay.ndim == 4
    if kernels := rerouting.kernels_for(q, _KIMI_KERNELS if kimi else _KERNELS):
        name = ("fused_recurrent_" if decoding else "chunk_") + ("kda" if kimi else "gated_delta_rule")
        given = {"q": q, "k": k, "v": v, "g": log_decay, "beta": write}
        how = {"initial_state": matrix, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        out, matrix = getattr(kernels, name)(**(given if decoding else _in_one_row(given, kimi)), **how)
        return out.reshape(v.shape), matrix
    if matrix is None:
        matrix = q.new_zeros(len(q), q.shape[2], q.shape[3], v.shape[3], dtype=torch.float32)
    gates = log_decay.float().reshape(*write.shape, -1), write.float()[..., None]
    parts = _unit(q) * q.shape[3] ** -0.5, _unit(k), v.float(), *gates
    arguments = [part.transpose(1, 2) for part in parts] + [matrix]
    out, matrix = (_one_token if decoding else _by_chunks)(*arguments)
    return out.transpose(1, 2).to(v.dtype, memory_format=torch.contiguous_format), matrix


def _in_one_row(given: dict[str, Tensor], kimi: bool) -> dict[str, Any]:
    """A batch as the sequences of a batch of one, since the kernels are compiled and tuned again for each batch size.

    Left to itself, the library would read the offsets from the device to list the chunks, which stops the host.
    """
    (batch, length), device = given["q"].shape[:2], given["q"].device
    offsets, chunks = torch.arange(batch + 1, device=device), torch.arange(-(-length // _CHUNK), device=device)
    listed = {"use_graph": True} if kimi else {"chunk_indices": torch.cartesian_prod(offsets[:-1], chunks)}
    joined = {name: part.flatten(0, 1)[None] for name, part in given.items()}
    return {**joined, **listed, "cu_seqlens": offsets * length, "chunk_size": _CHUNK}


def _unit(vectors: Tensor) -> Tensor:
    vectors = vectors.float()
    return vectors * (vectors.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _one_token(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, write: Tensor, matrix: Tensor
) -> tuple[Tensor, Tensor]:
    """The rule as it is defined, on tensors of [batch, heads, 1, size]."""
    matrix = matrix * log_decay.exp().mT
    matrix = matrix + k.mT @ (write * (v - k @ matrix))
    return q @ matrix, matrix


def _by_chunks(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, write: Tensor, matrix: Tensor
) -> tuple[Tensor, Tensor]:
    """The rule on tensors of [batch, heads, length, size], with one turn of a loop for each chunk of tokens.

    What a token writes depends linearly on what the chunk's earlier tokens wrote. One triangular solve gives it as
    `fresh - recalled @ matrix`, where `matrix` is the one before the chunk.
    """
    length = q.shape[2]
    side = min(_CHUNK if log_decay.shape[3] == 1 else _KIMI_CHUNK, length)
    # Padding neither decays nor writes.
    q, k, v, log_decay, write = (
        pad(part, (0, 0, 0, -length % side)).unflatten(2, (-1, side)) for part in (q, k, v, log_decay, write)
    )
    # [i, j] is the decay from token j to token i. Summing just those terms keeps a huge earlier one from rounding it.
    later = torch.ones(side, side, device=q.device).tril(-1).bool()[:, :, None]
    between = log_decay[..., None, :].where(later, 0).cumsum(3).exp()  # [batch, heads, chunks, i, j, rows of S or 1]
    since_start = log_decay.cumsum(3).exp()
    solved = torch.linalg.solve_triangular(
        _products(write * k, k, between),
        write * torch.cat([v, k * since_start], dim=4),
        upper=False,
        unitriangular=True,
    )
    fresh, recalled = solved.split([v.shape[4], k.shape[4]], dim=4)
    at_end = (k * between[..., -1, :, :]).mT, since_start[..., -1:, :].mT
    pieces = fresh, recalled, q * since_start, _products(q, k, between), *at_end

    # Unbound and joined once: indexing a chunk instead would make backward write a whole tensor for each.
    outputs = []
    for values, recall, reading, within, keys, decay in zip(*(piece.unbind(2) for piece in pieces), strict=True):
        written = values - recall @ matrix
        outputs.append(reading @ matrix + within @ written)
        matrix = decay * matrix + keys @ written
    return torch.cat(outputs, dim=2)[:, :, :length], matrix


def _products(readers: Tensor, k: Tensor, between: Tensor) -> Tensor:
    """[i, j] is the product of reader i with what is left of key j at token i. Later keys give 0."""
    if between.shape[5] == 1:
        return (readers @ k.mT * between[..., 0]).tril()
    return ((between * k[..., None, :, :]) @ readers[..., None])[..., 0].tril()
