"""The ring-flash-attn library as an exchange. It knows whole, aligned sequences: no shared prompts, and no windows."""

import importlib
from types import ModuleType

import torch
from torch import Tensor

from framework.errors import UserError
from framework.parallel.exchanges import Kept
from framework.parallel.forest import ROOT, Forest
from framework.parallel.kernels.base import Qkv, Scoring
from framework.parallel.mesh import Mesh, to_device
from framework.system.libraries import install_command

VARIANTS = ("ring", "zigzag", "stripe", "llama3")
_SETTING, _REMEDY = "sp.backend=ring_flash_attn", "use sp.backend=native"


def library() -> ModuleType:
    """Imports ring_flash_attn. Release 0.1.8 wants a name that transformers has moved, for an adapter we never use."""
    from transformers import modeling_flash_attention_utils, utils

    name = "is_flash_attn_greater_or_equal_2_10"
    if not hasattr(modeling_flash_attention_utils, name):
        setattr(modeling_flash_attention_utils, name, getattr(utils, name, lambda: True))
    try:
        return importlib.import_module("ring_flash_attn")
    except ImportError as error:
        raise UserError(
            f"{_SETTING} cannot import {error.name}; run `{install_command('ring-flash-attn')}`, or {_REMEDY}"
        ) from error


def check_forest(variant: str, forest: Forest, what: str) -> None:
    """Raises UserError for shared prompts, and under `stripe` for sequences of unequal length."""
    start, end, parent, _ = forest.table
    if (parent != ROOT).any() or (variant == "stripe" and len((end - start).unique()) > 1):
        wanted = "padded" if variant == "stripe" else "packed or padded"
        raise UserError(f"{_SETTING} cannot run {what}; use collator={wanted}, or {_REMEDY}")


class RingFlashAttn:
    """Hands a pack's attention to the library's function for this variant."""

    def __init__(self, variant: str, heads_k_stride: int, forest: Forest, mesh: Mesh) -> None:
        self._library, self._variant, self._stride, self._group = library(), variant, heads_k_stride, mesh.sp
        check_forest(variant, forest, "this collator's packs")
        self._both_ways = forest.both_ways or None
        start, end, _, _ = forest.table
        self._sequences, lengths = len(start), end - start
        offsets = torch.cat([start[:1], end]).int()
        if variant == "llama3":
            prepare = self._library.llama3_flash_attn_prepare_cu_seqlens
            of_queries, of_keys, *longest, self._keys = prepare(offsets, True, mesh.sp.index, mesh.sp.size)
            self._shape = to_device(of_queries, mesh.device), to_device(of_keys, mesh.device), *longest
        else:
            self._shape = to_device(offsets // mesh.sp.size, mesh.device), int(lengths.max()) // mesh.sp.size

    def plan_like(self, earlier: "RingFlashAttn") -> None:
        """It has no plans."""

    def attend(self, qkv: Qkv, scoring: Scoring, sinks: Tensor | None = None, kept: Kept | None = None) -> Tensor:
        features = {
            "sliding windows": scoring.window,
            "chunks": scoring.chunk,
            "selected keys": scoring.selection,
            "soft caps": scoring.softcap,
            "sinks": sinks,
            "pictures seen both ways": self._both_ways if scoring.both_ways else None,
            "values of another size than keys": None if qkv.v.shape[2] == qkv.k.shape[2] else qkv.v,
        }
        for feature, used in features.items():
            if used is not None:
                raise UserError(f"{_SETTING} has no {feature}, which this model's attention uses; {_REMEDY}")
        q, k, v = (part.contiguous() for part in qkv)
        common = {"softmax_scale": scoring.scale, "causal": True, "group": self._group.handle}
        if self._variant == "stripe":
            rows = (part.unflatten(0, (self._sequences, -1)) for part in (q, k, v))
            return self._library.stripe_flash_attn_func(*rows, **common).flatten(0, 1)
        if self._variant == "llama3":
            if k.shape[1] % self._stride:
                raise UserError(f"sp.heads_k_stride={self._stride} must divide {k.shape[1]} KV heads under {_SETTING}")
            return self._library.llama3_flash_attn_varlen_func(
                q, k, v, *self._shape, self._stride, self._keys, **common
            )
        name = "zigzag_ring_flash_attn_varlen_func" if self._variant == "zigzag" else "ring_flash_attn_varlen_func"
        return getattr(self._library, name)(q, k, v, *self._shape, **common)
