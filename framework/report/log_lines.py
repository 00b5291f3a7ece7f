"""The lines of a run's JSON logs, which a kill can tear, a power cut can zero, and an editor can rewrite."""

import bisect
import codecs
import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from framework.system.disk import replaced

_LINE = re.compile(rb'\{"step": (\d+)')


def json_line(line: Mapping[str, Any]) -> str:
    """A log's line. Its step, if any, comes first, for `whole_lines`, and a value that is not finite becomes null."""
    finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in line.items()}
    return json.dumps({key: line[key] for key in ("step",) if key in line} | finite, default=str) + "\n"


def whole_lines(log: Path, start: int = 0) -> Iterator[tuple[int, bytes]]:
    """A log's whole lines with their steps, from byte `start` on. Only odd ones are parsed, as it may be gigabytes."""
    with suppress(FileNotFoundError), log.open("rb") as file:
        if start:
            file.seek(start - 1)
            file.readline()
        for line in file:
            if (found := _LINE.match(line)) and line.endswith(b"}\n") and b"\0" not in line:
                yield int(found[1]), line
                continue
            for piece in re.findall(rb"[^\0\r\n]+", line.removeprefix(codecs.BOM_UTF8)):
                if (found := _LINE.match(piece)) and parsed(piece) is not None:
                    yield int(found[1]), piece + b"\n"


def lines_from(log: Path, step: int) -> Iterator[bytes]:
    """A log's whole lines from those of `step` on, which are found by bisection."""
    return (line for _, line in whole_lines(log, _start_of(log, step)))


def step_range(log: Path) -> range:
    """From the step of a log's first line to that of its last."""
    if not (end := _start_of(log, math.inf)):
        return range(0)
    return range(next(whole_lines(log))[0], next(whole_lines(log, end - 1))[0] + 1)


def _start_of(log: Path, step: float) -> int:
    """The first byte from which on no line is of an earlier step."""
    size = log.stat().st_size if log.exists() else 0
    return bisect.bisect_left(range(size), step, key=lambda start: next(whole_lines(log, start), (math.inf,))[0])


def parsed(line: bytes) -> dict[str, Any] | None:
    """A line's values, or None if it is damaged."""
    try:
        return dict(json.loads(line))
    except ValueError:
        return None


def keep_until(step: int, source: Path, log: Path) -> None:
    """Leaves `log` with the whole lines of `source` up to `step`. The two may be one file."""

    def kept() -> Iterator[bytes]:
        return (line for its_step, line in whole_lines(source) if its_step <= step)

    if source == log:
        with log.open("rb") as file:
            if all(file.read(len(line)) == line for line in kept()):  # as a rule, and then nothing is copied
                return os.truncate(log, file.tell())
    with replaced(log) as partial, partial.open("wb") as copy:
        copy.writelines(kept())
