"""Starts ranks on this machine with the variables that torchrun would set, or joins the ones that have been started.

Ranks that are started here are child processes, which leave their result or their failure in a scratch folder and exit.
Nothing waits on a lock that a dying rank could take with it, as torch's elastic launcher does.
"""

import multiprocessing
import os
import pickle
import re
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

from framework.config import Config
from framework.errors import Stopped, UserError
from framework.report.rank_log import Failure, amend_status, memory_advice, now
from framework.system import signals
from framework.system.bounds import MAX_NODE_RANKS
from framework.system.disk import replaced, writing
from framework.system.libraries import quiet_libraries
from framework.system.process import RankEnv, ask, is_first, number, spare_full_collections
from framework.system.terminal import outliving_the_terminal, say
from framework.tasks.rendezvous import LOOPBACK, environment, hosted_store, joined, one_node

_RESULT = "result.pickle"
_TIDYING_SECONDS = 3  # that ranks have after a second Ctrl-C


def launch(config: Config) -> Any:
    """Runs the task on its ranks, and gives its result. Inside a SLURM job, a stop puts the job back in the queue."""
    rank_env = RankEnv.find()
    try:
        # Until the loop listens for itself, there is nothing to save.
        with signals.handled([signal.SIGUSR2], _stop_at_once):
            if rank_env is None:
                return _start_here(config)
            with joined(config, rank_env, config.run_dir):
                from framework.tasks.rank import run_rank

                return run_rank(config)
    except Stopped as stop:
        if is_first():
            _requeue(stop, config.launcher.max_requeues)
        raise


def rank_count(config: Config, gpus: int) -> int:
    """The number of ranks on each node, which must be within the limit."""
    ranks = config.sp.node_ranks(config.launcher, gpus)
    if ranks > MAX_NODE_RANKS:
        raise UserError(
            f"{ranks} ranks on a node are more than the limit of {MAX_NODE_RANKS}; lower sp.degree, or raise "
            "launcher.nodes"
        )
    return ranks


def _stop_at_once(received: int, _frame: Any) -> None:
    raise Stopped(received)


def _start_here(config: Config) -> Any:
    """Checks the job, and starts its ranks on this machine. A lone rank runs in this very process."""
    import torch

    from framework.tasks.rank import checked_job, run_rank

    if config.launcher.nodes > 1:
        raise UserError(
            f"launcher.nodes={config.launcher.nodes} needs something that reaches the other nodes; add launcher=slurm, "
            "or run `torchrun --nnodes ... -m framework` on each"
        )
    ranks = rank_count(config, torch.cuda.device_count())
    job = checked_job(config, ranks)
    with hosted_store(LOOPBACK) as port, environment(one_node(ranks, port)):
        if ranks > 1 or config.run.sweep is not None:  # a sweep's next job must find the process and its GPU clean
            return _supervise(config, ranks)
        return run_rank(config, job)


def _supervise(config: Config, ranks: int) -> Any:
    """Runs the ranks as children, passes signals on to them, and gives their result or raises their first failure."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads, started = os.environ.get("OMP_NUM_THREADS", max(cores // ranks, 1)), now()
    with (
        tempfile.TemporaryDirectory(prefix="longrein-") as folder,
        environment({"OMP_NUM_THREADS": threads}),
        signals.listening(_forward_signal) as listener,
    ):
        scratch = Path(folder)
        try:
            rank, code = _run_children(config, ranks, scratch)
        except KeyboardInterrupt:
            amend_status(config.run_dir, started, "stopped", "stopped by Ctrl-C")
            raise
        if code or not (scratch / _RESULT).exists():
            failure = next((pickle.loads(file.read_bytes()) for file in sorted(scratch.glob("*.failure"))), None)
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


def _run_children(config: Config, ranks: int, scratch: Path) -> tuple[int, int]:
    """Starts the ranks and waits for all. Gives the first that failed and its exit code, or (0, 0)."""
    from torch.multiprocessing import ProcessExitedException, start_processes

    # Children get no Ctrl-C until they ask for it, and so no traceback from their imports.
    resource_tracker.ensure_running()  # starting it would undo the mask
    unmasked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        children = start_processes(_child, (config, scratch), ranks, join=False)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, unmasked)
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


def _show_cursor() -> None:
    """Undoes what the progress bar of a rank that did not end in order has done to the terminal."""
    if sys.stderr.isatty():
        print("\x1b[?25h", file=sys.stderr)


def _forward_signal(received: int) -> None:
    for child in multiprocessing.active_children():
        with suppress(ProcessLookupError):
            if child.pid is not None:
                os.kill(child.pid, received)


def _child(rank: int, config: Config, scratch: Path) -> None:
    """The entry point of a child rank."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    os.environ["RANK"] = os.environ["LOCAL_RANK"] = str(rank)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    spare_full_collections()
    quiet_libraries()

    def report(failure: Failure) -> None:
        """Leaves a failure for the launcher, which shows the earliest."""
        try:
            with replaced(scratch / f"{time.time_ns()}.failure") as file:
                file.write_bytes(pickle.dumps(failure))
        except OSError:  # the disk is full
            failure.show()

    try:
        with outliving_the_terminal():
            from framework.tasks.rank import checked_job, run_rank

            try:
                result = run_rank(config, checked_job(config, int(os.environ["WORLD_SIZE"]), quiet=True), report)
            except Stopped as stop:
                result = stop
        for each in signals.SIGNALS:  # nothing is left to stop
            signal.signal(each, signal.SIG_IGN)
        if rank == 0:
            with writing(scratch / _RESULT):
                (scratch / _RESULT).write_bytes(pickle.dumps(result))
    except KeyboardInterrupt:
        signals.exit_now(130)
    except Exception as error:
        report(Failure.of(error, config, rank))
        signals.exit_now(1)


def _die_with_parent() -> None:
    """Exits when the launcher dies, so that no rank is left holding its GPU and the run's folder."""
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(1)


def _silent_death(config: Config, rank: int, code: int) -> Failure:
    """The failure of a rank that ended without reporting one."""
    if code >= 0:
        return Failure(f"rank {rank} exited with code {code}")
    hint = f". If the system ran out of memory, these are the {memory_advice(config)}" * (code == -signal.SIGKILL)
    return Failure(f"rank {rank} was killed by {signal.Signals(-code).name}{hint}")


def _requeue(stop: Stopped, limit: int) -> None:
    """Puts the job that this process is in back in the queue, unless it was cancelled."""
    job = os.environ.get("SLURM_JOB_ID")
    if job is None or stop.signal == signal.SIGINT:
        return
    if "SLURM_ARRAY_TASK_ID" in os.environ:  # one member's own id is also that of the whole array
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    # scancel sends SIGTERM too, but by then the job has left this state.
    if not re.search(r"JobState=RUNNING\b.*\bBatchFlag=[1-9]", ask("scontrol", "show", "job", job) or "", re.DOTALL):
        return
    count = number("SLURM_RESTART_COUNT", default=0)
    if count >= limit:
        say(f"job {job} is not requeued, because it has reached launcher.max_requeues={limit}")
        return
    say(f"requeueing job {job} ({count + 1} of at most {limit} times)")
    if ask("scontrol", "requeue", job) is None:
        say(f"SLURM has refused to requeue job {job}; submit it with --requeue")
