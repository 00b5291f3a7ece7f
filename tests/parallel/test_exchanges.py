"""Each exchange on real ranks, against dense attention in float64."""

from datetime import timedelta
from unittest import mock

import pytest
import torch

from framework.errors import UserError
from framework.parallel.forest import Forest, Segment
from framework.parallel.kernels.base import Qkv, Scoring
from framework.parallel.kernels.flash import FlashAttn, TorchVarlen
from framework.parallel.mesh import Mesh
from framework.parallel.mixer import PackMixer
from framework.parallel.shard import Variant
from tests.parallel import dense, doubles, sharded

VARIANTS = [("llama3", 1), ("hybrid", 2)]


def check(ranks, variant, ulysses_degree, cases, tolerance=2e-6, on_rank=sharded.on_rank):
    by_rank = ranks.run(on_rank, variant, ulysses_degree, cases)
    for actual, case in zip(sharded.assembled(by_rank), cases, strict=True):
        dense.assert_near(actual, dense.attention(*case), tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "ulysses_degree"), VARIANTS)
def test_any_length_and_any_number_of_heads_is_exact_on_four_ranks(ranks, name, ulysses_degree):
    forests = [dense.random_forest(3), dense.forest_of((1, -1), (1, 0), (1, 0)), dense.forest_of((1, -1))]
    cases = [
        (forest, dense.inputs(forest, heads, kv_heads), scoring, sinks)
        for forest in map(dense.with_pictures, forests)
        for heads, kv_heads, scoring, sinks in [
            (8, 4, Scoring(0.4), False),
            (8, 1, Scoring(0.4, window=5), True),
            (8, 2, Scoring(0.4, softcap=2.0), False),
            (9, 3, Scoring(0.4, window=11), True),
            (2, 2, Scoring(0.4), True),
            (4, 2, Scoring(0.4, both_ways=True), False),
            (4, 2, Scoring(0.4, window=3, both_ways=True), True),
        ]
    ]
    check(ranks(4), Variant(name, heads_k_stride=2), ulysses_degree, cases)


@pytest.mark.slow
def test_a_ring_adds_no_rounding_and_far_apart_scores_do_not_overflow(ranks):
    forest = dense.forest_of((61, -1), (17, 0), (9, 0))
    q, k, *others = tensors = dense.inputs(forest)
    # The middle keys outscore the rest by 200. Under `ring`, the first rank's queries see nothing of most blocks.
    q, k = q.clone(), k.clone()
    q[..., 0], k[..., 0] = 20.0, 0.0
    k[20:40, :, 0] = 25.0
    # Scores near 200 are themselves only exact to 200 x 2^-23, and keys of 25 carry that into dq.
    far_apart, rounded = [q, k, *others], [part.bfloat16() for part in tensors]
    for name in ("ring", "zigzag"):
        for given, tolerance in (tensors, 2e-6), (far_apart, 25 * 200 * 2**-23), (rounded, 2**-7):
            check(ranks(4), Variant(name), 1, [(forest, given, Scoring(0.4), False)], tolerance)


def _on_flash_attn(*arguments):
    with doubles.flash_attn(), doubles.as_the_kernel(FlashAttn()):
        return sharded.on_rank(*arguments)


def _on_torch_varlen(*arguments):
    with doubles.aten_flash_attention(), doubles.as_the_kernel(TorchVarlen()):
        return sharded.on_rank(*arguments)


@pytest.mark.parametrize(("name", "on_rank"), [("zigzag", _on_torch_varlen), ("adaptive", _on_flash_attn)])
def test_the_cuda_path_is_exact_over_a_ring_and_over_messages(ranks, name, on_rank):
    forests = dense.with_pictures(dense.random_forest(4)), dense.conversations(9, 11, (1, 5), (2, 5), count=2)
    scorings = [Scoring(0.4, window, both_ways=True) for window in (None, 7)]
    cases = [(forest, dense.inputs(forest), scoring, True) for forest in forests for scoring in scorings]
    check(ranks(4), Variant(name), 1, cases, on_rank=on_rank)


def test_ring_flash_attn_refuses_a_picture_that_is_seen_both_ways(ranks):
    forest = Forest((Segment(0, 8),), both_ways=((2, 6),))
    cases = [(forest, dense.inputs(forest, dtype=torch.bfloat16), Scoring(0.4, both_ways=True), False)]
    with pytest.raises(UserError, match="has no pictures seen both ways"):
        check(ranks(4), Variant("zigzag", backend="ring_flash_attn"), 1, cases, on_rank=_on_flash_attn)


def _plans_made_by_a_layer_after_plan_like(name, ulysses_degree):
    mesh, variant = Mesh.build(torch.device("cpu"), 4, ulysses_degree, timedelta(seconds=60)), Variant(name)
    forests = [dense.random_forest(seed) for seed in range(3)]
    layouts = [variant.layout(forest, mesh) for forest in forests]
    first, second, third = (
        PackMixer(*pair, variant.exchange(*pair, mesh), mesh) for pair in zip(forests, layouts, strict=True)
    )

    def layer(mixer, layout):
        values = torch.ones(layout.sizes[mesh.rank], 4, 8)
        mixer.attend(None, Qkv(values, values, values), Scoring(0.4, 5), None)
        mixer.scan(None, lambda inputs, *_: (inputs[0], (inputs[0][:, 0],)), [values], [])
        mixer.convolve(lambda signal: signal[:, 2:], values[:, 0], 2)

    with doubles.aten_flash_attention(), doubles.as_the_kernel(TorchVarlen()):
        layer(first, layouts[0])
        second.plan_like(first)
        third.plan_like(second)  # which has not run yet
        with (
            mock.patch.object(torch, "searchsorted") as planning,
            mock.patch.object(torch, "repeat_interleave", planning),
        ):
            layer(third, layouts[2])
    mesh.close()
    return planning.call_count


def test_a_pack_that_is_planned_like_an_earlier_one_plans_nothing_in_its_layers(ranks):
    assert ranks(4).run(_plans_made_by_a_layer_after_plan_like, "hybrid", 2) == [0] * 4
