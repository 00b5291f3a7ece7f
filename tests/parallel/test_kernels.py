"""Each kernel against dense attention. The CUDA kernels run here on doubles, and for real under `pytest -m gpu`."""

from contextlib import nullcontext

import pytest
import torch

from framework.parallel.kernels import kernel_for
from framework.parallel.kernels.base import Grads, Qkv, Scoring, Upstream
from framework.parallel.kernels.flash import FlashAttn, FlashAttn4, TorchVarlen, varlen_calls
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


@pytest.mark.parametrize("window", [None, 1, 4, 17])
@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_equals_dense_attention(name, window):
    kernel, double = KERNELS[name]
    for seed, (dealing, degree) in enumerate(LAYOUTS):
        softcap = 2.0 if seed % 2 and name in ("tiled", "flash-attn", "flash-attn-4") else None
        forest, sinks = dense.with_pictures(dense.random_forest(seed)), seed > 1
        tensors, scoring = dense.inputs(forest), Scoring(0.4, window, softcap, both_ways=seed % 3 == 0)
        with double():
            actual = by_blocks(kernel, forest, tensors, scoring, dealing, degree, sinks)
        dense.assert_near(actual, dense.attention(forest, tensors, scoring, sinks), 2e-6)


@pytest.mark.parametrize("window", [None, 5, 30])
@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_equals_dense_attention_on_deep_forests(name, window):
    kernel, double = KERNELS[name]
    seed = list(KERNELS).index(name)
    forests = (
        dense.conversations(12, 9, (1, 9), (2, 5), count=2, seed=seed),
        dense.deep_forest(seed),
        dense.depth_first(dense.deep_forest(seed)),
        dense.forest_of((20, -1), *((1 + n % 6, 0) for n in range(9))),
    )
    for forest, (dealing, degree) in zip(forests, LAYOUTS, strict=True):
        scoring, tensors = Scoring(0.4, window), dense.inputs(forest)
        with double():
            actual = by_blocks(kernel, forest, tensors, scoring, dealing, degree, with_sinks=True)
        dense.assert_near(actual, dense.attention(forest, tensors, scoring, True), 2e-6)


@pytest.mark.parametrize("window", [None, 300])
def test_256_turns_enter_the_cuda_kernel_at_most_12_times_each_way(window):
    forest, scoring = dense.conversations(256, 5, (1, 2), (2, 3)), Scoring(0.4, window)
    tensors = dense.inputs(forest, heads=1, kv_heads=1)
    doubles.CALLS.clear()
    with doubles.aten_flash_attention():
        actual = by_blocks(TorchVarlen(), forest, tensors, scoring, zigzag, 1)
    assert doubles.CALLS.count("forward") == doubles.CALLS.count("backward") <= 12
    dense.assert_near(actual, dense.attention(forest, tensors, scoring), 2e-6)


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_in_bfloat16_is_off_only_by_rounding(name):
    kernel, double = KERNELS[name]
    forest, scoring = dense.random_forest(5), Scoring(0.35, 9)
    tensors = dense.inputs(forest, dtype=torch.bfloat16)
    with double():
        actual = by_blocks(kernel, forest, tensors, scoring, zigzag, 4)
    dense.assert_near(actual, dense.attention(forest, tensors, scoring), 2**-7)


@pytest.mark.parametrize("window", [3, 300, 700])
def test_the_cpu_kernel_is_exact_for_windows_across_its_tiles(window):
    forest, scoring = dense.forest_of((1100, -1), (600, 0)), Scoring(0.4, window)
    tensors = dense.inputs(forest, heads=2, kv_heads=1)
    actual = by_blocks(FusedCpu(), forest, tensors, scoring, zigzag, 1)
    dense.assert_near(actual, dense.attention(forest, tensors, scoring), 2e-6)


@pytest.mark.parametrize("value_size", [5, 16])
@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_takes_values_of_another_size_than_keys(name, value_size):
    (kernel, double), forest, scoring = KERNELS[name], dense.random_forest(1), Scoring(0.4)
    tensors = dense.inputs(forest, value_size=value_size)
    assert isinstance(kernel_for(tensors[0], tensors[2], scoring), FusedCpu)
    with double():
        actual = by_blocks(kernel, forest, tensors, scoring, zigzag, 2)
    dense.assert_near(actual, dense.attention(forest, tensors, scoring), 2e-6)


@pytest.mark.parametrize("kernel", [FlashAttn, TorchVarlen])
def test_the_cuda_path_reads_no_value_from_the_device(kernel):
    """Meta tensors have no values, so `.item()`, `.tolist()` or a boolean index on one raises."""

    class OnMeta(kernel):
        def _forward(self, qkv, batch, scoring):
            return torch.empty_like(qkv.q), qkv.q.new_empty(qkv.q.shape[1::-1], dtype=torch.float32)

        def _backward(self, qkv, batch, scoring, upstream):
            return Qkv(*map(torch.empty_like, qkv))

    forest, scoring = dense.random_forest(2), Scoring(0.4, 6)
    q, k, v, sinks, grad = (part.to("meta") for part in dense.inputs(forest, dtype=torch.bfloat16))
    made = plan(forest, *[torch.arange(forest.size)] * 2, scoring.window)
    merged, qkv = Merged(q, v, sinks), Qkv(q, k, v)
    OnMeta().forward(qkv, made, scoring, merged)
    prepared = varlen_calls(made, q.device)
    OnMeta().backward(qkv, made, scoring, Upstream(grad, *merged.finish(q.dtype)), Grads.of(qkv))
    assert varlen_calls(made, q.device) is prepared, "indices are sent to the device once for all layers"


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
