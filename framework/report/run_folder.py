"""The files of a run, which only rank 0 writes: its config, its lock, and its logs, which may be huge or damaged."""

import bisect
import codecs
import errno
import fcntl
import json
import math
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import yaml

from framework.checkpoint import folders
from framework.checkpoint.folders import MANIFEST, step_name
from framework.checkpoint.migrate import upgraded_settings
from framework.config import Config
from framework.config.run import CheckpointConfig, usual_sign
from framework.errors import UserError
from framework.system.disk import deleted, replace_text, replaced, writing
from framework.system.redaction import stored_settings

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # ten times as fast, for a search through many runs
_LINE = re.compile(rb'\{"step": (\d+)')
LOGS = ("metrics.jsonl", "rollouts.jsonl", "eval.jsonl")
EVAL_ROLLOUTS = "eval_rollouts.jsonl"
_HEADING = "# The resolved settings of a run of Longrein, less its secrets.\n"
_CONFIGS = ("config.yaml", "run-config.yaml")  # the second is for a run whose folder has come to hold a user's own
SELECTION = "selection.json"  # in best/
_EVALUATED = rb'\{"step": 0, "model": |\Z'  # how the eval.jsonl of task=eval begins
_LOCK_SECONDS = 3  # the ranks of a run that was just killed take a moment to go


@dataclass(frozen=True)
class RunFolder:
    """A run's folder. Only where `writes` is set, which is on rank 0, do its methods change anything."""

    path: Path
    writes: bool = True
    online: bool = False  # whether the run samples; any other leaves a file called eval_rollouts.jsonl alone

    @property
    def logs(self) -> tuple[str, ...]:
        return (*LOGS, EVAL_ROLLOUTS) if self.online else LOGS

    @property
    def final(self) -> Path:
        return self.path / "final"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def best(self) -> Path:
        return self.path / "best"

    @property
    def identity_file(self) -> Path:
        """What the run was begun with, for when there is no checkpoint to ask."""
        return self.path / ".identity.json"

    @property
    def unrecorded_mark(self) -> Path:
        """A file that exists while `final` holds a model whose last evaluation is still to be made."""
        return self.path / ".unrecorded"

    @property
    def config_file(self) -> Path:
        """Where the run's settings are, or are to go."""
        own = (file for name in _CONFIGS if not os.path.lexists(file := self.path / name) or _settings_in(file))
        return next(own, self.path / _CONFIGS[1])

    @property
    def begun(self) -> bool:
        """Whether a training run has begun here. A config.yaml alone may be a copy that a user has made."""
        if os.path.lexists(self.identity_file) or any(self.checkpoints.glob("step-*/checkpoint.json")):
            return True
        return any(os.path.lexists(self.path / name) for name in (".id", "status.json")) and self.config() is not None

    @property
    def finished(self) -> bool:
        whole = folders.is_whole(self.final) and not self.unrecorded_mark.exists()
        return whole and ((self.path / ".id").exists() or self.begun)

    def exported(self, step: int) -> Path:
        return self.path / "exports" / step_name(step)

    def check_own(self, saving: CheckpointConfig) -> None:
        """Raises UserError if training here would change anything that no run wrote."""
        if re.search("[\ud800-\udfff]", str(self.path)):  # as Python reads such bytes
            raise UserError(f"run.dir={self.path} is not UTF-8, and weights cannot be saved there; choose another")
        begun, path = self.begun, self.path
        files = [path / "status.json", path / "report.html", *path.glob("logs/rank-*.log")]
        foreign = [*filter(folders.is_foreign, files), *self.foreign_logs(self.logs)]
        if not (begun or self._is_evaluation) and os.path.lexists(path / _CONFIGS[0]):
            foreign.insert(0, path / _CONFIGS[0])

        exports = _steps_in(path / "exports") if saving.export_every else []
        models = dict.fromkeys([self.final, *exports], begun)
        if saving.best_metric is not None:
            models[self.best] = (self.best / SELECTION).exists()
        foreign += [at for at, own in models.items() if not (folders.is_vacant(at) or (own and at.is_dir()))]
        foreign += [at for at in _steps_in(self.checkpoints) if not folders.is_checkpoint(at)]
        parents = [self.checkpoints, path / "logs", *([path / "exports"] if saving.export_every else [])]
        folders.refuse_foreign(foreign + [at for at in parents if os.path.lexists(at) and not at.is_dir()])

    def foreign_logs(self, names: Iterable[str]) -> list[Path]:
        """Those of these logs that no run wrote. Outside a run's folder, a line with a step is not proof enough."""
        of_a_run = self.begun or self._is_evaluation
        return [
            log
            for name in names
            if folders.is_foreign(log := self.path / name)
            or not (of_a_run or not log.exists() or re.match(_EVALUATED, folders.head(log)))
        ]

    def check_present(self) -> None:
        """Raises UserError if the folder has gone since the run began, so that no half of a run is put in its place."""
        if not (self.path / ".id").exists():
            raise deleted(self.path)

    def begin(self, config: Config, kept: Mapping[str, int] | None = None, origin: Path | None = None) -> None:
        """Writes the config. Each log is left with its lines up to the step in `kept`, taken from the run `origin`."""
        if not self.writes:
            return
        values = stored_settings(config.to_dict())
        values["run"]["dir"] = str(self.path)
        self._create()
        with writing(self.path):
            replace_text(self.config_file, _HEADING + yaml.safe_dump(values, sort_keys=False, allow_unicode=True))
            for name in self.logs:
                source = (origin or self.path) / name
                if kept is None or not source.exists():
                    (self.path / name).unlink(missing_ok=True)
                else:
                    keep_until(kept[name], source, self.path / name)

    @contextmanager
    def replacing(self, name: str) -> Iterator[IO[str]]:
        """Opens a task's own file for writing. It appears once it is whole, and never in place of a user's file."""
        path = self.path / name
        folders.refuse_foreign(filter(folders.is_foreign, [path]))
        self._create()
        with writing(path), replaced(path) as partial:
            with partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
                yield file
            folders.record(name, partial)

    def append(self, name: str, lines: Iterable[Mapping[str, Any]]) -> None:
        if self.writes and (text := "".join(json_line(line) for line in lines)):
            with writing(self.path / name), (self.path / name).open("a", encoding="utf-8") as file:
                file.write(text)

    @contextmanager
    def appending(self, name: str) -> Iterator[Callable[[Iterable[Mapping[str, Any]]], None]]:
        """Gives a function that takes lines for a log. They wait on disk, and are added only if the block succeeds."""
        if not self.writes:
            yield lambda lines: None
            return
        self._create()
        with writing(self.path / name):
            held = tempfile.TemporaryFile(dir=self.path)  # noqa: SIM115 (closed below)

        def add(lines: Iterable[Mapping[str, Any]]) -> None:
            with writing(self.path / name):
                held.writelines(json_line(line).encode() for line in lines)

        try:
            yield add
            with writing(self.path / name), (self.path / name).open("ab") as file:
                held.seek(0)
                shutil.copyfileobj(held, file)
        finally:
            with suppress(OSError):  # on a full disk, it would try again to write what has failed
                held.close()

    def read(self, name: str) -> Iterator[dict[str, Any]]:
        """The whole lines of a log, which may be absent."""
        return filter(None, (parsed(line) for _, line in whole_lines(self.path / name)))

    def last_metrics(self) -> dict[str, float]:
        """The last value of each metric."""
        lines = self.read("metrics.jsonl")
        return {name: math.nan if value is None else value for line in lines for name, value in line.items()}

    def config(self) -> dict[str, dict[str, Any]] | None:
        """The run's stored settings, or None if they are missing or unreadable."""
        return next(filter(None, (_settings_in(self.path / name) for name in _CONFIGS)), None)

    def identity(self) -> dict[str, Any] | None:
        """The stored fields of the run's `Identity`. If only config.yaml is left, they hold no digests."""
        manifests = (path / MANIFEST for path in folders.saved_in(self.checkpoints))
        if record := folders.first_record([self.identity_file]) or folders.first_record(manifests):
            return record
        return {"config": settings, "contents": {}, "code": {}} if self.begun and (settings := self.config()) else None

    def identifier(self) -> str:
        """A random name for the run, which stays the same for as long as the folder lasts."""
        file = self.path / ".id"
        if not file.exists():
            with writing(file):
                replace_text(file, uuid.uuid4().hex[:16])
        return file.read_text()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other runs out of the folder. The system drops the lock with the process, however that ends."""
        self._create()
        with writing(self.path):
            file = (self.path / ".lock").open("a")
        with file:
            self._lock(file, fcntl.LOCK_EX)
            yield

    def check_free(self) -> None:
        """Raises UserError if another run holds the folder."""
        if (self.path / ".lock").exists():
            with (self.path / ".lock").open() as file:
                self._lock(file, fcntl.LOCK_SH)

    @property
    def _is_evaluation(self) -> bool:
        """Whether task=eval has made this its own folder."""
        return (
            os.path.lexists(self.path / "metrics.jsonl") and (self.config() or {}).get("task", {}).get("name") == "eval"
        )

    def _lock(self, file: IO[str], kind: int) -> None:
        """Takes the lock with lockf, because NFS honours it and forked helpers do not inherit it."""
        deadline = time.monotonic() + _LOCK_SECONDS
        while True:
            try:
                return fcntl.lockf(file, kind | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno not in (errno.EAGAIN, errno.EACCES):
                    return  # a file system without locks
            if time.monotonic() > deadline:
                raise UserError(
                    f"another run is using run.dir={self.path} (its status.json says where); stop it, or choose "
                    "another run.dir"
                )
            time.sleep(0.1)

    def _create(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"run.dir={self.path} cannot be written ({error.strerror}); choose another") from error


def _steps_in(parent: Path) -> list[Path]:
    return sorted(path for path in parent.glob("step-*") if re.fullmatch(r"step-\d{6,}", path.name))


def _settings_in(file: Path) -> dict[str, dict[str, Any]] | None:
    try:
        values: dict[str, dict[str, Any]] = yaml.load(file.read_bytes(), _LOADER)
    except (OSError, ValueError, RecursionError, yaml.YAMLError):
        return None
    return upgraded_settings(values) if folders.is_resolved_config(values) else None


def check_mode(config: Config, metric: str | None, mode: str, key: str) -> None:
    """Raises UserError if a new run would have to guess which way is better. Errors call the mode `key`."""
    if metric is not None and mode == "auto" and not usual_sign(metric) and not RunFolder(config.run_dir).begun:
        raise UserError(f"the name {metric} does not say whether lower or higher is better; set {key} to min or max")


def json_line(line: Mapping[str, Any]) -> str:
    """A log's line. Its step, if any, comes first, for `whole_lines`, and a value that is not finite becomes null."""
    finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in line.items()}
    return json.dumps({key: line[key] for key in ("step",) if key in line} | finite, default=str) + "\n"


def whole_lines(log: Path, start: int = 0) -> Iterator[tuple[int, bytes]]:
    """A log's whole lines with their steps, from byte `start` on. Only odd ones are parsed, as it may be gigabytes."""
    with suppress(FileNotFoundError), log.open("rb") as file:
        if start:
            file.seek(start - 1)
            file.readline()
        for line in file:
            if (found := _LINE.match(line)) and line.endswith(b"}\n") and b"\0" not in line:
                yield int(found[1]), line
                continue
            for piece in re.findall(rb"[^\0\r\n]+", line.removeprefix(codecs.BOM_UTF8)):
                if (found := _LINE.match(piece)) and parsed(piece) is not None:
                    yield int(found[1]), piece + b"\n"


def lines_from(log: Path, step: int) -> Iterator[bytes]:
    """A log's whole lines from those of `step` on, which are found by bisection."""
    return (line for _, line in whole_lines(log, _start_of(log, step)))


def step_range(log: Path) -> range:
    """From the step of a log's first line to that of its last."""
    if not (end := _start_of(log, math.inf)):
        return range(0)
    return range(next(whole_lines(log))[0], next(whole_lines(log, end - 1))[0] + 1)


def _start_of(log: Path, step: float) -> int:
    """The first byte from which on no line is of an earlier step."""
    size = log.stat().st_size if log.exists() else 0
    return bisect.bisect_left(range(size), step, key=lambda start: next(whole_lines(log, start), (math.inf,))[0])


def parsed(line: bytes) -> dict[str, Any] | None:
    """A line's values, or None if it is damaged."""
    try:
        return dict(json.loads(line))
    except ValueError:
        return None


def keep_until(step: int, source: Path, log: Path) -> None:
    """Leaves `log` with the whole lines of `source` up to `step`. The two may be one file."""

    def kept() -> Iterator[bytes]:
        return (line for its_step, line in whole_lines(source) if its_step <= step)

    if source == log:
        with log.open("rb") as file:
            if all(file.read(len(line)) == line for line in kept()):  # as a rule, and then nothing is copied
                return os.truncate(log, file.tell())
    with replaced(log) as partial, partial.open("wb") as copy:
        copy.writelines(kept())
