"""What a trainer is asked to do, and what is measured of it."""

import multiprocessing
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
Row = dict[str, Any]  # tokenized: `prompt_ids`, and the ids of each side

LR = 1e-6
SAMPLES = 8  # of each prompt, online


@dataclass(frozen=True)
class Setup:
    model: str
    device: str
    dtype: str
    steps: int
    data: Path | None
    baseline: str | None = None  # an interpreter that has an earlier release installed
    checkpointing: Sequence[bool] = (True, False)
    micro_batch: int | None = None  # TRL's, where it is known which is fastest


@dataclass(frozen=True)
class Work:
    algo: str
    batches: Sequence[Sequence[Row]]  # the first is the warm-up
    new_tokens: int = 0  # at most, in a sample

    @property
    def has_pictures(self) -> bool:
        """Then its rows are messages, and each trainer runs the processor itself."""
        return "images" in self.batches[0][0]


@dataclass(frozen=True)
class Trial:
    """The steps after the warm-up."""

    seconds: list[float]
    tokens: list[int]  # of whole sequences, so a prompt counts once for each continuation, whoever shares it
    peak_memory: int

    @property
    def rates(self) -> list[float]:
        return [tokens / seconds for tokens, seconds in zip(self.tokens, self.seconds, strict=True)]

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)


def sides(row: Row) -> list[list[int]]:
    return [ids for name, ids in row.items() if name != "prompt_ids"]


def sequence_tokens(rows: Sequence[Row]) -> int:
    return sum(len(row["prompt_ids"]) + len(side) for row in rows for side in sides(row))


def shared_tokens(rows: Sequence[Row]) -> int:
    return sum(len(ids) for row in rows for ids in row.values())


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """It costs nothing, and leaves no group tied: Longrein would skip that group's backward pass."""
    return [(sum(ids) + place) % 101 / 100 for place, ids in enumerate(completion_ids)]


def spread(values: Sequence[float], digits: int = 0) -> str:
    return f"{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    return "\n".join("| " + " | ".join(map(str, cells)) + " |" for cells in (header, ["---"] * len(header), *rows))


def in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    """So that no trial inherits another's memory, or its peak."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()
