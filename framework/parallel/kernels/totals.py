"""How the results of a layer's kernel calls become one: outputs are merged, and gradients are summed, in float32.

A flash-attention call gives a 16-bit result for some rows. Adding each to a float32 total at once would read and write
that total for every call. So a few `Part`s wait, and `combine` takes them all in one pass, a Triton kernel on a GPU.
A call that is the only one, as for a pack of whole sequences on one rank, is the result as it stands.
"""

import functools
import importlib
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

MOST_PARTS = 8  # that wait for one pass
_WAITING_TOTALS, _WAITING_BYTES = 3, 2**29  # they stop waiting once they hold 3 times the total's rows, or these bytes
# The log-sum-exp of no keys. It is finite, so that merging two empty results gives no NaN.
_NOTHING = -1e30


class Part(NamedTuple):
    """One call's result for some rows of a total."""

    values: Tensor  # [its rows, heads, size]
    places: Tensor  # int32: where each of the total's rows is among the part's, or -1. Dummies at the end are left out
    in_order: bool  # whether its rows are consecutive ones of the total
    lse: Tensor | None = None  # [its rows, heads], for an output


class Total:
    """A sum of [rows, heads, size], to which each call adds on some rows. It takes no memory until it must."""

    def __init__(self, shape: tuple[int, ...], device: torch.device) -> None:
        self._shape, self._device = shape, device
        self._sum: Tensor | None = None
        self._lse: Tensor | None = None
        self._parts: list[Part] = []
        self.gathered: dict[Hashable, Any] = {}  # rows that a kernel has copied for one call, and keeps for a later one

    def rows(self, rows: slice) -> Tensor:
        """These rows in float32, for a kernel that adds to them itself."""
        return self.result(torch.float32)[rows]

    def defer(self, part: Part) -> None:
        values = part.values[..., : self._shape[2]].contiguous()  # without what `of_one_size` added
        dummies = self._shape[0] - len(part.places)
        places = pad(part.places, (0, dummies), value=-1) if dummies else part.places
        self._parts.append(part._replace(values=values, places=places))
        rows = sum(len(waiting.values) for waiting in self._parts)
        most_rows = min(_WAITING_TOTALS * self._shape[0], _WAITING_BYTES // values[0].nbytes)
        if len(self._parts) == MOST_PARTS or (rows >= most_rows and not self._is_one_part()):
            self.result(torch.float32)

    def result(self, dtype: torch.dtype) -> Tensor:
        """All that was added so far. More may be added only to a result in float32."""
        if self._is_one_part() and dtype != torch.float32:
            return self._parts[0].values.to(dtype)
        if self._parts:
            in_place = self._sum if dtype == torch.float32 else None
            out = torch.empty(self._shape, dtype=dtype, device=self._device) if in_place is None else in_place
            self._combine(out, self._sum)
            self._sum = out
        elif self._sum is None:
            self._sum = torch.zeros(self._shape, dtype=torch.float32, device=self._device)
        return self._sum.to(dtype)

    def add_to(self, other: Tensor) -> None:
        """Adds the sum to a float32 tensor, which may be some columns of a wider one."""
        if self._sum is not None:
            other += self._sum
        if self._parts:
            self._combine(other, other)

    def _is_one_part(self) -> bool:
        lone = self._sum is None and len(self._parts) == 1
        return lone and self._parts[0].in_order and len(self._parts[0].values) == self._shape[0]

    def _combine(self, out: Tensor, base: Tensor | None) -> None:
        parts, self._parts = self._parts, []
        lses = [part.lse.contiguous() for part in parts if part.lse is not None]
        combine(out, base, self._lse, [part.values for part in parts], [part.places for part in parts], lses)


class Merged(Total):
    """Attention's output over the keys met so far. Each call's counts by its share of the softmax."""

    _lse: Tensor  # [tokens, heads]

    def __init__(self, q: Tensor, v: Tensor, sinks: Tensor | None) -> None:
        """The result over no keys. A sink is a score with no value, so it is where the log-sum-exp starts."""
        super().__init__((*q.shape[:2], v.shape[-1]), q.device)
        self._lse, self._sinks = q.new_full(q.shape[:2], _NOTHING, dtype=torch.float32), sinks is not None
        if sinks is not None:
            self._lse[:] = sinks

    def add(self, rows: slice, out: Tensor, lse: Tensor) -> None:
        """Merges a result over other keys into these queries at once."""
        _merge(self.rows(rows), self._lse[rows], out[..., : self._shape[2]], lse)

    def finish(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The output, and its log-sum-exp."""
        out = self.result(dtype)
        return out, next((part.lse for part in self._parts if part.lse is not None), self._lse)  # a lone part stays

    def _is_one_part(self) -> bool:
        return super()._is_one_part() and not self._sinks


def _merge(out: Tensor, lse: Tensor, other: Tensor, other_lse: Tensor) -> None:
    torch.logaddexp(lse, other_lse, out=lse)
    out.lerp_(other.float(), (other_lse - lse).exp_()[..., None])


def plain_combine(
    out: Tensor, base: Tensor | None, lse: Tensor | None, values: list[Tensor], places: list[Tensor], lses: list[Tensor]
) -> None:
    """Writes the sum of `base` and the parts to `out`, which may be `base`; with `lse`, their merge, and updates it."""
    total = torch.zeros_like(out, dtype=torch.float32) if base is None else base
    for number, (part, place) in enumerate(zip(values, places, strict=True)):
        rows, absent = place.clamp(min=0), place[:, None] < 0
        if lse is None:
            total += part.index_select(0, rows).masked_fill_(absent[..., None], 0)
        else:
            _merge(total, lse, part.index_select(0, rows), lses[number][rows].masked_fill_(absent, -torch.inf))
    out.copy_(total)


@functools.cache
def fused_combine(device: torch.device) -> Callable[..., None] | Exception:
    """The Triton twin of `plain_combine`, or what trying it on this GPU raised: Triton needs a C compiler, for one."""
    try:
        fused = importlib.import_module("framework.parallel.kernels.triton_combine").combine
        out = torch.zeros(1, 1, 8, device=device)
        fused(out, None, None, [out.bfloat16()], [out.new_zeros(1, dtype=torch.int32)], [])
    except Exception as error:
        return error
    return fused


@torch.library.custom_op("longrein::combine", mutates_args=("out", "base", "lse"))
def combine(
    out: Tensor, base: Tensor | None, lse: Tensor | None, values: list[Tensor], places: list[Tensor], lses: list[Tensor]
) -> None:
    """`plain_combine`, or its twin where that runs. It is one operator, to a profiler too."""
    fused = fused_combine(out.device) if out.device.type == "cuda" else None
    (fused if callable(fused) else plain_combine)(out, base, lse, values, places, lses)
