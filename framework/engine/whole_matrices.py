"""Finishes the step of an optimizer that needs whole matrices, such as Muon, under any ZeRO stage.

The optimizer's `step` works on flat shards, and leaves a direction for each in `directions`. Here each matrix's
direction is put together on one rank, in turn, so the ranks share the work. That rank calls `whole_update`, and every
rank then takes its own elements of the result from the master weights.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from framework.engine.partition import Fragment, Partition
from framework.model.zero3 import full_shape


@torch.no_grad()
def apply_whole_updates(
    partition: Partition, groups: Mapping[str, Mapping[str, Any]], device: torch.device, dtype: torch.dtype
) -> None:
    """Updates these matrices, each by its group's learning rate. `dtype` is the one to compute in. Collective."""
    optimizer, world, names = partition.optimizer, partition.world, list(groups)
    given, held = ({part.name: part for part in parts} for parts in (partition.to_write(), partition.held()))
    for first in range(0, len(names), world.size):
        shapes = {name: full_shape(partition.parameters[name]) for name in names[first : first + world.size]}
        mine = None
        for owner, (name, shape) in enumerate(shapes.items()):
            direction = _own_part(given.get(name), optimizer.directions, torch.zeros(shape, device=device))
            if world.size > 1:
                dist.reduce(direction, owner)
            mine = direction if owner == world.index else mine
        if mine is not None:
            mine = optimizer.whole_update(mine.to(dtype)).float().contiguous()
        for owner, (name, shape) in enumerate(shapes.items()):
            update = mine if mine is not None and owner == world.index else torch.empty(shape, device=device)
            if world.size > 1:
                dist.broadcast(update, owner)
            if (part := held.get(name)) is not None:
                own = update.view(-1)[part.start : part.stop].to(part.master.device)
                part.of(part.master).sub_(own, alpha=groups[name]["lr"])
    optimizer.directions.clear()
    partition.publish()


def _own_part(part: Fragment | None, directions: Mapping[Tensor, Tensor], zeros: Tensor) -> Tensor:
    if part is not None and part.master in directions:
        zeros.view(-1)[part.start : part.stop] = part.of(directions[part.master])
    return zeros
