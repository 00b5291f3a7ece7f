"""Reference log-probs on disk, found by a sequence's tokens. Runs on the same model share them, whatever their order.

A folder holds the log-probs of one model. Each file in it is safetensors, written once and atomically: `keys`
(uint64), `offsets` (int64, one more than the keys) and `logps` (float32). It counts only while its seal holds.
"""

import hashlib
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from framework.data.example import Example, Logps
from framework.errors import UserError
from framework.parallel.mesh import Mesh
from framework.system.disk import is_intact, mark_used, seal, share_like_folder

_FILE_TOKENS = 2**21


def sequence_keys(example: Example) -> list[int]:
    """A hash for each continuation. It covers the prompt, the continuation and which tokens are trained."""
    example = example.keyed()
    prompt = hashlib.blake2b(np.int64(len(example.prompt)).tobytes() + example.prompt.tobytes(), digest_size=8)
    keys = []
    for continuation in example.continuations:
        digest = prompt.copy()
        digest.update(continuation.ids.tobytes() + continuation.trained.tobytes())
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


class CachedReference:
    """The reference's log-probs, scored before the first step, so that no second model stays in memory."""

    def __init__(self, cache: LogpCache, mesh: Mesh) -> None:
        self._cache, self._world, self._unwritten = cache, mesh.world, 0

    def logprobs(self, examples: Sequence[Example]) -> list[list[Logps]]:
        return [[self._cache[key] for key in sequence_keys(example)] for example in examples]

    def fill(self, examples: Sequence[Example], score: Callable[[Sequence[Example]], list[list[Logps]]]) -> None:
        """Scores what any rank lacks of one batch, and so in the packs that training will use. Collective."""
        keys = [sequence_keys(example) for example in examples]
        lacking = {index for index, its in enumerate(keys) if any(key not in self._cache for key in its)}
        if not (wanted := sorted(set().union(*self._world.gather_objects(lacking)))):
            return
        for index, logps in zip(wanted, score([examples[index] for index in wanted]), strict=True):
            for key, values in zip(keys[index], logps, strict=True):
                self._cache.add(key, values)
                self._unwritten += len(values)
        if self._unwritten >= _FILE_TOKENS:
            self.flush()

    def flush(self) -> None:
        """Writes the cache, rank 0 first. Another rank then writes only if its node does not see rank 0's disk."""
        if self._world.index == 0:
            self._cache.flush()
        self._world.barrier()
        self._cache.flush()
        self._unwritten = 0
