"""Which rank of an SP group encodes each picture of a pack, and how its features reach their placeholders."""

import heapq
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from framework.data.picture import Picture
from framework.parallel.exchanges import trade
from framework.parallel.layout import TokenLayout
from framework.parallel.mesh import Mesh, RankGroup, to_device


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
