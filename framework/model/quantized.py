"""Checkpoints that their makers publish in FP8 or MXFP4, read as plain weights.

transformers can dequantize these, but under ZeRO-3 it would then load the whole model on every rank. Here it is given
an ordinary state dict, whose quantized weights are each computed when it reads them.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from framework.errors import UserError

_SCALES = "_scale_inv", "_scale"  # after the name of an FP8 weight; whatever they are called, they multiply it
_FOR_INFERENCE = re.compile(r"[._](input|activation|k|v|kv)_scale(_ub)?$")
_BLOCK = 128, 128
_E2M1 = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0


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


def plain_weights(key: str, stored: Mapping[str, Tensor], config: Any, dtype: torch.dtype) -> dict[str, Any]:
    """The stored tensors without their scales, and with each quantized weight as one that `[...]` computes."""
    plain: dict[str, Any] = {name: value for name, value in stored.items() if not _FOR_INFERENCE.search(name)}
    block = quantization_of(config).get("weight_block_size") or _BLOCK
    for name, value in stored.items():
        if name.endswith("_blocks") and (scales := f"{name.removesuffix('_blocks')}_scales") in stored:
            experts, outputs, groups, pairs = plain.pop(name).shape
            shape = torch.Size([experts, groups * pairs * 2, outputs])
            plain[name.removesuffix("_blocks")] = _Deferred(
                partial(_from_mxfp4, value, plain.pop(scales)), shape, dtype
            )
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
