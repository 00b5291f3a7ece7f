"""Lets all ranks fail together, so that none waits in a collective for one that has left."""

from collections.abc import Callable
from typing import Any, TypeVar

from framework.errors import UserError
from framework.parallel.mesh import Group

T = TypeVar("T")


def gather_or_raise(group: Group, action: Callable[[], T]) -> list[T]:
    """Collective. Each rank's result; or, raised on every rank, the error of the lowest rank that had one."""
    mine: tuple[Any, UserError | None]
    try:
        mine = action(), None
    except UserError as error:
        mine = None, error
    outcomes: list[tuple[Any, UserError | None]] = group.gather_objects(mine)
    for _, failure in outcomes:
        if failure is not None:
            raise failure
    return [result for result, _ in outcomes]
