"""Attention in plain torch, a tile at a time, for what fused kernels lack: soft caps, selections, float32 on CUDA."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from framework.parallel.kernels.base import Merged, Qkv, Scoring, Selection, Upstream
from framework.parallel.kernels.tiling import Tile, tiles
from framework.parallel.plan import Plan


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

    def backward(self, qkv: Qkv, plan: Plan, scoring: Scoring, upstream: Upstream, grads: Qkv) -> None:
        for tile, (q, k, v) in self._tiles(qkv, plan, scoring.selection):
            grad, out, lse = (part.float().unflatten(1, q.shape[1:3]) for part in upstream.select(tile.queries))
            scores = _scores(q, k, scoring)
            weights = _hide(scores - lse.permute(1, 2, 0)[..., None], tile).exp_()
            d_scores = torch.einsum("qhgd,khd->hgqk", grad, v)
            d_scores.sub_((grad * out).sum(-1).permute(1, 2, 0)[..., None]).mul_(weights).mul_(scoring.scale)
            if scoring.softcap is not None:
                d_scores *= 1 - (scores / scoring.softcap).square()
            grads.q[tile.queries].add_(torch.einsum("hgqk,khd->qhgd", d_scores, k).flatten(1, 2))
            grads.k[tile.keys].add_(torch.einsum("hgqk,qhgd->khd", d_scores, q))
            grads.v[tile.keys].add_(torch.einsum("hgqk,qhgd->khd", weights, grad))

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
