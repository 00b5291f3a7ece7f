"""How partial results become one. tests/triton runs the Triton kernel without a GPU."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import merging
from framework.parallel.kernels import totals
from tests.parallel import dense


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    shape=st.tuples(st.integers(1, 30), st.sampled_from([1, 3]), st.sampled_from([5, 192])),
    count=st.integers(1, totals.MOST_PARTS),
    merges=st.booleans(),
    where=st.sampled_from(["first", "later", "in place", "in some columns"]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def equals_its_plain_twin(kernel, device, shape, count, merges, where, dtype):
    def results(combine):
        torch.manual_seed(count)
        rows, heads, size = shape
        values = [torch.randn(int(torch.randint(rows, ())) + 1, heads, size).to(dtype) for _ in range(count)]
        orders = [torch.randperm(rows).int() for _ in values]
        places = [order.where(order < len(part), -1) for order, part in zip(orders, values, strict=True)]
        lses = [10 * torch.randn(part.shape[:2]) for part in values] * merges
        wide, lse = torch.randn(rows, heads, size + 3), torch.randn(rows, heads)
        lse[::2] = -1e30  # rows that have seen no key
        base = wide[..., 3:] if where == "in some columns" else torch.randn(shape)
        out = base if where.startswith("in") else torch.empty(shape, dtype=dtype)
        combine(out, None if where == "first" else base, lse if merges else None, values, places, lses)
        return out, lse, wide

    with torch.device(device):
        torch.testing.assert_close(results(kernel), results(totals.plain_combine))


@pytest.mark.gpu
def test_on_a_gpu_the_triton_kernel_runs_and_equals_its_plain_twin():
    kernel = totals.fused_combine(torch.device("cuda", 0))
    assert callable(kernel), kernel
    equals_its_plain_twin(kernel, "cuda")


def test_whole_sequences_on_one_rank_take_one_call_each_way_and_their_results_are_not_copied():
    counted = merging.count(dense.forest_of((3000, -1), (2000, -1)), "none", 1)
    assert counted.calls == 2
    assert counted.moved <= 2 * 5000 * 32 * 4  # a log-sum-exp


def test_a_pack_of_groups_under_zigzag_moves_a_third_of_the_48_gb_that_merging_each_call_alone_does():
    assert merging.count(merging.GROUPS, "zigzag", 8).moved <= 16e9
