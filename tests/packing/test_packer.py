import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from framework.data.example import Continuation, Example
from framework.packing.collator import collate
from framework.packing.packer import Packer
from framework_plugins.collators import Packed, Padded, Tree
from tests.parallel.dense import visible

seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)
shapes = st.lists(
    st.tuples(st.integers(1, 40), st.lists(st.integers(1, 25), min_size=1, max_size=5)), min_size=1, max_size=7
)
collators = st.sampled_from([Tree(2), Packed(2), Padded(2)])


def examples_of(shapes):
    """No two tokens have the same id, and every third token of a continuation is not trained."""
    fresh = iter(range(1, 10**7))

    def ids(count):
        return np.fromiter(fresh, np.int32, count)

    return [
        Example(row, ids(prompt), tuple(Continuation(ids(n), np.arange(n) % 3 != 1) for n in lengths))
        for row, (prompt, lengths) in enumerate(shapes)
    ]


@seeded
@given(shapes, collators, st.integers(1, 200), st.integers(1, 4), st.booleans())
def test_each_continuation_is_dealt_once_and_only_a_single_unit_exceeds_the_budget(
    shapes, collator, budget, groups, whole
):
    examples = examples_of(shapes)
    rounds = Packer(collator, budget, groups, 100).packs(examples, keep_whole=whole)
    assert all(len(loads) == groups and any(load.pieces for load in loads) for loads in rounds)
    dealt = []
    for load in (load for loads in rounds for load in loads if load.pieces):
        if collate(load.examples, collator).forest.size > budget:
            assert len(load.pieces) == 1
            assert whole or len(load.pieces[0].origins) == 1
        assert len({piece.example.row for piece in load.pieces}) == len(load.pieces)
        for piece in load.pieces:
            assert piece.example.continuations == tuple(examples[e].continuations[c] for e, c in piece.origins)
            assert not whole or len(piece.origins) == len(examples[piece.origins[0][0]].continuations)
            dealt += piece.origins
    assert sorted(dealt) == [(e, c) for e, (_, lengths) in enumerate(shapes) for c in range(len(lengths))]


@seeded
@given(shapes, collators, st.sampled_from([1, 4]))
def test_each_target_is_predicted_from_exactly_the_tokens_before_it_in_its_sequence(shapes, collator, alignment):
    examples = examples_of(shapes)
    pack = collate(examples, collator, prompts=True, alignment=alignment)
    expected = [
        ([*e.prompt, *c.ids[:i]], c.ids[i])
        for e in examples
        for c in e.continuations
        for i in np.flatnonzero(c.trained)
    ]
    expected += [([*e.prompt[:i]], e.prompt[i]) for e in examples for i in range(1, len(e.prompt))]
    sees = visible(pack.forest)
    assert [
        (pack.ids[sees[p]].tolist(), label) for p, label in zip(pack.predictors, pack.labels, strict=True)
    ] == expected
    assert pack.positions[pack.predictors].tolist() == [len(context) - 1 for context, _ in expected]


def test_a_group_stays_whole_when_there_is_work_for_every_data_parallel_group():
    rounds = Packer(Tree(1), 10_000, 2, 3000).packs(examples_of([(500, [30] * 8)] * 4))
    assert [[len(piece.origins) for piece in load.pieces] for load in rounds[0]] == [[8, 8], [8, 8]]


def test_a_lone_group_is_shared_among_idle_data_parallel_groups():
    (loads,) = Packer(Tree(1), 10_000, 4, 3000).packs(examples_of([(10, [300] * 8)]))
    assert [[len(piece.origins) for piece in load.pieces] for load in loads] == [[2]] * 4


def test_packs_that_run_at_once_cost_about_the_same():
    draw = np.random.default_rng(0)
    examples = examples_of([(int(draw.lognormal(6, 0.6)), draw.integers(20, 200, 2).tolist()) for _ in range(128)])
    rounds = Packer(Tree(1), 4096, 4, 3000).packs(examples, keep_whole=True)
    waited = sum(max(load.cost for load in loads) for loads in rounds)
    assert waited == pytest.approx(sum(load.cost for loads in rounds for load in loads) / 4, rel=0.03)
