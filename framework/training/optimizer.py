"""The torch optimizer that DeepSpeed wraps: its plugin, its options and its groups of parameters."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from framework.config import registry
from framework.config.section import bind_options, option_parameters
from framework.config.training import OptimConfig, ParameterGroup, ScheduleConfig
from framework.errors import UserError, first_line
from framework.model.adapter import head_of
from framework.model.loading import matching, trained_names
from framework.model.loss_parameters import OF_LOSS
from framework.model.runner import ModelRunner, ModelWithHead
from framework.model.selfcheck import unused_weights
from framework.model.zero3 import full_shape

# Keys of a group of parameters, beside torch's own.
OWN_LR = "own_lr"  # its peak learning rate from `optim.groups` or `algo.critic_lr`, or None
WHOLE = "whole"  # True for the hidden matrices of an optimizer that has `whole_update`

_FIELDS = ("lr", "weight_decay", "betas", "eps", "momentum")
_ADAM_BYTES = 8


def configured_optimizer(optim: OptimConfig) -> "partial[torch.optim.Optimizer]":
    """The plugin with its options bound, which builds an optimizer from groups of parameters."""
    plugin: Callable[..., torch.optim.Optimizer] = registry.load("optimizers", optim.name, "optim")
    taken = option_parameters(plugin, 1)
    given = {name: getattr(optim, name) for name in _FIELDS if name in taken} | optim.options
    return partial(plugin, **bind_options(plugin, given, "optim", skip=1))


def state_bytes(optim: OptimConfig) -> float:
    """What the optimizer keeps for each trained parameter. A plugin that does not say is taken to be like Adam."""
    build = configured_optimizer(optim)
    said = getattr(build.func, "state_bytes", _ADAM_BYTES)
    return float(said(build.keywords) if callable(said) else said)


def build_optimizer(
    policy: ModelRunner, optim: OptimConfig, of_loss: Mapping[str, nn.Parameter], critic_lr: float | None
) -> torch.optim.Optimizer:
    """The optimizer for the policy's parameters and the loss's. Weight decay is for matrices, not biases and norms.

    With a `critic_lr`, the loss's have that rate and no decay, unless a group of `optim.groups` sets those for them.
    """
    build, owned, module = configured_optimizer(optim), set(of_loss.values()), policy.module
    # These get a gradient of zero, where the stock model gives them none and so leaves them as they are.
    unused = unused_weights(policy) if optim.weight_decay or any(g.weight_decay for g in optim.groups) else set()
    chosen: dict[nn.Parameter, ParameterGroup] = {}
    for group in reversed(optim.groups):  # the first that matches wins
        named = [*trained_names(module.model), *of_loss.items()]
        chosen |= dict.fromkeys(matching(named, group.pattern, "optim.groups"), group)
    stepped_whole = _hidden_matrices(module) if hasattr(build.func, "whole_update") else set()

    members: dict[tuple[float | None, float, bool, bool, bool], list[nn.Parameter]] = {}
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    for parameter in sorted(trained, key=lambda parameter: not _is_matrix(parameter)):
        own, is_matrix = chosen.get(parameter, ParameterGroup(pattern="*")), _is_matrix(parameter)
        lr = critic_lr if parameter in owned else None
        decay = optim.weight_decay * (is_matrix and lr is None) if own.weight_decay is None else own.weight_decay
        decay = 0.0 if parameter in unused else decay
        lr = lr if own.lr is None else own.lr
        members.setdefault((lr, decay, parameter in stepped_whole, parameter in owned, is_matrix), []).append(parameter)
    groups: list[dict[str, Any]] = [
        {"params": parameters, "lr": optim.lr, "weight_decay": decay, OWN_LR: lr, WHOLE: whole, OF_LOSS: own}
        for (lr, decay, whole, own, _), parameters in members.items()
    ]
    return build(groups)


def _hidden_matrices(module: ModelWithHead) -> set[nn.Parameter]:
    """All of the policy's matrices but the embedding, the head, a vision tower's, and those of one row or column."""
    ends = nn.ModuleList([module.model.get_input_embeddings(), head_of(module.model), *filter(None, [module.tower])])
    inner = set(module.model.parameters()) - set(ends.parameters())
    return {parameter for parameter in inner if _is_matrix(parameter) and min(full_shape(parameter)[-2:]) > 1}


def _is_matrix(parameter: nn.Parameter) -> bool:
    return len(full_shape(parameter)) > 1


_SHAPE, _SHARDS, _STEPS, _LR = (8, 8), (27, 37), 6, 0.01
_TOLERANCE = 1e-4  # of the update, unless the plugin has a `layout_tolerance`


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
            states, optimizer = optimizer.state, new()
            optimizer.state.update({own: _resumed(optimizer, own, state) for own, state in states.items()})
            if hasattr(optimizer, "after_restore"):
                optimizer.after_restore()
        for parameter, gradient in zip(parameters, own, strict=True):
            parameter.grad = gradient.clone()
        optimizer.step()
    return torch.cat([(now.detach() - before).flatten() for now, before in zip(parameters, start, strict=True)])


def _resumed(optimizer: Any, weight: Tensor, saved: Mapping[str, Any]) -> dict[str, Any]:
    """What a checkpoint gives back of a weight's state. An optimizer with `empty_state` gets only those slots."""
    slots = {slot: value for slot, value in saved.items() if slot != "step" and value is not None}
    if hasattr(optimizer, "empty_state"):
        state = dict(optimizer.empty_state(optimizer.param_groups[0], weight))
    else:
        state = {slot: torch.zeros_like(weight) for slot in slots}
    for slot, value in slots.items():
        value = value.decoded(0, weight.numel()).view_as(weight) if hasattr(value, "decoded") else value
        if not (isinstance(value, Tensor) and value.shape == weight.shape and value.dtype == torch.float32):
            raise UserError(f"its state `{slot}` is not a float32 number for each element, so no checkpoint holds it")
        if slot in state:
            state[slot].copy_(value) if isinstance(state[slot], Tensor) else state[slot].encode(0, value.flatten())
    if "step" in saved:
        state["step"] = torch.tensor(int(saved["step"]), dtype=torch.float32, device=weight.device)
    return state


def lr_factor(schedule: ScheduleConfig, step: int, steps: int) -> float:
    """The share of `optim.lr` for `step`, which counts from 1."""
    done = step - 1
    warmup = math.ceil(schedule.warmup * steps) if schedule.warmup < 1 else int(schedule.warmup)
    if done < warmup:
        return done / warmup
    progress = (done - warmup) / max(steps - warmup, 1)
    height = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[schedule.name]
    return schedule.min_lr_ratio + (1 - schedule.min_lr_ratio) * height
