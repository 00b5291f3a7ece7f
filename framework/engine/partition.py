"""Where a rank's share of each trained parameter lies in DeepSpeed's flat buffers.

This is the one place that reads the private layout of its optimizers.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from framework.distributed.mesh import RankGroup
from framework.model.zero3 import full_shape


@dataclass(frozen=True)
class Fragment:
    """The elements from `start` to `stop` of a flattened parameter, which lie at `offset` in `master`."""

    name: str
    start: int
    stop: int
    master: Tensor  # float32; it is what the optimizer updates, and what its state is keyed on
    offset: int

    def of(self, tensor: Tensor) -> Tensor:
        """This fragment's view of `master`, or of optimizer state that has its shape."""
        return tensor.detach().view(-1)[self.offset : self.offset + self.stop - self.start]


@dataclass(frozen=True)
class Partition:
    """One rank's share of the master weights and optimizer state, in the same terms under every ZeRO stage."""

    parameters: Mapping[str, nn.Parameter]  # the trained ones
    optimizer: Any  # torch's
    zero: Any  # DeepSpeed's wrapper of it
    stage: int
    world: RankGroup

    def masters(self) -> list[Tensor]:
        """The float32 tensors that the optimizer updates."""
        if self.stage == 3:
            return list(self.zero.fp32_partitioned_groups_flat)
        return [master for group in self.optimizer.param_groups for master in group["params"]]

    def groups(self) -> list[dict[str, Any]]:
        """The optimizer's group of each of `masters`."""
        groups = self.optimizer.param_groups
        if self.stage == 3:
            return [groups[self.zero.sub_group_to_group_id[index]] for index in range(len(self.masters()))]
        return [group for group in groups for _ in group["params"]]

    def held(self) -> list[Fragment]:
        """The fragments that this rank holds, and so must load."""
        return [fragment for fragment in self._fragments(shared_out=False) if fragment.start < fragment.stop]

    def to_write(self) -> list[Fragment]:
        """The fragments that this rank saves. Over all ranks they cover each element once."""
        return [fragment for fragment in self._fragments(shared_out=True) if fragment.start < fragment.stop]

    def publish(self) -> None:
        """Copies the master weights into the model, as the end of an optimizer step does. Collective."""
        if self.stage == 3:
            self.zero._partition_all_parameters()
            for index in range(len(self.masters())):
                self.zero._reassign_or_swap_out_partitioned_parameters(index)
            if persistent := self.zero.persistent_parameters:
                persistent[0].all_gather(persistent)
        elif self.stage:
            self.zero.update_lp_params()

    def _fragments(self, shared_out: bool) -> Iterator[Fragment]:
        masters, rank, ranks = self.masters(), self.world.index, self.world.size
        for name, parameter in self.parameters.items():
            size = full_shape(parameter).numel()
            if self.stage == 0:
                start, stop = (rank * size // ranks, (rank + 1) * size // ranks) if shared_out else (0, size)
                yield Fragment(name, start, stop, parameter, start)
            elif self.stage == 3:
                index, offset, length = self.zero.grad_position[self.zero.get_param_id(parameter)]
                yield Fragment(name, rank * length, min((rank + 1) * length, size), masters[index], offset)
            elif (mapping := parameter._hp_mapping) is not None:  # type: ignore[attr-defined]
                part, master = mapping.lp_fragment_address, masters[mapping.param_group_index]
                yield Fragment(name, part.start, part.start + part.numel, master, mapping.hp_fragment_address.start)
