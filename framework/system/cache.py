"""Where work that outlives a run is kept."""

import os
from contextlib import suppress
from pathlib import Path

from framework.errors import UserError


def cache_root() -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("LONGREIN_CACHE") or shared / "longrein").expanduser()


def mark_used(entry: Path) -> Path:
    """Dates an entry of the cache for `task=cache`, if it exists and may be written."""
    with suppress(OSError):
        os.utime(entry)
    return entry


def cache_dir(kind: str) -> Path:
    """The folder for one kind of cached work, created if need be."""
    folder = cache_root() / kind
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"cannot create the cache folder {folder}: {error.strerror}; set LONGREIN_CACHE to a writable one"
        ) from error
    return folder
