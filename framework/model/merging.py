"""A model under PEFT's wrappers, seen as the stock model that merging would give."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

TRAINED = "default"  # PEFT's name for the adapter that is trained


def lora_layers(module: nn.Module) -> list[Any]:
    return [child for child in module.modules() if isinstance(getattr(child, "lora_A", None), nn.ModuleDict)]


def stock_modules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module, list[Any]]]:
    """Each module with the prefix of its tensors' names in the stock model, and the adapter's layers around it."""
    module, layers = _unwrapped(module)
    yield prefix, module, layers
    for name, child in module.named_children():
        yield from stock_modules(child, f"{prefix}{name}.")


def stock_parameters(model: nn.Module) -> Iterator[tuple[str, nn.Parameter, list[Any]]]:
    """Each parameter under its name in the stock model, with the adapter's layers that change it."""
    for prefix, module, layers in stock_modules(model):
        for name, parameter in module.named_parameters(recurse=False):
            yield prefix + name, parameter, [one for one in layers if getattr(one, "parameter_name", "weight") == name]


def merged_value(parameter: nn.Parameter, layers: list[Any], dtype: torch.dtype) -> Tensor:
    """A copy of a weight with its adapters added. Merging in place and undoing it would wear it down by rounding."""
    value: Tensor = parameter.data
    if (state := getattr(parameter, "quant_state", None)) is not None:
        from bitsandbytes.functional import dequantize_4bit

        value = dequantize_4bit(value, state).to(dtype)
    for layer in layers:
        if hasattr(layer, "trainable_tokens_delta"):
            value = layer.get_merged_weights([TRAINED])
        else:
            value = value + layer.get_delta_weight(TRAINED)
    return value if layers else value.clone()


def is_classifier(model: Any) -> bool:
    return model.get_output_embeddings() is None and hasattr(model, "score")


def head_of(model: Any) -> Any:
    """A language model's LM head, or the layer that gives a classifier's scores."""
    return model.score if is_classifier(model) else model.get_output_embeddings()


def is_tied(model: Any) -> bool:
    """Whether the embeddings and the LM head are one weight. An adapter may part what the config ties."""
    embeddings, head = (_unwrapped(end)[0] for end in (model.get_input_embeddings(), head_of(model)))
    return embeddings.weight is head.weight


def set_tying(config: Any, tied: bool) -> None:
    for part in (config, config.get_text_config()):
        if bool(getattr(part, "tie_word_embeddings", tied)) != tied:
            part.tie_word_embeddings = tied


def _unwrapped(module: nn.Module) -> tuple[nn.Module, list[Any]]:
    layers = []
    while True:
        inner = dict(module.named_children())
        if "base_layer" in inner:
            layers.append(module)
            module = inner["base_layer"]
        elif "token_adapter" in inner:
            module = inner["token_adapter"]
        elif "original_module" in inner:
            module = module.get_submodule(f"modules_to_save.{TRAINED}")
        else:
            return module, layers
