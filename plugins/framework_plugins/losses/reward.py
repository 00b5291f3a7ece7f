"""The loss of a reward model."""

import torch
from torch.nn.functional import logsigmoid

from framework.loss import NonNegative, ScoredPairs, Term, Terms, needs, wins


@needs(columns={"margin": 0.0})
def reward(pairs: ScoredPairs, center_rewards_coefficient: NonNegative = 0.0) -> Terms:
    """Bradley-Terry: -log sigmoid(chosen - rejected - margin), with centring as in Eisenstein et al. (2023)."""
    gap, total = pairs.chosen - pairs.rejected, pairs.chosen + pairs.rejected
    loss = -logsigmoid(gap - pairs.columns["margin"]) + center_rewards_coefficient * total.square()
    return Terms(
        loss=Term(loss, per="pairs"),
        metrics={
            "accuracy": wins(gap, 1 + total.abs()),
            "margin": gap,
            "mean_reward": torch.cat([pairs.chosen, pairs.rejected]),
        },
    )
