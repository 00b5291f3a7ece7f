"""A row as a reader finds it, the two ways in which it fails to become an example, and what names say of formats."""

import base64
import io
import itertools
import json
import os
import re
import reprlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from framework.config.data import ENV_ROWS
from framework.data.picture import Picture

FORMATS = (".jsonl", ".json", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow", ".txt")
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
MAX_ROW_CHARACTERS = 32 * 2**20
MAX_NESTING = 100
TOO_LARGE = f"the row is larger than the limit of {MAX_ROW_CHARACTERS:,} characters"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels"
UNDECODABLE = (
    "the row holds bytes that are not valid in the rest of the file's encoding; "
    "save the file as UTF-8, or set data.encoding"
)
# Reasons for which a row is dropped.
BLANK = "no value in any column"
TOO_LONG = "too long"
FAILED = "an episode or a call that failed"
NO_CALL = "a trace that holds no answer of a model"

# JSON is exact. A table's cells are all text. Arrow gives every object all the keys of its column, padded with nulls.
Origin = Literal["json", "table", "arrow"]


class BadRow(Exception):
    """A mistake in one row. The message gives cause and remedy; whoever catches it adds file and line."""


class Dropped(Exception):
    """A sound row that cannot be trained on. The message is the reason under which it is counted."""


class RawRow(NamedTuple):
    """One row of a source, before its columns are given any meaning."""

    where: str  # file and line
    origin: Origin
    value: str | dict[str, Any] | BadRow  # JSON stays text until a worker parses it
    size: int  # roughly, in characters
    done: float  # the share of the file, or source, that has been read
    folder: Path = Path()  # from which its pictures' paths start


def first_rows(raw_rows: Iterable[RawRow], most: int, characters: float) -> Iterator[RawRow]:
    """So many rows, or fewer once they pass so many characters. No further one is asked for."""
    for raw in itertools.islice(raw_rows, most):
        yield raw
        if (characters := characters - raw.size) < 0:
            return


def as_json(value: Any) -> str:
    """A user's object as JSON. Arrays and tensors become lists, and what else JSON lacks, such as a date, text."""
    return json.dumps(value, default=lambda own: own.tolist() if hasattr(own, "tolist") else as_url(own) or str(own))


def as_url(value: Any) -> str | None:
    """Bytes, a PIL image or a `Picture` as text that a row can give for a picture; None for any other value."""
    if isinstance(value, Picture | Path):
        value = value.source if isinstance(value, Picture) else str(value)
    elif hasattr(value, "getexif"):  # PIL's, in a format that loses nothing
        kind = "PNG" if value.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16") else "TIFF"
        value.save(stream := io.BytesIO(), kind, compress_level=1, exif=value.getexif())
        value = stream.getvalue()
    if isinstance(value, bytes):
        return f"data:;base64,{base64.b64encode(value).decode()}"
    return value if isinstance(value, str) else None


def parse_json(text: str) -> Any:
    """The value of a JSON text. Raises ValueError if it is not JSON, and BadRow if it is nested too deep."""
    try:
        value = json.loads(text, strict=False)
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    if isinstance(value, dict | list) and text.count("[") + text.count("{") > MAX_NESTING:
        level = [value]
        for _ in range(MAX_NESTING):
            inner = (item.values() if isinstance(item, dict) else item for item in level)
            level = [item for items in inner for item in items if isinstance(item, dict | list)]
        if level:
            raise BadRow(TOO_DEEP)
    return value


def quoted(value: Any) -> str:
    """A user's value for a message: short, on one line, and with no control character."""
    shortener = reprlib.Repr()
    shortener.maxstring, shortener.maxlevel = 60, 2
    return shortener.repr(value)


def folded(name: str) -> str:
    """A name in the form in which names are compared: `chosen_ids` for ` Chosen IDs`."""
    if name.isidentifier() and name.islower():
        return name
    return re.sub(r"[\s-]+", "_", name.replace("\ufeff", "").replace("\u200b", "").strip().lower())


def format_of(path: Path) -> str:
    """The suffix that names a file's format: `.csv` for `rows.CSV.gz`."""
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() if suffix in _COMPRESSED else suffix


def is_hub_id(name: str) -> bool:
    """Whether `name` is to be looked up on the hub. An existing path is not, nor a name like a data file's."""
    spelt = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) and Path(name).suffix.lower() not in (*FORMATS, *_COMPRESSED)
    return bool(spelt) and name != ENV_ROWS and not os.path.exists(name)  # noqa: PTH110 (which never raises)
