"""The trie collator and the packer, on sequences that begin alike at every depth."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from framework.data.example import Continuation, Example
from framework.data.picture import PICTURE
from framework.data.trie import WORTH_A_SEGMENT, common_length
from framework.errors import UserError
from framework.packing.collator import Arrangement, collate
from framework.packing.packer import Packer, PackingCache
from framework.parallel.forest import ROOT
from framework_plugins.collators import Packed, Padded, Tree

seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)
seeds = st.integers(0, 10**6)


class Released:
    """A plugin that knows only `size` and `starts`, and shares each example's own prompt."""

    def size(self, examples):
        assert all(len(e.prompt) for e in examples)
        return sum(len(e.prompt) + sum(len(c.ids) for c in e.continuations) for e in examples)

    def arrange(self, examples):
        assert all(len(e.prompt) for e in examples)
        ids, segments, starts = [], [], []
        for e in examples:
            root, first = len(segments), len(ids)
            segments.append((first, first + len(e.prompt), ROOT))
            ids += e.prompt.tolist()
            for c in e.continuations:
                starts.append((first, len(ids)))
                segments.append((len(ids), len(ids) + len(c.ids), root))
                ids += c.ids.tolist()
        return Arrangement(np.array(ids, np.int32), segments, starts)


class Fickle:
    """A plugin under which a part of a pack may be larger than the whole."""

    def size(self, examples):
        return self.choose(examples).size(examples)

    def arrange(self, examples):
        return self.choose(examples).arrange(examples)

    def choose(self, examples):
        return Packed(1) if sum(len(e.continuations) for e in examples) % 3 == 0 else Tree(1)


collators = st.sampled_from([Tree(2), Tree(1), Packed(2), Padded(2), Released(), Fickle()])


def ids(*runs):
    """Each run is (token, count)."""
    return np.concatenate([np.full(count, token, np.int32) for token, count in runs])


def row(number, prompt, *continuations, **fields):
    return Example(number, prompt, tuple(Continuation(c, np.ones(len(c), bool)) for c in continuations), **fields)


def forest_of(seed):
    """Rows, conversations and episodes that fork from each other anywhere, with copies, prefixes and empty prompts."""
    draw, made, examples = np.random.default_rng(seed), [np.zeros(0, np.int32)], []

    def following(prefix):
        fitting = [s for s in made if np.array_equal(s[: len(prefix)], prefix)] or [prefix]
        base = fitting[draw.integers(len(fitting))]
        kept = base[: draw.choice([len(base), draw.integers(len(prefix), len(base) + 1)])]
        more = max(draw.choice([0, 1, 3, 20, 40]), len(prefix) + 2 - len(kept))
        made.append(np.concatenate([kept, draw.integers(1, 4, more, np.int32)]))
        return made[-1]

    for number in range(draw.integers(1, 7)):
        first, conversation = following(made[0]), draw.random() < 0.5
        prompt = first[: 0 if conversation and draw.random() < 0.4 else draw.integers(1, len(first))]
        continuations = []
        for sequence in [first, *(following(prompt) for _ in range(draw.integers(5)))]:
            trained = draw.random(len(sequence) - len(prompt)) < draw.choice([0, 0.3, 1, 1])
            trained[0] &= len(prompt) > 0
            continuations.append(Continuation(sequence[len(prompt) :], trained))
        examples.append(Example(number, prompt, tuple(continuations), first_turn=0 if conversation else None))
    return examples


def sequences(examples):
    return [(*e.prompt.tolist(), *c.ids.tolist()) for e in examples for c in e.continuations]


def path(pack, token):
    """The pack's indices from a root to this token."""
    start, _, parent = next(s for s in pack.forest.segments if s.start <= token < s.end)
    above = [] if parent == ROOT else path(pack, pack.forest.segments[parent].end - 1)
    return [*above, *range(start, token + 1)]


def targets_in(pack):
    """Each target as the tokens that its predictor sees, and then its label."""
    tokens, found = pack.ids.tolist(), []
    for predictor, label in zip(pack.predictors.tolist(), pack.labels.tolist(), strict=True):
        seen = path(pack, predictor)
        assert pack.positions[predictor] == len(seen) - 1
        found.append((*(tokens[index] for index in seen), label))
    return found


def trained_targets(examples):
    return [
        sequence[: len(e.prompt) + place + 1]
        for e in examples
        for sequence, c in zip(sequences([e]), e.continuations, strict=True)
        for place in np.flatnonzero(c.trained)
    ]


def prompt_targets(example):
    """A conversation's prompt is all that comes before its first trained token."""
    prompt = example.prompt.tolist() if example.first_turn is None else trained_targets([example])[0][:-1]
    return [tuple(prompt[:end]) for end in range(2, len(prompt) + 1)]


def packs_of(examples, collator, budget, groups=1, **how):
    rounds = Packer(collator, budget, groups, 3000).packs(examples, **how)
    return [pack for packs in rounds for pack in packs if pack.pieces]


@seeded
@given(seeds, collators, st.sampled_from([1, 4]))
def test_each_target_is_predicted_from_exactly_its_own_sequence(seed, collator, alignment):
    examples = [e for pack in packs_of(forest_of(seed), collator, 10**6, keep_whole=True) for e in pack.examples]
    expected = trained_targets(examples) + [target for e in examples for target in prompt_targets(e)]
    assert targets_in(collate(examples, collator, prompts=True, alignment=alignment)) == expected


@seeded
@given(seeds)
def test_a_tree_is_the_exact_trie_but_for_short_forks_and_its_paths_are_a_few_runs(seed):
    examples = [e for e in forest_of(seed) if len(e.prompt)] or [row(0, ids((1, 1)), ids((2, 1)))]
    pack, every = collate(examples, Tree(1)), sequences(examples)
    distinct = len({sequence[:end] for sequence in every for end in range(1, len(sequence) + 1)})
    assert distinct <= pack.real_tokens == Tree(1).size(examples) <= Released().size(examples)
    assert pack.real_tokens - distinct <= (WORTH_A_SEGMENT - 1) * (len(every) - 1)
    for segment in pack.forest.segments:
        assert np.count_nonzero(np.diff(path(pack, segment.end - 1)) != 1) <= math.log2(len(every))


@seeded
@given(seeds, collators, st.integers(1, 400), st.integers(1, 4))
def test_a_deal_has_each_target_once_in_packs_that_fit_and_cuts_no_unit(seed, collator, budget, groups):
    examples = forest_of(seed)
    whole = (np.random.default_rng(seed).random(len(examples)) < 0.5).tolist()
    found, owners, prompts = [], [], []
    for contents in packs_of(examples, collator, budget, groups, keep_whole=whole, prompts=True):
        pack = collate(contents.examples, collator, prompts=True)
        if pack.forest.size > budget:
            (piece,) = contents.pieces
            assert whole[piece.example.row] or len(piece.origins) == 1
        count = len(trained_targets(contents.examples))
        found += (targets := targets_in(pack))[:count]
        prompts += targets[count:]
        owners += [e.row for e in contents.examples]
    assert sorted(found) == sorted(trained_targets(examples))
    assert all(owners.count(number) <= 1 for number in np.flatnonzero(whole))
    # A conversation's prompt counts once, and another row's with each of its pieces.
    copies = [min(owners.count(e.row), 1 if e.first_turn == 0 else 99) for e in examples]
    expected = [t for e, count in zip(examples, copies, strict=True) for _ in range(count) for t in prompt_targets(e)]
    assert sorted(prompts) == sorted(expected)


def test_a_common_length_is_found_wherever_it_ends():
    common = 12_288
    assert common_length(ids((1, 20_000)), ids((1, common), (2, 5))) == common


def test_a_collator_whose_starts_do_not_suit_its_segments_is_refused():
    class Orphans(Released):
        def arrange(self, examples):
            arranged = super().arrange(examples)
            return replace(arranged, segments=[(start, end, ROOT) for start, end, _ in arranged.segments])

    with pytest.raises(UserError, match="the path is shorter than the sequence"):
        collate([row(0, ids((1, 3)), ids((2, 4)))], Orphans())


def stories():
    """Four stories of 1,000 tokens after one system prompt of 100, each with three questions, shuffled."""
    rows = [(story, question) for question in range(3) for story in range(4)]
    return [row(n, ids((1, 100), (2 + s, 1000), (10 + q, 20)), ids((20, 30))) for n, (s, q) in enumerate(rows)]


def test_a_tree_is_cut_where_the_least_is_repeated():
    count = 2
    sizes = [Tree(1).size(pack.examples) for pack in packs_of(stories(), Tree(1), 2500, 1)]
    assert sizes == [100 + 4 // count * 1150] * count


def test_a_pack_of_copies_has_a_bounded_number_of_targets():
    packs = packs_of([row(n, ids((1, 5)), ids((2, 95))) for n in range(40)], Tree(1), 200)
    assert [len(pack.pieces) for pack in packs] == [8] * 5  # 8 x 95 targets is the most below 4 x 200


def test_a_batch_is_dealt_once_while_it_lives_and_another_never_gets_its_deal():
    deals, packer = PackingCache(), Packer(Tree(1), 1300, 1, 3000)

    def deal(examples):
        return deals.micro_batches(packer, examples, [False] * len(examples), False)

    def changed(examples, **fields):
        return [replace(e, continuations=tuple(replace(c, **fields) for c in e.continuations)) for e in examples]

    batch = stories()
    assert deal(batch) is deal(changed(batch, advantage=1.0))
    assert deal(changed(batch, trained=np.zeros(30, bool))) == []
    assert deal(batch[::-1]) == packer.micro_batches(batch[::-1])
    assert deals.micro_batches(replace(packer, budget=9000), batch, [False] * len(batch), False) != deal(batch)
    del batch
    assert not deals._known
    for length in range(1, 30):  # new arrays, at the addresses of those just freed
        assert deal([row(0, ids((1, 2)), ids((2, length)))])[0][0].units[0].size == 2 + length


def test_padded_rows_are_shown_only_a_few_times_however_many_they_are_and_get_little_padding():
    rows = 3000
    shown = []

    class Counting(Padded):
        def size(self, examples):
            shown.append(len(examples))
            return super().size(examples)

    lengths = np.random.default_rng(0).integers(50, 400, rows)
    examples = [row(n, ids((n, 1)), ids((1, length - 1))) for n, length in enumerate(lengths)]
    packs = packs_of(examples, Counting(1), 6000, 8)
    assert sum(shown) <= 4 * rows
    assert sum(Padded(1).size(pack.examples) for pack in packs) <= 1.2 * lengths.sum()


@seeded
@given(seeds)
def test_a_picture_lies_in_one_segment_and_is_shared_whole_or_not_at_all(seed):
    """Rows have one of two pictures of one size, and the routing of some differs from a placeholder in its middle."""
    draw, examples, kinds = np.random.default_rng(seed), [], set()
    for number in range(draw.integers(2, 6)):
        key, detour = draw.integers(1, 3), draw.choice([0, 0, 25, 59])
        picture, routing = np.zeros((70, 2), np.int64), np.ones((70, 3, 2), np.uint8)
        picture[20:60] = [(key, place) for place in range(40)]
        routing[detour, 2, 1] += bool(detour)
        prompt = ids((1, 20), (2, 40), (3 + number, 10))
        examples.append(row(number, prompt, ids((9, 4)), inputs={PICTURE: picture, "routing": routing}))
        kinds.add((key, detour))
    pack = collate(examples, Tree(1))
    keys, places = pack.inputs[PICTURE].T
    held = [places[start:end][keys[start:end] > 0].tolist() for start, end, _ in pack.forest.segments]
    assert [own for own in held if own] == [list(range(40))] * len(kinds)
