from collections import Counter

import numpy as np
import pytest

from framework.errors import UserError
from framework_plugins.samplers import weighted, weighted_tokens


class Sources:
    def __init__(self, *sizes):
        self.source_sizes = sizes

    def __len__(self):
        return sum(self.source_sizes)


def test_weights_are_shares_of_an_epoch_and_no_row_repeats_before_its_source_is_used_up():
    epochs = [weighted(Sources(90, 10), 0, epoch, weights=[1, 3]) for epoch in range(18)]
    assert all((len(epoch), np.sum(epoch >= 90)) == (100, 75) for epoch in epochs)
    assert 0 < np.sum(epochs[0][:25] < 90) < 25  # mixed, not one source after the other

    early = np.concatenate(epochs[:3])
    assert len(set(early[early < 90])) == 75
    assert Counter(np.concatenate(epochs).tolist()) == {row: 5 if row < 90 else 135 for row in range(100)}


@pytest.mark.parametrize(
    ("weights", "message"), [([1], "1 values for 2 sources"), ([0, 0], "all 0"), ([1000, 1], "source 2 .* no row")]
)
def test_weights_that_cannot_be_met_are_refused(weights, message):
    with pytest.raises(UserError, match=message):
        weighted(Sources(5, 5), 0, 0, weights=weights)


def test_weights_can_be_shares_of_the_tokens():
    sources, tokens = Sources(60, 40), np.repeat([10, 30], [60, 40])
    sources.measure = lambda name: tokens if name == "trained" else np.full(100, 7)
    epoch = weighted_tokens(sources, 0, 0, weights=[1, 2])
    assert [tokens[epoch[epoch < 60]].sum(), tokens[epoch[epoch >= 60]].sum()] == [600, 1200]


def test_shares_of_the_tokens_are_refused_where_an_agent_writes_the_prompts():
    sources = Sources(2, 2)
    sources.measure = lambda name: np.array([5, 5, 0, 0]) * (name == "prompt")
    with pytest.raises(UserError, match=r"source 2 .* no prompts"):
        weighted_tokens(sources, 0, 0)
