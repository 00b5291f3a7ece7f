"""Optimizers: torch's own AdamW and SGD, Muon, and an AdamW whose moments take a byte each."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

Groups = list[dict[str, Any]]

_NEWTON_SCHULZ, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5
_BLOCK = 256  # elements of an 8-bit moment that share a scale
_CHUNK = 2**16 * _BLOCK  # elements that are float32 at a time
_SIGNED = {"exp_avg": True, "exp_avg_sq": False}


def adamw(groups: Groups, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8) -> torch.optim.Optimizer:
    return torch.optim.AdamW(groups, betas=betas, eps=eps, fused=True)


def sgd(groups: Groups, momentum: float = 0.0) -> torch.optim.Optimizer:
    return torch.optim.SGD(groups, momentum=momentum)


sgd.state_bytes = lambda options: 4 * (options["momentum"] > 0)  # type: ignore[attr-defined]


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
        for group, weight, state in _stepping(self):
            if group["whole"]:
                state["exp_avg"].lerp_(weight.grad, 1 - group["momentum"])
                self.directions[weight] = weight.grad.lerp(state["exp_avg"], group["momentum"])
                weight.mul_(1 - group["lr"] * group["weight_decay"])
            else:
                _adamw_step(weight, weight.grad, state["exp_avg"], state["exp_avg_sq"], state["step"], group)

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


class Bytes:
    """A flat moment. A byte is a root of the value's share of its block's largest, so small values keep digits."""

    def __init__(self, like: Tensor, signed: bool) -> None:
        blocks = -(-like.numel() // _BLOCK)
        self._codes = like.new_zeros(blocks, _BLOCK, dtype=torch.int8 if signed else torch.uint8)
        self._scales = like.new_zeros(blocks, 1)
        self._signed, self._most = signed, 127 if signed else 255

    def decoded(self, start: int, stop: int) -> Tensor:
        """The elements from `start` to `stop`, in float32."""
        blocks = slice(start // _BLOCK, -(-stop // _BLOCK))
        roots = self._codes[blocks] / self._most
        shares = roots * roots.abs() if self._signed else roots.square_().square_()
        return shares.mul_(self._scales[blocks]).view(-1)[start % _BLOCK :][: stop - start]

    def encode(self, start: int, values: Tensor) -> None:
        """Stores elements from `start` on, which is where a block begins."""
        values = pad(values, (0, -len(values) % _BLOCK)).view(-1, _BLOCK)
        blocks = slice(start // _BLOCK, start // _BLOCK + len(values))
        self._scales[blocks] = scales = values.abs().amax(1, keepdim=True)
        roots = (values.abs() / scales).nan_to_num_().sqrt_()
        if self._signed:
            self._codes[blocks] = roots.mul_(self._most).round_().copysign_(values)
        else:  # a square that became 0 would make its element's next step huge
            self._codes[blocks] = roots.sqrt_().mul_(self._most).round_().clamp_(min=values.sign())


class AdamW8bit(torch.optim.Optimizer):
    """AdamW in 2 bytes of state for each parameter, in place of 8 (Dettmers et al., 2021).

    The code is ours, and not bitsandbytes', because a checkpoint holds float32 moments that any layout can load.
    Encoding those must give the very same bytes again, or a resumed run would differ from an unbroken one.
    """

    state_bytes = 2 + 8 / _BLOCK
    layout_tolerance = 0.02  # blocks begin where a rank's shard does, so they round differently in another layout

    def __init__(self, groups: Groups, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8) -> None:
        super().__init__(groups, {"betas": betas, "eps": eps})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group, weight, state in _stepping(self):
            for start in range(0, weight.numel(), _CHUNK):
                stop = min(start + _CHUNK, weight.numel())
                mean, square = (state[slot].decoded(start, stop) for slot in _SIGNED)
                own = weight.view(-1)[start:stop], weight.grad.reshape(-1)[start:stop]
                _adamw_step(*own, mean, square, state["step"], group)
                state["exp_avg"].encode(start, mean)
                state["exp_avg_sq"].encode(start, square)

    @staticmethod
    def empty_state(group: dict[str, Any], weight: Tensor) -> dict[str, Any]:
        return {slot: Bytes(weight, signed) for slot, signed in _SIGNED.items()}


def _stepping(optimizer: Muon | AdamW8bit) -> Iterator[tuple[dict[str, Any], Any, dict[str, Any]]]:
    """The group, the weight and the state of each weight that has a gradient, with this step counted."""
    for group in optimizer.param_groups:
        for weight in (weight for weight in group["params"] if weight.grad is not None):
            state = optimizer.state[weight] = optimizer.state[weight] or optimizer.empty_state(group, weight)
            state["step"] = int(state.get("step", 0)) + 1
            yield group, weight, state


def _adamw_step(
    weight: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, step: int, group: dict[str, Any]
) -> None:
    """AdamW's step number `step`, in place, on these elements and their two moments."""
    first, second = group["betas"]
    mean.lerp_(gradient, 1 - first)
    square.mul_(second).addcmul_(gradient, gradient, value=1 - second)
    deviation = (square / (1 - second**step)).sqrt_().add_(group["eps"])
    weight.mul_(1 - group["lr"] * group["weight_decay"])
    weight.addcdiv_(mean, deviation, value=-group["lr"] / (1 - first**step))
