import numpy as np
import pytest

from framework.data.example import Continuation, Example
from framework.packing.packer import Packer
from framework_plugins.collators import Tree


def examples_of(shapes):
    """No two tokens have the same id, and every third token of a continuation is not trained."""
    fresh = iter(range(1, 10**7))

    def ids(count):
        return np.fromiter(fresh, np.int32, count)

    return [
        Example(row, ids(prompt), tuple(Continuation(ids(n), np.arange(n) % 3 != 1) for n in lengths))
        for row, (prompt, lengths) in enumerate(shapes)
    ]


def test_a_lone_group_is_shared_among_idle_data_parallel_groups():
    (loads,) = Packer(Tree(1), 10_000, 4, 3000).packs(examples_of([(10, [300] * 8)]))
    assert [[len(piece.origins) for piece in load.pieces] for load in loads] == [[2]] * 4


def test_packs_that_run_at_once_cost_about_the_same():
    draw = np.random.default_rng(0)
    examples = examples_of([(int(draw.lognormal(6, 0.6)), draw.integers(20, 200, 2).tolist()) for _ in range(128)])
    rounds = Packer(Tree(1), 4096, 4, 3000).micro_batches(examples, keep_whole=True)
    waited = sum(max(load.cost for load in loads) for loads in rounds)
    assert waited == pytest.approx(sum(load.cost for loads in rounds for load in loads) / 4, rel=0.03)
