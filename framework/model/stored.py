"""Weights and adapters as their files hold them, and the refusals of those that do not fit the model or the run.

Checkpoints in FP8 or MXFP4 are read as plain weights. transformers can dequantize these, but under ZeRO-3 it would then
load the whole model on every rank. So it is given a state dict whose weights are each computed when it reads them.
"""

import json
import pickle
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers.modeling_utils import load_state_dict

from framework.errors import UserError, first_line
from framework.system.model_files import at_revision, fetch_file, find_file

_SCALES = "_scale_inv", "_scale"  # after the name of an FP8 weight; whatever they are called, they multiply it
_FOR_INFERENCE = re.compile(r"[._](input|activation|k|v|kv)_scale(_ub)?$")
_BLOCK = 128, 128
_E2M1 = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0

_PREFIX = "base_model.model."
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|original_module)(?=\.)")
# With these initialisations, PEFT rewrites the base weights each time that it loads the adapter.
_REWRITING = ("pissa", "olora", "corda", "astra", "loftq")
_AS_WEIGHTS = "merge it with PEFT's merge_and_unload, and give that model"


def stored_weights(key: str, path: str, device: str) -> dict[str, Tensor]:
    """Every tensor of a model, as for `_load`, in the format that transformers prefers. A hub model is downloaded."""
    try:
        files = _files(path, "model.safetensors") or _files(path, "pytorch_model.bin")
    except (OSError, ValueError, KeyError) as error:
        raise unreadable_weights(key, path, error) from error
    return {name: value for file in files for name, value in _load(key, file, device).items()}


def _files(path: str, name: str) -> list[Path]:
    """The file of this name, or else the shards that its index lists."""
    if whole := find_file(path, name):
        return [whole]
    index = find_file(path, f"{name}.index.json")
    shards = json.loads(index.read_bytes())["weight_map"].values() if index else ()
    return [fetch_file(path, shard) for shard in sorted(set(shards))]


def _load(key: str, file: Path, device: str) -> dict[str, Tensor]:
    """A file's tensors: on the CPU they are mapped into memory, and on `meta` only their shapes are read."""
    try:
        return load_state_dict(file, device)
    except (OSError, SafetensorError, ValueError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise unreadable_weights(key, file, error) from error


def check_fit(key: str, path: str, skeleton: nn.Module) -> None:
    """Raises UserError if a weight in the folder has another size than the config gives it. Nothing is allocated."""
    stored = stored_weights(key, path, "meta") if Path(path).is_dir() else {}
    for name, parameter in skeleton.named_parameters():
        # Some families' weights are transposed as they load.
        if name in stored and stored[name].numel() != parameter.numel():
            raise misfit(key, path, other_shape(name, stored[name].shape, parameter.shape))


def other_shape(name: str, stored: Sequence[int], wanted: Sequence[int]) -> str:
    return f"{name} is {list(stored)} in its files, and {list(wanted)} by its config"


def size_mismatch(error: RuntimeError) -> str | None:
    """What torch says of the first weight that did not fit its parameter, if that is the error."""
    return next((line.strip(" \t.") for line in str(error).splitlines() if "size mismatch" in line), None)


def misfit(key: str, path: str, found: str) -> UserError:
    return UserError(
        f"{key}={path} has weights that do not fit its config: {found}; check its config.json, and take any change "
        "of size out of model.config_overrides"
    )


def unreadable_weights(key: str, where: str | Path, error: Exception) -> UserError:
    return UserError(f"{key}: the weights in {where} cannot be read ({first_line(error)}); copy or download them again")


def quantization_of(config: Any) -> dict[str, Any]:
    """How the files of a model with this transformers config are quantized. Empty if they are not."""
    for part in (config, config.get_text_config()):
        if found := getattr(part, "quantization_config", None):
            return dict(found)
    return {}


def drop_quantization(config: Any) -> None:
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)


def check_quantization(key: str, path: str, config: Any) -> None:
    """Raises UserError for a checkpoint that is quantized in a format that is not read here."""
    settings = quantization_of(config)
    method = settings.get("quant_method")
    fp8 = method in ("fp8", "fbgemm_fp8") or settings.get("format") == "float-quantized"
    if settings and (settings.get("transform_config") or not (fp8 or method == "mxfp4")):
        raise UserError(
            f"{key}={path} is quantized by {method or 'an unnamed method'}, and only FP8 and MXFP4 are read; give the "
            "model that it was made from, with peft=qlora if that is too large"
        )


@dataclass(frozen=True)
class _Deferred:
    """A weight that is computed when it is read, in any of the ways in which transformers' loaders read one."""

    compute: Callable[[], Tensor]
    shape: torch.Size
    dtype: torch.dtype

    def __call__(self) -> Tensor:
        return self.compute().to(self.dtype)

    def __getitem__(self, part: Any) -> Tensor:
        return self()[part]

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.empty(self.shape, dtype=self.dtype, device="meta"), name)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: tuple[Any, ...], kwargs: Any = None) -> Any:
        return function(*tree_map_only(cls, lambda weight: weight(), args), **kwargs or {})


def plain_weights(key: str, path: str, config: Any, dtype: torch.dtype, device: str) -> dict[str, Any]:
    """As `stored_weights`, but without scales, and with each quantized weight as one that `[...]` computes."""
    stored, settings = stored_weights(key, path, device), quantization_of(config)
    if not settings:
        return stored
    plain: dict[str, Any] = {name: value for name, value in stored.items() if not _FOR_INFERENCE.search(name)}
    block = settings.get("weight_block_size") or _BLOCK
    for name, value in stored.items():
        if name.endswith("_blocks") and (scales := f"{name.removesuffix('_blocks')}_scales") in stored:
            experts, outputs, groups, pairs = plain.pop(name).shape
            shape, compute = (experts, groups * pairs * 2, outputs), partial(_from_mxfp4, value, plain.pop(scales))
            plain[name.removesuffix("_blocks")] = _Deferred(compute, torch.Size(shape), dtype)
        elif value.ndim > 1 and value.itemsize == 1 and not name.endswith((*_SCALES, "_scales")):
            scale = next((plain.pop(name + end) for end in _SCALES if name + end in plain), None)
            if scale is None or not value.is_floating_point():
                raise UserError(
                    f"{key}: {name} is stored as {value.dtype}, but not as FP8 with a scale; use another release"
                )
            plain[name] = _Deferred(partial(_from_fp8, key, name, value, scale, block), value.shape, dtype)
    return plain


def _from_fp8(key: str, name: str, value: Tensor, scale: Tensor, block: tuple[int, int]) -> Tensor:
    """Each value times the scale of its block, which may be a row or the whole matrix. A last block may be short."""
    scale = _power_of_two(scale) if scale.dtype == torch.uint8 else scale.float()
    scale = scale.reshape(*scale.shape, *[1] * (value.ndim - scale.ndim))
    for axis, stated in zip((-2, -1), block, strict=True):
        length, count = value.shape[axis], scale.shape[axis]
        size = stated if -(-length // stated) == count else length // count
        if size * count < length:
            raise UserError(f"{key}: the scales of {name} do not divide it into blocks; use another release")
        if count > 1:
            scale = scale.repeat_interleave(size, axis).narrow(axis, 0, length)
    return value.float() * scale


def _from_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """gpt-oss's [experts, outputs, groups, 16] bytes of two values each, as [experts, inputs, outputs]."""
    table = torch.tensor([*_E2M1, *(-value for value in _E2M1)], dtype=torch.bfloat16, device=blocks.device)
    values = table[torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2).int()]  # bfloat16 holds every product
    return values.mul_(_power_of_two(scales)[..., None]).flatten(-2).mT.contiguous()


def _power_of_two(exponents: Tensor) -> Tensor:
    return (exponents.float() - 127).exp2()


@dataclass(frozen=True)
class StoredAdapter:
    """A saved adapter, before it is put on a model."""

    key: str  # the config key that named it
    path: str
    folder: str  # where its files are: for a hub's adapter, in the cache
    settings: Mapping[str, Any]  # adapter_config.json
    shapes: Mapping[str, torch.Size]  # of the tensors, under their names in the file

    @classmethod
    def find(cls, path: str, key: str) -> "StoredAdapter | None":
        """The adapter at `path`; None if that is a whole model."""
        found = find_file(path, "adapter_config.json")
        if found is None:
            return None
        settings = json.loads(found.read_text(encoding="utf-8"))
        if settings.get("peft_type") != "LORA" or not settings.get("base_model_name_or_path"):
            raise ValueError("it is an adapter, but not a LoRA adapter that names its base model")
        file = find_file(path, "adapter_model.safetensors") or find_file(path, "adapter_model.bin")
        if file is None:
            raise ValueError("it is an adapter, but has no adapter_model.safetensors")
        shapes = {name: value.shape for name, value in _load(key, file, "meta").items()}
        return cls(key, path, str(file.parent), settings, shapes)

    @property
    def base(self) -> str:
        return at_revision(str(self.settings["base_model_name_or_path"]), self.settings.get("revision"))

    @property
    def is_classifier(self) -> bool:
        """Whether it was trained under a score, which it holds, in place of the LM head."""
        return self.settings.get("task_type") == "SEQ_CLS"

    @property
    def rewrites_base(self) -> bool:
        """Whether loading it computes new base weights or layers from the old ones."""
        start = str(self.settings.get("init_lora_weights")).lower()
        return start.startswith(_REWRITING) or self._has("kasa_config", "layer_replication")

    def base_parameters(self, model: nn.Module) -> dict[str, nn.Parameter]:
        """The stock model's parameters that the file has its own values for, such as embeddings and biases."""
        stock = dict(model.named_parameters(remove_duplicate=False))
        return {key: stock[name] for key in self.shapes if (name := _stock_name(key)) in stock}

    def vocabulary_rows(self, model: Any) -> int | None:
        """The size of the vocabulary that it was trained with, where it shows. It may be larger or smaller."""
        names = {module: name for name, module in model.named_modules()}
        embeddings, head = names[model.get_input_embeddings()], names.get(model.get_output_embeddings())
        axes = {f"{embeddings}.weight": 0, f"{embeddings}.lora_embedding_A": 1}
        axes |= {f"{head}.weight": 0, f"{head}.lora_B.weight": 0}
        for key, shape in self.shapes.items():
            if (axis := axes.get(_stock_name(key))) is not None:
                return shape[axis]
        tokens = self.settings.get("trainable_token_indices") or []
        needed = 1 + max(max(ids, default=0) for ids in (tokens.values() if isinstance(tokens, dict) else [tokens]))
        return needed if needed > model.config.get_text_config().vocab_size else None

    def check(self, *, continued: bool, sharded: bool) -> None:
        """Raises UserError if this use of it would not give the model that PEFT gives."""
        name = f"{self.key}={self.path}"
        if self._has("alora_invocation_tokens", "arrow_config"):
            raise UserError(f"{name} is an aLoRA or Arrow adapter, which cannot run on packs; use a plain LoRA adapter")
        if sharded and (self.rewrites_base or self._has("use_dora")):
            raise UserError(
                f"{name} needs whole base weights as it loads, as DoRA and PiSSA do; use zero=stage2, or {_AS_WEIGHTS}"
            )
        if sharded and continued and self._has("trainable_token_indices"):
            raise UserError(f"{name} has trainable_token_indices, which ZeRO-3 cannot train; use zero=stage2")

    def _has(self, *settings: str) -> bool:
        return any(self.settings.get(name) for name in settings)


def _stock_name(key: str) -> str:
    return _WRAPPERS.sub("", key.removeprefix(_PREFIX))
