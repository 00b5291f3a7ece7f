"""RLOO: REINFORCE on whole sequences, with the group's other samples as the baseline."""

from torch import Tensor

from framework.loss import Groups, NonNegative, Rollouts, Terms, needs
from framework.loss.advantages import centred, deviation, scored
from framework_plugins.losses.clipping import clipped, with_entropy_bonus


def _leave_one_out(groups: Groups, beta: float = 0.05, normalize_advantages: bool = False) -> Tensor:
    rewards = groups.rewards if groups.kl is None else groups.rewards - beta * groups.kl
    count = scored(rewards)
    advantages = centred(rewards) * count / (count - 1)  # a reward less the mean of the others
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
    return Terms(with_entropy_bonus(loss * rollouts.mean(rollouts.correction), rollouts, entropy_coef), metrics)
