"""Runs ranks as child processes of the command: passes signals on to them, and gives their result or first failure.

They leave both in a scratch folder and exit. Nothing here waits on a lock that a dying rank could take with it, as
torch's elastic launcher does while its workers hand in their results.
"""

import dataclasses
import json
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

from framework.config import Config
from framework.errors import Stopped
from framework.report.rank_log import Failure, amend_status, memory_advice, now
from framework.system import signals
from framework.system.disk import replace_text, writing
from framework.system.libraries import quiet_libraries
from framework.system.process import spare_full_collections
from framework.system.signals import exit_now
from framework.system.terminal import outliving_the_terminal
from framework.tasks.rendezvous import environment

_RESULT = "result.pickle"
_TIDYING_SECONDS = 3  # that ranks have after a second Ctrl-C


def supervise(config: Config, ranks: int) -> Any:
    """Runs the ranks to their end. The environment must hold all of torchrun's variables that they have in common."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads, started = os.environ.get("OMP_NUM_THREADS", max(cores // ranks, 1)), now()
    with (
        tempfile.TemporaryDirectory(prefix="longrein-") as folder,
        environment({"OMP_NUM_THREADS": threads}),
        signals.listening(_forward_signal) as listener,
    ):
        scratch = Path(folder)
        try:
            rank, code = _run(config, ranks, scratch)
        except KeyboardInterrupt:
            amend_status(config.run_dir, started, "stopped", "stopped by Ctrl-C")
            raise
        if code or not (scratch / _RESULT).exists():
            failure = _reported(scratch)
            if listener.signal is not None and not (failure and failure.mistake):
                amend_status(config.run_dir, started, "stopped", str(stop := Stopped(listener.signal)))
                raise stop
            if code < 0 or failure is None:  # then any report is of another rank losing its connection
                failure = _silent_death(config, rank, code)
                amend_status(config.run_dir, started, "failed", failure.text)
            raise failure.error()
        result = pickle.loads((scratch / _RESULT).read_bytes())
    if isinstance(result, Stopped):
        raise result
    if listener.signal is not None and config.run.sweep is not None:  # it came too late for this job, but not the next
        raise Stopped(listener.signal)
    return result


def _run(config: Config, ranks: int, scratch: Path) -> tuple[int, int]:
    """Starts the ranks and waits for all. Gives the first that failed and its exit code, or (0, 0)."""
    from torch.multiprocessing import ProcessExitedException, start_processes

    with _holding_ctrl_c():
        children = start_processes(_rank_main, (config, scratch), ranks, join=False)
    try:
        while not children.join():
            pass
    except ProcessExitedException as error:
        _show_cursor()
        return error.error_index, error.exit_code
    except KeyboardInterrupt:
        deadline = time.monotonic() + _TIDYING_SECONDS
        with signals.handled([signal.SIGINT], signal.SIG_IGN):
            for child in children.processes:
                child.join(max(deadline - time.monotonic(), 0))
                child.kill()
                child.join()
        _show_cursor()
        raise
    return 0, 0


@contextmanager
def _holding_ctrl_c() -> Iterator[None]:
    """Children that start inside get no Ctrl-C until they ask for it, and so no traceback from their imports."""
    resource_tracker.ensure_running()  # starting it would undo the mask
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _show_cursor() -> None:
    """Undoes what the progress bar of a rank that did not end in order has done to the terminal."""
    if sys.stderr.isatty():
        print("\x1b[?25h", file=sys.stderr)


def _forward_signal(number: int) -> None:
    for child in multiprocessing.active_children():
        with suppress(ProcessLookupError):
            if child.pid is not None:
                os.kill(child.pid, number)


def _rank_main(rank: int, config: Config, scratch: Path) -> None:
    """The entry point of a child rank. It leaves a failure in `scratch`, for the launcher to show once."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    os.environ["RANK"] = os.environ["LOCAL_RANK"] = str(rank)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    spare_full_collections()
    quiet_libraries()
    try:
        with outliving_the_terminal():
            result = _outcome(config, scratch)
        for number in signals.SIGNALS:  # nothing is left to stop
            signal.signal(number, signal.SIG_IGN)
        if rank == 0:
            with writing(scratch / _RESULT):
                (scratch / _RESULT).write_bytes(pickle.dumps(result))
    except KeyboardInterrupt:
        exit_now(130)
    except Exception as error:
        _report(scratch, Failure.of(error, config, rank))
        exit_now(1)


def _outcome(config: Config, scratch: Path) -> Any:
    """The task's result on this rank, or what stopped it."""
    from framework.tasks.rank import checked_job, run_rank

    job = checked_job(config, int(os.environ["WORLD_SIZE"]), quiet=True)
    try:
        return run_rank(config, job, partial(_report, scratch))
    except Stopped as stop:
        return stop


def _die_with_parent() -> None:
    """Exits when the launcher dies, so that no rank is left holding its GPU and the run's folder."""
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(1)


def _report(scratch: Path, failure: Failure) -> None:
    try:
        replace_text(scratch / f"{time.time_ns()}.failure", json.dumps(dataclasses.asdict(failure)))
    except OSError:  # the disk is full
        failure.show()


def _reported(scratch: Path) -> Failure | None:
    """The earliest failure that a rank has left in `scratch`."""
    return next((Failure(**json.loads(path.read_text())) for path in sorted(scratch.glob("*.failure"))), None)


def _silent_death(config: Config, rank: int, code: int) -> Failure:
    """The failure of a rank that ended without reporting one."""
    if code >= 0:
        return Failure(f"rank {rank} exited with code {code}")
    hint = f". If the system ran out of memory, these are the {memory_advice(config)}" * (code == -signal.SIGKILL)
    return Failure(f"rank {rank} was killed by {signal.Signals(-code).name}{hint}")
