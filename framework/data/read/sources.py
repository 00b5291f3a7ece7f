"""Where rows come from: files, folders, globs, and the generated task."""

import glob
import hashlib
import json
import os
import random
import re
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from filelock import FileLock

from framework.config import registry
from framework.config.data import SourceConfig
from framework.data.example import RowKind
from framework.data.read.files import read_file
from framework.data.read.hub import HubSource, choose_split
from framework.data.read.raw_row import FORMATS, RawRow, format_of, is_hub_id
from framework.errors import UserError, first_line
from framework.system.disk import cache_dir, writing


def names_function(path: str) -> bool:
    """Whether `path` is spelt like a function's name."""
    return bool(re.fullmatch(r"(.+\.py|\w+(\.\w+)*):[^\W\d]\w*", path))


@dataclass(frozen=True)
class FunctionSource:
    """A `DataSource` for the rows that a function returns or yields. It must give the same rows at every call."""

    name: str
    rows: tuple[str, ...]  # as JSON

    @classmethod
    def of(cls, given: SourceConfig, key: str) -> "FunctionSource":
        """Calls the function that `given` names. `key` is the setting to name in errors."""
        setting = f"{key}={given.path}"
        if given.subset or given.split not in (None, "train"):
            raise UserError(f"{setting} is a function, which has no subsets or splits; remove those")
        function = registry.load("data", given.path, key)
        try:
            rows, again = (tuple(map(json.dumps, function())) for _ in range(2))
        except Exception as error:  # the user's code
            raise UserError(
                f"{setting} failed ({first_line(error)}); it should take no arguments, and give rows of plain values"
            ) from error
        # Each rank calls it, and so does a resumed run.
        if rows != again:
            raise UserError(f"{setting} gave different rows when it was called twice; give its randomness a fixed seed")
        return cls(given.path, rows)

    def identity(self) -> str:
        return hashlib.sha256("\n".join(self.rows).encode()).hexdigest()

    def raw_rows(self, columns: Collection[str], remarks: list[str]) -> Iterator[RawRow]:
        for index, row in enumerate(self.rows):
            yield RawRow(f"{self.name}, row {index}", "json", row, len(row), (index + 1) / len(self.rows))


_SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_NOT_ROWS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_NOTES = re.compile(r"readme|licen[cs]e|notice|copying|citation|changelog|requirements", re.IGNORECASE)
_REMEMBER_DIGEST_ABOVE = 2**24  # bytes
_SETTLED_SECONDS = 2


class DataSource(Protocol):
    """Something that holds rows: some files, a hub data set or the generated task."""

    @property
    def name(self) -> str: ...

    def identity(self) -> Any:
        """Plain values that change whenever the rows do."""

    def raw_rows(self, columns: Collection[str], remarks: list[str]) -> Iterator[RawRow]:
        """The rows in order. `columns` are the names that mark a table's header; guesses are added to `remarks`."""


@dataclass(frozen=True)
class DemoSource:
    """A `DataSource` for the generated task."""

    kind: RowKind
    name: str = "the generated task"

    def identity(self) -> list[str]:
        from framework.data.read.sources import demo_rows

        return [json.dumps(row) for row in demo_rows(self.kind)]

    def raw_rows(self, columns: Collection[str], remarks: list[str]) -> Iterator[RawRow]:
        rows = self.identity()
        for index, row in enumerate(rows):
            yield RawRow(f"{self.name}, row {index}", "json", row, len(row), (index + 1) / len(rows))


@dataclass(frozen=True)
class FileSource:
    """A `DataSource` for files, which are read one after another."""

    name: str
    files: tuple[Path, ...]
    encoding: str | None
    documents: bool = False  # whether a .txt file is one row
    left_out: str = ""  # names the other splits of a folder, and the files in no known format

    def identity(self) -> Any:
        try:
            contents = [(str(file), _digest(file)) for file in self.files]
            return [self.encoding, self.documents, contents, self.left_out]
        except OSError as error:
            raise UserError(f"{error.filename} cannot be read: {error.strerror}") from error

    def raw_rows(self, columns: Collection[str], remarks: list[str]) -> Iterator[RawRow]:
        if self.left_out:
            remarks.append(f"read {_listed(self.files)}; left out {self.left_out}")
        for number, file in enumerate(self.files):
            for where, origin, value, size, done in read_file(file, self.encoding, columns, remarks, self.documents):
                yield RawRow(where, origin, value, size, (number + done) / len(self.files))


def find_source(given: SourceConfig, key: str, evaluation: bool, quiet: bool) -> DataSource:
    """The source that `given` names. `key` is the setting to name in errors."""
    path = Path(os.path.expanduser(given.path))  # noqa: PTH111 (pathlib raises for an unknown user)
    setting = f"{key}={given.path}"
    if given.revision and not is_hub_id(given.path):
        raise UserError(f"{setting} is not on the hub, and so has no revisions; remove data.revision")
    if os.path.isdir(path):  # noqa: PTH112 (and for a name that is too long)
        return _folder(path, given, setting, evaluation)
    if os.path.isfile(path):  # noqa: PTH113
        found = files = [path]
    elif os.path.exists(path):  # noqa: PTH110
        raise UserError(f"{setting} is a pipe or a device, and cannot be read twice; save the rows to a file")
    elif names_function(given.path):
        return FunctionSource.of(given, key)
    elif re.search(r"[*?\[]", given.path):
        found = sorted(filter(Path.is_file, map(Path, glob.glob(str(path), recursive=True))))  # noqa: PTH207
        files = _row_files(found, given, setting) or found
        if not files:
            raise UserError(f"{setting} matches no file")
    elif is_hub_id(given.path):
        return HubSource(given, setting, evaluation, quiet)
    else:
        raise UserError(f"{setting} does not exist (looked from {Path.cwd()})")
    if given.subset or given.split not in (None, "train"):
        raise UserError(f"{setting} names files, which have no subsets or splits; give their folder, or remove those")
    return FileSource(given.path, tuple(files), given.encoding, given.sample_by == "document", _left_out(found, files))


def _folder(folder: Path, given: SourceConfig, setting: str, evaluation: bool) -> FileSource:
    """The files of one split of a folder."""
    if given.subset:
        folder /= given.subset
        if not folder.is_dir():
            raise UserError(f"{setting} has no folder for the subset {given.subset!r}")
    inside = (file for file in folder.rglob("*") if not any(p.startswith(".") for p in file.relative_to(folder).parts))
    found = sorted(filter(Path.is_file, inside))
    files = _row_files(found, given, setting)
    if not files:
        raise UserError(f"{setting} holds no file that ends in one of {', '.join(FORMATS)}")

    splits: dict[str, list[Path]] = {}
    for file in files:
        splits.setdefault(_split_of(file.relative_to(folder), given.split), []).append(file)
    if unnamed := splits.pop("", None):
        if "train" in splits:
            doubtful = [] if evaluation else unnamed
        else:  # `test.jsonl` is a split beside any file, but `unit_test_writing.jsonl` is only beside a training split
            doubtful = [file for own in splits.values() for file in own if not _is_split(file.relative_to(folder))]
        if doubtful and not given.split:
            raise UserError(
                f"{setting} has files that name a split and files that do not, so it is unclear whether to read "
                f"{_listed(doubtful)}; give the path as '{folder}/**' to read every file, or set "
                f"{'data.eval_split' if evaluation else 'data.split=train'} to read one split"
            )
        splits.setdefault("train", unnamed)
    chosen = splits[choose_split(list(splits), given.split, evaluation, setting)]
    name = given.path if len(splits) == 1 else f"{given.path} ({_listed(chosen)})"
    return FileSource(name, tuple(chosen), given.encoding, given.sample_by == "document", _left_out(found, chosen))


def _row_files(found: list[Path], given: SourceConfig, setting: str) -> list[Path]:
    """The files that hold rows. A .txt beside other formats may be data or a note, so the user must say."""
    files = [file for file in found if format_of(file) in FORMATS and not _is_note(file)]
    texts = [file for file in files if format_of(file) == ".txt"]
    if 0 < len(texts) < len(files) and given.sample_by != "document":
        raise UserError(
            f"{setting} has {_listed(texts)} beside files of other formats; set data.sample_by=document to read each "
            ".txt file as one row, or list the files to read, as in \"data.path=['rows/*.jsonl','rows/*.txt']\""
        )
    return files


def _is_note(file: Path) -> bool:
    """Whether a file is one that comes with data: a licence, or the notes and caches of `datasets`."""
    about = file.suffix.lower() in ("", ".txt", ".md") and _NOTES.fullmatch(file.stem)
    return bool(about) or file.name in _NOT_ROWS or file.match("cache-*.arrow")


def _left_out(found: list[Path], read: list[Path]) -> str:
    return _listed([file for file in sorted(set(found) - set(read)) if not _is_note(file)])


def _is_split(file: Path) -> bool:
    """Whether a file or a folder above it has a split's name and nothing else, but for a shard's number."""
    names = (re.split(r"[-_]?\d|\.", part.lower())[0] for part in file.parts)
    return any(name in words for name in names for words in _SPLIT_WORDS.values())


def _split_of(file: Path, asked: str | None) -> str:
    """The split that a file's name or folder gives it, by the hub's conventions."""
    for split, words in {**({asked: (asked,)} if asked else {}), **_SPLIT_WORDS}.items():
        if any(re.search(rf"(?<![a-z]){re.escape(word.lower())}(?![a-z])", str(file).lower()) for word in words):
            return split
    return ""


def _listed(files: Collection[Path]) -> str:
    names = [file.name for file in files]
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _digest(file: Path) -> str:
    """The hash of a file's content. A large file's is remembered, so that not every rank reads it at every start."""
    status = file.stat()
    # A file that was written just now could change again within one tick of the file system's clock.
    if status.st_size < _REMEMBER_DIGEST_ABOVE or time.time() - status.st_ctime < _SETTLED_SECONDS:
        return _read_digest(file)
    memo = cache_dir("digests") / hashlib.sha256(os.fsencode(file.resolve())).hexdigest()
    stamp = f"{status.st_size} {status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}"
    with writing(memo), FileLock(f"{memo}.lock"):
        digest, _, known = (memo.read_text(errors="replace") if memo.exists() else "").partition(" ")
        if known != stamp or not re.fullmatch(r"[0-9a-f]{64}", digest):
            digest = _read_digest(file)
            memo.write_text(f"{digest} {stamp}")
    return digest


def _read_digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


_ROWS = 80
_QUESTIONS = ("What is {} plus {}?", "What is {} + {}?", "Add {} and {}.", "What is the sum of {} and {}?")


def demo_rows(kind: RowKind) -> list[dict[str, Any]]:
    """The task's rows. A small model knows these sums, but tends to wander off before it gives one."""
    problems = [(question, a, b) for question in _QUESTIONS for a in range(1, 6) for b in range(1, 6)]
    rows = []
    for question, a, b in random.Random(0).sample(problems, _ROWS):
        row: dict[str, Any] = {"prompt": [{"role": "user", "content": question.format(a, b)}]}
        bare = [{"role": "assistant", "content": str(a + b)}]
        if kind == "prompts":
            row["answer"] = str(a + b)
        elif kind == "completions":
            row["completion"] = bare
        else:
            row["chosen"] = bare
            row["rejected"] = [{"role": "assistant", "content": f"The sum of {a} and {b} is {a + b}."}]
        rows.append(row)
    return rows
