"""Ulysses: a rank attends with some of the heads, over all tokens of its group. Several such groups form a ring."""

import torch
from torch import Tensor

from framework.distributed.mesh import Mesh
from framework.errors import UserError
from framework.parallel.exchanges.all_to_all import AllToAll, HeadShares
from framework.parallel.exchanges.base import Kept
from framework.parallel.exchanges.ring import Ring
from framework.parallel.forest import Forest
from framework.parallel.kernels.base import Qkv, Scoring
from framework.parallel.layout import TokenLayout

NO_SELECTIONS = (
    "sparse attention selects keys for each query, and under sp=ulysses or hybrid every rank would hold the selections "
    "of its whole group; use sp=zigzag, adaptive or llama3"
)


class Ulysses:
    """Trades tokens for heads, attends over a ring of the Ulysses groups, and trades back."""

    def __init__(self, forest: Forest, layout: TokenLayout, mesh: Mesh, kernel: str) -> None:
        width = mesh.ulysses.size
        members = [slice(first, first + width) for first in range(0, layout.degree, width)]
        self._all_to_all = AllToAll(layout.tokens[members[mesh.ring.index]], mesh.ulysses, mesh.device)
        self._ring = Ring(
            forest,
            tokens=[torch.cat(layout.tokens[member]).sort().values for member in members],
            sizes=[sum(layout.sizes[member]) for member in members],
            group=mesh.ring,
            kernel=kernel,
        )

    def attend(self, qkv: Qkv, scoring: Scoring, sinks: Tensor | None = None, kept: Kept | None = None) -> Tensor:
        if scoring.selection is not None:
            raise UserError(NO_SELECTIONS)
        group = self._all_to_all.group
        shares = HeadShares(qkv.q.shape[1], group.size)
        if sinks is not None:
            sinks = shares.split(sinks[None, :, None])[0, group.index, :, 0]
        swapped = Qkv(*self._all_to_all.to_heads([shares.split(part) for part in qkv]))
        return self._all_to_all.to_tokens(self._ring.attend(swapped, scoring, sinks, kept), shares.heads)
