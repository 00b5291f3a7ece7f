"""Agents that play published environments, and supply their rows. A row decides its problem, so a group shares it.

- `reasoning_gym`: generated questions, with their scorers.
- `textarena`: games for one player or, in self-play, for several.
- `openenv`: an environment behind an OpenEnv server.
- `verifiers`: a taskset, in verifiers' own rollout loop.

The first problems of each are held out, and the others are trained on.
"""

from collections.abc import Mapping
from typing import Any

from framework.errors import UserError


def numbers(split: str, held_out: int, size: int) -> range:
    """The numbers of a split's problems."""
    if split not in ("train", "test"):
        raise UserError(f"the environment has no split {split!r}; use train or test")
    return range(held_out) if split == "test" else range(held_out, held_out + size)


def problem(row: Mapping[str, Any], column: str) -> Any:
    """The column that tells an environment which problem a row is."""
    if row.get(column) is None:
        raise UserError(f"a row has no `{column}`, which its environment needs; add it, or set data.path=env")
    return row[column]
