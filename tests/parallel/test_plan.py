import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from framework.parallel.forest import ROOT, Forest, Segment
from framework.parallel.kernels.flash import varlen_calls
from framework.parallel.layout import TokenLayout, contiguous, striped, zigzag
from framework.parallel.plan import plan
from framework.parallel.rectangles import Shape
from tests.parallel.dense import conversations, deep_forest, depth_first, forest_of, visible, with_pictures

seeded = settings(max_examples=40, derandomize=True, deadline=None, database=None)


@st.composite
def forests(draw):
    lengths = draw(st.lists(st.integers(1, 30), min_size=1, max_size=7))
    forest = forest_of(*((length, draw(st.integers(ROOT, index - 1))) for index, length in enumerate(lengths)))
    return with_pictures(forest, draw(st.integers(0, 9999)))


def calls_of(forest, queries, keys, *reach):
    """Each CUDA call with the pack indices of its queries and keys, of which none may be there twice."""
    for call in varlen_calls(plan(forest, queries, keys, *reach), torch.device("cpu")):
        rows = queries[call.q.rows], keys[call.k.rows]
        assert all(len(side.unique()) == len(side) for side in rows), "a call has a query or a key twice"
        yield call, *rows


def coverage(forest, layout, *reach):
    """How often each pair is covered, which must be the same by the rectangles and by the CUDA calls."""
    covered, called = torch.zeros(2, forest.size, forest.size, dtype=torch.long)
    for queries, keys in itertools.product(layout.tokens, repeat=2):
        for q_start, q_end, k_start, k_end, shape, band in plan(forest, queries, keys, *reach).rectangles:
            block = torch.ones(q_end - q_start, k_end - k_start, dtype=torch.long)
            assert block.numel()
            if shape != Shape.FULL:
                assert block.shape[0] == block.shape[1]
                block = block.triu() if shape == Shape.TRAILING else block.tril().triu(1 - (band or len(block)))
            covered[queries[q_start:q_end, None], keys[k_start:k_end]] += block
        for call, q, k in calls_of(forest, queries, keys, *reach):
            sequences = q.split(call.q.offsets.diff().tolist()), k.split(call.k.offsets.diff().tolist())
            for rows, columns in zip(*sequences, strict=True):
                block, corner = torch.ones(len(rows), len(columns), dtype=torch.long), len(columns) - len(rows)
                if call.causal:
                    block = block.tril(corner).triu(corner + 1 - (call.window or len(columns)))
                called[rows[:, None], columns] += block
    assert torch.equal(covered, called)
    return covered


windows = st.none() | st.integers(1, 40)
reaches = st.tuples(windows, st.none(), st.booleans())


@pytest.mark.slow
@seeded
@given(forests(), st.randoms(use_true_random=False), reaches)
def test_plans_cover_each_visible_pair_exactly_once_whoever_owns_each_token(forest, draw, reach):
    layout = TokenLayout(torch.tensor([draw.randrange(3) for _ in range(forest.size)]), 3)
    assert torch.equal(coverage(forest, layout, *reach), visible(forest, *reach).long())


@pytest.mark.slow
@settings(seeded, max_examples=25)
@given(st.integers(0, 9999), st.booleans(), st.sampled_from([contiguous, zigzag, striped]), st.integers(1, 3), windows)
def test_that_holds_for_deep_forests_in_any_order(seed, ordered, dealing, degree, window):
    forest = depth_first(deep_forest(seed, 50)) if ordered else deep_forest(seed, 50)
    layout = TokenLayout.of(forest, dealing, degree)
    assert torch.equal(coverage(forest, layout, window), visible(forest, window).long())
    everything = torch.arange(forest.size)
    assert list(calls_of(forest, layout.tokens[0], everything, window))  # as under llama3


@pytest.mark.slow
@settings(seeded, max_examples=25)
@given(st.integers(0, 9999), st.booleans(), st.sampled_from([zigzag, striped]), st.integers(1, 3), st.integers(1, 30))
def test_that_holds_for_attention_within_chunks(seed, ordered, dealing, degree, chunk):
    forest = depth_first(deep_forest(seed, 30)) if ordered else deep_forest(seed, 12, longest=20)
    covered = coverage(forest, TokenLayout.of(forest, dealing, degree), None, chunk)
    assert torch.equal(covered, visible(forest, chunk=chunk).long())


def test_that_holds_for_conversations_whatever_their_replies_are_to_their_history():
    reply, window = (1, 12), 20
    for forest in (conversations(40, 9, reply, (4, 7)), conversations(6, 30, reply, (4, 7), count=7)):
        layout = TokenLayout.of(forest, zigzag, 1)
        assert torch.equal(coverage(forest, layout, window), visible(forest, window).long())


@seeded
@given(forests(), st.sampled_from([contiguous, zigzag, striped]), st.integers(1, 9))
def test_ranks_get_equal_shares_of_the_pack_and_of_each_lone_sequence(forest, dealing, degree):
    layout = TokenLayout.of(forest, dealing, degree)
    assert sorted(torch.cat(layout.tokens).tolist()) == list(range(forest.size))
    parents = {segment.parent for segment in forest.segments}
    lone = [each for index, each in enumerate(forest.segments) if each.parent == ROOT and index not in parents]
    for owners in (layout.owner, *(layout.owner[start:end] for start, end, _ in lone)):
        counts = torch.bincount(owners, minlength=degree)
        assert counts.max() - counts.min() <= 1


def calls_on_one_rank(forest, window):
    return list(calls_of(forest, *[torch.arange(forest.size)] * 2, window))


def test_a_conversation_of_256_turns_takes_at_most_12_calls():
    assert len(calls_on_one_rank(conversations(256, 500, (20, 100), (100, 300)), 4096)) <= 12


def test_the_calls_of_any_depth_first_forest_grow_with_the_logarithm_of_its_size():
    window, segments = 700, 3000
    forest = depth_first(deep_forest(0, segments))
    assert len(calls_on_one_rank(forest, window)) <= 3 * math.log2(segments)


def test_samples_meet_their_prompt_in_one_call_that_copies_nothing():
    own, shared = calls_on_one_rank(forest_of((900, ROOT), *((40 + 9 * n, 0) for n in range(16))), None)
    assert [(call.q.rows, call.k.rows) for call, *_ in (own, shared)] == [
        (slice(0, 2620), slice(0, 2620)),
        (slice(900, 2620), slice(0, 900)),
    ]


def test_short_twigs_are_not_launched_with_the_tiles_of_their_long_trunk():
    sides = [
        call.q for call, *_ in calls_on_one_rank(conversations(256, 500, (20, 100), (100, 300)), None) if call.causal
    ]
    needed = sum(int((-(-side.offsets.diff() // 128)).sum()) for side in sides)
    assert sum((len(side.offsets) - 1) * -(-side.longest // 128) for side in sides) <= 1.5 * needed


def test_segments_that_do_not_form_a_forest_are_refused():
    with pytest.raises(ValueError, match="segments must be"):
        Forest((Segment(0, 2, 1), Segment(2, 3)))
