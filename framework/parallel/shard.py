"""A pack, one rank's share of it under an SP variant, and the way back from that rank's targets to whole sequences.

A share has the rank's tokens and targets, the pictures that it encodes, and what grammars allow at its targets.
"""

import heapq
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from framework.data.example import Ids
from framework.data.picture import PICTURE, Picture
from framework.parallel.exchanges import AllGather, Direct, Exchange, Ring, Ulysses, trade
from framework.parallel.forest import Forest
from framework.parallel.kernels import DEFAULT_KERNEL
from framework.parallel.layout import TokenLayout, adaptive_layout, contiguous, striped, unbroken, zigzag
from framework.parallel.mesh import Mesh, RankGroup, to_device
from framework.parallel.mixer import PackMixer
from framework.parallel.ring_flash_attn import RingFlashAttn

Masks = Callable[[str, Ids], Iterable[bytes]]  # what a grammar allows in the place of each of a sample's tokens
# Its exponential is 0. Unlike -inf, it and its square give 0 when an entropy or a gradient multiplies them by that.
_FORBIDDEN = -1e15


@dataclass(frozen=True)
class Variant:
    """The `sp` settings, as the layout and the exchange that they choose for each pack."""

    name: str = "none"
    heads_k_stride: int = 1
    backend: str = "native"
    kernel: str = DEFAULT_KERNEL  # never auto, which start-up resolves
    # For sp=adaptive: a token's cost outside attention, in query-key pairs, and the tokens that a rank has room for.
    pairs_per_token: float = 1.0
    room: int = 0

    def alignment(self, mesh: Mesh) -> int:
        """What the length of each segment must be a multiple of."""
        return 2 * mesh.sp.size if self._uses_library(mesh) else 1

    def layout(self, forest: Forest, mesh: Mesh, predictors: Tensor | None = None, rows: int = 1) -> TokenLayout:
        if self._adapts(mesh) and rows == 1:  # padded rows must all be dealt alike
            return adaptive_layout(forest, mesh.sp.size, predictors, self.pairs_per_token, self.room)
        owner_rule = {"ring": contiguous, "stripe": striped}.get(self.name, zigzag)
        if self.name == "llama3" and self._uses_library(mesh):
            owner_rule = unbroken
        return TokenLayout.of(forest, owner_rule, mesh.ring.size, mesh.ulysses.size, predictors)

    def exchange(self, forest: Forest, layout: TokenLayout, mesh: Mesh) -> Exchange:
        if self._uses_library(mesh):
            return RingFlashAttn(self.name, self.heads_k_stride, forest, mesh)
        if mesh.ulysses.size > 1:
            return Ulysses(forest, layout, mesh, self.kernel)
        if self._adapts(mesh):
            return Direct(forest, layout, mesh.sp, mesh.device, self.kernel)
        if self.name == "llama3" and mesh.sp.size > 1:
            return AllGather(forest, layout, mesh.sp, self.heads_k_stride, mesh.device, self.kernel)
        return Ring(forest, layout.tokens, layout.sizes, mesh.sp, self.kernel)

    def _adapts(self, mesh: Mesh) -> bool:
        return self.name == "adaptive" and mesh.sp.size > 1

    def _uses_library(self, mesh: Mesh) -> bool:
        return self.backend == "ring_flash_attn" and mesh.sp.size > 1


class ConstrainedTargets(NamedTuple):
    """A sample in a pack that was drawn under a grammar."""

    grammar: str
    ids: Ids  # [its tokens]
    targets: Tensor  # [its tokens]: which of the pack's each one is, or -1 if it is not trained


@dataclass(frozen=True)
class Pack:
    """One micro-batch, on the host. Nothing is shifted after sharding: a target says which token predicts it."""

    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    forest: Forest
    predictors: Tensor  # [targets]: the token whose hidden state predicts; one sequence's targets after another's
    labels: Tensor  # [targets]
    rows: int = 1  # the model sees the tokens as [rows, tokens / rows]
    real_tokens: int = 0  # without padding or filler
    lasts: Sequence[int] = ()  # the last token of each sequence
    inputs: Mapping[str, Tensor] = field(default_factory=dict)  # the input streams, each [tokens, ...]
    pictures: Mapping[int, Picture] = field(default_factory=dict)  # by the keys in their stream
    constrained: Sequence[ConstrainedTargets] = ()


@dataclass(frozen=True)
class PictureShare:
    """One rank's part in a pack's pictures. Each distinct picture has one encoding rank, however often it is shown."""

    own: tuple[Picture, ...]  # that this rank encodes; their features are joined in this order
    rows: Tensor  # [sent]: the row of those features for each placeholder that they fill, by its rank
    places: Tensor  # [received]: this rank's placeholders, as indices into its tokens, by the rank that fills them
    sent: list[int]  # to each rank
    received: list[int]
    group: RankGroup
    pixels: dict[int, dict[str, Tensor]] = field(default_factory=dict)  # by key, for those that were decoded ahead

    @classmethod
    def of(
        cls, stream: Tensor | None, pictures: Mapping[int, Picture], layout: TokenLayout, mesh: Mesh
    ) -> "PictureShare":
        """`stream` is the pack's `PICTURE` stream. Every rank works out the same deal, without communicating."""
        stream = torch.zeros(0, 2, dtype=torch.long) if stream is None else stream
        tokens = stream[:, 0].nonzero()[:, 0]
        keys, shown = stream[tokens, 0].unique(return_inverse=True)
        distinct, group = [pictures[key] for key in keys.tolist()], mesh.sp if len(tokens) else RankGroup()
        # The largest first, each to the rank that has the fewest rows of features so far.
        loads, dealt = [(0, rank) for rank in range(group.size)], torch.zeros(len(distinct), 2, dtype=torch.long)
        own = []
        for number in sorted(range(len(distinct)), key=lambda number: -distinct[number].tokens):
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + distinct[number].tokens, rank))
            dealt[number] = torch.tensor([rank, load])
            own += [distinct[number]] * (rank == group.index)
        (source, first_row), holder = dealt[shown].T, layout.owner[tokens]
        given, taken = source == group.index, holder == group.index
        rows = (first_row + stream[tokens, 1])[given][holder[given].argsort(stable=True)]
        places = layout.local_index[tokens[taken]][source[taken].argsort(stable=True)]
        sent, received = (ranks.bincount(minlength=group.size).tolist() for ranks in (holder[given], source[taken]))
        return cls(tuple(own), to_device(rows, mesh.device), to_device(places, mesh.device), sent, received, group)

    def deliver(self, features: Tensor) -> Tensor:
        """From the features of this rank's pictures to those at its `places`. Collective, in backward too."""
        given = features.index_select(0, self.rows)
        return given if self.group.size == 1 else trade(given, self.sent, self.received, self.group)


@dataclass(frozen=True)
class Allowed:
    """The tokens that grammars allow at some rows of logits. Each distinct set is held once, as a bit a token."""

    sets: Tensor  # [distinct, bytes]; the first has every token
    of_row: Tensor  # [rows], into `sets`

    @classmethod
    def of(cls, masks: Mapping[int, bytes], rows: int, device: torch.device) -> "Allowed | None":
        """From llguidance's masks of those rows that have one. None if no row has."""
        if not masks:
            return None
        numbers = {mask: number for number, mask in enumerate(dict.fromkeys(masks.values()), 1)}
        of_row = torch.zeros(rows, dtype=torch.long)
        of_row[list(masks)] = torch.tensor([numbers[mask] for mask in masks.values()])
        everything = bytearray(b"\xff" * len(next(iter(numbers))))
        sets = torch.frombuffer(everything + b"".join(numbers), dtype=torch.uint8).view(len(numbers) + 1, -1)
        return cls(to_device(sets, device), to_device(of_row, device))

    def restrict(self, logits: Tensor, rows: slice = slice(None)) -> Tensor:
        """Takes all other tokens out of these rows' logits [rows, vocabulary], in place."""
        own, bits = self.of_row[rows], 1 << torch.arange(8, dtype=torch.uint8, device=logits.device)
        forbidden = (self.sets[own, :, None] & bits).flatten(1)[:, : logits.shape[1]] == 0
        logits[:, : forbidden.shape[1]].masked_fill_(forbidden, _FORBIDDEN)
        logits[:, forbidden.shape[1] :].masked_fill_(own[:, None] > 0, _FORBIDDEN)  # rows that only pad a head
        return logits


@dataclass(frozen=True)
class Shard:
    """One rank's tokens and targets of a pack, on its device."""

    ids: Tensor  # [rows, length]
    positions: Tensor  # [rows, length]
    mixer: PackMixer
    predictors: Tensor  # [own targets], into the flattened ids
    labels: Tensor  # [own targets]
    group: RankGroup
    targets: TokenLayout  # the rank that holds each of the pack's targets, on the host
    target_order: Tensor  # [targets]: where each is among all ranks' values, padded to one length and joined
    tokens: Tensor  # its own, as indices into the pack and on the host; a rank that holds only a dummy has none
    inputs: Mapping[str, Tensor]  # each [rows, length, ...]
    pictures: PictureShare
    allowed: Allowed | None  # at its own targets, if any was drawn under a grammar

    @classmethod
    def of(cls, pack: Pack, variant: Variant, mesh: Mesh, masks: Masks | None = None) -> "Shard":
        """This rank's share of a pack. Every rank of the group works out its own, without communicating."""
        layout = variant.layout(pack.forest, mesh, pack.predictors, pack.rows)
        targets = TokenLayout(layout.owner[pack.predictors], layout.degree)
        own_tokens, own_targets = layout.tokens[mesh.sp.index], targets.tokens[mesh.sp.index]
        if not len(own_tokens):
            own_tokens = torch.zeros(1, dtype=torch.long)  # the dummy: any valid token will do

        def own(values: Tensor) -> Tensor:
            return to_device(values[own_tokens].unflatten(0, (pack.rows, -1)), mesh.device)

        return cls(
            ids=own(pack.ids),
            positions=own(pack.positions),
            inputs={name: own(values).long() for name, values in pack.inputs.items() if name != PICTURE},
            pictures=PictureShare.of(pack.inputs.get(PICTURE), pack.pictures, layout, mesh),
            mixer=PackMixer(pack.forest, layout, variant.exchange(pack.forest, layout, mesh), mesh),
            predictors=to_device(layout.local_index[pack.predictors[own_targets]], mesh.device),
            labels=to_device(pack.labels[own_targets], mesh.device),
            group=mesh.sp,
            targets=targets,
            target_order=to_device(targets.padded_index(), mesh.device),
            tokens=layout.tokens[mesh.sp.index],
            allowed=_allowed(pack, own_targets, masks, mesh.device) if pack.constrained else None,
        )

    def repeats(self, pack: Pack) -> Tensor:
        """How many of the pack's sequences have each of this rank's tokens: [own tokens], in float32."""
        own = pack.forest.paths_through(pack.lasts)[self.tokens].float() if len(self.tokens) else torch.zeros(1)
        return to_device(own, self.ids.device)

    def gather(self, values: Tensor) -> Tensor:
        """Gives every rank of the group the values of all targets: [own targets, n] becomes [targets, n].

        Each rank then evaluates the same loss, and its gradient flows into that rank's own targets alone. The sum of
        the ranks' gradients is therefore the loss's gradient.
        """
        if self.group.size == 1:
            return values
        padded = pad(values, (0, 0, 0, max(self.targets.sizes) - len(values)))
        return _Gather.apply(padded, self.group).index_select(0, self.target_order)


def _allowed(pack: Pack, own_targets: Tensor, masks: Masks | None, device: torch.device) -> Allowed | None:
    """What grammars allow at a rank's targets. A sample is parsed as far as the last of those, if it has any."""
    assert masks is not None
    row_of = torch.full((len(pack.labels) + 1,), -1)  # the last is for tokens that are no target
    row_of[own_targets] = torch.arange(len(own_targets))
    found: dict[int, bytes] = {}
    distinct: dict[bytes, bytes] = {}  # so that equal masks take memory once
    for grammar, ids, targets in pack.constrained:
        rows = row_of[targets].tolist()
        end = max((place + 1 for place, row in enumerate(rows) if row >= 0), default=0)
        own = zip(rows[:end], masks(grammar, ids[:end]), strict=True)
        found |= {row: distinct.setdefault(mask, mask) for row, mask in own if row >= 0}
    return Allowed.of(found, len(own_targets), device)


class _Gather(torch.autograd.Function):
    """An all-gather whose backward pass keeps this rank's slice of the gradient, and sums nothing."""

    @staticmethod
    def forward(ctx: Any, mine: Tensor, group: RankGroup) -> Tensor:
        ctx.group = group
        joined, request = group.start_gather(mine)
        request.wait()
        return joined

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.chunk(ctx.group.size)[ctx.group.index], None
