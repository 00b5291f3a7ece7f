"""An example: one row, tokenized."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

__all__ = ["Continuation", "Example"]

Ids = NDArray[np.int32]
Logps = NDArray[np.float32]

# What an objective trains on: completions (SFT), pairs (DPO), labelled completions (KTO) or prompts alone (GRPO).
RowKind = Literal["completions", "pairs", "labelled", "prompts"]


@dataclass(frozen=True, eq=False)
class Continuation:
    """What follows a prompt. It may hold several turns, of which only some tokens are trained."""

    ids: Ids  # [tokens]
    trained: NDArray[np.bool_]  # [tokens]
    label: bool | None = None  # desirable or not, in labelled rows

    # The loop fills in those that the objective needs.
    advantage: float | None = None
    ref_logp: Logps | None = None  # [trained tokens]
    old_logp: Logps | None = None  # [trained tokens]
    sampler_logp: Logps | None = None  # [trained tokens]


@dataclass(frozen=True, eq=False)
class Example:
    """A prompt of one token or more, and its continuations. A pair's are (chosen, rejected)."""

    row: int  # zero-based index in its source, before any rows were dropped
    prompt: Ids  # [tokens]
    continuations: tuple[Continuation, ...] = ()
    # The row's other columns. A row of kind "prompts" also keeps `prompt`, as text or messages, for rewards.
    columns: Mapping[str, Any] = field(default_factory=dict)
