"""Routed experts, whose matrices transformers stacks in 3-D parameters, and LoRA on them.

The stock layer sorts a pack's tokens by expert, and multiplies each stack once, by a grouped product. PEFT would adapt
a stack by forming W + BA in every call, and autograd would then form a gradient of that size. Here the stock layer is
given a `LowRankSum` in the stack's place, and so computes xW + (xA)B.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import grouped_mm, pad
from torch.utils._pytree import tree_map_only

from framework.model.zero3 import full_shape

_ALIGNMENT = 8  # a grouped product wants rows of a multiple of 16 bytes


def stacks(module: nn.Module) -> list[str]:
    """The names of a module's own parameters that hold a matrix for each expert."""
    if "Expert" not in type(module).__name__:
        return []
    return [name for name, value in module.named_parameters(recurse=False) if len(full_shape(value)) == 3]


def describe_products(model: nn.Module, device: torch.device, dtype: torch.dtype) -> str | None:
    """How the experts are multiplied, for the start-up summary. None for a dense model."""
    experts = next(filter(stacks, model.modules()), None)
    if experts is None:
        return None
    if not (hasattr(experts, "has_gate") or type(experts).__name__ == "Llama4TextExperts"):
        return "one expert at a time, as transformers has no grouped product for this family"
    if device.type == "cuda" and (
        dtype != torch.bfloat16 or torch.cuda.get_device_capability(device)[0] not in (9, 10)
    ):
        return "grouped products, each of which waits for the host; torch has one kernel in bfloat16 on H100 and B200"
    return "grouped products"


@dataclass(frozen=True)
class LowRankSum:
    """Stands for the stack `weight + scale * left @ right`. A product of rows with it never forms that sum."""

    weight: Tensor  # [experts, m, n]
    left: Tensor  # [experts, m, rank]
    right: Tensor  # [experts, rank, n]
    scale: float
    dropout: Callable[[Tensor], Tensor]

    def transpose(self, *last_two: int) -> "LowRankSum":
        return replace(self, weight=self.weight.transpose(*last_two), left=self.right.mT, right=self.left.mT)

    def __getitem__(self, experts: Any) -> Tensor:
        """Some experts' matrices, whole: for a family that takes one at a time, and for a few decoded tokens."""
        return self.weight[experts] + self.scale * (self.left[experts] @ self.right[experts])

    def __getattr__(self, name: str) -> Any:
        describes = name in ("shape", "dtype", "device", "numel", "data_ptr")
        return getattr(self.left if name == "requires_grad" else self.weight if describes else self[:], name)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: tuple[Any, ...], kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "grouped_mm" not in function.__name__:
            return function(*tree_map_only(cls, lambda stack: stack[:], args), **kwargs)
        rows, stack, *rest = args
        narrow = function(stack.dropout(rows), stack.left, *rest, **kwargs) * stack.scale
        return function(rows, stack.weight, *rest, **kwargs).add_(function(narrow, stack.right, *rest, **kwargs))


def adapt_without_merging(layer: Any) -> None:
    """Has one of PEFT's layers hand its experts a `LowRankSum`. A layer on anything else stays as it is."""
    if getattr(layer, "parameter_name", None) in stacks(layer.get_base_layer()):
        layer.forward = MethodType(_with_low_rank_sum, layer)


def _with_low_rank_sum(layer: Any, *inputs: Any, **keywords: Any) -> Any:
    if layer.disable_adapters:
        return layer.base_layer(*inputs, **keywords)
    (adapter,) = layer.active_adapters
    left, right, scale = layer.get_delta_factors(adapter)
    spare = -left.shape[-1] % _ALIGNMENT
    left, right = pad(left, (0, spare)).contiguous(), pad(right, (0, 0, 0, spare)).contiguous()
    attributes = vars(layer.get_base_layer())  # which Python reads before it asks a module for its parameters
    attributes[layer.parameter_name] = LowRankSum(layer.get_param(), left, right, scale, layer.lora_dropout[adapter])
    try:
        return layer.base_layer(*inputs, **keywords)
    finally:
        del attributes[layer.parameter_name]


def group_llama4(model: nn.Module) -> None:
    """Sends Llama 4's tokens to their own experts alone. The stock block runs every expert on every token."""
    for block in model.modules():
        if type(block).__name__ == "Llama4TextMoe":
            experts = block.get_submodule("experts")
            block.forward, experts.forward = MethodType(_llama4_block, block), MethodType(_llama4_experts, experts)


def _llama4_block(block: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    hidden = hidden.reshape(-1, block.hidden_dim)
    scores, logits = block.router(hidden)
    gates, chosen = scores.topk(block.top_k)  # all other scores are 0, and an expert turns a row of zeros into one
    routed = block.experts((hidden[:, None] * gates[..., None]).flatten(0, 1), chosen.flatten())
    return block.shared_expert(hidden) + routed.view(-1, block.top_k, block.hidden_dim).sum(1), logits


def _llama4_experts(experts: Any, rows: Tensor, chosen: Tensor) -> Tensor:
    chosen, order = chosen.sort()
    ends = torch.searchsorted(chosen, torch.arange(experts.num_experts, device=rows.device), right=True, out_int32=True)
    gate, up = grouped_mm(rows[order], experts.gate_up_proj, offs=ends).chunk(2, dim=-1)
    out = grouped_mm(up * experts.act_fn(gate), experts.down_proj, offs=ends)
    return torch.empty_like(rows).index_copy_(0, order, out)
