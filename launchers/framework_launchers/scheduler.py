"""Questions and requests to SLURM, through its commands."""

import getpass
import os
import re
import signal

from framework.errors import Stopped
from framework.system.process import ask, number
from framework.system.terminal import say


def has_gpus(partition: str | None) -> bool:
    """Whether the partition, or else the default one, has GPUs."""
    listing = ask("sinfo", "--noheader", "--format=%P %G", *([f"--partition={partition}"] if partition else []))
    rows = [line.partition(" ") for line in (listing or "").splitlines()]
    return any("gpu" in resources for name, _, resources in rows if partition or name.endswith("*"))


def queued_jobs() -> set[str] | None:
    """This user's jobs that have not ended; None if SLURM does not answer."""
    listing = ask("squeue", "--noheader", "--all", "--array", "--format=%i", f"--user={getpass.getuser()}")
    return None if listing is None else set(listing.split())


def requeue(stop: Stopped, limit: int) -> None:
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
