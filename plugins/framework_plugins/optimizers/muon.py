"""Muon (Jordan et al., 2024) for hidden matrices, and AdamW for embeddings, heads, norms and biases."""

from typing import Any

import torch
from torch import Tensor

from framework_plugins.optimizers.plain import Groups, adamw_step

_NEWTON_SCHULZ, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5


class Muon(torch.optim.Optimizer):
    """Moves a matrix along the nearest orthogonal one to its Nesterov momentum.

    That update is scaled to the size of AdamW's (Liu et al., 2025), so one learning rate and decay serve both.
    """

    def __init__(
        self, groups: Groups, momentum: float = 0.95, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8
    ) -> None:
        super().__init__(groups, {"momentum": momentum, "betas": betas, "eps": eps})
        self.directions: dict[Tensor, Tensor] = {}  # for each shard of the matrices, until the engine has used it

    @staticmethod
    def empty_state(group: dict[str, Any], weight: Tensor) -> dict[str, Any]:
        """A hidden matrix has only its momentum."""
        slots = ["exp_avg"] if group["whole"] else ["exp_avg", "exp_avg_sq"]
        return {slot: torch.zeros_like(weight) for slot in slots}

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state = self.state[weight] = self.state[weight] or self.empty_state(group, weight)
                state["step"] = int(state.get("step", 0)) + 1
                if group["whole"]:
                    state["exp_avg"].lerp_(weight.grad, 1 - group["momentum"])
                    self.directions[weight] = weight.grad.lerp(state["exp_avg"], group["momentum"])
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                else:
                    adamw_step(weight, weight.grad, state["exp_avg"], state["exp_avg_sq"], state["step"], group)

    @staticmethod
    def whole_update(direction: Tensor) -> Tensor:
        """The update of one matrix, or of a stack of experts' matrices, at a learning rate of 1."""
        (rows, columns), (a, b, c) = direction.shape[-2:], _NEWTON_SCHULZ
        wide = direction.mT if rows > columns else direction
        wide = wide / wide.float().norm(dim=(-2, -1), keepdim=True).clamp(min=1e-20).to(wide.dtype)
        for _ in range(_ITERATIONS):
            gram = wide @ wide.mT
            wide = a * wide + (b * gram + c * gram @ gram) @ wide
        return (wide.mT if rows > columns else wide) * (0.2 * max(rows, columns) ** 0.5)
