"""A file's bytes as text: xopen unpacks them, and chardet names their encoding."""

import io
import os
from pathlib import Path
from typing import IO

import chardet
from xopen import xopen

from framework.errors import UserError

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
