"""The reader of CSV and TSV. Every cell stays text."""

import csv
import itertools
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any

from framework.data.read.raw_row import MAX_ROW_CHARACTERS, TOO_LARGE, BadRow, folded, text_cells
from framework.errors import UserError

_HEADER_WITHIN = 30  # lines
# Past these, not even the end of a row is looked for.
_MAX_ROW_LINES = 2**22
_MAX_ROW_TEXT = 4 * MAX_ROW_CHARACTERS


def read_table(
    text: IO[str], path: Path, delimiter: str, columns: Collection[str], remarks: list[str]
) -> Iterator[tuple[int, Any, int]]:
    """The rows of a table: each one's first line number, its cells by name, and its size."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = _lines(text, path)
    head = list(itertools.islice(lines, _HEADER_WITHIN))
    if not any(line.strip() for line in head):
        return
    above, delimiter, header = _header(head, delimiter, columns)
    if any(line.strip() for line in head[:above]):
        remarks.append(f"{path}: line {above + 1} was taken as the header, and what is above it left out")
    spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:] if name)
    names = [name.strip().strip('"') for name in header]
    for name in names:
        if folded(name) in columns and names.count(name) > 1:
            raise UserError(f"{path}, line {above + 1}: two columns are called {name!r}; rename one")

    taken: list[str] = []  # the lines of the row in hand
    body = _copied(enumerate(itertools.chain(head[above + 1 :], lines), above + 2), taken, path)
    reader = csv.reader(body, delimiter=delimiter, strict=True, skipinitialspace=spaced)
    while True:
        number = above + 2 + reader.line_num
        taken.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if delimiter == "\t" and len(taken) == 1 and taken[0].count("\t") == len(names) - 1:
                cells = taken[0].rstrip("\n").split("\t")  # TSV is often written with no quoting at all
            else:
                cause = f'the quotes do not pair up ({error}); inside a quoted cell, write " as ""'
                yield number, BadRow(TOO_LARGE if "field limit" in str(error) else cause), 0
                continue
        if any(cell.strip() for cell in cells) and cells != header:
            yield number, _named(cells, names, delimiter), sum(map(len, cells))


def _lines(text: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise UserError(f"{path}, line {number}: {TOO_LARGE}")
        yield line.lstrip("\ufeff").removesuffix("\x1a")


def _copied(lines: Iterator[tuple[int, str]], copy: list[str], path: Path) -> Iterator[str]:
    """The lines, each added to `copy`, which the caller empties for each row. `csv` bounds a cell, but not a row."""
    for number, line in lines:
        if not copy:
            first, size = number, 0
        size += len(line)
        if size > _MAX_ROW_TEXT or len(copy) >= _MAX_ROW_LINES:
            raise UserError(
                f"{path}, line {first}: the row has not ended within the limit of {_MAX_ROW_LINES:,} lines or "
                f"{_MAX_ROW_TEXT:,} characters; check its quotes, or remove it"
            )
        copy.append(line)
        yield line


def _header(head: list[str], usual: str, columns: Collection[str]) -> tuple[int, str, list[str]]:
    """A table's header: the number of lines above it, the delimiter, and its cells.

    Every line of `head` is split at every delimiter. The split with the most names from `columns` wins; ties go to
    several cells over one, then to the earlier line. With no known name, that leaves the first line with any text.

        line                  split at ","    split at ";"
        Prompt                1 of 1 known    1 of 1
        Exported 5 May, Ann   0 of 2          0 of 1
        id;prompt;completion  0 of 1          2 of 3      <- the header, under 2 lines
        1;Say a word;text     0 of 1          1 of 3      a value: the line above is as wide
    """
    candidates = []
    for delimiter in dict.fromkeys((usual, ",", ";", "\t", "|")):
        widest = 0
        for above, line in enumerate(head):
            cells = next(csv.reader([line[: 2**16]], delimiter=delimiter), [])
            filled = [folded(cell.strip().strip('"')) for cell in cells if cell.strip()]
            known = len(set(filled).intersection(columns))
            # Under a line that is as wide, one known name is a value that happens to be such a word.
            if filled and not (known == 1 and widest >= len(filled) > 1):
                candidates.append(((known, known and len(filled) > 1, -above, len(filled)), above, delimiter, cells))
            widest = max(widest, len(filled))
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def _named(cells: list[str], names: list[str], delimiter: str) -> dict[str, str] | BadRow:
    """A row's cells by column name, or why they do not fit the header."""
    # Some programs leave out a row's last empty cells. A lone cell is more likely a footer or a broken line.
    if any(cell.strip() for cell in cells[len(names) :]) or len(cells) == 1 < sum(map(bool, names)):
        return BadRow(
            f"the row has {len(cells)} of the header's {len(names)} cells; "
            f"a cell that holds {delimiter!r} or a line break must be in double quotes"
            if len(cells) < len(names)
            else f"the row has {len(cells)} cells and the header {len(names)}; "
            f"a cell that holds {delimiter!r} must be in double quotes"
        )
    if sum(map(len, cells)) > MAX_ROW_CHARACTERS:
        return BadRow(TOO_LARGE)
    return text_cells({name: cell for name, cell in zip(names, cells, strict=False) if name})
