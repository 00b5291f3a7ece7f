"""Files that colleagues on a shared disk can read."""

from contextlib import suppress
from pathlib import Path


def share_like_folder(file: Path) -> None:
    """safetensors writes for the owner alone, whatever the umask. The folder was made under it."""
    with suppress(PermissionError):  # some network disks have no modes
        file.chmod(file.parent.stat().st_mode & 0o666)
