"""The gated delta rule (Yang et al., 2024): by flash-linear-attention's kernels on CUDA, and otherwise in plain torch.

Each head has a matrix S of [key size, value size]. With q and k of unit length, a token does

    S = exp(log_decay) S;    S = S + k (write (v - k S));    out = q S / sqrt(key size)

q, k and v are [batch, length, heads, size], and the two gates [batch, length, heads]. In Kimi's form, `log_decay` has
a value for each row of S, and so the shape of k.
"""

import importlib
import importlib.util
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor
from torch.nn.functional import pad

from framework.errors import UserError
from framework.parallel.scanning import State
from framework_plugins.models import libraries

_KERNELS, _KIMI_KERNELS = "fla.ops.gated_delta_rule", "fla.ops.kda"
_CHUNK, _KIMI_CHUNK = 64, 16  # Kimi's form holds [chunk, chunk, key size] decays for each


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
    library = _KIMI_KERNELS if kimi else _KERNELS
    if q.device.type == "cuda" and isinstance(kernels := libraries.load(library), ModuleType):
        rule = getattr(kernels, ("fused_recurrent_" if decoding else "chunk_") + library.rpartition(".")[2])
        return rule(
            q,
            k,
            v,
            g=log_decay,
            beta=write,
            initial_state=matrix,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
    if matrix is None:
        matrix = q.new_zeros(len(q), q.shape[2], q.shape[3], v.shape[3], dtype=torch.float32)
    gates = log_decay.float().reshape(*write.shape, -1), write.float()[..., None]
    parts = _unit(q) * q.shape[3] ** -0.5, _unit(k), v.float(), *gates
    arguments = [part.transpose(1, 2) for part in parts] + [matrix]
    out, matrix = (_one_token if decoding else _by_chunks)(*arguments)
    return out.transpose(1, 2).to(v.dtype, memory_format=torch.contiguous_format), matrix


def check(device: torch.device, training: bool) -> str | None:
    """A warning if a GPU will run the plain rule. Raises UserError where the kernels' backward pass would fail."""
    if device.type != "cuda":
        return None
    if isinstance(error := libraries.load(_KERNELS), Exception):
        return libraries.slow_without("The delta rule", "flash-linear-attention", error, "fla")
    triton = importlib.import_module("triton").__version__
    faulty = (3, 4, 0) <= tuple(map(int, triton.partition("+")[0].split(".")[:3])) < (3, 7, 1)
    hopper = torch.cuda.get_device_capability(device)[0] == 9
    if training and faulty and hopper and importlib.util.find_spec("tilelang") is None:
        raise UserError(
            f"flash-linear-attention refuses Gated DeltaNet's backward pass on Hopper GPUs with Triton {triton}, which "
            "computes it wrongly; run `pip install tilelang`, or install a torch that brings Triton 3.7.1 or later"
        )
    return None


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
