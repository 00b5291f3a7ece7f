"""What the losses on pairs have in common."""

from torch import Tensor
from torch.nn.functional import logsigmoid

from framework.loss import Pairs, Term, wins


def logistic(margin: Tensor, label_smoothing: float) -> Term:
    """The Bradley-Terry loss, if each pair is the wrong way round with probability `label_smoothing`."""
    return Term(-(1 - label_smoothing) * logsigmoid(margin) - label_smoothing * logsigmoid(-margin), per="pairs")


def with_likelihood(preference: Term | dict[str, Term], pairs: Pairs, weight: float) -> Term | dict[str, Term]:
    """Adds the mean negative log-likelihood of the chosen tokens, if it has any weight."""
    if not weight:
        return preference
    named = preference if isinstance(preference, dict) else {"preference_loss": preference}
    return named | {"nll_loss": Term(-pairs.chosen.logp, per="chosen_tokens", weight=weight)}


def pair_metrics(rewards: tuple[Tensor, Tensor], logps: tuple[Tensor, Tensor], beta: float) -> dict[str, Tensor]:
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
