"""The generalised Jensen-Shannon divergence between a policy and a teacher, for a chunk of targets.

With mix = beta teacher + (1 - beta) policy, it is beta KL(teacher || mix) + (1 - beta) KL(policy || mix). That is 0 at
both ends, so there a beta of 0 stands for KL(teacher || policy), and 1 for KL(policy || teacher), as in TRL.
Both arguments are log-probs, [targets, vocabulary].
"""

import math

import torch
from torch import Tensor


def divergence(policy: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """The divergence at each target: [targets]."""
    if beta == 0:
        return _kl(teacher, policy)
    if beta == 1:
        return _kl(policy, teacher)
    mix = _mix(policy, teacher, beta)
    return beta * _kl(teacher, mix) + (1 - beta) * _kl(policy, mix)


def divergence_slope(policy: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """Its gradient in the policy's logits: [targets, vocabulary]."""
    probability = policy.exp()
    if beta == 0:
        return probability.sub_(teacher.exp())
    # What the mix's own movement adds is the same for every token, so the softmax takes it away.
    weighted = (policy - (teacher if beta == 1 else _mix(policy, teacher, beta))).mul_(probability)
    slope = weighted.addcmul_(probability, weighted.sum(1, keepdim=True), value=-1)
    return slope if beta == 1 else slope.mul_(1 - beta)


def _kl(first: Tensor, second: Tensor) -> Tensor:
    return (first.exp() * (first - second)).sum(1)


def _mix(policy: Tensor, teacher: Tensor, beta: float) -> Tensor:
    return torch.logaddexp(policy + math.log1p(-beta), teacher + math.log(beta))
