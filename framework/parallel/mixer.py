"""The one object through which a model's tokens meet. Everything else in a model works on each token alone."""

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from framework.errors import UserError
from framework.parallel import selection
from framework.parallel.exchanges import AllToAll, Exchange, HeadShares, Kept
from framework.parallel.forest import Forest
from framework.parallel.kernels.base import Qkv, Scoring
from framework.parallel.layout import TokenLayout
from framework.parallel.mesh import Mesh, to_device
from framework.parallel.plan import Plan, plan
from framework.parallel.recurrence import AsRecurrence, Convolution, Halo, Recurrence, Scan, State
from framework.parallel.selection import Budget, Index

__all__ = ["Budget", "Index", "Mixer", "Recurrence", "State", "convolve", "select"]


class Mixer(Protocol):
    """What a layer calls to mix tokens: attention, or a recurrence. `convolve` and `select` take one too.

    Tensors are [tokens, heads, size]. `layer` tells the layers apart, for mixers that remember earlier tokens.
    """

    def attend(self, layer: Hashable, qkv: Qkv, scoring: Scoring, sinks: Tensor | None) -> Tensor: ...

    def scan(
        self, layer: Hashable, recurrence: Recurrence, inputs: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> Tensor: ...


def convolve(mixer: Mixer, layer: Hashable, convolution: Convolution, values: Tensor, reach: int) -> Tensor:
    """A function of each token's `values`, [tokens, channels], and of those of the `reach` before it on its path.

    `convolution` takes [batch, reach + length, channels] and gives [batch, length, any channels]. Zeros stand before a
    path's first token. It may be called any number of times, so under ZeRO-3 it must enter no module.
    """
    if own := getattr(mixer, "convolve", None):
        return own(convolution, values, reach)
    return mixer.scan(layer, AsRecurrence(convolution, reach), [values[:, None]], [])[:, 0]


def select(mixer: Mixer, layer: Hashable, index: Index, budget: Budget) -> Tensor:
    """The blocks of its own path that each token's query attends to, as [tokens, blocks]. It has no gradient."""
    if own := getattr(mixer, "select", None):
        with torch.no_grad():
            return own(layer, index, budget)
    raise UserError(f"{type(mixer).__name__} has no `select`, which sparse attention needs; use generation=local")


class PackMixer:
    """Mixes the tokens of a pack that is spread over an SP group."""

    def __init__(self, forest: Forest, layout: TokenLayout, exchange: Exchange, mesh: Mesh) -> None:
        self._forest, self._layout, self._exchange, self._mesh = forest, layout, exchange, mesh
        self._scans: dict[bool, Scan] = {}
        self._halos: dict[int, Halo] = {}

    def plan_like(self, earlier: "PackMixer") -> None:
        """Works out now what an earlier pack's layers have asked for, so that this pack's need not wait for the host.

        It is no collective, and may run on a thread while the earlier pack does.
        """
        forest, mesh = self._forest, self._mesh
        self._exchange.plan_like(earlier._exchange)
        self._scans = {pads: Scan.of(forest, pads, mesh.device) for pads in list(earlier._scans)}
        self._halos = {n: Halo.of(forest, self._layout, n, mesh.sp, mesh.device) for n in list(earlier._halos)}
        for name in vars(earlier).copy().keys() & {"_all_to_all", "_selecting"}:
            getattr(self, name)

    def attend(
        self, layer: Hashable, qkv: Qkv, scoring: Scoring, sinks: Tensor | None, kept: Kept | None = None
    ) -> Tensor:
        return self._exchange.attend(qkv, scoring, sinks, kept)

    def scan(
        self, layer: Hashable, recurrence: Recurrence, inputs: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> Tensor:
        """Runs a recurrence along each path. A state cannot go round a ring in parallel, so ranks split the heads."""
        group, pads = self._mesh.sp, getattr(recurrence, "ignores_zeros", False)
        if pads not in self._scans:
            self._scans[pads] = Scan.of(self._forest, pads, self._mesh.device)
        if group.size == 1:
            return self._scans[pads].run(recurrence, inputs, weights)
        shares = HeadShares(max(part.shape[1] for part in inputs), group.size)
        swapped = self._all_to_all.to_heads([shares.split(part) for part in inputs])
        mine = [shares.split(weight[None])[0, group.index] for weight in weights]
        out = self._scans[pads].run(recurrence, swapped, mine)
        return self._all_to_all.to_tokens(pad(out, (0, 0, 0, 0, 0, len(swapped[0]) - len(out))), shares.heads)

    def convolve(self, convolution: Convolution, values: Tensor, reach: int) -> Tensor:
        if reach not in self._halos:
            self._halos[reach] = Halo.of(self._forest, self._layout, reach, self._mesh.sp, self._mesh.device)
        return self._halos[reach].convolve(convolution, values)

    def select(self, layer: Hashable, index: Index, budget: Budget) -> Tensor:
        """Each rank gathers all of the indexer's keys, which are one narrow head, and selects for its own queries."""
        against_all, positions, pack_order = self._selecting
        if self._mesh.sp.size > 1:
            padded = pad(index.k, (0, 0, 0, max(self._layout.sizes) - len(index.k)))
            by_rank, request = self._mesh.sp.start_gather(padded)
            request.wait()
            index = index._replace(k=by_rank[pack_order])
        return selection.select(index, budget, self._forest, against_all, positions)

    @cached_property
    def _all_to_all(self) -> AllToAll:
        return AllToAll(self._layout.tokens, self._mesh.sp, self._mesh.device)

    @cached_property
    def _selecting(self) -> tuple[Plan, Tensor, Tensor]:
        """This rank's queries against all keys, their positions, and each token's place among the gathered keys."""
        forest, mine, device = self._forest, self._layout.tokens[self._mesh.sp.index], self._mesh.device
        positions = forest.positions(mine) if len(mine) else torch.zeros(1, dtype=torch.long)
        against_all = plan(forest, mine, torch.arange(forest.size))
        return against_all, to_device(positions, device), to_device(self._layout.padded_index(), device)


class KeepingMixer:
    """A pack's mixer for one run of a checkpointed layer. The layer's second run gets its first's attention."""

    def __init__(self, mixer: PackMixer, kept: list[Kept]) -> None:
        """`kept` is the same list in both runs, with an entry for each of the layer's calls."""
        self._mixer, self._kept, self._calls = mixer, kept, 0
        self.scan, self.convolve, self.select = mixer.scan, mixer.convolve, mixer.select

    def attend(self, layer: Hashable, qkv: Qkv, scoring: Scoring, sinks: Tensor | None) -> Tensor:
        if self._calls == len(self._kept):
            self._kept.append(Kept())
        self._calls += 1
        return self._mixer.attend(layer, qkv, scoring, sinks, self._kept[self._calls - 1])
