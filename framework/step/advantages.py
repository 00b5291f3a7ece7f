"""Calls the functions that turn rewards into advantages, and checks what they give."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from framework.data.example import Continuation, Logps
from framework.errors import UserError
from framework.loss import Groups, PerToken, PerTurn
from framework.step.objective import Objective


def advantages_of(objective: Objective, groups: Groups, turn_of_token: Sequence[np.ndarray]) -> Sequence[float | Logps]:
    """For each sample, its advantage or that of each of its tokens. NaN becomes 0.

    `turn_of_token` says for each sample which of its calls each token came from.
    """
    if not objective.rewards:
        return [0.0] * groups.rewards.numel()
    found = objective.advantages(groups)
    if not isinstance(found, PerToken | PerTurn):
        return list(_nan_as_0(per_sample(found, groups, "the loss's advantage function")).flatten().tolist())
    if not objective.token_advantages:
        raise UserError(
            "the advantage function tells a sample's tokens apart, but the loss takes one advantage for each sample; "
            "use algo=grpo, or read `rollouts.token_advantages` under @needs(token_advantages=True)"
        )
    unit, counts = ("turn", groups.turns) if isinstance(found, PerTurn) else ("token", groups.lengths)
    values = [_nan_as_0(torch.as_tensor(own, dtype=torch.float32)).numpy() for own in found.values]
    if (shapes := [list(own.shape) for own in values]) != (wanted := counts.view(-1, 1).tolist()):
        raise UserError(
            f"the advantage function gave the shapes {str(shapes)[:60]} for samples of {str(wanted)[:60]} {unit}s; "
            f"give each sample a value for each {unit}"
        )
    return [own[turns] for own, turns in zip(values, turn_of_token, strict=True)] if unit == "turn" else values


def with_advantage(entry: Sequence[Continuation], advantage: float | Logps) -> list[Continuation]:
    """The branches of one sample, with its advantage or with those of its tokens. A masked sample has no tokens."""
    if not isinstance(advantage, np.ndarray):
        return [replace(c, advantage=advantage) for c in entry]
    mean = float(advantage.sum(dtype=np.float64)) / max(len(advantage), 1)
    parts = np.split(advantage, np.cumsum([c.trained.sum() for c in entry]))[:-1]
    return [replace(c, advantage=mean, token_advantages=own) for c, own in zip(entry, parts, strict=True)]


def per_sample(found: Any, groups: Groups, who: str) -> Tensor:
    """`found`, which must have a value for each sample."""
    if not isinstance(found, Tensor) or found.shape != groups.rewards.shape:
        given = f"shape {list(found.shape)}" if isinstance(found, Tensor) else f"a {type(found).__name__}"
        raise UserError(
            f"{who} gave {given} for rewards of shape {list(groups.rewards.shape)}; return a tensor with a value for "
            "each sample"
        )
    return found


def _nan_as_0(values: Tensor) -> Tensor:
    return torch.where(values.isnan(), 0, values.detach())
