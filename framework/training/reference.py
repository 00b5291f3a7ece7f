"""Reference log-probs on disk, found by a sequence's tokens. Runs on the same model share them, whatever their order.

A folder holds the log-probs of one model. Each file in it is safetensors, written once and atomically: `keys`
(uint64), `offsets` (int64, one more than the keys) and `logps` (float32). It counts only while its seal holds.
"""

import hashlib
import json
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from framework.data.example import Example, Logps
from framework.errors import UserError
from framework.model.runner import ModelRunner
from framework.parallel.mesh import on_first
from framework.system.disk import cache_dir, is_intact, mark_used, seal, share_like_folder
from framework.training.job import TrainerSpec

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


class CachedReference:
    """The reference's log-probs, scored before the first step, so that no second model stays in memory."""

    def __init__(self, spec: TrainerSpec, policy: ModelRunner) -> None:
        """Opens the folder of this trainer's reference. Collective."""

        def name() -> str:
            quantized = spec.config.reference.path is None and spec.config.peft.name == "qlora"
            tokens = len(spec.vocabulary.tokenizer), spec.vocabulary.added_ids, spec.vocabulary.embeddings
            described = [spec.reference_source().fingerprint(), str(policy.dtype), quantized, tokens]
            return hashlib.sha256(json.dumps(described).encode()).hexdigest()[:32]

        self._world = policy.mesh.world
        self._folder = mark_used(cache_dir("reference") / on_first(self._world, name))  # one rank reads the weights
        self._files: dict[Path, Any] = {}
        self._keys = np.zeros(0, dtype=np.uint64)  # sorted
        self._places = np.zeros((0, 3), dtype=np.int64)  # file, start, end
        self._waiting: dict[int, Logps] = {}  # scored, and not yet written
        self._unwritten = 0  # their tokens
        self._read_new_files()

    def logprobs(self, examples: Sequence[Example]) -> list[list[Logps]]:
        """Those of examples that have been filled in and flushed."""
        return [list(map(self._read, sequence_keys(example))) for example in examples]

    def fill(self, examples: Sequence[Example], score: Callable[[Sequence[Example]], list[list[Logps]]]) -> None:
        """Scores what any rank lacks of one batch, and so in the packs that training will use. Collective."""
        keys = [sequence_keys(example) for example in examples]
        new = {key for own in keys for key in own if key not in self._waiting and self._find(key) is None}
        lacking = {index for index, own in enumerate(keys) if not new.isdisjoint(own)}
        if not (wanted := sorted(set().union(*self._world.gather_objects(lacking)))):
            return
        for index, logps in zip(wanted, score([examples[index] for index in wanted]), strict=True):
            for key, values in zip(keys[index], logps, strict=True):
                self._waiting.setdefault(key, values)
                self._unwritten += len(values)
        if self._unwritten >= _FILE_TOKENS:
            self.flush()

    def flush(self) -> None:
        """Writes the cache, rank 0 first. Another rank then writes only if its node does not see rank 0's disk."""
        if self._world.index == 0:
            self._write()
        self._world.barrier()
        self._write()
        self._waiting, self._unwritten = {}, 0

    def _read(self, key: int) -> Logps:
        if (found := self._find(key)) is None:
            raise KeyError(key)
        file, start, end = map(int, self._places[found])
        return list(self._files.values())[file].get_slice("logps")[start:end] if end > start else np.zeros(0, "f4")

    def _write(self) -> None:
        """Writes what is waiting, unless another process has done so meanwhile."""
        self._read_new_files()
        if not (new := {key: logps for key, logps in self._waiting.items() if self._find(key) is None}):
            return
        tensors: dict[str, Any] = {
            "keys": np.array(list(new), dtype=np.uint64),
            "offsets": np.cumsum([0, *map(len, new.values())], dtype=np.int64),
            "logps": np.concatenate(list(new.values()), dtype=np.float32),
        }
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
        self._read_new_files()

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
