"""The state of a sampler or a callback, which a checkpoint must give back just as it was."""

import copy
from typing import Any

import numpy as np

from framework.errors import UserError


def plugin_state(plugin: Any, who: str) -> dict[str, Any]:
    """A copy of the plugin's `state_dict()`, or else an empty one. Raises UserError if it cannot be stored."""
    if hasattr(plugin, "state_dict") != hasattr(plugin, "load_state_dict"):
        raise UserError(f"{who} has only one of state_dict and load_state_dict; give it both")
    state: dict[str, Any] = plugin.state_dict() if hasattr(plugin, "state_dict") else {}
    if (found := _unstorable(state) if isinstance(state, dict) else f"a {type(state).__name__}") is not None:
        raise UserError(
            f"the state_dict of {who} has {found}, which a checkpoint would not give back; use a dict of numbers, "
            "text, lists, tuples, NumPy arrays of numbers, and dicts with text as keys"
        )
    return copy.deepcopy(state)


def _unstorable(value: Any) -> str | None:
    if isinstance(value, dict):
        keys = (f"the key {key!r}" for key in value if not isinstance(key, str))
        return next(keys, None) or _unstorable(list(value.values()))
    if isinstance(value, list | tuple):
        return next(filter(None, map(_unstorable, value)), None)
    numbers = isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.itemsize <= 8
    return None if numbers or isinstance(value, str | int | float | None) else f"a {type(value).__name__}"
