"""Losses on pairs, against a reference. Below, h(y) = log policy(y) - log reference(y)."""

from torch import Tensor

from framework.loss import BelowOne, NonNegative, Pairs, Positive, Sequences, Terms, needs
from framework_plugins.losses.pairwise import logistic, pair_metrics, with_likelihood


@needs(reference=True)
def dpo(pairs: Pairs, beta: Positive = 0.1, label_smoothing: BelowOne = 0.0, rpo_alpha: NonNegative = 0.0) -> Terms:
    """DPO (Rafailov et al., 2023): -log sigmoid(beta (h(chosen) - h(rejected))).

    `label_smoothing` gives conservative DPO (Mitchell, 2023); `rpo_alpha` adds the chosen side's mean negative
    log-likelihood, as in RPO (Pang et al., 2024).
    """
    chosen, rejected = beta * _log_ratio(pairs.chosen), beta * _log_ratio(pairs.rejected)
    return Terms(
        loss=with_likelihood(logistic(chosen - rejected, label_smoothing), pairs, rpo_alpha),
        metrics=pair_metrics((chosen, rejected), (pairs.chosen.sum_logp, pairs.rejected.sum_logp)),
    )


@needs(reference=True)
def ipo(pairs: Pairs, beta: Positive = 0.1) -> Terms:
    """IPO (Azar et al., 2023): (h(chosen) / |chosen| - h(rejected) / |rejected| - 1 / (2 beta))^2."""
    chosen, rejected = _log_ratio(pairs.chosen), _log_ratio(pairs.rejected)
    margin = chosen / pairs.chosen.lengths - rejected / pairs.rejected.lengths
    return Terms(
        loss=(margin - 1 / (2 * beta)).square(),
        metrics=pair_metrics((beta * chosen, beta * rejected), (pairs.chosen.sum_logp, pairs.rejected.sum_logp)),
    )


def _log_ratio(side: Sequences) -> Tensor:
    return side.sum(side.logp - side.ref_logp)
