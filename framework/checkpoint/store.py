"""Checkpoints as folders: made whole or not at all, and checked before they are trusted."""

import json
import re
import shutil
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from framework.distributed.agreement import on_all, on_first
from framework.distributed.mesh import RankGroup
from framework.errors import RankError, UserError
from framework.report.ownership import checkpoint_files, is_checkpoint, is_vacant
from framework.report.run_folder import step_name
from framework.system.disk import flush, measured, share_like_folder, writing

FORMAT = 2  # the latest; a checkpoint has the oldest that can hold it
MANIFEST = "checkpoint.json"


class Damaged(Exception):
    """A checkpoint's files are missing or corrupt. The message says which."""


@dataclass(frozen=True)
class Checkpoint:
    """A saved checkpoint: its folder, and the contents of its checkpoint.json."""

    path: Path
    manifest: Mapping[str, Any]

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        """Reads and checks the manifest alone; `verify` checks the other files."""
        try:
            manifest = json.loads((path / MANIFEST).read_text())
            intact = manifest.pop("crc32") == _manifest_crc(manifest)
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise Damaged(f"{MANIFEST} is missing or unreadable") from error
        except OSError as error:
            raise UserError(f"{path / MANIFEST} cannot be read ({error.strerror})") from error
        if not intact:
            raise Damaged(f"{MANIFEST} does not match its checksum")
        if manifest["format"] > FORMAT:
            raise UserError(f"{path} has format {manifest['format']}, from a later release of Longrein; upgrade")
        return cls(path, manifest)

    @property
    def step(self) -> int:
        return int(self.manifest["progress"]["step"])

    @property
    def run_folder(self) -> Path | None:
        """The run that saved it, or None if it was copied out of its run."""
        parents = (self.path.absolute().parent, self.path.resolve().parent)  # `checkpoints` may be a link
        return next((parent.parent.resolve() for parent in parents if parent.name == "checkpoints"), None)

    @property
    def shapes(self) -> Mapping[str, list[int]]:
        """The shape of each parameter that it holds."""
        return dict(self.manifest["tensors"]["shapes"])

    @property
    def tensor_files(self) -> list[Path]:
        return [self.path / name for name in self.manifest["files"] if name.startswith("tensors-")]

    def verify(self, world: RankGroup) -> None:
        """Compares every file with its checksum. Collective: the ranks share the reading."""
        faults = []
        for name, expected in list(self.manifest["files"].items())[world.index :: world.size]:
            if not (self.path / name).is_file():
                faults.append(f"{name} is missing")
            elif measured(self.path / name) != expected:
                faults.append(f"{name} does not match its checksum")
        for theirs in world.gather_objects(faults):
            if theirs:
                raise Damaged(theirs[0])


def saved_in(checkpoints: Path) -> list[Path]:
    """The checkpoints in a run's `checkpoints` folder, newest first."""
    found = [
        path for path in checkpoints.glob("step-*") if re.fullmatch(r"step-\d+", path.name) and is_checkpoint(path)
    ]
    return sorted(found, key=lambda path: -int(path.name.removeprefix("step-")))


def save(
    checkpoints: Path, step: int, manifest: Mapping[str, Any], write: Callable[[Path], Iterable[Path]], world: RankGroup
) -> Path:
    """Writes a checkpoint under a hidden name, and renames it once every rank's files are on disk.

    Collective. `write` puts this rank's files into a folder, and gives their paths.
    """
    path = checkpoints / step_name(step)
    partial = checkpoints / f".{path.name}.partial"

    def write_mine() -> dict[str, Any]:
        with writing(path):
            partial.mkdir(parents=True, exist_ok=True)
            files = {}
            for file in write(partial):
                share_like_folder(file)
                files[file.name] = measured(flush(file))
            return files

    def commit(files: Mapping[str, Any]) -> None:
        whole = json.loads(json.dumps({"format": 1, **manifest, "files": files}))
        with writing(path):
            (partial / MANIFEST).write_text(json.dumps(whole | {"crc32": _manifest_crc(whole)}, indent=1))
            flush(partial / MANIFEST)
            flush(partial).rename(path)
            flush(checkpoints)

    try:
        files = {name: sums for theirs in on_all(world, write_mine) for name, sums in theirs.items()}
        on_first(world, lambda: commit(files))
    except (UserError, RankError):
        on_first(world, lambda: shutil.rmtree(partial, ignore_errors=True))
        raise
    return path


def prune(checkpoints: Path, keep: int) -> None:
    """Deletes all but the newest `keep` checkpoints, and any half-written one that a kill has left.

    Each is renamed first, so that a half-deleted folder is never taken for a checkpoint. One that is a link to another
    place stays, and so does whatever a user has put into one, as `kept-step-N`.
    """
    for path in saved_in(checkpoints)[keep:]:
        if not path.is_symlink():
            path.rename(path.with_name(f".{path.name}.old"))
    for path in list(checkpoints.glob(".step-*")):
        if re.fullmatch(r"\.step-\d+\.partial", path.name):
            shutil.rmtree(path, ignore_errors=True)
        elif re.fullmatch(r"\.step-\d+\.old", path.name) and not path.is_symlink():
            with suppress(OSError):
                for file in checkpoint_files(path):
                    file.unlink()
                path.rmdir() if is_vacant(path) else path.rename(path.with_name(f"kept-{path.stem[1:]}"))


def _manifest_crc(manifest: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
