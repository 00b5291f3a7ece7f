"""Losses on pairs, against a reference. Below, h(y) = log policy(y) - log reference(y)."""

from math import inf, nan

from torch import Tensor
from torch.nn.functional import logsigmoid

from framework.loss import BelowOne, Mean, NonNegative, Pairs, Positive, Rollouts, Sequences, Term, Terms, needs, wins
from framework_plugins.losses.dpo_types import LossType, PairLosses, check_types
from framework_plugins.losses.pairwise import pair_metrics, with_likelihood


@needs(reference=True)
def dpo(
    pairs: Pairs,
    beta: Positive = 0.1,
    label_smoothing: BelowOne = 0.0,
    rpo_alpha: NonNegative = 0.0,
    loss_type: LossType | list[LossType] = "sigmoid",
    loss_weights: list[float] | None = None,
    discopop_tau: Positive = 0.05,
) -> Terms:
    """DPO (Rafailov et al., 2023): -log sigmoid(beta (h(chosen) - h(rejected))), or a weighted sum of `loss_type`s.

    `label_smoothing` gives conservative DPO (Mitchell, 2023); `rpo_alpha` adds the chosen side's mean negative
    log-likelihood, as in RPO (Pang et al., 2024).
    """
    kinds = loss_type if isinstance(loss_type, list) else [loss_type]
    weights = [1.0] * len(kinds) if loss_weights is None else loss_weights
    check_types(kinds, weights, label_smoothing)
    chosen, rejected = beta * _log_ratio(pairs.chosen), beta * _log_ratio(pairs.rejected)
    losses = PairLosses(pairs, chosen, rejected, beta, label_smoothing, discopop_tau)
    terms = {f"{kind}_loss": losses.term(kind, weight) for kind, weight in zip(kinds, weights, strict=True)}
    return Terms(
        loss=with_likelihood(terms if len(terms) > 1 else terms.popitem()[1], pairs, rpo_alpha),
        metrics=pair_metrics((chosen, rejected), (pairs.chosen.sum_logp, pairs.rejected.sum_logp), beta),
    )


@needs(reference=True)
def ipo(pairs: Pairs, beta: Positive = 0.1) -> Terms:
    """IPO (Azar et al., 2023): (h(chosen) / |chosen| - h(rejected) / |rejected| - 1 / (2 beta))^2."""
    chosen, rejected = _log_ratio(pairs.chosen), _log_ratio(pairs.rejected)
    margin = chosen / pairs.chosen.lengths - rejected / pairs.rejected.lengths
    return Terms(
        loss=(margin - 1 / (2 * beta)).square(),
        metrics=pair_metrics((beta * chosen, beta * rejected), (pairs.chosen.sum_logp, pairs.rejected.sum_logp), beta),
    )


@needs(reference=True, groups=True)
def online_dpo(rollouts: Rollouts, beta: Positive = 0.1) -> Terms:
    """Online DPO (Guo et al., 2024): DPO on each prompt's best and worst sample. A tied group adds nothing."""
    rewards, implicit = rollouts.by_group(rollouts.rewards, nan), rollouts.by_group(beta * _log_ratio(rollouts))
    best, worst = rewards.nan_to_num(-inf).max(1, keepdim=True), rewards.nan_to_num(inf).min(1, keepdim=True)
    margin, decided = implicit.gather(1, best.indices) - implicit.gather(1, worst.indices), best.values > worst.values
    size = beta * (1 - rollouts.by_group(rollouts.sum_logp).amin(1, keepdim=True))
    return Terms(
        loss=Term(-logsigmoid(margin) * decided, per="groups"),
        metrics={"rewards/margins": Mean(margin, decided), "rewards/accuracies": Mean(wins(margin, size), decided)},
    )


def _log_ratio(side: Sequences) -> Tensor:
    return side.sum(side.logp - side.ref_logp)
