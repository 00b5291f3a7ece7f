"""Looks through a text file's unpacked bytes before any reader does, since a small archive can hold gigabytes."""

import re
from pathlib import Path

from framework.data.read.decoding import open_binary, unpacked
from framework.data.read.raw_row import MAX_LINE
from framework.errors import UserError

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
