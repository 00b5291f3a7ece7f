"""Reference log-probs on disk, found by a sequence's tokens. Runs on the same model share them, whatever their order.

A folder holds the log-probs of one model. Each file in it is safetensors, written once and atomically: `keys`
(uint64), `offsets` (int64, one more than the keys) and `logps` (float32). It counts only while its seal holds.
"""

import hashlib
import uuid
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from framework.data.example import Example, Logps
from framework.errors import UserError
from framework.system.cache import mark_used
from framework.system.disk import share_like_folder
from framework.system.seal import is_intact, seal


def sequence_keys(example: Example) -> list[int]:
    """A hash for each continuation. It covers the prompt, the continuation and which tokens are trained."""
    prompt = hashlib.blake2b(np.int64(len(example.prompt)).tobytes() + _bytes(example.prompt), digest_size=8)
    keys = []
    for continuation in example.continuations:
        digest = prompt.copy()
        digest.update(_bytes(continuation.ids) + continuation.trained.tobytes())
        keys.append(int.from_bytes(digest.digest()))
    return keys


class LogpCache:
    """A mapping from a sequence's key to its log-probs, over the files of one folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = mark_used(folder)
        self._files: dict[Path, Any] = {}
        self._keys = np.zeros(0, dtype=np.uint64)  # sorted
        self._places = np.zeros((0, 3), dtype=np.int64)  # file, start, end
        self._waiting: dict[int, Logps] = {}
        self._read_new_files()

    def __contains__(self, key: int) -> bool:
        return key in self._waiting or self._find(key) is not None

    def __getitem__(self, key: int) -> Logps:
        if key in self._waiting:
            return self._waiting[key]
        if (found := self._find(key)) is None:
            raise KeyError(key)
        file, start, end = map(int, self._places[found])
        return list(self._files.values())[file].get_slice("logps")[start:end] if end > start else np.zeros(0, "f4")

    def add(self, key: int, logps: Logps) -> None:
        if key not in self:
            self._waiting[key] = logps

    def flush(self) -> None:
        """Writes what was added, unless another process has done so meanwhile."""
        self._read_new_files()
        new = {key: logps for key, logps in self._waiting.items() if self._find(key) is None}
        if new:
            tensors: dict[str, Any] = {
                "keys": np.array(list(new), dtype=np.uint64),
                "offsets": np.cumsum([0, *map(len, new.values())], dtype=np.int64),
                "logps": np.concatenate(list(new.values()), dtype=np.float32),
            }
            self._write(tensors)
            self._read_new_files()
        self._waiting = {}

    def _write(self, tensors: dict[str, Any]) -> None:
        partial = self._folder / f"{uuid.uuid4().hex}.partial"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            save_file(tensors, partial)
            share_like_folder(partial)
            seal(partial.rename(partial.with_suffix(".safetensors")))
        except (OSError, SafetensorError) as error:
            partial.unlink(missing_ok=True)
            raise UserError(
                f"cannot write the reference's log-probs in {self._folder} ({error}); make room there, set "
                "LONGREIN_CACHE to another folder, or use reference=live"
            ) from error

    def _find(self, key: int) -> int | None:
        index = int(np.searchsorted(self._keys, np.uint64(key)))
        return index if index < len(self._keys) and int(self._keys[index]) == key else None

    def _read_new_files(self) -> None:
        """Indexes the files not yet seen. A damaged file's sequences are scored again.

        The oldest entry of a key wins, so a value that a run has used never changes.
        """
        keys, places = [self._keys], [self._places]
        new = [path for path in self._folder.glob("*.safetensors") if path not in self._files and is_intact(path)]
        for path in sorted(new, key=lambda path: (path.stat().st_mtime_ns, path)):
            try:
                file = safe_open(path, framework="numpy")
                offsets, its_keys = file.get_tensor("offsets"), file.get_tensor("keys")
            except (SafetensorError, OSError):
                continue
            keys.append(its_keys)
            places.append(np.stack([np.full(len(its_keys), len(self._files)), offsets[:-1], offsets[1:]], axis=1))
            self._files[path] = file
        self._keys, first = np.unique(np.concatenate(keys), return_index=True)
        self._places = np.concatenate(places)[first]


def _bytes(ids: np.ndarray) -> bytes:
    return ids.astype("<i4", copy=False).tobytes()
