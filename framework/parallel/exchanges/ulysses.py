"""Ulysses: a rank attends with some of the heads, over all tokens of its group. Several such groups form a ring."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from framework.errors import UserError
from framework.parallel.exchanges.base import Kept
from framework.parallel.exchanges.ring import Ring
from framework.parallel.forest import Forest
from framework.parallel.kernels.base import Qkv, Scoring
from framework.parallel.layout import TokenLayout
from framework.parallel.mesh import Mesh, RankGroup, to_device


@dataclass(frozen=True)
class HeadShares:
    """Equal shares of `heads` heads for `ranks` ranks. Heads past the last are zeros, and their results are dropped."""

    heads: int
    ranks: int

    @property
    def each(self) -> int:
        return -(-self.heads // self.ranks)

    def split(self, tensor: Tensor) -> Tensor:
        """[tokens, heads, size] as [tokens, ranks, heads of a rank, size].

        A tensor of grouped heads, such as keys, has each head repeated just enough for every rank's queries.
        """
        group = self.heads // tensor.shape[1]
        kept = math.gcd(group, self.each)
        if kept < group:
            tensor = tensor[:, :, None].expand(-1, -1, group // kept, -1).flatten(1, 2)
        if missing := self.ranks * self.each // kept - tensor.shape[1]:
            tensor = pad(tensor, (0, 0, 0, missing))
        return tensor.unflatten(1, (self.ranks, -1))


class AllToAll:
    """Moves a pack's tensors between being split by token and being split by head.

    Split by head, a tensor holds the group's tokens in the pack's order, and then the dummies of its empty ranks.
    """

    def __init__(self, tokens: Sequence[Tensor], group: RankGroup, device: torch.device) -> None:
        self.group = group
        dummy = torch.tensor([torch.iinfo(torch.int64).max])
        held = [mine if len(mine) else dummy for mine in tokens]
        self._sizes = [len(mine) for mine in held]
        order = torch.cat(held).argsort(stable=True)
        self._order, self._inverse = to_device(order, device), to_device(order.argsort(), device)

    def to_heads(self, parts: Sequence[Tensor]) -> list[Tensor]:
        """Each [own tokens, ranks, heads, size] becomes [group's tokens, heads, size]: one collective for a dtype."""
        swapped = {
            dtype: iter(self._to_heads([part for part in parts if part.dtype == dtype]))
            for dtype in dict.fromkeys(part.dtype for part in parts)
        }
        return [next(swapped[part.dtype]) for part in parts]

    def _to_heads(self, parts: Sequence[Tensor]) -> list[Tensor]:
        widths = [part.shape[2] * part.shape[3] for part in parts]
        message = torch.cat([part.flatten(2).transpose(0, 1) for part in parts], dim=2).flatten(0, 1)
        received = trade(message, self._own_sizes, self._sizes, self.group).index_select(0, self._order)
        pieces = received.split(widths, dim=1)
        return [piece.unflatten(1, part.shape[2:]) for piece, part in zip(pieces, parts, strict=True)]

    def to_tokens(self, tensor: Tensor, heads: int) -> Tensor:
        """[group's tokens, heads of a rank, size] becomes [own tokens, heads, size]."""
        received = trade(tensor.index_select(0, self._inverse), self._sizes, self._own_sizes, self.group)
        return received.unflatten(0, (self.group.size, -1)).transpose(0, 1).flatten(1, 2)[:, :heads]

    @property
    def _own_sizes(self) -> list[int]:
        return [self._sizes[self.group.index]] * self.group.size


def trade(message: Tensor, sent: list[int], received: list[int], group: RankGroup) -> Tensor:
    """Sends each rank so many rows of `message`, and gives the rows received. Gradients go back the same way."""
    return _AllToAllFunction.apply(message, sent, received, group)


class _AllToAllFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, message: Tensor, sent: list[int], received: list[int], group: RankGroup) -> Tensor:
        ctx.reverse = received, sent, group
        result = message.new_empty(sum(received), *message.shape[1:])
        group.traffic.sent += message.nbytes - message[: sent[group.index]].nbytes  # its own rows stay
        dist.all_to_all_single(result, message.contiguous(), received, sent, group=group.handle)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAllFunction.apply(grad, *ctx.reverse), None, None, None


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
