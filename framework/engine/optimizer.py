"""The torch optimizer that DeepSpeed wraps: its plugin, its options and its groups of parameters."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from framework import registry
from framework.config.section import bind_options, option_parameters
from framework.config.training import OptimConfig, ParameterGroup
from framework.model.merging import head_of
from framework.model.patterns import matching, trained_names
from framework.model.scorer import Scorer
from framework.model.zero3 import full_shape

# Keys of a group of parameters, beside torch's own.
OWN_LR = "own_lr"  # its peak learning rate from `optim.groups`, or None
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


def build_optimizer(scorer: Scorer, optim: OptimConfig) -> torch.optim.Optimizer:
    """The optimizer for the trained parameters. Weight decay applies to matrices, and not to biases and norms."""
    build = configured_optimizer(optim)
    chosen: dict[nn.Parameter, ParameterGroup] = {}
    for group in reversed(optim.groups):  # the first that matches wins
        chosen |= dict.fromkeys(matching(trained_names(scorer.model), group.pattern, "optim.groups"), group)
    stepped_whole = _hidden_matrices(scorer) if hasattr(build.func, "whole_update") else set()

    members: dict[tuple[float | None, float, bool, bool], list[nn.Parameter]] = {}
    trained = [parameter for parameter in scorer.parameters() if parameter.requires_grad]
    for parameter in sorted(trained, key=lambda parameter: not _is_matrix(parameter)):
        own, is_matrix = chosen.get(parameter), _is_matrix(parameter)
        decay = optim.weight_decay * is_matrix if own is None or own.weight_decay is None else own.weight_decay
        lr = None if own is None else own.lr
        members.setdefault((lr, decay, parameter in stepped_whole, is_matrix), []).append(parameter)
    groups: list[dict[str, Any]] = [
        {"params": parameters, "lr": optim.lr, "weight_decay": decay, OWN_LR: lr, WHOLE: whole}
        for (lr, decay, whole, _), parameters in members.items()
    ]
    return build(groups)


def _hidden_matrices(scorer: Scorer) -> set[nn.Parameter]:
    """All matrices but the embedding, the head, and those of one row or column."""
    ends = nn.ModuleList([scorer.model.get_input_embeddings(), head_of(scorer.model)])
    inner = set(scorer.parameters()) - set(ends.parameters())
    return {parameter for parameter in inner if _is_matrix(parameter) and min(full_shape(parameter)[-2:]) > 1}


def _is_matrix(parameter: nn.Parameter) -> bool:
    return len(full_shape(parameter)) > 1
