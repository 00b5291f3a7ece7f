"""`launcher=slurm`: queues jobs through submitit, and waits for each of them. A task of a job is a rank.

Hydra's submitit launcher is used only for its settings, and as what the tasks run. Its own `launch` reads only task 0,
gives up on all jobs when one dies, and without SLURM's accounting waits for ever for a job that was killed.
"""

import dataclasses
import getpass
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import submitit
from hydra.core.singleton import Singleton
from hydra_plugins.hydra_submitit_launcher.config import BaseQueueConf
from submitit.core.utils import FailedJobError, FailedSubmissionError

from framework.config import Config
from framework.errors import UserError
from framework.report.rank_log import Failure
from framework.system.process import ask
from framework.system.terminal import say
from framework_launchers import torchrun

_CPUS_PER_GPU = 4
_LONGEST_PAUSE = 30  # between questions to SLURM
_DISK_SECONDS = 60  # for the result of a job that has left the queue to show on a network disk


def launch(config: Config) -> Any:
    """Runs one task of a job that `sweep` has queued."""
    if "SLURM_JOB_ID" not in os.environ:
        raise UserError("launcher=slurm queues jobs only from the command line; run `python -m framework` with it")
    return torchrun.launch(config)


def submitit_settings(config: Config, given: dict[str, Any]) -> dict[str, Any]:
    """The settings for submitit: `given`, which is `hydra.launcher`, overridden by the keys of `launcher`."""
    launcher = config.launcher
    ranks, gpus = torchrun.rank_count(config, launcher.gpus_per_node or 0), launcher.gpus_per_node
    asked_otherwise = any(
        value and ("gpu" in name or name == "gres") for name, value in (*launcher.sbatch.items(), *given.items())
    )
    if gpus is None and not asked_otherwise and _has_gpus(launcher.partition):
        gpus = ranks
    options = {"requeue": True, "mem": launcher.memory} | given["additional_parameters"] | launcher.sbatch
    ours = {
        "nodes": launcher.nodes,
        "tasks_per_node": ranks,
        "gpus_per_node": gpus or None,
        "cpus_per_task": launcher.cpus_per_rank or (_CPUS_PER_GPU if gpus and not given["cpus_per_task"] else None),
        "partition": launcher.partition,
        "account": launcher.account,
        "timeout_min": launcher.minutes,
        "signal_delay_s": min(launcher.signal_seconds, 60 * launcher.minutes // 3),
        "max_num_timeout": launcher.max_requeues,
        "array_parallelism": launcher.max_parallel,
        "setup": launcher.setup or None,
        "additional_parameters": {
            name: value for name, value in options.items() if value is not None and value is not False
        },
    }
    return given | {name: value for name, value in ours.items() if value is not None}


def submit(launcher: Any, settings: Mapping[str, Any], jobs: Mapping[int, Sequence[str]]) -> dict[int, Any]:
    """Queues one job array, and gives submitit's jobs. `jobs` holds each job's overrides under its number."""
    cluster = "slurm" if settings["_target_"].endswith("SlurmLauncher") else "local"
    common = {field.name for field in dataclasses.fields(BaseQueueConf)}
    named = {
        key if key in common else f"{cluster}_{key}": value for key, value in settings.items() if key != "_target_"
    }
    retries = {key: named.pop(key) for key in ["slurm_max_num_timeout"] if key in named}
    if cluster == "slurm":
        # Only `setup` and `teardown` are meant to be shell lines.
        directives = {key: value for key, value in settings.items() if key not in ("setup", "teardown")}
        _check_directives(directives | {"submitit_folder": Path(settings["submitit_folder"]).absolute()})
        if ask("sbatch", "--version") is None:
            raise UserError("sbatch does not run on this machine; submit from a login node, or use launcher=torchrun")
        cpus = settings["cpus_per_task"]  # srun does not inherit it from sbatch
        named["slurm_srun_args"] = ["--kill-on-bad-exit=1", *([f"--cpus-per-task={cpus}"] if cpus else [])]
    executor = submitit.AutoExecutor(named.pop("submitit_folder"), cluster, **retries)
    executor.update_parameters(**named)
    calls = [(list(jobs[number]), "hydra.sweep.dir", number, str(number), Singleton.get_state()) for number in jobs]
    try:
        queued = executor.map_array(launcher, *zip(*calls, strict=True))
    except (FailedJobError, FailedSubmissionError) as error:
        reason = " ".join(str(error).split())
        raise UserError(f"SLURM has refused the job ({reason}); check the keys of `launcher`") from error
    for job in queued:  # the file from which a job reads its settings has their secrets too, until the job ends
        job.paths.submitted_pickle.chmod(0o600)
    return dict(zip(jobs, queued, strict=True))


def outcomes(jobs: Mapping[int, Any]) -> Iterator[tuple[int, Any]]:
    """Each job's number and result, or its Failure, as it ends."""
    waiting, gone = dict(jobs), dict[int, float]()
    started = asked = time.monotonic()
    try:
        while waiting:
            time.sleep(0.5)
            if (moment := time.monotonic()) - asked > min(1 + (moment - started) / 20, _LONGEST_PAUSE):
                asked, gone = moment, {number: gone.get(number, moment) for number in _ended(waiting)}
            for number, job in list(waiting.items()):
                outcome = _outcome(job, asked - gone.get(number, asked))
                if outcome is not None:
                    waiting.pop(number).paths.submitted_pickle.unlink(missing_ok=True)
                    yield number, outcome
    except KeyboardInterrupt:
        if ids := [job.job_id for job in waiting.values() if isinstance(job, submitit.SlurmJob)]:
            say(f"the jobs go on without this command; to end them, run: scancel {' '.join(ids)}")
        raise


def _has_gpus(partition: str | None) -> bool:
    """Whether the partition, or else the default one, has GPUs."""
    listing = ask("sinfo", "--noheader", "--format=%P %G", *([f"--partition={partition}"] if partition else []))
    rows = [line.partition(" ") for line in (listing or "").splitlines()]
    return any("gpu" in resources for name, _, resources in rows if partition or name.endswith("*"))


def _check_directives(values: Mapping[str, Any]) -> None:
    """Raises UserError for a name or value that would not stay within its #SBATCH line of the batch script."""
    for name, value in values.items():
        if isinstance(value, Mapping):
            _check_directives(value)
        elif re.search("[\x00-\x08\x0a-\x1f\x7f]", directive := f"{name}={value}"):
            raise UserError(
                f"the launcher's {directive!r} holds a line break or a control character, which a line of a batch "
                "script cannot; remove it"
            )


def _log_of(job: Any, task: int = 0) -> Any:
    """The file that holds a task's error output."""
    paths = job.task(task).paths
    return paths.stderr if paths.stderr.exists() else paths.stdout


def _ended(jobs: Mapping[int, Any]) -> list[int]:
    """The numbers of the jobs that are no longer queued or running; none if SLURM does not answer."""
    if not any(isinstance(job, submitit.SlurmJob) for job in jobs.values()):
        return [number for number, job in jobs.items() if job.done()]
    listing = ask("squeue", "--noheader", "--all", "--array", "--format=%i", f"--user={getpass.getuser()}")
    queued = set((listing or "").split())
    return [] if listing is None else [number for number, job in jobs.items() if job.job_id not in queued]


def _outcome(job: Any, gone_for: float) -> Any:
    """A job's result or Failure; None while it may yet end well.

    `gone_for` is the seconds since it left the queue, and is 0 until two answers in a row have not listed it.
    """
    tasks = range(job.num_tasks)
    if all(job.task(task).paths.result_pickle.exists() for task in tasks):
        try:
            return job.results()[0].return_value
        except Exception as error:
            return Failure(f"{error}\nsee {_log_of(job)}")
    if not gone_for:
        return None
    for mark in ("\nerror: ", "\nstopped by ", "CANCELLED"):
        for task in tasks:
            with suppress(OSError):
                _, found, text = f"\n{_log_of(job, task).read_text(errors='replace')}".rpartition(mark)
                if found:
                    said = (found + text[:8000]).strip().removeprefix("error: ")
                    return Failure(f"{said}\nsee {_log_of(job, task)}")
    patience = _DISK_SECONDS if job.task(0).paths.result_pickle.exists() else _DISK_SECONDS / 6
    return Failure(f"job {job.job_id} has ended without a result; see {_log_of(job)}") if gone_for > patience else None
