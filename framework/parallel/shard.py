"""One rank's share of a pack, and the way back from its targets to whole sequences."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from framework.distributed.mesh import Mesh, RankGroup, to_device
from framework.parallel.forest import Forest
from framework.parallel.layout import TokenLayout
from framework.parallel.mixer import Mixer, PackMixer
from framework.parallel.variant import Variant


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


@dataclass(frozen=True)
class Shard:
    """One rank's tokens and targets of a pack, on its device."""

    ids: Tensor  # [rows, length]
    positions: Tensor  # [rows, length]
    mixer: Mixer
    predictors: Tensor  # [own targets], into the flattened ids
    labels: Tensor  # [own targets]
    group: RankGroup
    most_targets: int  # on one rank of the group
    target_order: Tensor  # [targets]: where each is among all ranks' values, padded to `most_targets` and joined
    tokens: Tensor  # its own, as indices into the pack and on the host; a rank that holds only a dummy has none

    @classmethod
    def of(cls, pack: Pack, variant: Variant, mesh: Mesh) -> "Shard":
        """This rank's share of a pack.

        Every rank of the group works it out from the same pack, without communicating.
        """
        layout = variant.layout(pack.forest, mesh, pack.predictors, pack.rows)
        targets = TokenLayout(layout.owner[pack.predictors], layout.degree)
        own_tokens, own_targets = layout.tokens[mesh.sp.index], targets.tokens[mesh.sp.index]
        if not len(own_tokens):
            own_tokens = torch.zeros(1, dtype=torch.long)  # the dummy: any valid token will do
        return cls(
            ids=to_device(pack.ids[own_tokens].view(pack.rows, -1), mesh.device),
            positions=to_device(pack.positions[own_tokens].view(pack.rows, -1), mesh.device),
            mixer=PackMixer(pack.forest, layout, variant.exchange(pack.forest, layout, mesh), mesh),
            predictors=to_device(layout.local_index[pack.predictors[own_targets]], mesh.device),
            labels=to_device(pack.labels[own_targets], mesh.device),
            group=mesh.sp,
            most_targets=max(targets.sizes),
            target_order=to_device(targets.padded_index(), mesh.device),
            tokens=layout.tokens[mesh.sp.index],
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
        padded = pad(values, (0, 0, 0, self.most_targets - len(values)))
        return _Gather.apply(padded, self.group).index_select(0, self.target_order)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mine: Tensor, group: RankGroup) -> Tensor:
        ctx.group = group
        joined, request = group.start_gather(mine)
        request.wait()
        return joined

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.chunk(ctx.group.size)[ctx.group.index], None
