"""The raw rows of one file, from the reader for its format."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from framework.data.read.arrow import read_arrow_file
from framework.data.read.decoding import decoded, guess_encoding, open_binary
from framework.data.read.extent import check_extent
from framework.data.read.json_rows import BLANKS, read_json, read_lines
from framework.data.read.paths import FORMATS, format_of
from framework.data.read.raw_row import MAX_ROW_CHARACTERS, TOO_LARGE, BadRow, Origin, RawRow, text_cells
from framework.data.read.tables import read_table
from framework.errors import UserError, first_line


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
