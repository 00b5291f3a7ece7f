"""The rows of `experiment=nlvr`: whether one of NLVR's drawn pictures (Suhr et al., 2017) has a triangle."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow.parquet

from framework.errors import UserError

_FILE = Path("data/nlvr/dev.parquet")
_QUESTION = "Is there a triangle? Answer yes or no."
_HELD_OUT = 40


def questions() -> Iterator[dict[str, Any]]:
    yield from _rows()[_HELD_OUT:]


def held_out() -> Iterator[dict[str, Any]]:
    yield from _rows()[:_HELD_OUT]


def _rows() -> list[dict[str, Any]]:
    """Each picture once, so that none is on both sides; and each answer in turn, so that guessing scores a half."""
    if not _FILE.exists():
        raise UserError(f"{_FILE} is missing; make it with `python -m benchmarks.public_data data`")
    answers = {
        row["image"]["bytes"]: "yes" if row["triangles"] else "no"
        for row in pyarrow.parquet.read_table(_FILE).to_pylist()
    }
    rows = [{"question": _QUESTION, "image": picture, "answer": answer} for picture, answer in answers.items()]
    yes, no = ([row for row in rows if row["answer"] == answer] for answer in ("yes", "no"))
    return list(chain(*zip(yes, no, strict=False)))
