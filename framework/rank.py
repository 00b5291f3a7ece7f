"""The life of one rank, in a process that has torchrun's environment variables."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from framework.config import Config
from framework.errors import UserError
from framework.job import Job, load_job
from framework.parallel.mesh import Mesh
from framework.quiet import quiet_weight_bars
from framework.tasks import task_module


def checked_job(config: Config, ranks: int, quiet: bool = False) -> Job:
    """All the checks that need no weights. Launchers call this first, so that a mistake is reported once."""
    config.sp.degrees(ranks)
    job = load_job(config, quiet)
    job.check()
    if check := getattr(task_module(config), "check", None):
        check(job)
    return job


def run_rank(config: Config, job: Job | None = None) -> Any:
    """Data is prepared before the ranks connect, so however long that takes, no collective times out."""
    job = job or checked_job(config, int(os.environ["WORLD_SIZE"]), quiet=os.environ["RANK"] != "0")
    device = local_device()
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=_timeout(config), device_id=device if device.type == "cuda" else None)
    result = run_connected(job, device)
    dist.destroy_process_group()
    return result


def run_connected(job: Job, device: torch.device) -> Any:
    """Runs the job's task on the ranks of the default process group."""
    quiet_weight_bars()
    config = job.config
    mesh = Mesh.build(device, *config.sp.degrees(dist.get_world_size()), _timeout(config))
    result = task_module(config).run_on_rank(job, mesh)
    mesh.close()
    return result


def local_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index, count = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
    if index >= count:
        raise UserError(f"this node has {count} GPUs, too few for its rank {index}; lower launcher.nproc or sp.degree")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _timeout(config: Config) -> timedelta:
    return timedelta(seconds=config.run.timeout_seconds)
