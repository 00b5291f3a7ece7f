"""Losses on preferences: DPO and its kin, those that need no reference, KTO, and a reward model's.

Below, h(y) = log policy(y) - log reference(y).
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from math import inf, nan
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, relu

from framework.data.example import Example
from framework.errors import UserError
from framework.loss import (
    BelowOne,
    Labelled,
    Mean,
    NonNegative,
    Pairs,
    Positive,
    Rollouts,
    ScoredPairs,
    Sequences,
    Statistic,
    Term,
    Terms,
    needs,
    wins,
)

# TRL's `loss_type`s of DPO.
LossType = Literal[
    "sigmoid",
    "sigmoid_norm",
    "hinge",
    "ipo",
    "exo_pair",
    "nca_pair",
    "robust",
    "bco_pair",
    "sppo_hard",
    "apo_zero",
    "apo_down",
    "discopop",
    "udpo",
    "sft",
    "aot",
    "aot_unpaired",
]
_SMOOTHED = ("sigmoid", "exo_pair", "robust", "udpo")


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
    _check_types(kinds, weights, label_smoothing)
    chosen, rejected = beta * _log_ratio(pairs.chosen), beta * _log_ratio(pairs.rejected)
    terms = {}
    for kind, weight in zip(kinds, weights, strict=True):
        if kind == "sft":
            terms["sft_loss"] = Term(-pairs.chosen.logp, per="chosen_tokens", weight=weight)
        else:
            losses = _variant(kind, pairs, chosen, rejected, beta, label_smoothing, discopop_tau)
            terms[f"{kind}_loss"] = Term(losses, per="pairs", weight=weight)
    return Terms(
        loss=_with_likelihood(terms if len(terms) > 1 else terms.popitem()[1], pairs, rpo_alpha),
        metrics=_pair_metrics((chosen, rejected), (pairs.chosen.sum_logp, pairs.rejected.sum_logp), beta),
    )


def _variant(
    kind: str, pairs: Pairs, chosen: Tensor, rejected: Tensor, beta: float, flips: float, tau: float
) -> Tensor:
    """Each pair's loss under one `loss_type`. `chosen` and `rejected` are beta h(y), and `flips` is the smoothing."""
    margin, per_token = chosen - rejected, chosen / pairs.chosen.lengths - rejected / pairs.rejected.lengths
    won, lost = logsigmoid(margin), logsigmoid(-margin)
    match kind:
        case "sigmoid":  # with smoothing, conservative DPO (Mitchell, 2023)
            return _logistic(margin, flips).values
        case "sigmoid_norm":  # on means over tokens (Lambert et al., 2024)
            return -logsigmoid(per_token)
        case "hinge":  # RSO's (Liu et al., 2023)
            return relu(1 - margin)
        case "ipo":  # Azar et al., 2023
            return ((per_token - 0.5) / beta).square()
        case "exo_pair":  # Ji et al., 2024: the KL from the policy's preference to the smoothed label
            return won.exp() * (won - math.log1p(-flips)) + lost.exp() * (lost - math.log(flips))
        case "nca_pair":  # Chen et al., 2024
            return -logsigmoid(chosen) - (logsigmoid(-chosen) + logsigmoid(-rejected)) / 2
        case "robust":  # Chowdhury et al., 2024: unbiased if that share of the labels is flipped
            return (flips * lost - (1 - flips) * won) / (1 - 2 * flips)
        case "bco_pair":  # Jung et al., 2024: each side is classified on its own
            return -logsigmoid(chosen) - logsigmoid(-rejected)
        case "sppo_hard":  # Wu et al., 2024, with win rates of 1 and 0
            return ((chosen - 0.5).square() + (rejected + 0.5).square()) / beta**2
        case "apo_zero":  # D'Oosterlinck et al., 2024, for chosen sides that are better than the model
            return torch.sigmoid(-chosen) + torch.sigmoid(rejected)
        case "apo_down":  # the same, for chosen sides that are worse than the model
            return torch.sigmoid(chosen) + torch.sigmoid(-margin)
        case "discopop":  # Lu et al., 2024: a blend of the logistic and the exponential loss
            # Multiplied as logarithms, since the exponential alone overflows where its share is 0.
            return -won * torch.sigmoid(-margin / tau) + (logsigmoid(margin / tau) - margin).exp()
        case "udpo":  # as TRL has it: a scaled likelihood of labels of which that share is flipped
            odds = flips / (1 - flips)
            flipped = lost + (math.log(odds) if odds else -inf)
            return -(1 + odds**0.5) / (1 - odds**0.5) * torch.logaddexp(won, flipped)
    raise ValueError(kind)


def _check_types(kinds: list[LossType], weights: list[float], smoothing: float) -> None:
    """Raises UserError unless these types can be mixed with these settings."""
    if sorting := [kind for kind in kinds if kind.startswith("aot")]:
        raise UserError(
            f"algo.loss_type={sorting[0]} sorts a pack's pairs, so it would depend on the layout; use another"
        )
    if not kinds or len(set(kinds)) < len(kinds):
        raise UserError(f"algo.loss_type={kinds} is empty or has a repeat; give each type once")
    if len(weights) != len(kinds):
        raise UserError(
            f"algo.loss_weights has {len(weights)} values for {len(kinds)} of algo.loss_type; give one each"
        )
    if smoothing and not set(kinds) & set(_SMOOTHED):
        raise UserError(f"algo.label_smoothing is read only by the loss types {', '.join(_SMOOTHED)}; remove it")
    if "exo_pair" in kinds and not smoothing:
        raise UserError("algo.loss_type=exo_pair is infinite without algo.label_smoothing; its paper sets 0.001")
    if smoothing >= 0.5 and {"robust", "udpo"} & set(kinds):
        raise UserError(f"algo.label_smoothing={smoothing} says that most labels are wrong; give less than 0.5")


@needs(reference=True)
def ipo(pairs: Pairs, beta: Positive = 0.1) -> Terms:
    """IPO (Azar et al., 2023): (h(chosen) / |chosen| - h(rejected) / |rejected| - 1 / (2 beta))^2."""
    chosen, rejected = _log_ratio(pairs.chosen), _log_ratio(pairs.rejected)
    margin = chosen / pairs.chosen.lengths - rejected / pairs.rejected.lengths
    return Terms(
        loss=(margin - 1 / (2 * beta)).square(),
        metrics=_pair_metrics((beta * chosen, beta * rejected), (pairs.chosen.sum_logp, pairs.rejected.sum_logp), beta),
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


def cpo(pairs: Pairs, beta: Positive = 0.1, label_smoothing: BelowOne = 0.0, cpo_alpha: NonNegative = 1.0) -> Terms:
    """CPO (Xu et al., 2024): -log sigmoid(beta (log p(chosen) - log p(rejected))) + cpo_alpha NLL(chosen)."""
    chosen, rejected = pairs.chosen.sum_logp, pairs.rejected.sum_logp
    preference = _logistic(beta * (chosen - rejected), label_smoothing)
    return Terms(
        loss=_with_likelihood(preference, pairs, cpo_alpha),
        metrics=_pair_metrics((beta * chosen, beta * rejected), (chosen, rejected), beta),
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
    preference = _logistic(beta * (chosen - rejected) - simpo_gamma, label_smoothing)
    return Terms(
        loss=_with_likelihood(preference, pairs, cpo_alpha),
        metrics=_pair_metrics((beta * chosen, beta * rejected), (chosen, rejected), beta),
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
        metrics=_pair_metrics((beta * chosen, beta * rejected), (chosen, rejected), beta)
        | {"log_odds_chosen": log_odds},
    )


def _log_odds(logp: Tensor) -> Tensor:
    logp = logp.clamp(max=-1e-7)  # a probability that has rounded to 1 has infinite odds
    return logp - (-logp.expm1()).log()


def _mismatched(examples: Sequence[Example], max_length: int) -> list[Example]:
    """Each prompt with the previous row's completions. A row that is alone in its step has nothing to borrow."""
    probes = []
    for index, example in enumerate(examples if len(examples) > 1 else ()):
        room, lender = max_length - len(example.prompt), examples[index - 1]
        borrowed = tuple(c.cut(0, room) for c in lender.continuations)
        probes.append(replace(example, continuations=borrowed, pictures={**lender.pictures, **example.pictures}))
    return probes


def _kl(probes: Sequences) -> Tensor:
    """The estimate of the KL to the reference: the mean log-ratio of the mismatched sequences, and at least 0."""
    return ((probes.logp - probes.ref_logp).sum() / max(len(probes), 1)).clamp(min=0)


@needs(reference=True, statistic=Statistic(_mismatched, _kl, min_rows=2))
def kto(
    rows: Labelled, beta: Positive = 0.1, desirable_weight: NonNegative = 1.0, undesirable_weight: NonNegative = 1.0
) -> Terms:
    """KTO (Ethayarajh et al., 2024): w (1 - sigmoid(+-beta (log policy(y) - log reference(y) - z))).

    The sign and the weight w follow the label. z estimates the KL to the reference from the whole step's mismatched
    prompts and completions.
    """
    log_ratio, good, z = rows.sum(rows.logp - rows.ref_logp), rows.labels, rows.statistic
    gain = beta * (log_ratio - z)
    return Terms(
        loss=torch.where(good, desirable_weight * torch.sigmoid(-gain), undesirable_weight * torch.sigmoid(gain)),
        metrics={
            "kl": z.expand(len(rows)),
            "rewards/chosen": Mean(beta * log_ratio, where=good),
            "rewards/rejected": Mean(beta * log_ratio, where=~good),
            "logps/chosen": Mean(rows.sum_logp, where=good),
            "logps/rejected": Mean(rows.sum_logp, where=~good),
        },
    )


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


def _logistic(margin: Tensor, label_smoothing: float) -> Term:
    """The Bradley-Terry loss, if each pair is the wrong way round with probability `label_smoothing`."""
    return Term(-(1 - label_smoothing) * logsigmoid(margin) - label_smoothing * logsigmoid(-margin), per="pairs")


def _with_likelihood(preference: Term | dict[str, Term], pairs: Pairs, weight: float) -> Term | dict[str, Term]:
    """Adds the mean negative log-likelihood of the chosen tokens, if it has any weight."""
    if not weight:
        return preference
    named = preference if isinstance(preference, dict) else {"preference_loss": preference}
    return named | {"nll_loss": Term(-pairs.chosen.logp, per="chosen_tokens", weight=weight)}


def _pair_metrics(rewards: tuple[Tensor, Tensor], logps: tuple[Tensor, Tensor], beta: float) -> dict[str, Tensor]:
    """TRL's metrics for pairs, from the (chosen, rejected) implicit rewards and log-probs."""
    chosen, rejected = rewards
    return {
        "rewards/chosen": chosen,
        "rewards/rejected": rejected,
        "rewards/margins": chosen - rejected,
        "rewards/accuracies": wins(chosen - rejected, beta * (1 - logps[0] - logps[1])),
        "logps/chosen": logps[0],
        "logps/rejected": logps[1],
    }


def _log_ratio(side: Sequences) -> Tensor:
    return side.sum(side.logp - side.ref_logp)
