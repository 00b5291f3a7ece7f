"""The life of one rank, in a process that has torchrun's environment variables."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from framework.checkpoint.identity import Identity
from framework.config import Config
from framework.errors import Stopped, UserError
from framework.parallel.mesh import Mesh, share_cores_with_gloo
from framework.report.rank_log import Failure
from framework.report.run_folder import RunFolder
from framework.report.samples_file import SamplesFile
from framework.system import signals
from framework.system.libraries import quiet_weight_bars
from framework.system.model_files import expanded
from framework.system.signals import exit_now
from framework.tasks import task_module
from framework.tasks.preflight import check_job
from framework.tasks.rendezvous import settle
from framework.tasks.resume import origin_identity, saved_identity
from framework.training.job import Job, load_job

_POLL_SECONDS = 0.5
_JOINING_SECONDS = 1800  # at least, since a node may have data to prepare first


def checked_job(config: Config, ranks: int, quiet: bool = False) -> Job:
    """Loads the job and runs all checks that need no weights. Launchers call it first, to report a mistake once."""
    config.sp.degrees(ranks)
    begun = _begun_with(config)
    _check_demo(config, begun)
    task, carried_on = task_module(config), begun or origin_identity(config)
    # A run goes on with the tokens that it began with, even if a later release reads its rows otherwise.
    examples = carried_on.contents.get("data.") if carried_on else None
    job = load_job(task.settings(config) if hasattr(task, "settings") else config, quiet, examples)
    check_job(job)
    if hasattr(task, "check"):
        task.check(job)
    return job


def _check_demo(config: Config, begun: Identity | None) -> None:
    """Raises UserError if the generated task would stand in for the data of a user's model, run or environment."""
    on_demo = config.data.path is None and config.data.eval_path is None
    if not on_demo or config.run.demo or config.task.name not in ("train", "eval", "generate"):
        return
    own = {
        f"model.path={config.model.path}": not _suits_the_demo(config),
        f"run.resume_from={config.run.resume_from}": config.run.resume_from is not None,
        f"env={config.env.name}": config.env.episodes,
    }
    if any(own.values()) and (config.task.name == "eval" or begun is None or begun.config["data"]["path"] is not None):
        raise UserError(
            f"{next(filter(own.get, own))} is set, but data.path is not; give your rows as data.path, or add "
            "run.demo=true to use the generated task of small sums"
        )


def _suits_the_demo(config: Config) -> bool:
    """Whether the model is the default one, was trained on the generated task, or only has its overrides tried out."""
    model, plain = config.model, Config()
    trial = model.config_overrides and (config.algo.name, config.data) == (plain.algo.name, plain.data)
    if trial or model.path == plain.model.path:
        return True
    folder = Path(expanded(model.path)).absolute()  # a run's final/, best/ or exports/step-N/
    made_by = RunFolder(folder.parent.parent if folder.parent.name == "exports" else folder.parent).identity()
    return made_by is not None and made_by["config"]["data"]["path"] is None


def _begun_with(config: Config) -> Identity | None:
    """The identity of the training run, or of the samples, that this command would go on with."""
    if config.task.name != "generate":
        return saved_identity(config)
    progress = SamplesFile(config.run_dir).progress()
    return None if progress is None else Identity.from_stored(progress.identity)


def run_rank(config: Config, job: Job | None = None, report: Callable[[Failure], None] = Failure.show) -> Any:
    """Joins the other ranks and runs the task.

    Among several, a failure ends the process, and the first calls `report`.
    """
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    # Data is prepared before the ranks connect, so however long that takes, no collective times out.
    job = job or checked_job(config, ranks, quiet=rank != 0)
    if dist.is_initialized():  # by a script's trainer, or by the script itself
        with _reworded(config, rank):
            return run_connected(job, local_device())
    store = join(config)
    try:
        with _shared_fate(store, config, rank, report) if ranks > 1 else _reworded(config, rank):
            return run_connected(job, connect(config, store))
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def connect(config: Config, store: dist.Store) -> torch.device:
    """Forms the default process group of the ranks that have joined at `store`, and gives this one's device."""
    rank, ranks, device = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), local_device()
    if ranks > 1:
        settle(store, device, rank, ranks)
    if not (cuda := device.type == "cuda"):
        share_cores_with_gloo()
    place: dict[str, Any] = {"store": store, "rank": rank, "world_size": ranks}
    dist.init_process_group(
        "nccl" if cuda else "gloo", timeout=_timeout(config), device_id=device if cuda else None, **place
    )
    return device


def build_mesh(config: Config, device: torch.device) -> Mesh:
    """The groups of the config's layout. Collective over the default process group."""
    return Mesh.build(device, *config.sp.degrees(dist.get_world_size()), _timeout(config))


def run_connected(job: Job, device: torch.device) -> Any:
    """Runs the job's task on the ranks of the default process group."""
    quiet_weight_bars()
    config = job.config
    mesh = build_mesh(config, device)
    try:
        result = task_module(config).run_on_rank(job, mesh)
    except Stopped as stop:
        if stop.detail:  # the loop's, which all ranks have agreed on
            mesh.close()
        raise
    mesh.close()
    return result


def local_device() -> torch.device:
    """This rank's GPU, which becomes the current one; or the CPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index, count = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
    if index >= count:
        raise UserError(f"this node has {count} GPUs, too few for its rank {index}; lower launcher.nproc or sp.degree")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def join(config: Config) -> dist.Store:
    """Waits for all ranks, and gives their store.

    Torchrun's outlives a job, so each job and restart gets its own keys.
    """
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if ranks == 1:
        return dist.HashStore()
    patience = max(_timeout(config), timedelta(seconds=_JOINING_SECONDS))
    store, *_ = next(dist.rendezvous("env://", timeout=patience))
    store = dist.PrefixStore(f"longrein/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    store = dist.PrefixStore(f"job-{store.add(f'joined/{rank}', 1)}", store)
    if store.add("present", 1) == ranks:
        store.set("all present", "")
    store.wait(["all present"], patience)
    return store


@contextmanager
def _shared_fate(store: dist.Store, config: Config, rank: int, report: Callable[[Failure], None]) -> Iterator[None]:
    """Ends this rank when any other fails. A thread watches, since this one may be deep in a collective or a reward."""
    done, own = threading.Event(), store.clone()  # type: ignore[attr-defined]

    def watch() -> None:
        try:
            while not own.check(["exit code"]):
                if done.wait(_POLL_SECONDS):
                    return
            code = int(own.get("exit code"))
        except RuntimeError:  # the store's process is gone
            code = 1
            if done.wait(4 * _POLL_SECONDS):
                return
        signal.raise_signal(signal.SIGUSR1)  # if the rank has a log, its stacks go there
        exit_now(code)

    watcher = threading.Thread(target=watch, name="watcher", daemon=True)
    with signals.handled([signal.SIGUSR1], signal.SIG_IGN):
        watcher.start()
        try:
            yield
        except Exception as error:
            failure = Failure.of(error, config, rank)
            with suppress(RuntimeError):
                if store.add("failures", 1) > 1:
                    watcher.join(30)
                    exit_now(1)
            done.set()
            watcher.join(5)
            report(failure)
            with suppress(RuntimeError):
                store.set("exit code", str(failure.code))
            time.sleep(2 * _POLL_SECONDS)  # once this rank has gone, a launcher may kill the others
            exit_now(failure.code)
        finally:
            done.set()
            watcher.join(5)


@contextmanager
def _reworded(config: Config, rank: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise Failure.of(error, config, rank).error() from error


def _timeout(config: Config) -> timedelta:
    return timedelta(seconds=config.run.timeout_seconds)
