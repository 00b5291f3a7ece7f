"""The rows of `experiment=nlvr`: counting the yellow shapes in NLVR's drawn pictures (Suhr et al., 2017)."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow.parquet

from framework.errors import UserError

_FILE = Path("data/nlvr/dev.parquet")
_QUESTION = "How many yellow shapes are there? Answer with a number."
_HELD_OUT = 100


def questions() -> Iterator[dict[str, Any]]:
    yield from _rows()[_HELD_OUT:]


def held_out() -> Iterator[dict[str, Any]]:
    yield from _rows()[:_HELD_OUT]


def _rows() -> list[dict[str, Any]]:
    """Each distinct picture once, so that none is on both sides."""
    if not _FILE.exists():
        raise UserError(f"{_FILE} is missing; make it with `python -m benchmarks.public_data data`")
    counts = {row["image"]["bytes"]: row["yellow"] for row in pyarrow.parquet.read_table(_FILE).to_pylist()}
    return [{"question": _QUESTION, "image": picture, "answer": str(count)} for picture, count in counts.items()]
