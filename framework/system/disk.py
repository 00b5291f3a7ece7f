"""Writing files on a disk that others share, and that may fill up; and the cache of tokens and log-probs on it.

A cached file has a seal: a small file beside it, by which damage is noticed without reading all of it at every start.
Samples spread through the file are compared every time. All of it is compared, by one process for all, whenever the
file system says that the file has been touched since it was last found whole.
"""

import fcntl
import json
import os
import re
import uuid
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from framework.errors import UserError

_SAMPLE_BYTES = 4096
_SAMPLES = 32  # in a seal


def share_like_folder(file: Path) -> None:
    """Gives a file the permissions of its folder. safetensors writes for the owner alone, whatever the umask."""
    with suppress(PermissionError):  # some network disks have no modes
        file.chmod(file.parent.stat().st_mode & 0o666)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a full disk, or any other failure to write `path`, into a UserError."""
    try:
        yield
    except Exception as error:
        # tokenizers raises a bare Exception, with Rust's words for the system's error.
        if not isinstance(error, OSError | SafetensorError) and not re.search(r"\(os error \d+\)$", str(error)):
            raise
        if isinstance(error, FileNotFoundError) and not path.parent.exists():
            raise deleted(path.parent) from error
        raise UserError(
            f"{path} cannot be written ({getattr(error, 'strerror', None) or error}); earlier checkpoints are intact, "
            "so make room or repair the disk, and run the same command again"
        ) from error


def deleted(folder: Path) -> UserError:
    """The error for a folder that has gone from under a run."""
    return UserError(
        f"{folder} was deleted or moved while the run was using it; put it back to resume, or run the same command to "
        "start again"
    )


@contextmanager
def replaced(path: Path) -> Iterator[Path]:
    """Gives a hidden file to write, which then becomes `path`: a reader sees the old or the new, never a part."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def replace_text(path: Path, text: str) -> None:
    """Writes a file atomically."""
    with replaced(path) as partial:
        partial.write_text(text, "utf-8", errors="backslashreplace")


def flush(path: Path) -> Path:
    """Waits until a file, or a folder's list of names, would outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some file systems cannot do it for folders
            raise
    finally:
        os.close(descriptor)
    return path


def measured(file: Path, limit: int = 2**63) -> dict[str, int]:
    """The size and checksum of a file, or of its first `limit` bytes."""
    crc = 0
    with file.open("rb") as content:
        while block := content.read(min(2**22, limit - content.tell())):
            crc = zlib.crc32(block, crc)
        return {"bytes": content.tell(), "crc32": crc}


def samples(file: Path, count: int) -> Iterator[bytes]:
    """Short stretches of a file, evenly spread from its start. Checkpoints store a digest of them."""
    size = file.stat().st_size
    with file.open("rb") as content:
        for sample in range(count):
            content.seek(sample * size // count)
            yield content.read(_SAMPLE_BYTES)


def seal(file: Path) -> None:
    """Vouches for a file as it is now, once that would outlast a power cut."""
    sums = {"whole": measured(flush(file)), "samples": _sampled(file), "stamp": _stamp(file)}
    replace_text(_seal_of(file), json.dumps(sums))


def is_intact(file: Path) -> bool:
    """Whether a file is as it was when it was sealed. One that has no seal is not."""
    try:
        sums = json.loads(_seal_of(file).read_bytes())
        return sums["samples"] == _sampled(file) and (sums["stamp"] == _stamp(file) or _is_whole(file))
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _is_whole(file: Path) -> bool:
    """Reads all of a file, unless another process has just done so, and leaves the verdict in its seal."""
    with ExitStack() as stack:
        # On the file itself: making a lock file could bring back a folder that another process has just cleared away.
        with suppress(OSError):  # in a cache that is read-only, each process looks for itself
            fcntl.flock(stack.enter_context(file.open("r+b")), fcntl.LOCK_EX)
        sums, stamp = json.loads(_seal_of(file).read_bytes()), _stamp(file)
        if sums["stamp"] == stamp:
            return True
        whole: bool = sums["whole"] == measured(file)
        with suppress(OSError):
            replace_text(_seal_of(file), json.dumps(sums | {"stamp": stamp} if whole else {}))
        return whole


def _seal_of(file: Path) -> Path:
    return file.with_name(f"{file.name}.seal")


def _sampled(file: Path) -> int:
    return zlib.crc32(b"".join(samples(file, _SAMPLES)))


def _stamp(file: Path) -> list[int]:
    status = file.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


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
