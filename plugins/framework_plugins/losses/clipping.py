"""PPO's clipped objective (Schulman et al., 2017), for tokens or for sequences, and its entropy bonus."""

import torch
from torch import Tensor

from framework.loss import Rollouts, Term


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


def with_entropy_bonus(policy: Tensor | Term, rollouts: Rollouts, weight: float) -> Tensor | Term | dict[str, Term]:
    """Takes away the mean entropy of the step's tokens, if that has any weight. A tensor is per sequence."""
    if not weight:
        return policy  # as it is, since a user's loss may add to a built-in one
    policy = policy if isinstance(policy, Term) else Term(policy, per="sequences")
    return {"policy_loss": policy, "entropy_bonus": Term(rollouts.entropy, per="tokens", weight=-weight)}
