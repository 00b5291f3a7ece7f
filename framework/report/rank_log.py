"""Each rank's log, and the run's status.json. Neither may stop a run by failing to be written."""

import faulthandler
import json
import os
import signal
import socket
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any

from framework.config import Config
from framework.errors import Stopped, UserError
from framework.report.failure import Failure, without_secrets
from framework.report.run_folder import RunFolder
from framework.system.disk import replace_text, writing

_STATUS = "status.json"
_FAILED = "logs/.failed"  # made by the first rank to fail; the others' failures are only its echo


class RankLog:
    """One rank's phases and notes, in logs/rank-N.log. Rank 0, or the first to fail, also keeps status.json."""

    def __init__(self, config: Config, rank: int, log: IO[bytes], on_phase: Callable[[str, int], None]) -> None:
        self._config, self._rank, self._log = config, rank, log
        self._phase, self._step = "starting", 0
        self._on_phase = on_phase

    def note(self, text: str) -> None:
        with suppress(OSError):
            self._log.write(f"{now()} {without_secrets(text, self._config)}\n".encode(errors="backslashreplace"))

    def enter(self, phase: str, step: int) -> None:
        """Notes that a phase begins. `step` is the last one that is complete."""
        self._phase, self._step = phase, step
        self.note(f"after step {step}: {phase}")
        # NCCL's time-out aborts the process, and reaches only the ranks that wait. This comes first, on all of them.
        faulthandler.dump_traceback_later(0.9 * self._config.run.timeout_seconds, file=self._log)
        if self._rank == 0 and not (self._config.run_dir / _FAILED).exists():
            self._write("running")
        self._on_phase(phase, step)

    def end(self, error: BaseException | None) -> None:
        """Records how the rank ended: finished, stopped, or failed with `error`."""
        if error is None or isinstance(error, Stopped | KeyboardInterrupt):
            state, cause = ("finished", None) if error is None else ("stopped", str(error) or "stopped by Ctrl-C")
            self.note(cause or state)
            if self._rank == 0:
                self._write(state, cause)
            return
        self.note("".join(traceback.format_exception(error)))
        with suppress(OSError):
            (self._config.run_dir / _FAILED).touch(exist_ok=False)
            self._write("failed", Failure.of(error, self._config, self._rank).text)

    def _write(self, state: str, cause: str | None = None) -> None:
        place = {"rank": self._rank, "host": socket.gethostname(), "pid": os.getpid()}
        status = {"state": state, "step": self._step, "phase": self._phase, "cause": cause, **place}
        _write_status(self._config.run_dir, status | {"slurm_job": os.environ.get("SLURM_JOB_ID")})


@contextmanager
def open_rank_log(
    config: Config, rank: int, on_phase: Callable[[str, int], None] = lambda phase, step: None
) -> Iterator[RankLog]:
    """Opens a rank's log, for the run that holds the folder's lock. A crash, or SIGUSR1, writes its stacks there."""
    path = config.run_dir / "logs" / f"rank-{rank}.log"
    with writing(path):
        path.parent.mkdir(exist_ok=True)
        if rank == 0:
            (config.run_dir / _FAILED).unlink(missing_ok=True)
        log = path.open("ab", buffering=0)
    rank_log, was_enabled = RankLog(config, rank, log, on_phase), faulthandler.is_enabled()
    rank_log.note(f"rank {rank} is process {os.getpid()} on {socket.gethostname()}")
    faulthandler.enable(log)
    faulthandler.register(signal.SIGUSR1, log)
    try:
        yield rank_log
    except BaseException as error:
        rank_log.end(error)
        raise
    else:
        rank_log.end(None)
    finally:
        faulthandler.cancel_dump_traceback_later()
        faulthandler.unregister(signal.SIGUSR1)
        faulthandler.enable(2) if was_enabled else faulthandler.disable()
        log.close()


def read_status(run_dir: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((run_dir / _STATUS).read_text()))
    except (OSError, ValueError):
        return {}


def wrote_status(run_dir: Path) -> bool:
    """Whether this process was the last to write status.json."""
    status = read_status(run_dir)
    return (status.get("host"), status.get("pid")) == (socket.gethostname(), os.getpid())


def amend_status(run_dir: Path, since: str, state: str, cause: str) -> None:
    """Corrects status.json for a launcher whose ranks, started at `since`, ended without updating it."""
    status = read_status(run_dir)
    with suppress(UserError):
        RunFolder(run_dir).check_free()
        if status.get("updated", "") >= since and status["state"] != "finished":
            _write_status(run_dir, status | {"state": state, "cause": cause})


def _write_status(run_dir: Path, status: dict[str, Any]) -> None:
    with suppress(OSError):
        replace_text(run_dir / _STATUS, json.dumps(status | {"updated": now()}, indent=1) + "\n")


def now() -> str:
    """The time in UTC, at a fixed width so that times compare as text."""
    return datetime.now(UTC).isoformat(timespec="milliseconds")
