"""Torch's own AdamW and SGD."""

from typing import Any

import torch
from torch import Tensor

Groups = list[dict[str, Any]]


def adamw(groups: Groups, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8) -> torch.optim.Optimizer:
    return torch.optim.AdamW(groups, betas=betas, eps=eps, fused=True)


def sgd(groups: Groups, momentum: float = 0.0) -> torch.optim.Optimizer:
    return torch.optim.SGD(groups, momentum=momentum)


sgd.state_bytes = lambda options: 4 * (options["momentum"] > 0)  # type: ignore[attr-defined]


def adamw_step(
    weight: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, step: int, group: dict[str, Any]
) -> None:
    """AdamW's step number `step`, in place, on these elements and their two moments."""
    first, second = group["betas"]
    mean.lerp_(gradient, 1 - first)
    square.mul_(second).addcmul_(gradient, gradient, value=1 - second)
    deviation = (square / (1 - second**step)).sqrt_().add_(group["eps"])
    weight.mul_(1 - group["lr"] * group["weight_decay"]).addcdiv_(
        mean, deviation, value=-group["lr"] / (1 - first**step)
    )
