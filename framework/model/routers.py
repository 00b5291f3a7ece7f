"""The routers' load-balancing loss (Fedus et al., 2022), as transformers defines it, from sums that add over tokens.

loss = experts * sum over experts of (the share of tokens that choose it) * (its mean probability)

Both are means over all layers. Only the probability has a gradient.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from framework.errors import UserError

# The input stream [tokens, routed layers, k] of expert + 1, in the smallest unsigned type; 0 leaves it to the router.
ROUTING = "routing"
TURN_OFF = "train without it by model.config_overrides.output_router_logits=false"


def balancing_weight(config: Any) -> float:
    """The weight that a text config gives the loss, or 0 if it does not ask for it."""
    if not getattr(config, "output_router_logits", False):
        return 0.0
    if getattr(config, "router_aux_loss_coef", None) is None or not getattr(config, "num_experts_per_tok", None):
        raise UserError(f"`{config.model_type}` asks for the routers' loss, and its config has none; {TURN_OFF}")
    return config.router_aux_loss_coef


def router_sums(logits: Sequence[Tensor], repeats: Tensor, chosen: int) -> Tensor:
    """[3, experts]: the tokens that choose each expert, their probabilities for it, and how many there are in all.

    `logits` has each layer's [tokens, experts], and a token counts `repeats` times. It chooses `chosen` experts.
    """
    experts = logits[0].shape[-1]
    choices, probabilities = repeats.new_zeros(experts), []
    for own in (layer.reshape(-1, experts) for layer in logits):
        choices.index_add_(0, own.detach().topk(chosen).indices.T.flatten(), repeats.repeat(chosen))
        # Computed again in backward, or a float32 softmax of every layer would be held until then.
        probabilities.append(checkpoint(_probabilities, own, repeats, use_reentrant=False, preserve_rng_state=False))
    return torch.stack([choices, torch.stack(probabilities).sum(0), (len(logits) * repeats.sum()).expand(experts)])


def balancing_loss(whole: Tensor, part: Tensor) -> Tensor:
    """The share of the loss that falls to some tokens, from the sums of the whole step and their own."""
    choices, _, count = whole
    return len(choices) * (choices / count.clamp(min=1).square() * part[1]).sum()


def _probabilities(logits: Tensor, repeats: Tensor) -> Tensor:
    return (logits.softmax(1, dtype=torch.float32) * repeats[:, None]).sum(0)
