"""KTO: a loss on completions that are labelled desirable or not."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from framework.data.example import Example
from framework.loss import Labelled, Mean, NonNegative, Positive, Sequences, Statistic, Terms, needs


def _mismatched(examples: Sequence[Example], max_length: int) -> list[Example]:
    """Each prompt with the previous row's completions. A row that is alone in its step has nothing to borrow."""
    probes = []
    for index, example in enumerate(examples if len(examples) > 1 else ()):
        room = max_length - len(example.prompt)
        borrowed = tuple(c.cut(0, room) for c in examples[index - 1].continuations)
        probes.append(replace(example, continuations=borrowed))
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
