"""Each kernel against dense attention. The CUDA kernels run here on doubles, and for real under `pytest -m gpu`."""

from contextlib import nullcontext

import pytest
import torch

from framework.parallel.kernels.base import Grads, Qkv, Scoring, Upstream
from framework.parallel.kernels.flash import FlashAttn, FlashAttn4, TorchVarlen
from framework.parallel.kernels.plain import FusedCpu, Tiled
from framework.parallel.kernels.totals import Merged
from framework.parallel.layout import TokenLayout, contiguous, striped, zigzag
from framework.parallel.plan import plan
from tests.parallel import dense, doubles

KERNELS = {
    "cpu": (FusedCpu(), nullcontext),
    "tiled": (Tiled(side=5), nullcontext),
    "flash-attn": (FlashAttn(), doubles.flash_attn),
    "flash-attn-4": (FlashAttn4(), doubles.flash_attn_4),
    "torch-varlen": (TorchVarlen(), doubles.aten_flash_attention),
}
LAYOUTS = [(zigzag, 1), (contiguous, 2), (zigzag, 3), (striped, 2)]


def by_blocks(kernel, forest, tensors, scoring, dealing, degree, with_sinks=False):
    """Plays every rank of a ring in turn."""
    q, k, v, sinks, grad = tensors
    layout = TokenLayout.of(forest, dealing, degree)
    results = [torch.zeros_like(part, dtype=torch.float32) for part in (grad, q, k, v, sinks)]
    for queries in layout.tokens:
        blocks = [(keys, plan(forest, queries, keys, *scoring.reach)) for keys in layout.tokens]
        merged = Merged(q[queries], v, sinks if with_sinks else None)
        for keys, made in blocks:
            kernel.forward(Qkv(q[queries], k[keys], v[keys]), made, scoring, merged)
        results[0][queries], lse = merged.finish(torch.float32)
        upstream = Upstream(grad[queries], results[0][queries].to(q.dtype), lse)
        for keys, made in blocks:
            qkv = Qkv(q[queries], k[keys], v[keys])
            grads = Grads.of(qkv)
            kernel.backward(qkv, made, scoring, upstream, grads)
            for total, rows, part in zip(results[1:4], (queries, keys, keys), grads, strict=True):
                total[rows] += part.result(torch.float32)
        results[4] += upstream.sink_gradient(sinks)
    return results


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_equals_dense_attention(name):
    kernel, double = KERNELS[name]
    for seed, ((dealing, degree), window) in enumerate(zip(LAYOUTS, (17, 1, None, 4), strict=True)):
        softcap = 2.0 if seed % 2 and name in ("tiled", "flash-attn", "flash-attn-4") else None
        forest, sinks = dense.with_pictures(dense.random_forest(seed)), seed > 1
        tensors = dense.inputs(forest, value_size=(8, 5, 16)[seed % 3])
        scoring = Scoring(0.4, window, softcap, both_ways=seed % 3 == 0)
        with double():
            actual = by_blocks(kernel, forest, tensors, scoring, dealing, degree, sinks)
        dense.assert_near(actual, dense.attention(forest, tensors, scoring, sinks), 2e-6)


def test_256_turns_enter_the_cuda_kernel_at_most_12_times_each_way():
    forest, scoring = dense.conversations(256, 5, (1, 2), (2, 3)), Scoring(0.4, 300)
    tensors = dense.inputs(forest, heads=1, kv_heads=1)
    doubles.CALLS.clear()
    with doubles.aten_flash_attention():
        actual = by_blocks(TorchVarlen(), forest, tensors, scoring, zigzag, 1)
    assert doubles.CALLS.count("forward") == doubles.CALLS.count("backward") <= 12
    dense.assert_near(actual, dense.attention(forest, tensors, scoring), 2e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 1, 70, 300])
@pytest.mark.parametrize(
    ("kernel", "dtype", "softcap", "tolerance"),
    [
        (TorchVarlen(), torch.bfloat16, None, 2**-6),
        (FlashAttn(), torch.bfloat16, None, 2**-6),
        (FlashAttn(), torch.bfloat16, 5.0, 2**-6),
        (Tiled(), torch.float32, 5.0, 1e-5),
    ],
)
def test_a_real_cuda_kernel_equals_dense_attention(kernel, dtype, softcap, tolerance, window):
    if isinstance(kernel, FlashAttn):
        pytest.importorskip("flash_attn")
    for seed, (dealing, degree) in enumerate([*LAYOUTS, (zigzag, 16)]):
        forest, scoring = dense.random_forest(seed, longest=400 if degree < 16 else 20), Scoring(0.125, window, softcap)
        tensors = dense.inputs(forest, size=64, dtype=dtype)
        actual = by_blocks(kernel, forest, [part.cuda() for part in tensors], scoring, dealing, degree, True)
        dense.assert_near(actual, dense.attention(forest, tensors, scoring, True), tolerance)
