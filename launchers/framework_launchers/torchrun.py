"""Starts ranks on this machine through torch's elastic launcher, or joins the ones that torchrun has started."""

import json
import os
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from framework.config import Config
from framework.errors import RankError, UserError
from framework.quiet import quiet_libraries

_LOOPBACK = "127.0.0.1"


def launch(config: Config) -> Any:
    from framework.rank import checked_job, run_rank

    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return run_rank(config)
    if config.launcher.nodes > 1:
        raise UserError(
            f"launcher.nodes={config.launcher.nodes}: run `torchrun --nnodes ... -m framework` on each node"
        )
    ranks = _rank_count(config)
    job = checked_job(config, ranks)
    with _rendezvous() as port:
        if ranks > 1:
            return _start(config, ranks, port)
        alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": _LOOPBACK, "MASTER_PORT": str(port)}
        with _environment(alone | {"TORCHELASTIC_USE_AGENT_STORE": "True"}):
            return run_rank(config, job)


def _rank_count(config: Config) -> int:
    import torch

    if config.launcher.nproc is not None:
        return config.launcher.nproc
    return torch.cuda.device_count() or config.sp.degree or (1 if config.sp.name == "none" else 2)


@contextmanager
def _rendezvous() -> Iterator[int]:
    """A store on a free loopback port. Torch's own would listen on all interfaces; it joins this one instead."""
    from torch.distributed import TCPStore

    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    _store = TCPStore(
        _LOOPBACK, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
    )
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with _environment({"GLOO_SOCKET_IFNAME": interface}):
        yield port


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def _start(config: Config, ranks: int, port: int) -> Any:
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = os.environ.get("OMP_NUM_THREADS", str(max(cores // ranks, 1)))
    with tempfile.TemporaryDirectory(prefix="longrein-") as scratch, _environment({"OMP_NUM_THREADS": threads}):
        settings = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=ranks,
            run_id="longrein",
            rdzv_backend="static",
            rdzv_endpoint=f"{_LOOPBACK}:{port}",
            rdzv_configs={"rank": 0},
            local_addr=_LOOPBACK,
            max_restarts=0,
            logs_specs=DefaultLogsSpecs(log_dir=scratch),
        )
        try:
            return elastic_launch(settings, _rank_main)(config, Path(scratch))[0]
        except ChildFailedError as error:
            rank, failure = error.get_first_failure()
            ending = f"was killed by {failure.signal_name()}" if failure.exitcode < 0 else None
            raise _first_failure(Path(scratch), rank, ending) from None


def _rank_main(config: Config, scratch: Path) -> Any:
    quiet_libraries()
    try:
        from framework.rank import checked_job, run_rank

        return run_rank(config, checked_job(config, int(os.environ["WORLD_SIZE"]), quiet=True))
    except Exception as error:
        mistake = isinstance(error, UserError)
        report = {
            "rank": os.environ["RANK"],
            "mistake": mistake,
            "text": str(error) if mistake else traceback.format_exc(),
        }
        partial = scratch / f"{time.time_ns()}-{os.getpid()}.partial"
        partial.write_text(json.dumps(report))
        partial.rename(partial.with_suffix(".failure"))
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # an orderly exit could wait for a collective that the other ranks will never join


def _first_failure(scratch: Path, rank: int, ending: str | None) -> Exception:
    """The cause is the earliest report. Later ones are the other ranks losing their connections."""
    reports = [json.loads(path.read_text()) for path in sorted(scratch.glob("*.failure"))]
    if ending is not None or not reports:
        hint = "; the system may have run out of memory" if ending and "SIGKILL" in ending else ""
        return RankError(f"rank {rank} {ending or 'exited without a message'}{hint}")
    first = reports[0]
    return UserError(first["text"]) if first["mistake"] else RankError(f"rank {first['rank']} failed:\n{first['text']}")
