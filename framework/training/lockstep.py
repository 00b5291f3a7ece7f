"""Checks that all ranks have done the same things in the same order, wherever ZeRO relies on that.

ZeRO sends weights and gradients without their names. From stage 2 on, a gradient joins a bucket when its hook runs,
and at stage 3 a module's weights are gathered when it is entered. If one rank's hooks run in another order, one
parameter's gradient is added to another's, and nothing fails. So every rank lists its hooks, and the lists are compared
before each update. Collectives can be listed too, which `task=verify` and the tests do.
"""

import hashlib
import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from framework.errors import RankError
from framework.parallel.mesh import RankGroup

# The operators of torch.distributed that all ranks of a group call together. Messages between two are matched by tag.
_COLLECTIVES = (
    "_allgather_base_",
    "_reduce_scatter_base_",
    "allgather_",
    "allgather_into_tensor_coalesced_",
    "allreduce_",
    "allreduce_coalesced_",
    "alltoall_base_",
    "barrier",
    "broadcast_",
    "reduce_",
    "reduce_scatter_",
    "reduce_scatter_tensor_coalesced_",
)


class Event(NamedTuple):
    """Something that a rank has done, and the ranks that must do it too."""

    ranks: range
    what: str


class Lockstep:
    """One rank's list of events since the last comparison."""

    def __init__(self, model: nn.Module, stage: int, world: RankGroup) -> None:
        """Call it before DeepSpeed adds its own hooks. Stage 0 sends every gradient, and so relies on nothing."""
        self._world, self._all, self._events = world, range(world.size), list[Event]()
        self._unordered: set[str] = set()
        if world.size == 1 or stage == 0:
            return
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                # Stage 1 sends, in a fixed order, those gradients that exist.
                note = self._note if stage >= 2 else self._note_unordered
                parameter.register_post_accumulate_grad_hook(partial(note, f"has the gradient of {name}"))
        for name, module in _fetching(model, "") if stage == 3 else ():
            module.register_forward_pre_hook(partial(self._note_entry, f"enters {name}"))

    @contextmanager
    def with_collectives(self) -> Iterator[None]:
        """Inside, collectives are listed too, whoever calls them and on whichever thread but a generator's."""
        with torch.library._scoped_library("c10d", "IMPL") as library:
            for name in _COLLECTIVES:
                library.impl(name, partial(self._collective, name), "BackendSelect", with_keyset=True)
            yield

    def compare(self) -> None:
        """Raises RankError on all ranks if two differ in what they had to do together. Collective, on the host."""
        events = [*self._events, *(Event(self._all, what) for what in sorted(self._unordered))]
        groups, mine = {event.ranks for event in events} | {self._all}, {}
        for ranks in groups:  # whose members also share each larger group, and must interleave its events alike
            shared = {other for other in groups if all(rank in other for rank in ranks)}
            mine[ranks] = [event.what for event in events if event.ranks in shared]
        digests = {ranks: hashlib.blake2b("\n".join(own).encode()).digest() for ranks, own in mine.items()}
        everyone = self._world.gather_objects(digests)
        try:
            for ranks in dict.fromkeys(ranks for theirs in everyone for ranks in theirs):
                if odd := [rank for rank in ranks if everyone[rank].get(ranks) != everyone[ranks[0]].get(ranks)]:
                    raise _out_of_step(self._world.gather_objects(mine.get(ranks, [])), ranks[0], odd[0])
        finally:
            self._events, self._unordered = [], set()

    def _note(self, what: str, *_: Any) -> None:
        self._events.append(Event(self._all, what))

    def _note_entry(self, what: str, *_: Any) -> None:
        if torch.is_grad_enabled():  # generation enters the same modules, and does so for every token
            self._note(what)

    def _note_unordered(self, what: str, *_: Any) -> None:
        self._unordered.add(what)

    def _collective(self, name: str, keys: torch.DispatchKeySet, *arguments: Any) -> Any:
        handle = next(argument for argument in arguments if isinstance(argument, torch.ScriptObject))
        tensors = [leaf for leaf in torch.utils._pytree.tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
        # The ranks of an all-to-all may have different numbers of rows.
        shapes = [(tensor.dtype, list(tensor.shape[name == "alltoall_base_" :])) for tensor in tensors]
        ranks = dist.get_process_group_ranks(dist.ProcessGroup.unbox(handle))
        evenly_spaced = range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0] if len(ranks) > 1 else 1)
        if threading.current_thread().name != "generator":  # an engine's, which has process groups of its own
            self._events.append(Event(evenly_spaced, f"calls {name.strip('_')} on {shapes}"))
        return getattr(torch.ops.c10d, name).default.redispatch(
            keys.remove(torch.DispatchKey.BackendSelect), *arguments
        )


def _fetching(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    """The modules at whose entry ZeRO-3 gathers weights. For a leaf, those are all of its descendants'."""
    leaf = getattr(module, "_z3_leaf", False)
    if next(module.parameters(recurse=leaf), None) is not None:
        yield name, module
    for own, child in () if leaf else module.named_children():
        yield from _fetching(child, f"{name}.{own}".lstrip("."))


def _out_of_step(lists: list[list[str]], first: int, second: int) -> RankError:
    pairs = itertools.zip_longest(lists[first], lists[second], fillvalue="has finished")
    one, other = next(((one, other) for one, other in pairs if one != other), ("has finished",) * 2)
    return RankError(
        f"the ranks are out of step, so the update would be wrong and was not made: where rank {first} {one}, rank "
        f"{second} {other}. If the model's layers choose their path by the tokens that they get, use zero=stage0"
    )
