"""`sampler=grouped`, and the order by prefix that it rests on."""

import itertools
import os
import random

from framework.data.order import EpochOrder
from framework_plugins.samplers import grouped
from tests.data.vocabularies import write_rows


def text(name, length=64):
    return random.Random(str(name)).choices(range(300), k=length)


def rows_of(prompts):
    return [{"prompt_ids": prompt, "completion_ids": text(("answer", n), 8)} for n, prompt in enumerate(prompts)]


def steps_of(dataset, size, epoch=0, seed=0):
    order = EpochOrder(dataset, grouped, seed, size)
    numbers = range(epoch * order.batches_per_epoch, (epoch + 1) * order.batches_per_epoch)
    steps = [[example.row for example in order.batch(number)] for number in numbers]
    assert sorted(itertools.chain(*steps)) == sorted(example.row for example in dataset)
    return steps


def copies(steps, owners):
    """How often the owners' prefixes are computed: once in each step that has one of their rows."""
    return sum(len({owners[row] for row in step} - {None}) for step in steps)


def test_rows_of_several_sources_are_sorted_as_the_leaves_of_their_trie(model, tmp_path):
    draw = random.Random(0)
    paths = [[draw.randrange(3) for _ in range(draw.randrange(5))] for _ in range(90)]
    rows = rows_of([[1, *itertools.chain(*(text(part, 40) for part in path))] for path in paths])
    sources = write_rows(tmp_path / "a.jsonl", rows[:50]), write_rows(tmp_path / "b.jsonl", rows[50:])
    dataset = model.prepare(sources, eval_share=0.2)
    order, shared = dataset.prefix_order
    assert sorted(order) == list(range(len(dataset)))
    sequences = [[*dataset[row].prompt, *dataset[row].continuations[0].ids] for row in order]
    for first, last in itertools.combinations(range(len(order)), 2):
        common = len(os.path.commonprefix([sequences[first], sequences[last]]))  # noqa: RUF071
        assert min(shared[first + 1 : last + 1]) == common - common % 32


def test_stories_under_one_system_prompt_are_cut_no_more_than_the_steps_demand(model):
    sizes, step, least = [5] * 8, 8, 12
    stories = [story for story, size in enumerate(sizes) for _ in range(size)]
    random.Random(0).shuffle(stories)
    dataset = model.prepare(rows_of([text("system", 700) + text(story) for story in stories]))
    assert [copies(steps_of(dataset, step, epoch), stories) for epoch in range(4)] == [least] * 4


def test_large_steps_mix_groups_with_lone_rows(model):
    stories = [row // 4 for row in range(128)] + [None] * 128
    dataset = model.prepare(rows_of([text(("lone", n) if s is None else s) for n, s in enumerate(stories)]))
    steps = steps_of(dataset, 64)
    assert copies(steps, stories) == 32
    assert all(0 < sum(stories[row] is None for row in step) < 64 for step in steps)
