"""Writing files on a disk that others share, and that may fill up."""

import os
import re
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from framework.errors import UserError

_SAMPLE_BYTES = 4096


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
