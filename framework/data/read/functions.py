"""Rows that a Python function makes: `data.path=file.py:name` or `package.module:name`."""

import hashlib
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from framework import registry
from framework.config.data import SourceConfig
from framework.data.read.raw_row import RawRow
from framework.errors import UserError, first_line


def names_function(path: str) -> bool:
    """Whether `path` is spelt like a function's name."""
    return bool(re.fullmatch(r"(.+\.py|\w+(\.\w+)*):[^\W\d]\w*", path))


@dataclass(frozen=True)
class FunctionSource:
    """A `DataSource` for the rows that a function returns or yields. It must give the same rows at every call."""

    name: str
    rows: tuple[str, ...]  # as JSON

    @classmethod
    def of(cls, given: SourceConfig, key: str) -> "FunctionSource":
        """Calls the function that `given` names. `key` is the setting to name in errors."""
        setting = f"{key}={given.path}"
        if given.subset or given.split not in (None, "train"):
            raise UserError(f"{setting} is a function, which has no subsets or splits; remove those")
        function = registry.load("data", given.path, key)
        try:
            rows, again = (tuple(map(json.dumps, function())) for _ in range(2))
        except Exception as error:  # the user's code
            raise UserError(
                f"{setting} failed ({first_line(error)}); it should take no arguments, and give rows of plain values"
            ) from error
        # Each rank calls it, and so does a resumed run.
        if rows != again:
            raise UserError(f"{setting} gave different rows when it was called twice; give its randomness a fixed seed")
        return cls(given.path, rows)

    def identity(self) -> str:
        return hashlib.sha256("\n".join(self.rows).encode()).hexdigest()

    def raw_rows(self, columns: Collection[str], remarks: list[str]) -> Iterator[RawRow]:
        for index, row in enumerate(self.rows):
            yield RawRow(f"{self.name}, row {index}", "json", row, len(row), (index + 1) / len(self.rows))
