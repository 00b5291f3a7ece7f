"""The state of a run's feed and callbacks, as a checkpoint holds it, in position.json and position.safetensors."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file

from framework.data.example import Continuation, Example
from framework.online.cycles import Cycle
from framework.step.feed import StepInput
from framework.step.passes import Batch

_TEXT, _ARRAYS = "position.json", "position.safetensors"
# Of format 2. They are left out where they are None.
_LATER_FIELDS = ("token_advantages", "sample", "reward")
# All that a file can ask to have built: its stored tag, its class, and the stored names of the class's fields in
# their order. Classes and fields may be renamed, but these names may not. A new field goes last, with a default.
_RECORDS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "Cycle": (Cycle, ("first_step", "steps", "policy_step", "next_batch")),
    "Step": (StepInput, ("batch", "metrics", "rollouts")),
    "Batch": (Batch, ("examples", "statistic")),
    "Example": (Example, ("row", "prompt", "continuations", "columns", "source", "source_name", "first_turn")),
    "Continuation": (
        Continuation,
        ("ids", "trained", "label", "advantage", "ref_logp", "old_logp", "sampler_logp", *_LATER_FIELDS),
    ),
}
_TAGS = {record: tag for tag, (record, _) in _RECORDS.items()}
# What format 1 has, and the least that is stored as an array although it is none.
_FIRST_KEYS = {"cursor": 0, "whole_passes": False, "cycle": None}
_LONG_LIST, _LONG_TEXT = 32, 1024


class StoredFeed:
    """A feed's `state_dict`, ready to be written, and the oldest format that can hold it.

    Every JSON object has one key, which says what it stands for, so a user's column cannot pose as a record. Arrays,
    long lists of token ids and long texts are stored apart, and once however often they come.
    """

    def __init__(self, state: Mapping[str, Any]) -> None:
        self.format = 1 if state.keys() <= _FIRST_KEYS.keys() else 2
        self._arrays: dict[str, np.ndarray] = {}
        self._lists: dict[int, Any] = {}  # by id(): a group's lines share one list of the prompt's ids
        self._values = {key: self._plain(value, ()) for key, value in (_FIRST_KEYS | dict(state)).items()}

    def write(self, folder: Path) -> list[Path]:
        (folder / _TEXT).write_text(json.dumps(self._values))
        if not self._arrays:
            return [folder / _TEXT]
        save_file(self._arrays, folder / _ARRAYS)
        return [folder / _TEXT, folder / _ARRAYS]

    def _plain(self, value: Any, inside: tuple[int, ...]) -> Any:
        """A value as JSON. What JSON has no form for becomes text, as it does in a log."""
        if isinstance(value, str) and len(value) >= _LONG_TEXT:
            return self._apart("text", np.frombuffer(value.encode(errors="surrogatepass"), np.uint8))
        if isinstance(value, str | int | float | None):
            return value
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.itemsize <= 8:
            return {"array": self._key(value)}
        if id(value) in inside:
            return str(value)
        inside = (*inside, id(value))
        if tag := _TAGS.get(type(value)):
            named = zip(_RECORDS[tag][1], (getattr(value, f.name) for f in dataclasses.fields(value)), strict=True)
            fields = {stored: own for stored, own in named if own is not None or stored not in _LATER_FIELDS}
            self.format = 2 if fields.keys() & _LATER_FIELDS else self.format
            return {tag: {stored: self._plain(own, inside) for stored, own in fields.items()}}
        if isinstance(value, Mapping):
            keys = (key if isinstance(key, str | int | float | None) else str(key) for key in value)
            return {"mapping": {key: self._plain(v, inside) for key, v in zip(keys, value.values(), strict=True)}}
        if isinstance(value, tuple):
            return {"tuple": [self._plain(inner, inside) for inner in value]}
        return self._list(value, inside) if isinstance(value, list) else str(value)

    def _list(self, value: list[Any], inside: tuple[int, ...]) -> Any:
        if id(value) in self._lists:
            return self._lists[id(value)]
        if len(value) < _LONG_LIST or set(map(type, value)) != {int} or not 0 <= min(value) <= max(value) < 2**31:
            return [self._plain(inner, inside) for inner in value]
        return self._lists.setdefault(id(value), self._apart("list", np.array(value, np.int32)))

    def _apart(self, kind: str, array: np.ndarray) -> dict[str, str]:
        self.format = 2
        return {kind: self._key(array)}

    def _key(self, array: np.ndarray) -> str:
        key = hashlib.sha256(f"{array.dtype}{array.shape}".encode() + array.tobytes()).hexdigest()[:24]
        if key not in self._arrays:
            self._arrays[key] = array.copy()
        return key


def read_feed_state(folder: Path) -> dict[str, Any]:
    """The `state_dict` that a checkpoint's folder holds."""
    arrays = load_file(folder / _ARRAYS) if (folder / _ARRAYS).exists() else {}
    unpacked: dict[tuple[str, str], Any] = {}

    def built(value: Any) -> Any:
        if isinstance(value, list):
            return [built(inner) for inner in value]
        if not isinstance(value, dict):
            return value
        ((kind, content),) = value.items()
        if kind in ("array", "list", "text"):
            if (kind, content) not in unpacked:
                unpacked[kind, content] = _unpacked(kind, arrays[content])
            return unpacked[kind, content]
        if kind == "tuple":
            return tuple(built(content))
        fields = {key: built(inner) for key, inner in content.items()}
        if kind == "mapping":
            return fields
        record, names = _RECORDS[kind]
        stored = zip(names, dataclasses.fields(record), strict=True)
        return record(**{field.name: fields[name] for name, field in stored if name in fields})

    return {key: built(value) for key, value in json.loads((folder / _TEXT).read_text()).items()}


def _unpacked(kind: str, array: np.ndarray) -> Any:
    if kind == "text":
        return array.tobytes().decode(errors="surrogatepass")
    return array.tolist() if kind == "list" else array
