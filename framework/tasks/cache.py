"""`task=cache`: lists the tokenized data and reference log-probs that runs have left, and removes those long unused."""

import json
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from framework.config import Config
from framework.errors import UserError
from framework.system.disk import cache_root
from framework.system.terminal import printable

_KINDS = {"data": "tokens", "reference": "reference log-probs", "objects": "an object of framework.run"}
_ENTRY = re.compile(r"[0-9a-f]{32}(\.partial)?")  # LONGREIN_CACHE may hold a user's own files too
_DAY = 86_400


def run(config: Config) -> None:
    limit, kept, freed = config.task.prune_days, 0, 0
    print(f"{'MiB':>10}  {'Days unused':>11}  Content")
    for days, size, folder in sorted(_entries()):
        content = printable(_content(folder))
        removed = limit is not None and days >= limit and _remove(folder)
        kept, freed = (kept, freed + size) if removed else (kept + size, freed)
        print(f"{size / 2**20:>10,.1f}  {days:>11.1f}  {'removed: ' * removed}{content}")
    outcome = (
        "task.prune_days=30 removes what is unused for 30 days" if limit is None else f"{freed / 2**20:,.1f} MiB freed"
    )
    print(printable(f"{kept / 2**20:,.1f} MiB in {cache_root()}; {outcome}"))


def _entries() -> Iterator[tuple[float, int, Path]]:
    """Each folder of the cache, after the days since a run last opened it, and its size."""
    for kind in _KINDS:
        for folder in (cache_root() / kind).glob("*"):
            with suppress(FileNotFoundError):  # a run has just given it its final name
                if _ENTRY.fullmatch(folder.name) and folder.is_dir():
                    size = sum(file.stat().st_size for file in folder.rglob("*"))
                    yield max(time.time() - folder.stat().st_mtime, 0) / _DAY, size, folder


def _content(folder: Path) -> str:
    kind = _KINDS[folder.parent.name]
    with suppress(OSError, ValueError, KeyError, TypeError):
        return f"{kind} of {json.loads((folder / 'contents.json').read_bytes())['summary']['name']}"
    return f"{kind}, {folder.name}"


def _remove(folder: Path) -> bool:
    """Removes an entry, unless a process is tokenizing into it."""
    try:
        with FileLock(folder.with_suffix(".lock"), timeout=0):
            shutil.rmtree(folder)
    except Timeout:
        return False
    except OSError as error:
        raise UserError(f"{folder} cannot be removed ({error.strerror or error}); check who owns it") from error
    return True
