"""Tries an optimizer on a made-up matrix, and refuses one that ZeRO or a checkpoint would change."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from framework.config.training import OptimConfig
from framework.engine.optimizer import OWN_LR, WHOLE, configured_optimizer
from framework.errors import UserError, first_line

_SHAPE, _SHARDS, _STEPS, _LR = (8, 8), (27, 37), 6, 0.01
_TOLERANCE = 1e-4  # of the update, unless the plugin has a `layout_tolerance`


def stored_state(state: Mapping[str, Any], like: Tensor) -> dict[str, Tensor]:
    """What a checkpoint gives back of a parameter's state: its count of steps, and a number for each element."""
    kept = {}
    for slot, value in state.items():
        if slot == "step":
            kept[slot] = torch.tensor(int(value), dtype=torch.float32, device=like.device)
        elif hasattr(value, "decoded"):
            kept[slot] = value.decoded(0, like.numel()).view_as(like)
        elif isinstance(value, Tensor) and value.shape == like.shape and value.dtype == torch.float32:
            kept[slot] = value.clone()
        elif value is not None:
            raise UserError(f"its state `{slot}` is not a float32 number for each element, so no checkpoint holds it")
    return kept


def check_optimizer(optim: OptimConfig, device: torch.device) -> None:
    """Raises UserError unless a matrix gets the same update whole, and in flat shards that are saved and resumed."""
    build = configured_optimizer(optim)
    start, *gradients = torch.randn(1 + _STEPS, *_SHAPE, generator=torch.Generator().manual_seed(0)).to(device)
    try:
        whole = _update(build, [start], [[gradient] for gradient in gradients], resume=False)
        pieces = [tensor.flatten().split(_SHARDS) for tensor in (start, *gradients)]
        sharded = _update(build, pieces[0], pieces[1:], resume=True)
        if (whole - sharded).norm() > getattr(build.func, "layout_tolerance", _TOLERANCE) * whole.norm():
            raise UserError("its update changes when a matrix is cut into shards, saved and resumed")
    except Exception as error:  # it is the user's code
        raise UserError(
            f"optim={optim.name} cannot be used: {error if isinstance(error, UserError) else first_line(error)}; an "
            "optimizer must treat each element on its own, and keep all its state in `state`; see docs/plugins.md"
        ) from error


def _update(
    build: Callable[..., Any], start: Sequence[Tensor], gradients: Sequence[Sequence[Tensor]], resume: bool
) -> Tensor:
    parameters = [tensor.clone().requires_grad_() for tensor in start]

    def new() -> Any:
        return build([{"params": parameters, "lr": _LR, "weight_decay": 0.1, OWN_LR: None, WHOLE: False}])

    optimizer = new()
    for step, own in enumerate(gradients):
        if resume and step == _STEPS // 2:
            states = {parameter: stored_state(state, parameter) for parameter, state in optimizer.state.items()}
            optimizer = new()
            for parameter, state in states.items():
                optimizer.state[parameter] = _restored(optimizer, parameter, state)
        for parameter, gradient in zip(parameters, own, strict=True):
            parameter.grad = gradient.clone()
        optimizer.step()
    return torch.cat([(now.detach() - before).flatten() for now, before in zip(parameters, start, strict=True)])


def _restored(optimizer: Any, parameter: Tensor, stored: dict[str, Tensor]) -> dict[str, Any]:
    """The state that a checkpoint gives an optimizer: where it has `empty_state`, only those slots, in their form."""
    if not hasattr(optimizer, "empty_state"):
        return stored
    state = optimizer.empty_state(optimizer.param_groups[0], parameter)
    for slot in state.keys() & stored.keys():
        if isinstance(state[slot], Tensor):
            state[slot].copy_(stored[slot])
        else:
            state[slot].encode(0, stored[slot].flatten())
    return dict(state) | {slot: value for slot, value in stored.items() if slot == "step"}
