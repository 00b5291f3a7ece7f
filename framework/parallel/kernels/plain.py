"""The kernels that need nothing installed and no GPU.

`Tiled` is plain torch, for what fused kernels lack: soft caps, selections, and float32 on CUDA. It is also the others'
oracle. `FusedCpu` is PyTorch's flash attention for the CPU.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from framework.parallel.kernels.base import Grads, Qkv, Scoring, Selection, Upstream
from framework.parallel.kernels.totals import Merged
from framework.parallel.plan import Plan
from framework.parallel.rectangles import Rectangle, Shape

_MASKED_QUERIES = 256  # in one call of `FusedCpu` that needs a mask
_PIECE = 2**20  # numbers that `float32_product` widens at a time, where the device has no operator for it


class Tile(NamedTuple):
    """A part of a rectangle, with its mask."""

    queries: slice
    keys: slice
    hidden: Tensor | None  # [queries, keys]: the pairs that are not visible, if there are any


def tiles(
    rectangle: Rectangle, most_queries: int, most_keys: int | None, device: torch.device, skip: int = 0
) -> Iterator[Tile]:
    """The tiles of a rectangle that hold a visible pair, leaving out its first `skip` queries."""
    q_start, q_end, k_start, k_end = rectangle[:4]
    low, high = (bound + k_start - q_start for bound in rectangle.band())
    for top in range(q_start + skip, q_end, most_queries):
        bottom = min(top + most_queries, q_end)
        first, last = max(k_start, top + low), min(k_end, bottom + high)
        for left in range(first, last, most_keys or last):
            right = min(left + (most_keys or last), last)
            hidden = None
            if left - (bottom - 1) < low or right - 1 - top > high:
                offset = torch.arange(left, right, device=device) - torch.arange(top, bottom, device=device)[:, None]
                hidden = (offset < low) | (offset > high)
            yield Tile(slice(top, bottom), slice(left, right), hidden)


@dataclass(frozen=True)
class Tiled:
    """Attention in float32, on tiles of at most `side` queries and keys.

    In the subscripts, q and k are tokens, h is a KV head, g a query head within it, and d the head size.
    """

    side: int = 1024

    def forward(self, qkv: Qkv, plan: Plan, scoring: Scoring, merged: Merged) -> None:
        for tile, (q, k, v) in self._tiles(qkv, plan, scoring.selection):
            scores = _hide(_scores(q, k, scoring), tile)
            lse = scores.logsumexp(-1)
            weights = scores.sub_(lse.nan_to_num(neginf=0.0)[..., None]).exp_()
            out = torch.einsum("hgqk,khd->qhgd", weights, v)
            merged.add(tile.queries, out.flatten(1, 2), lse.flatten(0, 1).T)

    def backward(self, qkv: Qkv, plan: Plan, scoring: Scoring, upstream: Upstream, grads: Grads) -> None:
        for tile, (q, k, v) in self._tiles(qkv, plan, scoring.selection):
            grad, out, lse = (part.float().unflatten(1, q.shape[1:3]) for part in upstream.select(tile.queries))
            scores = _scores(q, k, scoring)
            weights = _hide(scores - lse.permute(1, 2, 0)[..., None], tile).exp_()
            d_scores = torch.einsum("qhgd,khd->hgqk", grad, v)
            d_scores.sub_((grad * out).sum(-1).permute(1, 2, 0)[..., None]).mul_(weights).mul_(scoring.scale)
            if scoring.softcap is not None:
                d_scores *= 1 - (scores / scoring.softcap).square()
            grads.q.rows(tile.queries).add_(torch.einsum("hgqk,khd->qhgd", d_scores, k).flatten(1, 2))
            grads.k.rows(tile.keys).add_(torch.einsum("hgqk,qhgd->khd", d_scores, q))
            grads.v.rows(tile.keys).add_(torch.einsum("hgqk,qhgd->khd", weights, grad))

    def _tiles(self, qkv: Qkv, plan: Plan, selection: Selection | None) -> Iterator[tuple[Tile, Qkv]]:
        for rectangle in plan.rectangles:
            for tile in tiles(rectangle, self.side, self.side, qkv.q.device):
                if selection is not None:
                    passed = selection.hides(tile.queries, plan.key_positions(qkv.q.device)[tile.keys])
                    tile = tile._replace(hidden=passed if tile.hidden is None else passed | tile.hidden)
                q = qkv.q[tile.queries].float().unflatten(1, (qkv.k.shape[1], -1))
                yield tile, Qkv(q, qkv.k[tile.keys].float(), qkv.v[tile.keys].float())


def _scores(q: Tensor, k: Tensor, scoring: Scoring) -> Tensor:
    scores = torch.einsum("qhgd,khd->hgqk", q, k).mul_(scoring.scale)
    return scores if scoring.softcap is None else scores.div_(scoring.softcap).tanh_().mul_(scoring.softcap)


def _hide(scores: Tensor, tile: Tile) -> Tensor:
    return scores if tile.hidden is None else scores.masked_fill_(tile.hidden, -torch.inf)


class FusedCpu:
    """The CPU's flash attention. The public function hides the log-sum-exp, so this calls the operators beneath it."""

    def forward(self, qkv: Qkv, plan: Plan, scoring: Scoring, merged: Merged) -> None:
        q, k, v = map(_batched, qkv.of_one_size())
        for rows, keys, arguments in _calls(plan, scoring, q):
            out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                q[:, :, rows], k[:, :, keys], v[:, :, keys], **arguments
            )
            merged.add(rows, out[0].transpose(0, 1), lse[0].T)

    def backward(self, qkv: Qkv, plan: Plan, scoring: Scoring, upstream: Upstream, grads: Grads) -> None:
        q, k, v = map(_batched, qkv.of_one_size())
        for rows, keys, arguments in _calls(plan, scoring, q):
            grad, out, lse = map(_batched, upstream.select(rows).widened(v.shape[-1]))
            parts = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                grad, q[:, :, rows], k[:, :, keys], v[:, :, keys], out, lse, **arguments
            )
            for total, where, part, like in zip(grads, (rows, keys, keys), parts, qkv, strict=True):
                total.rows(where).add_(part[0, :, :, : like.shape[-1]].transpose(0, 1))


def _batched(tensor: Tensor) -> Tensor:
    """[tokens, heads, ...] as [1, heads, tokens, ...]. The operators take the last stride to be 1."""
    return (tensor if tensor.stride(-1) == 1 else tensor.contiguous()).transpose(0, 1)[None]


def _calls(plan: Plan, scoring: Scoring, like: Tensor) -> Iterator[tuple[slice, slice, dict[str, Any]]]:
    common = {"dropout_p": 0.0, "scale": scoring.scale}
    for rectangle in plan.rectangles:
        q_start, q_end, k_start, k_end, shape, window = rectangle
        if shape != Shape.TRAILING and not window:
            yield slice(q_start, q_end), slice(k_start, k_end), common | {"is_causal": shape == Shape.CAUSAL}
            continue
        if window:  # which hides nothing from the first queries, so that they need no mask
            yield slice(q_start, q_start + window), slice(k_start, k_start + window), common | {"is_causal": True}
        for rows, keys, hidden in tiles(rectangle, _MASKED_QUERIES, None, like.device, skip=window):
            mask = None if hidden is None else like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
            yield rows, keys, common | {"is_causal": False, "attn_mask": mask}


def float32_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b.mT` for [m, size] and [n, size], or batches of them, with no gradient and no float32 copy of all of `b`.

    `(a @ b.mT).float()` rounds before it widens. In bfloat16 that moves a score or a logit of 100 by up to 0.25, and a
    softmax sees only their differences.
    """
    if a.dtype == torch.float32:
        return a @ b.mT
    if a.dim() == 2:
        return float32_product(a[None], b[None])[0]
    if a.device.type != "cpu":
        with suppress(NotImplementedError):  # CUDA has it
            return torch.bmm(a, b.mT, out_dtype=torch.float32)
    product = a.new_empty(*a.shape[:2], b.shape[1], dtype=torch.float32)
    a, step = a.float(), max(_PIECE // (b.shape[0] * b.shape[2]), 1)
    for first in range(0, b.shape[1], step):
        product[:, :, first : first + step] = a @ b[:, first : first + step].float().mT
    return product
