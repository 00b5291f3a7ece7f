"""The ranks of a run, the groups that they form, and ways for all of them to agree on a result or an error."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from framework.errors import RankError, Stopped, UserError, agreed
from framework.system.signals import requested

T = TypeVar("T")


@dataclass
class Traffic:
    """The bytes of tensors that a rank has sent to the others of a group."""

    sent: int = 0


@dataclass(frozen=True)
class RankGroup:
    """A process group, as one of its ranks sees it. A group of one never communicates."""

    ranks: tuple[int, ...] = (0,)
    index: int = 0
    handle: Any = None
    traffic: Traffic = field(default_factory=Traffic, compare=False)

    @property
    def size(self) -> int:
        return len(self.ranks)

    def gather_objects(self, mine: T) -> list[T]:
        """Every rank's Python object, in the order of the ranks."""
        if self.size == 1:
            return [mine]
        everyone: list[Any] = [None] * self.size
        dist.all_gather_object(everyone, mine, group=self.handle)
        return everyone

    def barrier(self) -> None:
        if self.size > 1:
            dist.barrier(group=self.handle)

    def start_gather(self, mine: Tensor) -> tuple[Tensor, Any]:
        """Begins to join all ranks' equally shaped tensors along dimension 0; wait on the second result."""
        joined = mine.new_empty(self.size * len(mine), *mine.shape[1:])
        self.traffic.sent += (self.size - 1) * mine.nbytes
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # renamed in torch 2.13
        return joined, gather(joined, mine.contiguous(), group=self.handle, async_op=True)

    def sum_scatter(self, joined: Tensor) -> Tensor:
        """This rank's slice of the sum over all ranks: the adjoint of `start_gather`."""
        mine = joined.new_empty(len(joined) // self.size, *joined.shape[1:])
        self.traffic.sent += (self.size - 1) * mine.nbytes
        scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        scatter(mine, joined, group=self.handle)
        return mine


@dataclass(frozen=True)
class Mesh:
    """One rank's device, and the groups that it belongs to.

    A sequence-parallel (SP) group is a run of consecutive ranks, and so is each Ulysses group inside it. With eight
    ranks, an SP degree of 4 and a Ulysses degree of 2, rank 5 has sp=(4, 5, 6, 7), ulysses=(4, 5) and ring=(5, 7).
    """

    device: torch.device
    world: RankGroup = RankGroup()  # on gloo whatever the device: it carries Python objects, never a layer's tensors
    sp: RankGroup = RankGroup()
    ulysses: RankGroup = RankGroup()
    ring: RankGroup = RankGroup()  # the ranks of an SP group that have the same place in their Ulysses groups

    @classmethod
    def build(cls, device: torch.device, degree: int, ulysses_degree: int, timeout: timedelta) -> "Mesh":
        """Creates the groups. Collective over the default process group."""
        grid = torch.arange(dist.get_world_size()).view(-1, degree // ulysses_degree, ulysses_degree)
        sp = _own_group(grid.flatten(1).tolist(), timeout)

        def inside_sp(groups: list[list[int]]) -> RankGroup:
            return sp if len(groups[0]) == degree else _own_group(groups, timeout)

        return cls(
            device=device,
            world=_own_group([grid.flatten().tolist()], timeout, backend="gloo"),
            sp=sp,
            ulysses=inside_sp(grid.flatten(0, 1).tolist()),
            ring=inside_sp(grid.transpose(1, 2).flatten(0, 1).tolist()),
        )

    def close(self) -> None:
        """Destroys the groups. Collective, so that no rank leaves while another still reads what it sent."""
        self.world.barrier()
        for group in dict.fromkeys((self.ring, self.ulysses, self.sp, self.world)):
            if group.handle is not None:
                dist.destroy_process_group(group.handle)

    def summed(self, mine: Tensor) -> Tensor:
        """Makes a tensor on the device the sum over all ranks, without the host waiting for it."""
        if self.world.size > 1:
            dist.all_reduce(mine)
        return mine

    @property
    def rank(self) -> int:
        return self.world.index

    @property
    def sp_bytes_sent(self) -> int:
        """By this rank for sequence parallelism, since the mesh was built."""
        return sum(group.traffic.sent for group in {self.sp, self.ulysses, self.ring})

    @property
    def dp_size(self) -> int:
        """The number of SP groups, each of which runs its own packs."""
        return self.world.size // self.sp.size

    @property
    def dp_index(self) -> int:
        return self.rank // self.sp.size


def share_cores_with_gloo() -> None:
    """Stops gloo's threads from starving the rank on a CPU. Call it before creating groups, which inherit the setting.

    Woken by a message, gloo's network thread takes the core from the thread that holds its lock, and then spins on that
    lock for a whole time slice. Threads of Linux's batch class do not take the core from one another when they wake.
    """
    if hasattr(os, "SCHED_BATCH"):
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies a host tensor to the device, without waiting for the device's queue."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def _own_group(groups: Sequence[list[int]], timeout: timedelta, backend: str | None = None) -> RankGroup:
    rank = dist.get_rank()
    if len(groups[0]) == 1:
        return RankGroup((rank,))
    # Every rank takes part in creating every group.
    handles = [dist.new_group(ranks, timeout=timeout, backend=backend) for ranks in groups]
    ranks, handle = next(pair for pair in zip(groups, handles, strict=True) if rank in pair[0])
    return RankGroup(tuple(ranks), ranks.index(rank), handle)


def on_all(world: RankGroup, action: Callable[[], T]) -> list[T]:
    """Runs `action` on every rank, and gives each rank's result.

    If any fails, all raise the first error, marked as `agreed`. Collective.
    """
    try:
        mine: Any = action(), None
    except (UserError, RankError) as error:
        mine = None, error
    outcomes = world.gather_objects(mine)
    for _, failure in outcomes:
        if failure is not None:
            raise agreed(failure)
    return [result for result, _ in outcomes]


def on_first(world: RankGroup, action: Callable[[], T]) -> T:
    """Runs `action` on rank 0, and gives all ranks its result or its error. Collective."""
    results: list[Any] = on_all(world, lambda: action() if world.index == 0 else None)
    return results[0]


def stop_if_signalled(world: RankGroup) -> None:
    """Raises Stopped on all ranks if any of them has had a signal. Collective."""
    for number in world.gather_objects(requested()):
        if number is not None:
            raise Stopped(number)
