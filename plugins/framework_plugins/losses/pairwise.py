"""What the losses on pairs have in common."""

from torch import Tensor
from torch.nn.functional import logsigmoid

from framework.loss import Pairs, Term


def logistic(margin: Tensor, label_smoothing: float) -> Term:
    """The Bradley-Terry loss, if each pair is the wrong way round with probability `label_smoothing`."""
    return Term(-(1 - label_smoothing) * logsigmoid(margin) - label_smoothing * logsigmoid(-margin), per="pairs")


def chosen_likelihood(pairs: Pairs, weight: float) -> Term:
    return Term(-pairs.chosen.logp, per="chosen_tokens", weight=weight)


def pair_metrics(rewards: tuple[Tensor, Tensor], logps: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
    chosen, rejected = rewards
    return {
        "rewards/chosen": chosen,
        "rewards/rejected": rejected,
        "rewards/margins": chosen - rejected,
        "rewards/accuracies": chosen > rejected,
        "logps/chosen": logps[0],
        "logps/rejected": logps[1],
    }
