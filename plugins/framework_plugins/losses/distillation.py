"""Distillation: the policy learns the teacher's distribution at each token.

The generalised JSD is beta KL(teacher || mix) + (1 - beta) KL(policy || mix), with mix = beta teacher + (1 - beta)
policy. As in TRL, a beta of 0 is KL(teacher || policy), and 1 is KL(policy || teacher).
"""

from typing import Annotated

from annotated_types import Ge, Le

from framework.errors import UserError
from framework.loss import Completions, Rollouts, Term, Terms, needs

Beta = Annotated[float, Ge(0), Le(1)]


@needs(
    entropy=True, rewards=False, teacher=True, divergence=lambda beta, sampled_token: None if sampled_token else beta
)
def distill(rollouts: Rollouts, beta: Beta = 1.0, sampled_token: bool = False) -> Terms:
    """On-policy distillation (Agarwal et al., 2023): the JSD on the policy's own samples, over the step's tokens.

    With `sampled_token` it is the policy gradient of the reverse KL, in which a token's advantage is the teacher's
    log-prob less the policy's (Lu and Thinking Machines, 2025).
    """
    gap = rollouts.logp.detach() - rollouts.teacher_logp
    metrics = {"entropy": rollouts.entropy, "teacher_kl": gap}
    if not sampled_token:
        return Terms(Term(rollouts.divergence, per="tokens"), metrics)
    if beta != 1:
        raise UserError(f"algo.sampled_token=true estimates only the reverse KL, and algo.beta={beta}; set that to 1")
    return Terms(Term((rollouts.logp - rollouts.old_logp).exp() * rollouts.correction * gap, per="tokens"), metrics)


@needs(entropy=True, sums_tokens=True, divergence=lambda beta: beta)
def distill_offline(completions: Completions, beta: Beta = 1.0) -> Terms:
    """The same JSD on the data's own completions (Hinton et al., 2015)."""
    metrics = {"entropy": completions.entropy, "mean_token_accuracy": completions.is_greedy}
    return Terms(Term(completions.divergence, per="tokens"), metrics)
