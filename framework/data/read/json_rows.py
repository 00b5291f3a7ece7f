"""JSON and JSON Lines, a row at a time, parsed by `json` alone so that a row reads the same in either.

Arrow's reader pads objects with nulls, turns text into dates and refuses a column of mixed type. ijson refuses a whole
array for one NaN, raw tab, trailing comma or stray byte.
"""

import itertools
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO

from framework.data.read.raw_row import MAX_LINE, MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LARGE, BadRow, folded, parse_json
from framework.errors import UserError

Found = tuple[int, str | BadRow, int]  # line, text, size

# What editors leave around rows: byte-order marks of joined files, no-break spaces, an end-of-file character.
BLANKS = " \t\n\ufeff\xa0\x1a\x00"
_BETWEEN_ROWS = re.compile(f"[{BLANKS},]*")


def read_lines(text: IO[str], path: Path, ahead: str = "") -> Iterator[Found]:
    """The lines of a text that are not blank. `ahead` is its start, if that has already been read."""
    *whole, part = ahead.split("\n")
    for number in itertools.count(1):
        if number <= len(whole):
            line = whole[number - 1] + "\n"
        else:
            line, part = part + text.readline(MAX_ROW_CHARACTERS + 1), ""
        if not line:
            return
        if len(line) > MAX_ROW_CHARACTERS:
            yield number, BadRow(TOO_LARGE), len(line)
            length = len(line)
            while line and not line.endswith("\n"):
                length += len(line := text.readline(2**20))
                if length > MAX_LINE:
                    raise UserError(
                        f"{path}, line {number}: the line is longer than the limit of {MAX_LINE:,} characters, and "
                        "cannot be skipped; remove it"
                    )
        elif line.strip(BLANKS):
            yield number, line.lstrip("\ufeff"), len(line)


def read_json(text: IO[str], path: Path, columns: Collection[str]) -> Iterator[Found]:
    """The rows of a JSON file: as lines, as an array, as indented objects, or as the one list in an object."""
    ahead = text.read(2**16)
    opening = ahead.lstrip(BLANKS)
    if opening.startswith("[") or re.match(r"\{[^\n]*[{\[,]\s*\n\s+|\{\s*\n", opening):
        rows = _values(text, path, ahead, whole_arrays=_is_conversation(opening, columns))
    else:
        rows = (
            (number, line if isinstance(line, BadRow) else line.strip(BLANKS).removesuffix(","), size)
            for number, line, size in read_lines(text, path, ahead)
        )
    for first in rows:  # a file's only value may be a wrapper around its rows
        second = None if isinstance(first[1], BadRow) else next(rows, ())
        yield from _unwrapped(first, columns) if second == () else filter(None, (first, second))
        yield from rows


def _is_conversation(opening: str, columns: Collection[str]) -> bool:
    """Whether a file starts with an array of messages, which is one row, and not with an array of rows."""
    try:
        first = json.JSONDecoder(strict=False).raw_decode(opening[1:].lstrip(BLANKS))[0]
    except (ValueError, RecursionError):
        return False
    names = set(map(folded, first)) if opening.startswith("[") and isinstance(first, dict) else set()
    return bool(names & {"role", "from", "type"} and names & {"content", "value", "data"}) and names.isdisjoint(columns)


def _unwrapped(only: Found, columns: Collection[str]) -> Iterator[Found]:
    """The rows inside an object such as {"version": 1, "data": [...]}, or else the object itself."""
    try:
        value = parse_json(str(only[1]))
    except (ValueError, BadRow):
        value = None
    if isinstance(value, dict) and not any(folded(name) in columns for name in value):
        lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
        if len(lists) == 1 and any(folded(name) in columns for name in lists[0][0]):
            texts = (json.dumps(row, ensure_ascii=False) for row in lists[0])
            yield from ((only[0], text, len(text)) for text in texts)
            return
    yield only


def _values(text: IO[str], path: Path, window: str, whole_arrays: bool) -> Iterator[Found]:
    """Each top-level object or item of a top-level array, as `json` finds it in a window that moves along the text.

    With `whole_arrays`, a top-level array is itself a row. Past broken syntax there is no telling where the next row
    starts, so that is an error and not a bad row.
    """
    decode = json.JSONDecoder(strict=False).raw_decode
    end, line, in_array = 0, 1, False
    while True:
        start = _BETWEEN_ROWS.match(window, end).end()  # type: ignore[union-attr]
        line += window.count("\n", end, start)
        if not whole_arrays and window.startswith("]" if in_array else "[", start):
            end, in_array = start + 1, not in_array
            continue
        try:
            end = decode(window, start)[1]
        except json.JSONDecodeError as error:
            held = len(window) - start
            cut_short = error.msg.startswith("Unterminated") or error.pos > len(window) - 16
            if cut_short and held > MAX_ROW_CHARACTERS:
                cause = f"{TOO_LARGE}; save the rows as an array or as JSON Lines"
            elif cut_short and (more := text.read(max(2**16, held))):
                window, end = window[start:] + more, 0
                continue
            elif held:
                line += window.count("\n", start, error.pos)
                cause = f"this is not valid JSON ({error.msg.removesuffix(' at')})"
            elif in_array:
                cause = "the file ends before its closing ]; check that it is whole"
            else:
                return
            raise UserError(f"{path}, line {line}: {cause}") from None
        except (RecursionError, ValueError) as error:
            cause = TOO_DEEP if isinstance(error, RecursionError) else f"this is not valid JSON ({error})"
            raise UserError(f"{path}, line {line}: {cause}") from None
        yield line, BadRow(TOO_LARGE) if end - start > MAX_ROW_CHARACTERS else window[start:end], end - start
        line += window.count("\n", start, end)
