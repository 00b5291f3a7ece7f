"""The one object through which a model's tokens meet. Everything else in a model works on each token alone."""

from collections.abc import Callable, Container, Hashable, Sequence
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from framework.distributed.mesh import Mesh
from framework.parallel.exchanges.all_to_all import AllToAll, HeadShares
from framework.parallel.exchanges.base import Exchange, Kept
from framework.parallel.forest import ROOT, Forest
from framework.parallel.kernels.base import Qkv, Scoring
from framework.parallel.layout import TokenLayout

__all__ = ["Mixer", "Recurrence"]

State = tuple[Tensor, ...]  # each [batch, ...]

# A layer that carries a state from token to token, each head on its own:
# (inputs [batch, length, heads, size], weights [heads, size], state or None) -> ([batch, length, heads, size], state)
Recurrence = Callable[[Sequence[Tensor], Sequence[Tensor], State | None], tuple[Tensor, State]]


class Mixer(Protocol):
    """What a layer calls to mix tokens: attention, or a recurrence.

    Tensors are [tokens, heads, size]. `layer` tells the layers apart, for mixers that remember earlier tokens.
    """

    def attend(self, layer: Hashable, qkv: Qkv, scoring: Scoring, sinks: Tensor | None) -> Tensor: ...

    def scan(
        self, layer: Hashable, recurrence: Recurrence, inputs: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> Tensor: ...


class PackMixer:
    """Mixes the tokens of a pack that is spread over an SP group."""

    def __init__(self, forest: Forest, layout: TokenLayout, exchange: Exchange, mesh: Mesh) -> None:
        self._forest, self._layout, self._exchange, self._mesh = forest, layout, exchange, mesh

    def attend(
        self, layer: Hashable, qkv: Qkv, scoring: Scoring, sinks: Tensor | None, kept: Kept | None = None
    ) -> Tensor:
        return self._exchange.attend(qkv, scoring, sinks, kept)

    def scan(
        self, layer: Hashable, recurrence: Recurrence, inputs: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> Tensor:
        """Runs a recurrence along each path.

        A state cannot pass around a ring in parallel, so ranks trade tokens for heads.
        """
        group = self._mesh.sp
        if group.size == 1:
            return scan_forest(self._forest, recurrence, inputs, weights, keep=())[0]
        shares = HeadShares(max(part.shape[1] for part in inputs), group.size)
        swapped = self._all_to_all.to_heads([shares.split(part) for part in inputs])
        mine = [shares.split(weight[None])[0, group.index] for weight in weights]
        out, _ = scan_forest(self._forest, recurrence, [part[: self._forest.size] for part in swapped], mine, keep=())
        return self._all_to_all.to_tokens(pad(out, (0, 0, 0, 0, 0, len(swapped[0]) - len(out))), shares.heads)

    @cached_property
    def _all_to_all(self) -> AllToAll:
        return AllToAll(self._layout.tokens, self._mesh.sp, self._mesh.device)


class KeepingMixer:
    """A pack's mixer for one run of a checkpointed layer. The layer's second run gets its first's attention."""

    def __init__(self, mixer: PackMixer, kept: list[Kept]) -> None:
        """`kept` is the same list in both runs, with an entry for each of the layer's calls."""
        self._mixer, self._kept, self._calls = mixer, kept, 0

    def attend(self, layer: Hashable, qkv: Qkv, scoring: Scoring, sinks: Tensor | None) -> Tensor:
        if self._calls == len(self._kept):
            self._kept.append(Kept())
        self._calls += 1
        return self._mixer.attend(layer, qkv, scoring, sinks, self._kept[self._calls - 1])

    def scan(
        self, layer: Hashable, recurrence: Recurrence, inputs: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> Tensor:
        return self._mixer.scan(layer, recurrence, inputs, weights)


def scan_forest(
    forest: Forest,
    recurrence: Recurrence,
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    keep: Container[int] | None = None,
) -> tuple[Tensor, list[State]]:
    """The outputs, and the last state of each segment, or of those whose indices are in `keep`.

    A segment starts from its parent's state, so a shared prefix is scanned once. Only children that still wait hold
    that state, and the largest goes last, so about log2(segments) states are alive at a time.
    """
    lengths = [segment.end - segment.start for segment in forest.segments]
    pieces = list(zip(*(part[None].split(lengths, dim=1) for part in inputs), strict=True))
    outputs: dict[int, Tensor] = {}
    kept: dict[int, State] = {}
    waiting: list[tuple[int, State | None]] = [(root, None) for root in forest.children[ROOT]]
    while waiting:
        index, state = waiting.pop()
        out, state = recurrence(pieces[index], weights, state)
        outputs[index] = out[0]
        if keep is None or index in keep:
            kept[index] = state
        waiting += [(child, state) for child in forest.children[index]]
    return torch.cat([outputs[index] for index in range(len(lengths))]), [kept[index] for index in sorted(kept)]
