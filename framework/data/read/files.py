"""The raw rows of one file, from the reader for its format."""

import csv
import io
import itertools
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import chardet
from xopen import xopen

from framework.data.read.raw_row import (
    FORMATS,
    MAX_LINE,
    MAX_ROW_CHARACTERS,
    TOO_DEEP,
    TOO_LARGE,
    BadRow,
    Origin,
    RawRow,
    folded,
    format_of,
    parse_json,
    text_cells,
)
from framework.errors import UserError, first_line

_SAMPLE_BYTES = 2**20


def open_binary(path: Path) -> IO[bytes]:
    """The file, opened without its name, since xopen would trust a wrong suffix over the content."""
    return os.fdopen(os.open(path, os.O_RDONLY), "rb")


def decoded(file: IO[bytes], encoding: str) -> IO[str]:
    """A file's text, with any line ending as \\n. Undecodable bytes become surrogates, and spoil only their row."""
    try:
        return io.TextIOWrapper(unpacked(file), encoding, errors="surrogateescape")
    except LookupError:
        raise UserError(f"data.encoding={encoding!r} is not a text encoding; use a name such as cp1251") from None


def guess_encoding(path: Path) -> str:
    """The encoding that chardet finds in the start of a text file."""
    with open_binary(path) as file, unpacked(file) as stream:
        start = stream.read(_SAMPLE_BYTES + 1)  # the further byte tells chardet that a character may be cut
    found = chardet.detect(start, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=_SAMPLE_BYTES)["encoding"]
    return "utf-8" if found in (None, "ascii") else str(found)


def unpacked(file: IO[bytes]) -> IO[bytes]:
    """A file's bytes, decompressed if they are compressed."""
    return xopen(file, "rb", threads=0)  # no thread may be running when the tokenizer's workers fork


MAX_BLANK_LINES = 10**7  # a spreadsheet may end in a million empty rows
MAX_BLANK_BYTES = 2**28
_BLOCK = 2**16
# What the readers pass over, in any encoding: white space, empty cells, byte-order marks and no-break spaces.
_BLANK = re.compile(rb'[\s\0\x1a,;|"\xa0\xbb\xbf\xc2\xef\xfe\xff]*')


def check_extent(path: Path) -> None:
    """Raises UserError for a file with too many blanks, up to its end or to where a line passes `MAX_LINE`.

    Such a line is left to its reader, since it may be a whole JSON array. Only wholly blank blocks are counted, so
    blank lines between rows never are.
    """
    line = blank_bytes = blank_lines = 0
    with open_binary(path) as file, unpacked(file) as stream:
        while line <= MAX_LINE and (block := stream.read(_BLOCK)):
            blank = _BLANK.fullmatch(block) is not None
            line = 0 if b"\n" in block or b"\r" in block else line + len(block) * (not blank)
            if blank:
                blank_bytes += len(block)
                blank_lines += max(block.count(b"\n"), block.count(b"\r"))
            if blank_lines > MAX_BLANK_LINES or blank_bytes > MAX_BLANK_BYTES:
                raise UserError(
                    f"{path} has more than the limit of {MAX_BLANK_LINES:,} blank lines or {MAX_BLANK_BYTES:,} blank "
                    "bytes; remove them"
                )


# MERGED JSON and JSON Lines, a row at a time, parsed by `json` alone so that a row reads the same in either.
# MERGED
# MERGED Arrow's reader pads objects with nulls, turns text into dates and refuses a column of mixed type. ijson refuses a whole
# MERGED array for one NaN, raw tab, trailing comma or stray byte.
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


BATCH_ROWS = 256


def read_arrow_file(path: Path) -> Iterator[RawRow]:
    """The rows of a Parquet file, or of an Arrow file or stream."""
    import pyarrow
    import pyarrow.parquet

    try:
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
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} cannot be read ({first_line(error)}); check that it is whole") from error


def read_batches(batches: Iterable[Any], name: str, total: int) -> Iterator[RawRow]:
    """The rows of Arrow record batches, which hold `total` rows between them."""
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


def read_file(
    path: Path, encoding: str | None, columns: Collection[str], remarks: list[str], document: bool = False
) -> Iterator[RawRow]:
    """The rows of a file in any format. With `document`, a .txt file is one row.

    `columns` are the names by which a table's header is known. Whatever was guessed is added to `remarks`.
    """
    try:
        with path.open("rb") as raw:
            start = raw.read(8)
        if start.startswith(b"PAR1") or format_of(path) in (".parquet", ".arrow"):
            yield from read_arrow_file(path)
        elif start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise UserError(f"{path} is a spreadsheet or a zip archive; save it as CSV, or unpack it")
        else:
            check_extent(path)
            encoding = encoding or _guessed(path, remarks)
            if document and format_of(path) == ".txt":
                yield from _read_document(path, encoding)
            else:
                yield from _read_text(path, encoding, columns, remarks)
    except UserError:
        raise
    except Exception as error:  # each decompressor has an error of its own, and xopen chooses among them
        raise UserError(f"{path} cannot be read ({first_line(error)}); check that it is whole") from error


def _guessed(path: Path, remarks: list[str]) -> str:
    encoding = guess_encoding(path)
    if not encoding.lower().startswith("utf"):
        remarks.append(f"{path} was read as {encoding}; if that is wrong, set data.encoding")
    return encoding


def _read_document(path: Path, encoding: str) -> Iterator[RawRow]:
    """A file as one text, without the blank lines around it. A blank file has no row."""
    with open_binary(path) as raw, decoded(raw, encoding) as file:
        text = file.read(MAX_ROW_CHARACTERS + 1)
    if len(text) > MAX_ROW_CHARACTERS:
        yield RawRow(str(path), "table", BadRow(f"{TOO_LARGE}; cut the file into several"), len(text), 1)
    elif text := text.rstrip(BLANKS).lstrip("\ufeff\n"):
        yield RawRow(str(path), "table", text_cells({"text": text}), len(text), 1)


def _read_text(path: Path, encoding: str, columns: Collection[str], remarks: list[str]) -> Iterator[RawRow]:
    total, suffix = max(path.stat().st_size, 1), format_of(path)
    with open_binary(path) as raw, decoded(raw, encoding) as text:
        opening = text.read(4096).lstrip("\ufeff \t\n")[:1]
    with open_binary(path) as raw, decoded(raw, encoding) as text:
        origin: Origin = "table"
        rows: Iterator[tuple[int, Any, int]]
        if suffix in (".csv", ".tsv"):
            rows = read_table(text, path, "\t" if suffix == ".tsv" else ",", columns, remarks)
        elif suffix in (".json", ".jsonl", ".ndjson") or (suffix != ".txt" and opening in ("{", "[")):
            origin, rows = "json", read_json(text, path, columns)
        elif suffix == ".txt":
            rows = (
                (number, line if isinstance(line, BadRow) else text_cells({"text": line.rstrip("\n")}), size)
                for number, line, size in read_lines(text, path)
            )
        else:
            raise UserError(f"{path} is in no known format; its name should end in one of {', '.join(FORMATS)}")
        for number, value, size in rows:
            yield RawRow(f"{path}, line {number}", origin, value, size, raw.tell() / total)
