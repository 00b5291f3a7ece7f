"""The raw rows of one file, read lazily: `read_file`, and then its readers of JSON, of tables and of Arrow.

JSON is parsed by `json` alone, so that a row reads the same in an array as on a line. Arrow's reader would pad objects
with nulls, turn text into dates and refuse a column of mixed type, and ijson refuses a whole array for one NaN.
"""

import csv
import io
import itertools
import json
import math
import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import chardet
from xopen import xopen

from framework.data.read.raw_row import (
    FORMATS,
    MAX_ROW_CHARACTERS,
    TOO_DEEP,
    TOO_LARGE,
    UNDECODABLE,
    BadRow,
    Origin,
    RawRow,
    folded,
    format_of,
    parse_json,
)
from framework.errors import UserError, first_line
from framework.system.disk import cache_root

BATCH_ROWS = 256  # of Arrow's, which become Python objects together
_SAMPLE_BYTES = 2**20  # from which chardet names the encoding
_HEADER_WITHIN = 30  # lines
# What editors leave around rows: byte-order marks of joined files, no-break spaces, an end-of-file character.
_BLANKS = " \t\n\ufeff\xa0\x1a\x00"
_BETWEEN_ROWS = re.compile(f"[{_BLANKS},]*")
_EVENT_KEYS = ("type", "uuid", "parentUuid", "sessionId", "isApiErrorMessage", "message")

Found = tuple[int, Any, int]  # a row's line, its value as a `RawRow` has it, and its size


def read_file(
    path: Path, encoding: str | None, columns: Collection[str], remarks: list[str], document: bool = False
) -> Iterator[RawRow]:
    """The rows of a file in any format. With `document`, a .txt file is one row.

    `columns` are the names by which a table's header is known. Whatever was guessed is added to `remarks`.
    """
    # The rows that `framework.run` was given lie in the cache, but their paths are those of the script.
    folder = Path() if path.is_relative_to(cache_root().absolute() / "objects") else path.parent
    try:
        # Opened without its name, since xopen would trust a wrong suffix over the content.
        with os.fdopen(os.open(path, os.O_RDONLY), "rb") as file:
            start = file.peek(4)
            if start.startswith(b"PAR1") or format_of(path) in (".parquet", ".arrow"):
                yield from (RawRow(*raw[:5], folder) for raw in _read_arrow(path))
            elif start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
                raise UserError(f"{path} is a spreadsheet or a zip archive; save it as CSV, or unpack it")
            else:
                total = max(path.stat().st_size, 1)
                with _as_text(file, path, encoding, remarks) as text:
                    origin, rows = _read_text(text, path, columns, remarks, document)
                    for line, value, size in rows:
                        where = f"{path}, line {line}" if line else str(path)
                        yield RawRow(where, origin, _checked(value, size), size, file.tell() / total, folder)
    except UserError:
        raise
    except Exception as error:  # each decompressor has an error of its own, as has Arrow
        raise UserError(f"{path} cannot be read ({first_line(error)}); check that it is whole") from error


def _as_text(file: IO[bytes], path: Path, encoding: str | None, remarks: list[str]) -> IO[str]:
    """A file's text, unpacked, with any line ending as \\n. Undecodable bytes become surrogates, and spoil one row."""
    # With no thread of xopen's, since the tokenizer's workers fork.
    unpacked = io.BufferedReader(xopen(file, "rb", threads=0), _SAMPLE_BYTES + 1)  # type: ignore[type-var]
    if encoding is None:
        start = unpacked.peek()  # the further byte tells chardet that a character may be cut
        found = chardet.detect(start, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=_SAMPLE_BYTES)["encoding"]
        encoding = "utf-8" if found in (None, "ascii") else str(found)
        if not encoding.lower().startswith("utf"):
            remarks.append(f"{path} was read as {encoding}; if that is wrong, set data.encoding")
    try:
        return io.TextIOWrapper(unpacked, encoding, errors="surrogateescape")
    except LookupError:
        raise UserError(f"data.encoding={encoding!r} is not a text encoding; use a name such as cp1251") from None


def _read_text(
    text: IO[str], path: Path, columns: Collection[str], remarks: list[str], document: bool
) -> tuple[Origin, Iterable[Found]]:
    """The rows of a text, from the reader for its format."""
    suffix = format_of(path)
    if suffix == ".txt" and document:
        whole = text.read(MAX_ROW_CHARACTERS + 1)
        words = whole.rstrip(_BLANKS).lstrip("\ufeff\n")
        return "table", [(0, {"text": words}, len(whole))] if words or len(whole) > MAX_ROW_CHARACTERS else []
    if suffix == ".txt":
        return "table", ((number, {"text": line.rstrip("\n")}, size) for number, line, size in _read_lines(text))
    if suffix in (".csv", ".tsv"):
        return "table", _read_table(text, path, "\t" if suffix == ".tsv" else ",", columns, remarks)
    return "json", _read_json(text, path, columns)


def _checked(value: Any, size: int) -> Any:
    """A row's value, or a bad row if it is too large, or if some of its bytes could not be decoded."""
    if size > MAX_ROW_CHARACTERS:
        return BadRow(TOO_LARGE)
    try:
        ("".join(value.values()) if isinstance(value, dict) else str(value)).encode()
    except UnicodeEncodeError:
        return BadRow(UNDECODABLE)
    return value


def _read_lines(text: IO[str], ahead: str = "") -> Iterator[Found]:
    """The lines that are not blank, or the start of one that is too large. `ahead` is what has been read already."""
    rest = iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), "")
    for number, line in enumerate(itertools.chain(io.StringIO(ahead + next(rest, "")), rest), 1):
        if (cut := len(line) > MAX_ROW_CHARACTERS) or line.strip(_BLANKS):
            yield number, line.lstrip("\ufeff"), len(line)
        while cut and not line.endswith("\n"):
            line = next(rest, "\n")


def _read_json(text: IO[str], path: Path, columns: Collection[str]) -> Iterator[Found]:
    """The rows of a JSON file: as lines, as an array, as indented objects, or as the one list in an object."""
    ahead = text.read(2**16)
    opening = ahead.lstrip(_BLANKS)
    if format_of(path) not in FORMATS and not opening.startswith(("{", "[")):
        raise UserError(f"{path} is in no known format; its name should end in one of {', '.join(FORMATS)}")
    if opening.startswith("[") or re.match(r"\{[^\n]*[{\[,]\s*\n\s+|\{\s*\n", opening):
        rows = _values(text, path, ahead, whole_arrays=_is_conversation(opening, columns))
    else:
        rows = (
            (number, line.strip(_BLANKS).removesuffix(","), size) for number, line, size in _read_lines(text, ahead)
        )
    for first in rows:  # a file's only value may be a wrapper around its rows
        if _is_event(_parsed(first), columns):
            yield from _sessions(itertools.chain([first], rows))
            return
        second = None if first[2] > MAX_ROW_CHARACTERS else next(rows, ())  # the rest of that may have no end
        yield from _unwrapped(first, columns) if second == () else filter(None, (first, second))
        yield from rows


def _parsed(found: Found) -> Any:
    """A row's value, or None if it is bad, which is said when its turn comes."""
    try:
        return parse_json(found[1])
    except (ValueError, BadRow):
        return None


def _is_event(value: Any, columns: Collection[str]) -> bool:
    """Whether a value is a line of a coding agent's log, which holds a message or some note on its session."""
    names = set(map(folded, value)) if isinstance(value, dict) else set()
    return "type" in names and bool(names & {"sessionid", "leafuuid", "snapshot"}) and names.isdisjoint(columns)


def _sessions(lines: Iterable[Found]) -> Iterator[Found]:
    """A row for each session of a log, with its events as `messages`. A line that is no event stays a row."""
    sessions: dict[str, tuple[int, list[dict[str, Any]]]] = {}
    session_of: dict[str, str] = {}
    for line in lines:
        if not isinstance(event := _parsed(line), dict) or "type" not in event:
            yield line
        elif "uuid" in event:
            session = session_of.get(str(event.get("parentUuid")), str(event.get("sessionId")))
            session_of[str(event["uuid"])] = session
            _, events = sessions.setdefault(session, (line[0], []))
            events.append({key: event.get(key) for key in _EVENT_KEYS})
    for number, events in sessions.values():
        text = json.dumps({"messages": events}, ensure_ascii=False)
        yield number, text, len(text)


def _is_conversation(opening: str, columns: Collection[str]) -> bool:
    """Whether a file starts with an array of messages, which is one row, and not with an array of rows."""
    try:
        first = json.JSONDecoder(strict=False).raw_decode(opening[1:].lstrip(_BLANKS))[0]
    except (ValueError, RecursionError):
        return False
    names = set(map(folded, first)) if opening.startswith("[") and isinstance(first, dict) else set()
    return bool(names & {"role", "from", "type"} and names & {"content", "value", "data"}) and names.isdisjoint(columns)


def _unwrapped(only: Found, columns: Collection[str]) -> Iterator[Found]:
    """The rows inside an object such as {"version": 1, "data": [...]}, or else the object itself."""
    value = _parsed(only)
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
        except RecursionError:
            raise UserError(f"{path}, line {line}: {TOO_DEEP}") from None
        yield line, window[start:end], end - start
        line += window.count("\n", start, end)


def _read_table(
    text: IO[str], path: Path, delimiter: str, columns: Collection[str], remarks: list[str]
) -> Iterator[Found]:
    """The rows of a table, each with its cells by name."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = _table_lines(text, path)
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

    line = ""  # the one that `csv` was given last
    body = (line := given for given in itertools.chain(head[above + 1 :], lines))
    reader = csv.reader(body, delimiter=delimiter, strict=True, skipinitialspace=spaced)
    while True:
        number = above + 2 + reader.line_num
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if delimiter == "\t" and number == above + 1 + reader.line_num and line.count("\t") == len(names) - 1:
                cells = line.rstrip("\n").split("\t")  # TSV is often written with no quoting at all
            else:
                cause = f'the quotes do not pair up ({error}); inside a quoted cell, write " as ""'
                yield number, BadRow(TOO_LARGE if "field limit" in str(error) else cause), 0
                continue
        if any(cell.strip() for cell in cells) and cells != header:
            yield number, _named(cells, names, delimiter), sum(map(len, cells))


def _table_lines(text: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise UserError(f"{path}, line {number}: {TOO_LARGE}")
        yield line.lstrip("\ufeff").removesuffix("\x1a")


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
            f"the row has {len(cells)} cells and the header {len(names)}; "
            f"a cell that holds {delimiter!r} or a line break must be in double quotes"
        )
    return {name: cell for name, cell in zip(names, cells, strict=False) if name}


def _read_arrow(path: Path) -> Iterator[RawRow]:
    """The rows of a Parquet file, or of an Arrow file or stream."""
    import pyarrow.parquet

    with pyarrow.memory_map(str(path)) as mapped:
        start = mapped.read(6)
        mapped.seek(0)
        if start.startswith(b"PAR1") or path.suffix.lower() == ".parquet":
            with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
                batches = file.iter_batches(BATCH_ROWS, use_threads=False)
                yield from read_batches(batches, str(path), file.metadata.num_rows)
        else:
            table = (pyarrow.ipc.open_file if start == b"ARROW1" else pyarrow.ipc.open_stream)(mapped).read_all()
            yield from read_batches(table.to_batches(BATCH_ROWS), str(path), table.num_rows)


def read_batches(batches: Iterable[Any], name: str, total: float = math.inf) -> Iterator[RawRow]:
    """The rows of Arrow record batches, which hold `total` rows between them if that is known."""
    index = 0
    for batch in batches:
        size = batch.nbytes
        encoded = [field for field in batch.schema if "arrow.json" in str(field.type)]
        for offset, row in enumerate(batch.to_pylist(maps_as_pydicts="lossy")):
            for field in encoded:
                row[field.name] = _decoded(row[field.name], field.type)
            large = size > MAX_ROW_CHARACTERS and batch.slice(offset, 1).nbytes > MAX_ROW_CHARACTERS
            value = BadRow(TOO_LARGE) if large else row
            yield RawRow(f"{name}, row {index}", "arrow", value, size // batch.num_rows, (index + 1) / total)
            index += 1


class Exact(dict[str, Any]):
    """An object that Arrow held as JSON text: its nulls are the user's, not padding."""


def _decoded(value: Any, kind: Any) -> Any:
    """`value` with its JSON parsed: `datasets` stores values of mixed type as JSON text, at any depth."""
    if value is None or "arrow.json" not in str(kind):
        return value
    if isinstance(value, str):
        return json.loads(value, object_hook=Exact)
    if isinstance(value, list):
        return [_decoded(item, kind.value_type) for item in value]
    return {
        name: _decoded(item, kind.item_type if hasattr(kind, "item_type") else kind.field(name).type)
        for name, item in value.items()
    }


def without_padding(value: Any) -> Any:
    """`value` without the nulls that Arrow adds to give all the objects of a column the same keys."""
    if isinstance(value, list):
        return [without_padding(item) for item in value]
    if isinstance(value, dict) and not isinstance(value, Exact):
        return {name: without_padding(item) for name, item in value.items() if item is not None}
    return value
