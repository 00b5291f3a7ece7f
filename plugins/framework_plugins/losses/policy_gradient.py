"""GRPO and its relatives. They differ in what bounds the ratio, and in how tokens are averaged.

Below, r = policy / old for one token, A is its advantage, clip(r, A) is PPO's clipped loss, and
KL = reference / policy - log(reference / policy) - 1. Each may add a bonus of `entropy_coef` times the mean entropy.
"""

import math
from functools import partial

import torch
from torch import Tensor

from framework.loss import Groups, NonNegative, Positive, Rollouts, Term, Terms, deviation, group_relative, needs

_policy_gradient = partial(
    needs,
    entropy=True,
    reference=lambda beta: beta != 0,
    zero_without_advantage=lambda beta, entropy_coef: beta == 0 and entropy_coef == 0,
    token_advantages=True,
)
_MOST_LOG_RATIO = 20.0  # SAPO's gate has long been flat there, and a larger ratio could overflow


@_policy_gradient()
def grpo(
    rollouts: Rollouts,
    beta: NonNegative = 0.0,
    epsilon: NonNegative = 0.2,
    epsilon_high: NonNegative | None = None,
    use_bias_correction_kl: bool = False,
    entropy_coef: NonNegative = 0.0,
) -> Terms:
    """GRPO (Shao et al., 2024): clip(r, A) + beta KL, averaged over each sequence and then over the sequences."""
    loss, metrics = _per_token(rollouts, beta, epsilon, epsilon_high, use_bias_correction_kl)
    return Terms(_with_entropy_bonus(rollouts.mean(loss), rollouts, entropy_coef), metrics)


@_policy_gradient()
def dapo(
    rollouts: Rollouts,
    beta: NonNegative = 0.0,
    epsilon: NonNegative = 0.2,
    epsilon_high: NonNegative | None = 0.28,
    use_bias_correction_kl: bool = False,
    entropy_coef: NonNegative = 0.0,
) -> Terms:
    """DAPO (Yu et al., 2025): clip(r, A) with a higher upper bound, averaged over the step's tokens."""
    loss, metrics = _per_token(rollouts, beta, epsilon, epsilon_high, use_bias_correction_kl)
    return Terms(_with_entropy_bonus(Term(loss, per="tokens"), rollouts, entropy_coef), metrics)


@_policy_gradient(advantages=partial(group_relative, scale_rewards="none"))
def dr_grpo(
    rollouts: Rollouts,
    beta: NonNegative = 0.0,
    epsilon: NonNegative = 0.2,
    epsilon_high: NonNegative | None = None,
    use_bias_correction_kl: bool = False,
    entropy_coef: NonNegative = 0.0,
) -> Terms:
    """Dr. GRPO (Liu et al., 2025): the sum of clip(r, A) over a sequence, divided by the longest that it could be."""
    loss, metrics = _per_token(rollouts, beta, epsilon, epsilon_high, use_bias_correction_kl)
    return Terms(_with_entropy_bonus(rollouts.sum(loss) / rollouts.max_new_tokens, rollouts, entropy_coef), metrics)


@_policy_gradient(token_advantages=False)
def gspo(
    rollouts: Rollouts,
    beta: NonNegative = 0.0,
    epsilon: NonNegative = 3e-4,
    epsilon_high: NonNegative | None = 4e-4,
    use_bias_correction_kl: bool = False,
    entropy_coef: NonNegative = 0.0,
) -> Terms:
    """GSPO (Zheng et al., 2025): clip(s, A) + beta mean KL, where s is the geometric mean of a sequence's r."""
    loss, clips = clipped(rollouts.mean(rollouts.logp - rollouts.old_logp), rollouts.advantages, epsilon, epsilon_high)
    loss, metrics = _regularized(rollouts, rollouts.spread(loss), beta, use_bias_correction_kl)
    return Terms(_with_entropy_bonus(rollouts.mean(loss), rollouts, entropy_coef), metrics | clips)


@_policy_gradient()
def cispo(
    rollouts: Rollouts,
    beta: NonNegative = 0.0,
    epsilon_high: Positive = 5.0,
    use_bias_correction_kl: bool = False,
    entropy_coef: NonNegative = 0.0,
) -> Terms:
    """CISPO (MiniMax, 2025): -min(r, epsilon_high) A log policy with no gradient in r, over the step's tokens."""
    log_ratio, advantages = rollouts.logp.detach() - rollouts.old_logp, rollouts.token_advantages
    weight = log_ratio.exp().clamp(max=epsilon_high)
    loss, metrics = _regularized(rollouts, -weight * advantages * rollouts.logp, beta, use_bias_correction_kl)
    metrics["cispo_clip_ratio"] = (log_ratio > math.log(epsilon_high)) & (advantages > 0)
    return Terms(_with_entropy_bonus(Term(loss, per="tokens"), rollouts, entropy_coef), metrics)


@_policy_gradient()
def sapo(
    rollouts: Rollouts,
    beta: NonNegative = 0.0,
    sapo_temperature_pos: Positive = 1.0,
    sapo_temperature_neg: Positive = 1.05,
    use_bias_correction_kl: bool = False,
    entropy_coef: NonNegative = 0.0,
) -> Terms:
    """SAPO (Gao et al., 2025): -A (4 / t) sigmoid(t (r - 1)), where t depends on A's sign. Averaged as GRPO is."""
    advantages = rollouts.token_advantages
    ratio = (rollouts.logp - rollouts.old_logp).clamp(max=_MOST_LOG_RATIO).exp()
    sharpness = torch.where(advantages > 0, sapo_temperature_pos, sapo_temperature_neg)
    gate = torch.sigmoid(sharpness * (ratio - 1)) * 4 / sharpness
    loss, metrics = _regularized(rollouts, -gate * advantages, beta, use_bias_correction_kl)
    return Terms(_with_entropy_bonus(rollouts.mean(loss), rollouts, entropy_coef), metrics)


def _leave_one_out(groups: Groups, beta: float = 0.05, normalize_advantages: bool = False) -> Tensor:
    rewards = groups.rewards if groups.kl is None else groups.rewards - beta * groups.kl
    count = (~rewards.isnan()).sum(1, keepdim=True)
    advantages = group_relative(Groups(rewards), "none") * count / (count - 1)  # less the mean of the others
    return advantages / (deviation(advantages.flatten()) + 1e-4) if normalize_advantages else advantages


@needs(
    entropy=True,
    advantages=_leave_one_out,
    sample_kl=lambda beta: beta != 0,
    zero_without_advantage=lambda entropy_coef: entropy_coef == 0,
)
def rloo(
    rollouts: Rollouts,
    beta: NonNegative = 0.05,
    epsilon: NonNegative = 0.2,
    epsilon_high: NonNegative | None = None,
    entropy_coef: NonNegative = 0.0,
) -> Terms:
    """RLOO (Ahmadian et al., 2024): -A policy(y) / old(y) for whole sequences, clipped as in PPO.

    A is the reward less beta (log old(y) - log reference(y)), less the mean of that over the group's other samples.
    """
    loss, metrics = clipped(rollouts.sum(rollouts.logp - rollouts.old_logp), rollouts.advantages, epsilon, epsilon_high)
    metrics["entropy"] = rollouts.entropy
    if beta:
        metrics["kl"] = rollouts.old_logp - rollouts.ref_logp
    return Terms(_with_entropy_bonus(loss * rollouts.mean(rollouts.correction), rollouts, entropy_coef), metrics)


def clipped(
    log_ratio: Tensor, advantages: Tensor, epsilon: float, epsilon_high: float | None
) -> tuple[Tensor, dict[str, Tensor]]:
    """-min(r A, clip(r, 1 - epsilon, 1 + epsilon_high) A) with r = exp(log_ratio), and where it clipped."""
    floor, ceiling = 1 - epsilon, 1 + (epsilon if epsilon_high is None else epsilon_high)
    ratio = log_ratio.detach().exp()
    low, high = (ratio < floor) & (advantages < 0), (ratio > ceiling) & (advantages > 0)
    # Select before the exponential: the zero gradient of a clipped ratio that overflows would be 0 * inf.
    inactive = low | high | (advantages == 0)
    ratio = torch.where(inactive, ratio.clamp(floor, ceiling), log_ratio.masked_fill(inactive, 0).exp())
    metrics = {"clip_ratio/low_mean": low, "clip_ratio/high_mean": high, "clip_ratio/region_mean": low | high}
    return -ratio * advantages, metrics


def _per_token(
    rollouts: Rollouts, beta: float, epsilon: float, epsilon_high: float | None, use_bias_correction_kl: bool
) -> tuple[Tensor, dict[str, Tensor]]:
    loss, clips = clipped(rollouts.logp - rollouts.old_logp, rollouts.token_advantages, epsilon, epsilon_high)
    loss, metrics = _regularized(rollouts, loss, beta, use_bias_correction_kl)
    return loss, metrics | clips


def _regularized(
    rollouts: Rollouts, loss: Tensor, beta: float, use_bias_correction_kl: bool
) -> tuple[Tensor, dict[str, Tensor]]:
    """A per-token loss, corrected for the generator, plus the KL."""
    loss, metrics = loss * rollouts.correction, {"entropy": rollouts.entropy}
    if beta == 0:
        return loss, metrics
    gap = rollouts.ref_logp - rollouts.logp
    kl = gap.expm1() - gap
    if use_bias_correction_kl:
        kl = kl * (rollouts.logp - rollouts.old_logp).exp()
    return loss + beta * kl, metrics | {"kl": kl}


def _with_entropy_bonus(policy: Tensor | Term, rollouts: Rollouts, weight: float) -> Tensor | Term | dict[str, Term]:
    """Takes away the mean entropy of the step's tokens, if that has any weight. A tensor is per sequence."""
    if not weight:
        return policy  # as it is, since a user's loss may add to a built-in one
    policy = policy if isinstance(policy, Term) else Term(policy, per="sequences")
    return {"policy_loss": policy, "entropy_bonus": Term(rollouts.entropy, per="tokens", weight=-weight)}
