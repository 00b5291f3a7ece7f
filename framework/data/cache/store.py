"""What the cache holds of a source: a summary of its rows, its examples, and their digest.

The examples lie end to end, beside an index into them and hashes of their starts, and all three are memory-mapped. A
continuation is stored without the start that it shares with the one before it, and its mask as the lengths of its runs.
So a conversation that became a sequence for each turn takes the room of its trie.

A picture that a row holds as bytes becomes a file of the store, named by its key. One that a row names stays where it
is, and the store notes how that file stood, so that it knows when it is out of date.
"""

import hashlib
import itertools
import json
import struct
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter
from safetensors.numpy import load, save

from framework.data.example import Continuation, Example, PromptForm
from framework.data.picture import Picture
from framework.data.read.raw_row import BLANK, FAILED, NO_CALL, TOO_LONG, quoted
from framework.data.rows.pictures import stamp
from framework.data.rows.shapes import UNDESIRABLE
from framework.data.tokenize.encoder import Outcome
from framework.data.tokenize.lengths import sequence_length
from framework.data.trie import BLOCK, block_hashes, common_length, trie_size
from framework.errors import UserError
from framework.system.disk import is_intact, seal

BAD = "a mistake in the row"  # the reason under which bad rows are counted
_UNWANTED = (BLANK, UNDESIRABLE, FAILED, NO_CALL)  # rows that are no loss
_MOST_COLUMNS = 20  # that a summary names
INDEX = np.dtype(
    [
        ("end", "<i8"),  # of its bytes
        ("row", "<i8"),
        ("prompt_key", "<u8"),
        ("prompt", "<i4"),
        ("continuations", "<i4"),
        ("tokens", "<i4"),  # the prompt once, and all continuations
        ("distinct", "<i4"),  # in the trie of its sequences, as a pack holds it
        ("longest", "<i4"),
        ("trained", "<i4"),
        ("pictures", "<i4"),  # distinct ones
        ("form", "i1"),  # its prompt's place in `_FORMS`
        ("turns", "?"),  # whether its continuations are one conversation's
    ]
)
# What the digest takes of that, where `end` is of the example's `_digested` bytes. It is part of the checkpoint format.
_COUNTS = ("prompt", "continuations", "tokens", "longest", "trained")
_OUTLINE = [("end", "<i8"), ("row", "<i8"), ("prompt_key", "<u8"), *((name, "<i4") for name in _COUNTS)]
_LABELS = (False, True, None)
_FORMS = (None, *get_args(PromptForm))
_FILES = ("contents.json", "index.bin", "examples.bin", "hashes.bin", "stamps.jsonl")
_PICTURES = "pictures"  # a folder of the store, and an entry among an example's arrays
_HEADER = 4  # numbers for each continuation


@dataclass
class SourceSummary:
    """The counts of a source's rows: their shapes and lengths, and why any were dropped."""

    name: str
    max_length: int | None = None
    reserve: int = 0  # tokens of `max_length` that are kept for generation
    rows: int = 0
    examples: int = 0  # one for each kept row, or for each of its pieces
    longest: int = 0
    pictures: int = 0  # counted again in each row that has them
    estimated: bool = False  # whether some row's length was scaled up from a part of it
    shapes: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)  # about rows that were kept
    first: dict[str, str] = field(default_factory=dict)  # where each reason or note first applied
    lengths: Counter[int] = field(default_factory=Counter)  # rows by the power of two at or above their length
    unused: list[str] = field(default_factory=list)
    unused_keys: list[str] = field(default_factory=list)  # of messages
    remarks: list[str] = field(default_factory=list)

    @property
    def kept(self) -> int:
        return self.rows - self.dropped.total()

    def count(self, outcome: Outcome, where: str) -> None:
        """Adds the row that comes next."""
        self.rows += 1
        self.estimated |= outcome.estimated
        if outcome.length is not None:
            self.longest = max(self.longest, outcome.length)
            self.lengths[1 << (outcome.length - 1).bit_length()] += 1
        if not outcome.examples:
            reason = outcome.dropped or BAD
            self.dropped[reason] += 1
            self.first.setdefault(reason, f"{where}: {outcome.bad}" if outcome.bad else where)
            return
        self.examples += len(outcome.examples)
        self.pictures += sum(len(example.pictures) for example in outcome.examples)
        self.shapes[str(outcome.shape)] += 1
        self._add_unused(outcome)
        for note in sorted(outcome.notes):
            self.notes[note] += 1
            self.first.setdefault(note, where)

    def add(self, later: "SourceSummary") -> None:
        """Adds the counts of the rows that come next."""
        for name in ("rows", "examples", "pictures", "shapes", "dropped", "notes", "lengths"):
            setattr(self, name, getattr(self, name) + getattr(later, name))
        self.longest, self.estimated = max(self.longest, later.longest), self.estimated or later.estimated
        self.first = later.first | self.first
        self._add_unused(later)

    def _add_unused(self, later: "SourceSummary | Outcome") -> None:
        self.unused = list(dict.fromkeys([*self.unused, *later.unused]))[:_MOST_COLUMNS]
        self.unused_keys = list(dict.fromkeys([*self.unused_keys, *later.unused_keys]))[:_MOST_COLUMNS]

    def lines(self) -> Iterator[str]:
        """The summary as it is shown at start-up."""
        shapes = [shape if len(self.shapes) == 1 else f"{count:,} {shape}" for shape, count in self.shapes.items()]
        pieces = f", as {self.examples:,} pieces" * (self.examples > self.kept)
        pieces += f", with {self.pictures:,} pictures" * bool(self.pictures)
        yield f"{self.name}: {self.kept:,} of {self.rows:,} rows kept{pieces}; shape: {', '.join(shapes)}"
        for reason, count in self.dropped.most_common():
            yield f"  {count:,} dropped: {self._explained(reason)}; first at {self.first[reason]}"
        for note, count in self.notes.most_common():
            yield f"  {count:,} {note}; first at {self.first[note]}"
        if self.unused:
            yield f"  columns not used: {', '.join(map(quoted, self.unused))}"
        if self.unused_keys:
            yield f"  keys of messages not used: {', '.join(map(quoted, self.unused_keys))}"
        yield from (f"  {remark}" for remark in self.remarks)

    def check(self, max_dropped: float) -> None:
        """Stops a run that would train on much less than the user believes."""
        lost = Counter({reason: n for reason, n in self.dropped.items() if reason not in _UNWANTED})
        wanted = self.kept + lost.total()
        if self.kept and lost.total() / wanted <= max_dropped:
            return
        if not self.rows:
            raise UserError(f"{self.name} has no rows")
        reasons = "; ".join(
            f"{count:,}: {self._explained(reason)}, first at {self.first[reason]}"
            for reason, count in (lost or self.dropped).most_common()
        )
        remedies = [self.length_remedy(self.longest)] if TOO_LONG in lost else ["mend the rows"]
        if not self.kept:
            raise UserError(f"{self.name}: none of its {self.rows:,} rows is left ({reasons}); {remedies[0]}")
        share = lost.total() / wanted
        remedies.append(f"allow the loss with data.max_dropped={-(-100 * lost.total() // wanted) / 100:g}")
        raise UserError(
            f"{self.name}: {lost.total():,} of {wanted:,} rows ({share:.1%}) would be dropped ({reasons}); "
            + ", or ".join(remedies)
        )

    def length_remedy(self, length: int) -> str:
        """The settings that would make room for a sequence of `length` tokens."""
        generation = ", lower generation.max_new_tokens" if self.reserve else ""
        about = "about " if self.estimated else ""
        return f"raise data.max_length to {about}{length + self.reserve}{generation} or set data.overlong=truncate"

    def _explained(self, reason: str) -> str:
        if reason != TOO_LONG:
            return reason
        room = f" less {self.reserve:,} to generate" if self.reserve else ""
        return f"longer than data.max_length={self.max_length}{room}"


class Store:
    """One source's examples, by position. `is_whole` says whether a folder holds one."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        contents = json.loads((folder / "contents.json").read_text())
        self.fingerprint: str = contents["fingerprint"]
        self.summary = TypeAdapter(SourceSummary).validate_python(contents["summary"])
        self.index = _mapped(folder / "index.bin", INDEX)
        self._data = _mapped(folder / "examples.bin", np.dtype(np.uint8))
        self.hashes = _mapped(folder / "hashes.bin", np.dtype("<u4"))  # of each block of each longest sequence

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, position: int) -> Example:
        start = self.index[position - 1]["end"] if position else 0
        return _decoded(self._data[start : self.index[position]["end"]], self.index[position], self.folder)

    def changes(self) -> str | None:
        """A digest of how its pictures' files stand now, if any has changed since the store was made."""
        digest, changed = hashlib.sha256(), False
        with (self.folder / "stamps.jsonl").open() as lines:
            for name, then in map(json.loads, lines):
                now = stamp(self.folder / name) if name else str(Path.cwd())
                if name.startswith(_PICTURES):  # the store's own, whose size will do, so that a cache may be copied
                    now = now.partition(" ")[0]
                changed |= now != then
                digest.update(ascii(now).encode())
        return digest.hexdigest() if changed else None


def _mapped(file: Path, dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.asarray(np.memmap(file, dtype, "r")) if file.stat().st_size else np.empty(0, dtype)


@dataclass
class Block:
    """Consecutive examples, on their way into the store in `folder`. Pictures held as bytes go there at once."""

    folder: Path
    summary: SourceSummary  # of their rows
    done: float  # the share of the source that has been read
    data: bytearray = field(default_factory=bytearray)
    entries: list[tuple[int, ...]] = field(default_factory=list)  # of the index, with `end` counted in `data`
    hashes: bytearray = field(default_factory=bytearray)  # of the start of each one's longest sequence
    digested: list[bytes] = field(default_factory=list)
    # Of its pictures' files, and under "" the folder from which their paths were followed.
    stamps: dict[str, str] = field(default_factory=dict)

    def add(self, example: Example, prompt_key: int) -> None:
        if example.pictures:
            example = replace(example, pictures={key: self._filed(own) for key, own in example.pictures.items()})
        self.data += _encoded(example)
        self.digested.append(_digested(example))
        prompt, sides, length = len(example.prompt), example.continuations, sequence_length(example)
        tokens = prompt + sum(len(side.ids) for side in sides)
        distinct = trie_size([example]) if len(sides) > 1 else tokens
        trained = sum(int(np.count_nonzero(side.trained)) for side in sides)
        counts = prompt, len(sides), tokens, distinct, length, trained, len(example.pictures)
        marks = _FORMS.index(example.prompt_form), example.first_turn == 0
        self.entries.append((len(self.data), example.row, prompt_key, *counts, *marks))
        if length >= BLOCK:
            keyed = example.keyed() if example.pictures else example
            longest = sorted((side.ids for side in keyed.continuations), key=len)[-1:]
            self.hashes += block_hashes(np.concatenate([keyed.prompt, *longest])).tobytes()

    def _filed(self, picture: Picture) -> Picture:
        if not isinstance(picture.source, bytes):
            return picture
        name = f"{_PICTURES}/{picture.key}"
        (self.folder / _PICTURES).mkdir(exist_ok=True)
        with suppress(FileExistsError), (self.folder / name).open("xb") as file:
            self.stamps[name] = str(file.write(picture.source))
        return replace(picture, source=name)


def _encoded(example: Example) -> bytes:
    """An example's bytes: a header for each continuation, the prompt, each one's own ids and runs, columns, streams.

    A header is the label, how many ids are those of the continuation before, how many are its own, and the number of
    runs in the mask. The first run is untrained, and may be empty.
    """
    headers, parts, before = [], [example.prompt], example.prompt[:0]
    for side in example.continuations:
        shared = common_length(before, side.ids)
        edges = np.flatnonzero(side.trained != np.append(False, side.trained[:-1])).tolist()
        runs = [end - start for start, end in itertools.pairwise([0, *edges, len(side.ids)])]
        headers += [_LABELS.index(side.label), shared, len(side.ids) - shared, len(runs)]
        parts += [side.ids[shared:], np.array(runs)]
        before = side.ids
    columns = json.dumps(example.columns, default=str).encode() if example.columns else b""
    arrays = dict(example.stream_arrays())
    if example.pictures:
        arrays[_PICTURES] = np.frombuffer(json.dumps(list(map(astuple, example.pictures.values()))).encode(), np.uint8)
    streams = b"\0" + save(arrays) if arrays else b""
    return np.concatenate([np.array(headers, int), *parts], dtype="<i4").tobytes() + columns + streams


def _decoded(data: NDArray[np.uint8], entry: np.void, folder: Path) -> Example:
    """The example that `_encoded` gave `data` for, and that has this entry in the index. It holds no view of `data`."""
    _, row, _, prompt_length, count, *_, form, turns = entry.item()
    numbers = data[: len(data) - len(data) % 4].view("<i4")
    start = _HEADER * count + prompt_length
    prompt, continuations = numbers[_HEADER * count : start].copy(), []
    ids = prompt[:0]
    for label, shared, own, runs in numbers[: _HEADER * count].reshape(count, _HEADER).tolist():
        ids = np.concatenate([ids[:shared], numbers[start : start + own]])
        trained = (np.arange(runs) % 2 == 1).repeat(numbers[start + own : start + own + runs])
        continuations.append(Continuation(ids, trained, _LABELS[label]))
        start += own + runs
    columns, _, streams = data[4 * start :].tobytes().partition(b"\0")
    kept, turn = json.loads(columns or b"{}"), 0 if turns else None
    example = Example(row, prompt, tuple(continuations), kept, first_turn=turn, prompt_form=_FORMS[form])
    if not streams:
        return example
    arrays = load(streams)
    listed = json.loads(arrays[_PICTURES].tobytes()) if _PICTURES in arrays else ()
    pictures = {
        key: Picture(key, str((folder / source).absolute()), tokens, tuple(grid), tuple(size))
        for key, source, tokens, grid, size in listed
    }
    return replace(example.with_stream_arrays(arrays), pictures=pictures)


def _digested(example: Example) -> bytes:
    """What an example adds to the digest by which a checkpoint knows its training data again.

    That is part of the checkpoint format, so it is taken from the example and not from `_encoded`, which is free to
    change. Whatever an example gains later may enter it only for the examples that have it.
    """
    sides = example.continuations
    parts = [struct.pack("<2i", len(side.ids), _LABELS.index(side.label)) for side in sides]
    parts += [ids.astype("<i4", copy=False).tobytes() for ids in (example.prompt, *(side.ids for side in sides))]
    parts += [side.trained.tobytes() for side in sides]
    parts += [json.dumps(example.columns, default=str).encode()] if example.columns else []
    return b"".join(parts + [key.encode() + values.tobytes() for key, values in example.stream_arrays()])


def write(folder: Path, blocks: Iterable[Block], summary: SourceSummary) -> None:
    """Writes a store into `folder`. `summary` is saved last, so reading `blocks` may fill it in."""
    content, outlines, size, digested = hashlib.sha256(), hashlib.sha256(), 0, 0
    with (
        (folder / "examples.bin").open("wb") as examples,
        (folder / "index.bin").open("wb") as index,
        (folder / "hashes.bin").open("wb") as hashes,
        (folder / "stamps.jsonl").open("w") as stamps,
    ):
        for block in blocks:
            entries = np.array(block.entries, INDEX)
            entries["end"] += size
            size += examples.write(block.data)
            index.write(entries.tobytes())
            hashes.write(block.hashes)
            stamps.writelines(json.dumps(entry) + "\n" for entry in block.stamps.items())

            outline = entries[[name for name, _ in _OUTLINE]].astype(_OUTLINE)
            outline["end"] = digested + np.cumsum(list(map(len, block.digested)))
            digested += sum(map(len, block.digested))
            content.update(b"".join(block.digested))
            outlines.update(outline.tobytes())
    fingerprint = hashlib.sha256(content.digest() + outlines.digest()).hexdigest()
    (folder / "contents.json").write_text(json.dumps({"fingerprint": fingerprint, "summary": vars(summary)}))
    for name in _FILES:
        seal(folder / name)


def is_whole(folder: Path) -> bool:
    """Whether `folder` holds a store, as it was written."""
    return all(is_intact(folder / name) for name in _FILES)
