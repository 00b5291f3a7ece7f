"""Patterns that choose parameters by name, for `model.freeze` and `optim.groups`."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from framework.errors import UserError

T = TypeVar("T")


def matching(named: Iterable[tuple[str, T]], pattern: str, key: str) -> list[T]:
    """Those in whose names the glob matches some whole dotted parts: `layers.1` finds `model.layers.1.mlp.weight`.

    Raises UserError if there are none.
    """
    named = list(named)
    if found := [value for name, value in named if fnmatchcase(f".{name}.", f"*.{pattern}.*")]:
        return found
    raise UserError(
        f"{key} has the pattern {pattern!r}, which matches no parameter that would be trained; give a glob for whole "
        f"parts of a name such as {named[len(named) // 2][0]}"
    )


def trained_names(model: Any) -> list[tuple[str, Any]]:
    """The parameters that have a gradient. A tied one comes under each of its names."""
    return [(name, value) for name, value in model.named_parameters(remove_duplicate=False) if value.requires_grad]
