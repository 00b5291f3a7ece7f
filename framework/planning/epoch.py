"""The tokens that an epoch of rows computes, found by dealing and arranging its steps as training would."""

import math
from typing import NamedTuple

import numpy as np

from framework.data.dataset import Dataset
from framework.data.order import RowOrder
from framework.packing.collator import PAD, with_prompts
from framework.packing.dealer import Dealer
from framework.step.objective import Objective

# Of a larger epoch, about this much is dealt.
MOST_ROWS, _MOST_TOKENS = 10_000, 200_000_000
_FEWEST_STEPS = 4


class EpochTokens(NamedTuple):
    """The tokens of a run's first epoch."""

    computed: int  # the sum of the metric `tokens`
    unshared: int  # with every sequence on its own
    steps: int
    dealt: int  # steps. If these are not all, `computed` is scaled up from them

    @property
    def share(self) -> float:
        return self.computed / self.unshared


def epoch_tokens(dataset: Dataset, order: RowOrder, dealer: Dealer, objective: Objective) -> EpochTokens:
    """Counts the first epoch of an offline run: all of its steps, or a random sample of them if it is large."""
    rows, steps = order.indices(0), order.batches_per_epoch
    prompts, sides, tokens = (dataset.measure(n)[rows].astype(np.int64) for n in ("prompt", "continuations", "tokens"))
    unshared = np.add.reduceat(tokens + prompts * (sides - 1), np.arange(0, len(rows), order.batch_size))
    wanted = math.ceil(steps * min(MOST_ROWS / len(rows), _MOST_TOKENS / unshared.sum()))
    dealt = np.random.default_rng(0).permutation(steps)[: max(wanted, _FEWEST_STEPS)]

    computed = 0
    for step in dealt.tolist():
        for packs in dealer.deal(order.batch(step), objective.keep_whole, objective.prompt):
            arranged = (dealer.collator.arrange(with_prompts(pack.examples)) for pack in packs if pack.pieces)
            computed += sum(int(np.count_nonzero(arrangement.ids != PAD)) for arrangement in arranged)
    total = int(unshared.sum())
    return EpochTokens(computed * total // int(unshared[dealt].sum()), total, steps, len(dealt))
