"""CPU doubles of the CUDA kernels, with the signatures, checks and conventions of flash-attn 2.8's source.

The causal mask and the window are aligned at the bottom right. The log-sum-exp is float32, as [heads, tokens] for
variable lengths and [batch, heads, length] otherwise. Backward believes the output and log-sum-exp that it is given.
"""

import importlib.machinery
import sys
import types
from contextlib import contextmanager
from unittest import mock

import torch

CALLS = []


def _sequences(q, k, v, cu_q, cu_k, max_q, max_k):
    assert q.dtype == k.dtype == v.dtype
    assert all(part.stride(-1) == 1 for part in (q, k, v))
    assert q.shape[1] % k.shape[1] == 0
    for offsets, most, tensor in ((cu_q, max_q, q), (cu_k, max_k, k)):
        assert offsets.dtype == torch.int32
        assert offsets.is_contiguous()
        assert (offsets[0], offsets[-1]) == (0, len(tensor))
        assert offsets.diff().max() <= most
    return [(slice(*cu_q[i : i + 2].tolist()), slice(*cu_k[i : i + 2].tolist())) for i in range(len(cu_q) - 1)]


def _scores(q, k, scale, causal, left, right, softcap):
    scores = torch.einsum("qhd,khd->hqk", q.float(), k.float().repeat_interleave(q.shape[1] // k.shape[1], 1)) * scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    ahead = torch.arange(len(k)) - torch.arange(len(q))[:, None] - (len(k) - len(q))
    right = 0 if causal else right
    return scores.masked_fill(((ahead > right) & (right >= 0)) | ((ahead < -left) & (left >= 0)), -torch.inf)


def _forward(q, k, v, lengths, *how):
    CALLS.append("forward")
    out, lse = torch.empty_like(q), torch.empty(q.shape[1], len(q))
    for rows, keys in _sequences(q, k, v, *lengths):
        scores = _scores(q[rows], k[keys], *how)
        values = v[keys].float().repeat_interleave(q.shape[1] // k.shape[1], 1)
        out[rows], lse[:, rows] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values), scores.logsumexp(-1)
    return out, lse


def _backward(grad, q, k, v, out, lse, lengths, *how):
    CALLS.append("backward")
    assert grad.dtype == out.dtype == q.dtype
    assert (lse.dtype, lse.shape) == (torch.float32, (q.shape[1], len(q)))
    assert lse.is_contiguous()
    with torch.enable_grad():
        leaves = q_leaf, k_leaf, v_leaf = [part.detach().float().requires_grad_() for part in (q, k, v)]
        total = 0
        for rows, keys in _sequences(q, k, v, *lengths):
            weights = (_scores(q_leaf[rows], k_leaf[keys], *how) - lse[:, rows, None]).exp()
            values = v_leaf[keys].repeat_interleave(q.shape[1] // k.shape[1], 1)
            pulls = torch.einsum("qhd,khd->hqk", grad[rows].float(), values)
            total = total + (weights * (pulls - (grad[rows].float() * out[rows]).sum(-1).T[..., None])).sum()
        return tuple(part.to(q.dtype) for part in torch.autograd.grad(total, leaves))


def _flash_attn_varlen_forward(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, causal,
    window_size_left=-1, window_size_right=-1, softcap=0.0, alibi_slopes=None, return_softmax=False,
    block_table=None, leftpad_k=None, seqused_k=None, zero_tensors=False,
):  # fmt: skip
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return *_forward(q, k, v, lengths, softmax_scale, causal, window_size_left, window_size_right, softcap), None, None


def _flash_attn_varlen_backward(
    dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p,
    softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes, deterministic,
    rng_state=None, zero_tensors=False,
):  # fmt: skip
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    how = softmax_scale, causal, window_size_left, window_size_right, softcap
    for buffer, value in zip((dq, dk, dv), _backward(dout, q, k, v, out, softmax_lse, lengths, *how), strict=True):
        assert (buffer.dtype, buffer.shape, buffer.stride(-1)) == (q.dtype, value.shape, 1)
        buffer.copy_(value)


def _even(q, k):
    return *(torch.arange(len(q) + 1, dtype=torch.int32) * part.shape[1] for part in (q, k)), q.shape[1], k.shape[1]


def _flash_attn_forward(
    q, k, v, dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes,
    return_softmax,
):  # fmt: skip
    how = softmax_scale, causal, window_size_left, window_size_right, softcap
    out, lse = _forward(*(part.flatten(0, 1) for part in (q, k, v)), _even(q, k), *how)
    return out.view(q.shape), lse.unflatten(1, q.shape[:2]).transpose(0, 1).contiguous(), None, None


def _flash_attn_backward(
    dout, q, k, v, out, softmax_lse, dq, dk, dv, dropout_p, softmax_scale, causal, window_size_left,
    window_size_right, softcap, alibi_slopes, deterministic, rng_state=None,
):  # fmt: skip
    how = softmax_scale, causal, window_size_left, window_size_right, softcap
    flat, lse = (part.flatten(0, 1) for part in (dout, q, k, v, out)), softmax_lse.transpose(0, 1).flatten(1)
    for buffer, value in zip((dq, dk, dv), _backward(*flat, lse.contiguous(), _even(q, k), *how), strict=True):
        buffer.copy_(value.view(buffer.shape))


def _flash_attn_fwd(
    q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal, softcap=None,
    window_size_left=None, window_size_right=None, return_lse=False,
):  # fmt: skip
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    sides = (-1 if side is None else side for side in (window_size_left, window_size_right))
    out, lse = _forward(q, k, v, lengths, softmax_scale, causal, *sides, softcap)
    return out, lse if return_lse else None, None, None, None


def _flash_attn_bwd(
    q, k, v, out, dout, lse, softmax_scale=None, causal=False, softcap=0.0, window_size_left=None,
    window_size_right=None, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
):  # fmt: skip
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    sides = (-1 if side is None else side for side in (window_size_left, window_size_right))
    return _backward(dout, q, k, v, out, lse, lengths, softmax_scale, causal, *sides, float(softcap))


@contextmanager
def _importable(path, *functions):
    """A module of these functions. On leaving, it and the ring-flash-attn that was built on it are forgotten."""
    parts = path.split(".")
    for name in (".".join(parts[:end]) for end in range(1, len(parts) + 1)):
        module = sys.modules.setdefault(name, types.ModuleType(name))
        module.__spec__, module.__path__ = importlib.machinery.ModuleSpec(name, None), []
    vars(module).update({function.__name__: function for function in functions})
    try:
        yield module
    finally:
        for name in [name for name in sys.modules if name.split(".")[0] in ("flash_attn", "ring_flash_attn")]:
            del sys.modules[name]


def flash_attn():
    """Makes the double of flash-attn 2.8 importable."""
    dense, varlen = (
        (_flash_attn_forward, _flash_attn_backward),
        (_flash_attn_varlen_forward, _flash_attn_varlen_backward),
    )
    return _importable("flash_attn.flash_attn_interface", *dense, *varlen)


def flash_attn_4():
    """Makes the double of flash-attn-4 4.0.0b43 importable."""
    return _importable("flash_attn.cute.interface", _flash_attn_fwd, _flash_attn_bwd)


@contextmanager
def aten_flash_attention():
    """CPU kernels for PyTorch's two CUDA operators, so that calls go through their real schemas."""
    usual_keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()

    def how(is_causal, scale, window_size_left=None, window_size_right=None):
        return scale, is_causal, *(-1 if side is None else side for side in (window_size_left, window_size_right)), 0.0

    def forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout_p, is_causal, return_debug_mask, **named):
        assert max_q > 1, "with one query in each sequence the real kernel lays the log-sum-exp out differently"
        unused = (torch.empty(0) for _ in range(3))
        return *_forward(q, k, v, (cu_q, cu_k, max_q, max_k), *how(is_causal, **named)), *unused

    def backward(grad, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, dropout_p, is_causal, rng_state, unused, **named):
        # A kernel runs below autograd, which the double needs.
        with torch._C._ForceDispatchKeyGuard(*usual_keys):
            return _backward(grad, q, k, v, out, lse, (cu_q, cu_k, max_q, max_k), *how(is_causal, **named))

    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", forward, "CPU")
    library.impl("_flash_attention_backward", backward, "CPU")
    try:
        yield
    finally:
        library._destroy()


def as_the_kernel(kernel):
    return mock.patch("framework.parallel.exchanges.kernel_for", return_value=kernel)
