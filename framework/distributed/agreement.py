"""Lets all ranks fail together, so that none waits in a collective for one that has left."""

from collections.abc import Callable
from typing import Any, TypeVar

from framework.distributed.mesh import RankGroup
from framework.errors import RankError, Stopped, UserError, agreed
from framework.system.signals import requested

T = TypeVar("T")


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
