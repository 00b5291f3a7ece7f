"""Loads a stock model's weights, makes it ready for packs, and finds its parameters by name."""

import copy
from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers import BitsAndBytesConfig, GenerationConfig
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from transformers.quantizers.base import get_keys_to_not_convert

from framework.config.model import ModelConfig
from framework.data.tokenize.vocabulary import Vocabulary
from framework.errors import UserError
from framework.model import attention
from framework.model.adapter import head_of, is_tied, set_tying
from framework.model.experts import group_llama4
from framework.model.source import ModelSource
from framework.model.stored import (
    drop_quantization,
    misfit,
    other_shape,
    plain_weights,
    quantization_of,
    size_mismatch,
    stored_weights,
    unreadable_weights,
)
from framework.model.tower import tower_parts
from framework.model.zero3 import full_shape, gathered, is_sharded
from framework.system.model_files import fetch_file, find_file, split_revision

T = TypeVar("T")


def resolve_dtype(model: ModelConfig, device: torch.device) -> torch.dtype:
    if model.dtype != "auto":
        return getattr(torch, model.dtype)
    native_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native_bfloat16 else torch.float32


def load_model(
    source: ModelSource, settings: ModelConfig, vocabulary: Vocabulary, device: torch.device, quantize: bool = False
) -> Any:
    """Loads the model's full weights, without any adapter. Only what its family freezes has no gradient.

    Under an adapter the vocabulary is the adapter's, and `grow_vocabulary` is left for when that has been merged.
    """
    dtype = resolve_dtype(settings, device)
    model = _pretrained(source, dtype, _quantization(source, dtype, device) if quantize else {})
    # An export reverses the conversions of names and shapes that loading applied. Under ZeRO-3 transformers also
    # keeps those that matched no weight, and reversing them would rename weights.
    model._weight_conversions = [one for one in getattr(model, "_weight_conversions", None) or () if one.was_used()]
    folder = str(fetch_file(source.path, "config.json").parent)
    stored = () if source.classifier else plain_weights(source.key, folder, source.config, dtype, "meta")
    model.unloaded_weights = folder, list(_unloaded(model, source, stored))  # for an export to pass on
    if any(map(is_sharded, model.parameters())):
        _check_tie(model, source, folder, stored)
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            # Stop bitsandbytes from repacking the weights in a scoring pass, into a form that has no backward pass.
            module.support_avx512bf16_for_cpu = False
    if source.adapter is None:
        grow_vocabulary(model, vocabulary)
    elif source.adapter_vocabulary is not None:
        _resize(model, source.adapter_vocabulary)
    _prepare(model, source)
    group_llama4(model)
    return model


def draw_score_layer(model: Any, seed: int) -> None:
    """Gives a classifier that was loaded from a language model its first score: the same on every rank."""
    deviation = getattr(model.config.get_text_config(), "initializer_range", None) or 0.02
    with gathered(model.score.parameters(), write=True):
        drawn = torch.randn(model.score.weight.shape, generator=torch.Generator().manual_seed(seed))
        model.score.weight.copy_(deviation * drawn)


def frozen_names(model: Any, source: ModelSource) -> frozenset[str]:
    """The parameters of a model just loaded that its family has frozen."""
    if getattr(model, "is_loaded_in_4bit", False):  # such weights never have a gradient, so they cannot tell
        model = source.skeleton()
        _prepare(model, source)
    named = model.named_parameters(remove_duplicate=False)
    return frozenset(name for name, parameter in named if not parameter.requires_grad)


def _prepare(model: Any, source: ModelSource) -> None:
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.is_floating_point())
    source.family.prepare(model)


def _pretrained(source: ModelSource, dtype: torch.dtype, quantization: dict[str, Any]) -> Any:
    """The stock model, with the config that it was described by. Every weight must come from its files."""
    name, revision = split_revision(source.path)
    config = copy.deepcopy(source.config)
    drop_quantization(config)
    loader = source.model_class
    weights: dict[str, Any] = {"pretrained_model_name_or_path": name, "revision": revision}
    if quantization_of(source.config):
        loader = getattr(loader, "_model_mapping", {type(config): loader})[type(config)]  # Auto insists on a path
        # Under ZeRO-3 rank 0 sends the values, and the others need only shapes.
        device = "meta" if is_deepspeed_zero3_enabled() and torch.distributed.get_rank() else "cpu"
        generation = find_file(source.path, "generation_config.json")
        weights = {
            "pretrained_model_name_or_path": None,
            "state_dict": plain_weights(source.key, source.path, source.config, dtype, device),
            "generation_config": GenerationConfig.from_pretrained(generation.parent) if generation else None,
        }
    try:
        model, report = loader.from_pretrained(
            config=config,
            dtype=dtype,
            attn_implementation=attention.register(),
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that the report names them
            # Hub kernels replace layers' forward functions anew at each switch between training and scoring.
            use_kernels=False,
            **weights,
            **quantization,
        )
    except (OSError, SafetensorError) as error:
        raise unreadable_weights(source.key, source.path, error) from error
    except RuntimeError as error:  # under ZeRO-3, a weight of another size is an error and not in the report
        if found := size_mismatch(error):
            raise misfit(source.key, source.path, found) from error
        raise
    if mismatched := sorted(report["mismatched_keys"]):
        raise misfit(source.key, source.path, other_shape(*mismatched[0]))
    is_new = source.classifier and not source.stores_classifier
    if missing := sorted(name for name in report["missing_keys"] if not (is_new and name.startswith("score."))):
        raise UserError(
            f"{source.key}={source.path} has no weights for {missing[0]} ({len(missing)} in all), which would start at "
            "random; check that it is a causal language model, and check model.config_overrides"
        )
    return model


def _check_tie(model: Any, source: ModelSource, folder: str, stored: Collection[str]) -> None:
    """transformers leaves a head untied if its files have another, but under ZeRO-3 it compares two empty tensors."""
    head, named = head_of(model).weight, model.named_parameters(remove_duplicate=False)
    if len(tied := [name for name, value in named if value is head and name in stored]) > 1:
        values = stored_weights(source.key, folder, "cpu")
        if not values[tied[0]].equal(values[tied[1]]):
            raise UserError(
                f"{source.key}={source.path} ties its LM head to its embeddings by its config, but stores another; set "
                "model.config_overrides.tie_word_embeddings=false"
            )


def unloaded_weights(model: Any, source: ModelSource, dtype: torch.dtype) -> Iterator[dict[str, Tensor]]:
    """The stored weights that the model has no place for, one at a time: as they are, or dequantized to `dtype`."""
    folder, names = model.unloaded_weights
    stored = plain_weights(source.key, folder, source.config, dtype, "cpu") if names else {}
    return ({name: stored[name][...]} for name in names)


def _unloaded(model: Any, source: ModelSource, stored: Iterable[str]) -> Iterator[str]:
    """The stored weights that the stock class has no place for, such as those of `mtp.*`."""
    places, used = dict.fromkeys([*model.state_dict(), *source.names_as_stored], True), model._weight_conversions
    renamed, converted = ([one for one in used if isinstance(one, kind)] for kind in (WeightRenaming, WeightConverter))
    for name in (name for name in stored if name not in places):
        if rename_source_key(name, renamed, converted, model.base_model_prefix, places)[0] not in places:
            yield name


def _quantization(source: ModelSource, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    settings = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    # A vision tower stays as it is. Some, such as SigLIP 2, would cast pixels to the bytes of a quantized weight.
    skeleton = source.base_skeleton()
    if parts := set(tower_parts(skeleton, source.family)):
        towers = [name for name, module in skeleton.named_modules() if module in parts]
        settings.llm_int8_skip_modules = [*get_keys_to_not_convert(skeleton), *towers]
    return {"quantization_config": settings, "device_map": {"": device}}


def grow_vocabulary(model: Any, vocabulary: Vocabulary) -> None:
    """Makes room for added tokens in the embeddings and the head."""
    old_rows, rows = _rows(model), len(vocabulary.tokenizer)
    # Some stock tokenizers have a token that their model lacks. That alone is no reason to change the model: this run,
    # or the one that made its starting policy, must have added it.
    grows = rows > old_rows and (vocabulary.added_ids or rows <= vocabulary.embeddings)
    _resize(model, rows if grows else old_rows, vocabulary.added_ids)


def _resize(model: Any, rows: int, added: tuple[int, ...] = ()) -> None:
    """Gives the embeddings and the head this many rows.

    A new or added token starts as the mean of the others: the same on every rank, and never likelier than all of them.
    """
    fresh = sorted({*added, *range(_rows(model), rows)})
    if rows != _rows(model):
        set_tying(model.config, is_tied(model))  # or resizing would tie ends that were loaded or trained apart
        model.resize_token_embeddings(rows, mean_resizing=False)
    if not fresh:
        return
    for module in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        with gathered(module.parameters(), write=True):
            for parameter in module.parameters():
                parameter[fresh] = parameter[: fresh[0]].mean(0, dtype=torch.float32).to(parameter.dtype)


def _rows(model: Any) -> int:
    return full_shape(model.get_input_embeddings().weight)[0]


def matching(named: Iterable[tuple[str, T]], pattern: str, key: str) -> list[T]:
    """Those in whose names the glob matches some whole dotted parts: `layers.1` finds `model.layers.1.mlp.weight`.

    Raises UserError if there are none.
    """
    named = list(named)
    if found := [value for name, value in named if fnmatchcase(f".{name}.", f"*.{pattern}.*")]:
        return found
    raise UserError(
        f"{key} has the pattern {pattern!r}, which matches no parameter that would be trained; give a glob for whole "
        f"parts of a name such as {named[len(named) // 2][0]}"
    )


def trained_names(model: Any) -> list[tuple[str, Any]]:
    """The parameters that have a gradient. A tied one has each of its names, and a router's also the name `routers`."""
    named = [(name, value) for name, value in model.named_parameters(remove_duplicate=False) if value.requires_grad]
    blocks = [name.removesuffix("experts") for name, _ in model.named_modules() if name.endswith(".experts")]
    routers = tuple(block + name for block in blocks for name in ("gate.", "router."))
    return named + [("routers", value) for name, value in named if name.startswith(routers)]
