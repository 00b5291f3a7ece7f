"""Losses on pairs that need no reference."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from framework.loss import BelowOne, NonNegative, Pairs, Positive, Term, Terms, needs
from framework_plugins.losses.pairwise import logistic, pair_metrics, with_likelihood


def cpo(pairs: Pairs, beta: Positive = 0.1, label_smoothing: BelowOne = 0.0, cpo_alpha: NonNegative = 1.0) -> Terms:
    """CPO (Xu et al., 2024): -log sigmoid(beta (log p(chosen) - log p(rejected))) + cpo_alpha NLL(chosen)."""
    chosen, rejected = pairs.chosen.sum_logp, pairs.rejected.sum_logp
    preference = logistic(beta * (chosen - rejected), label_smoothing)
    return Terms(
        loss=with_likelihood(preference, pairs, cpo_alpha),
        metrics=pair_metrics((beta * chosen, beta * rejected), (chosen, rejected), beta),
    )


def simpo(
    pairs: Pairs,
    beta: Positive = 2.0,
    simpo_gamma: float = 0.5,
    label_smoothing: BelowOne = 0.0,
    cpo_alpha: NonNegative = 0.0,
) -> Terms:
    """SimPO (Meng et al., 2024): -log sigmoid(beta (mean log p(chosen) - mean log p(rejected)) - simpo_gamma)."""
    chosen, rejected = pairs.chosen.mean_logp, pairs.rejected.mean_logp
    preference = logistic(beta * (chosen - rejected) - simpo_gamma, label_smoothing)
    return Terms(
        loss=with_likelihood(preference, pairs, cpo_alpha),
        metrics=pair_metrics((beta * chosen, beta * rejected), (chosen, rejected), beta),
    )


@needs(prompt=True)
def orpo(pairs: Pairs, beta: NonNegative = 0.1) -> Terms:
    """ORPO (Hong et al., 2024): NLL(prompt and chosen) - beta log sigmoid(log odds(chosen) - log odds(rejected)).

    odds(y) = p / (1 - p), where p is the geometric mean of the probabilities of y's tokens.
    """
    chosen, rejected = pairs.chosen.mean_logp, pairs.rejected.mean_logp
    log_odds = _log_odds(chosen) - _log_odds(rejected)
    likelihood = Term(-torch.cat([pairs.prompt.logp, pairs.chosen.logp]), per=("prompt_tokens", "chosen_tokens"))
    return Terms(
        loss={"nll_loss": likelihood, "log_odds_ratio": Term(logsigmoid(log_odds), per="pairs", weight=-beta)},
        metrics=pair_metrics((beta * chosen, beta * rejected), (chosen, rejected), beta)
        | {"log_odds_chosen": log_odds},
    )


def _log_odds(logp: Tensor) -> Tensor:
    logp = logp.clamp(max=-1e-7)  # a probability that has rounded to 1 has infinite odds
    return logp - (-logp.expm1()).log()
