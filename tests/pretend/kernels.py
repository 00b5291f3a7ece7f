"""Doubles of the operators that only CUDA has. Each computes in float32 on the CPU, and rounds its result."""

import itertools

import torch

from tests.pretend.device import GPU
from tests.pretend.memory import Allocation

aten = torch.ops.aten


def _flash_forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout_p, is_causal, return_debug_mask, scale=None, **window):
    assert max_q > 1, "with one query in each sequence the real kernel lays the log-sum-exp out differently"
    out, lse = torch.empty_like(q), torch.empty(q.shape[1], len(q))
    for rows, keys in _sequences(q, k, v, cu_q, cu_k, max_q, max_k):
        parts = map(_batched, (q[rows], k[keys], v[keys]))
        seen = _visibility(rows, keys, is_causal, **window)
        part, part_lse = aten._scaled_dot_product_flash_attention_for_cpu(*parts, dropout_p, scale=scale, **seen)
        out[rows], lse[:, rows] = part[0].transpose(0, 1), part_lse[0]
    return out, lse, *(torch.empty(0) for _ in range(3))


def _flash_backward(
    grad, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, dropout_p, is_causal, rng_state, unused, scale=None, **window
):
    assert grad.dtype == out.dtype == q.dtype
    assert (lse.dtype, lse.shape, lse.is_contiguous()) == (torch.float32, (q.shape[1], len(q)), True)
    grads = tuple(GPU.hold(torch.empty_like(part)) for part in (q, k, v))
    Allocation(GPU.memory, _backward_workspace(q, k, len(cu_q) - 1))
    for rows, keys in _sequences(q, k, v, cu_q, cu_k, max_q, max_k):
        parts = *map(_batched, (grad[rows], q[rows], k[keys], v[keys], out[rows])), lse[None, :, rows]
        seen = _visibility(rows, keys, is_causal, **window)
        found = aten._scaled_dot_product_flash_attention_for_cpu_backward(*parts, dropout_p, scale=scale, **seen)
        for total, where, part in zip(grads, (rows, keys, keys), found, strict=True):
            total[where] = part[0].transpose(0, 1)
    return grads


def _backward_workspace(q, k, sequences):
    """The bytes that FlashAttention 2 holds during backward: float32 sums for dq, and dk and dv for each query head."""
    _, heads, size = q.shape
    sums = 4 * (len(q) + 128 * sequences) * heads * (-(-size // 32) * 32 + 1)
    return sums + (2 * len(k) * heads * size * k.element_size() if k.shape[1] < heads else 0)


def _sequences(q, k, v, cu_q, cu_k, max_q, max_k):
    """Each sequence's queries and keys, after the real kernel's checks."""
    assert q.dtype == k.dtype == v.dtype
    assert q.dtype in (torch.bfloat16, torch.float16), "FlashAttention only supports fp16 and bf16"
    assert all(part.stride(-1) == 1 for part in (q, k, v))
    assert (q.shape[1] % k.shape[1], q.shape[2] % 8) == (0, 0)
    sides = []
    for offsets, most, tensor in ((cu_q, max_q, q), (cu_k, max_k, k)):
        assert (offsets.dtype, offsets[0], offsets[-1]) == (torch.int32, 0, len(tensor))
        assert offsets.diff().max() <= most
        sides.append(itertools.starmap(slice, itertools.pairwise(offsets.tolist())))
    return zip(*sides, strict=True)


def _batched(tensor):
    return tensor.float().contiguous().transpose(0, 1)[None]


def _visibility(rows, keys, causal, window_size_left=None, window_size_right=None):
    """The CPU operator's arguments for a mask and a window, which FlashAttention aligns at the bottom right."""
    queries, keys = rows.stop - rows.start, keys.stop - keys.start
    left, right = (-1 if side is None else side for side in (window_size_left, 0 if causal else window_size_right))
    if left < 0 and (right < 0 or (right == 0 and queries == keys)):
        return {"is_causal": right == 0}
    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries)
    hidden = ((ahead > right) & (right >= 0)) | ((ahead < -left) & (left >= 0))
    return {"is_causal": False, "attn_mask": torch.zeros(hidden.shape).masked_fill_(hidden, -torch.inf)}


def _efficient_forward(q, k, v, bias, compute_log_sumexp, dropout_p=0.0, is_causal=False, scale=None):
    """Its results have the shapes and strides of torch's own description of the operator, with NaN as padding."""
    assert q.dtype == k.dtype == v.dtype == bias.dtype
    assert q.shape[:2] == k.shape[:2], "it takes no grouped queries"
    assert bias.shape == (*q.shape[:3], k.shape[2]), "it does not broadcast the bias"
    for part in (q, k, v, bias):
        assert part.stride(3) == 1
        assert not any(stride % 8 for stride in part.stride()[:3]), "not correctly aligned"
    described = (torch.empty(part.shape, dtype=part.dtype, device="meta") for part in (q, k, v, bias))
    out, lse, *_ = aten._scaled_dot_product_efficient_attention(*described, compute_log_sumexp)
    out, lse = (torch.full_like(part, torch.nan, device="cpu") for part in (out, lse))
    out[:], lse[:, :, : q.shape[2]] = aten._scaled_dot_product_flash_attention_for_cpu(
        q.float(), k.float(), v.float(), dropout_p, is_causal, attn_mask=bias.float(), scale=scale
    )
    return out, lse, torch.empty(0), torch.empty(0)


def _product(first, second, out_dtype):
    return (first.float() @ second.float()).to(out_dtype)


def _add_product(total, first, second, out_dtype, *, out):
    assert total.dtype == out.dtype == out_dtype
    return torch.addmm(total, first.float(), second.float(), out=out)


def _histc(values, *args, **kwargs):
    return torch.histc(values.double(), *args, **kwargs).to(values.dtype)


CUDA_ONLY = {
    aten._flash_attention_forward.default: _flash_forward,
    aten._flash_attention_backward.default: _flash_backward,
    aten._scaled_dot_product_efficient_attention.default: _efficient_forward,
    aten.mm.dtype: _product,
    aten.bmm.dtype: _product,
    aten.addmm.dtype_out: _add_product,
    aten.histc.default: _histc,  # on the CPU it takes no integers
}
