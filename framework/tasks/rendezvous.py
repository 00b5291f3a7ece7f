"""Gives ranks a place to meet, on a port that is known to be free, and torchrun's variables."""

import ipaddress
import json
import os
import re
import socket
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from framework.config import Config
from framework.errors import RankError, UserError
from framework.system.disk import replace_text, writing
from framework.system.process import RankEnv, ask, number

LOOPBACK = "127.0.0.1"
_ATTEMPT = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT", "SUBMITIT_LOCAL_JOB_ID")


@contextmanager
def environment(values: Mapping[str, object]) -> Iterator[None]:
    """Sets environment variables for the length of the block, and then restores the whole environment."""
    before = dict(os.environ)
    os.environ.update({name: str(value) for name, value in values.items()})
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


@contextmanager
def hosted_store(address: str) -> Iterator[int]:
    """Hosts the store at which ranks meet, and gives its port.

    The store that torch opens would listen on all interfaces even for one machine, so it is made to join this one.
    """
    from torch.distributed import TCPStore

    both = not _is_loopback(address) and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in address else socket.AF_INET
    listener = socket.create_server((address if _is_loopback(address) else "", 0), family=family, dualstack_ipv6=both)
    port = listener.getsockname()[1]
    _store = TCPStore(
        address, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
    )
    yield port


def gloo_interface(address: str) -> dict[str, str]:
    """The variable that keeps gloo on loopback if the ranks meet there; otherwise none."""
    if not _is_loopback(address):
        return {}
    return {"GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME") or ("lo0" if sys.platform == "darwin" else "lo")}


def one_node(ranks: int, port: int) -> dict[str, object]:
    """The variables that torchrun would give rank 0 of a single node."""
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK"), 0),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), ranks),
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": port,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        **gloo_interface(LOOPBACK),
    }


@contextmanager
def joined(config: Config, rank_env: RankEnv, folder: Path) -> Iterator[None]:
    """Gives a rank that torchrun, srun or submitit has started all of torchrun's variables. All nodes see `folder`."""
    rank_env.check_complete()
    import torch

    if rank_env.starter != "torchrun" and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(number("SLURM_CPUS_PER_TASK", 1, default=1))
    # vLLM, DeepSpeed and rewards all take LOCAL_RANK for the index of their GPU, and a task may see only its own.
    gpus = torch.cuda.device_count()
    index = rank_env.local_rank % gpus if gpus else rank_env.local_rank
    with (
        nullcontext() if rank_env.starter == "torchrun" else _as_rank(config, rank_env, folder),
        environment({"LOCAL_RANK": index}),
    ):
        yield


@contextmanager
def _as_rank(config: Config, rank_env: RankEnv, folder: Path) -> Iterator[None]:
    """Gives a task of srun or submitit the variables that torchrun would have set, but for LOCAL_RANK.

    Rank 0 hosts the store, and leaves its address in `folder`.
    """
    wanted = config.launcher.nproc
    if wanted is not None and wanted * rank_env.nodes != rank_env.ranks:
        raise UserError(
            f"launcher.nproc={wanted}, but {rank_env.starter} has started {rank_env.ranks} tasks on "
            f"{rank_env.nodes} nodes, and each task is one rank; ask for {wanted} tasks per node, or remove "
            "launcher.nproc"
        )
    values: dict[str, object] = {
        "RANK": rank_env.rank,
        "WORLD_SIZE": rank_env.ranks,
        "LOCAL_WORLD_SIZE": rank_env.ranks // rank_env.nodes,
        "TORCHELASTIC_USE_AGENT_STORE": True,  # so that rank 0 does not open a second store
    }
    address_file = folder / "-".join([".rendezvous", *filter(None, map(os.environ.get, _ATTEMPT))])
    with ExitStack() as stack:
        if rank_env.rank == 0:
            address = _own_address(config, rank_env)
            port = stack.enter_context(hosted_store(address))
            with writing(address_file):
                address_file.parent.mkdir(parents=True, exist_ok=True)
                replace_text(address_file, json.dumps([address, port]))
            stack.callback(address_file.unlink, missing_ok=True)
        else:
            address, port = _wait_for(address_file, config.run.timeout_seconds)
        with environment(values | gloo_interface(address) | {"MASTER_ADDR": address, "MASTER_PORT": port}):
            yield


def _own_address(config: Config, rank_env: RankEnv) -> str:
    """The address that rank 0 gives the others. torch would try one that does not resolve for minutes."""
    given = config.launcher.address or os.environ.get("MASTER_ADDR")
    address = given or (LOOPBACK if rank_env.nodes == 1 else _node_address())
    try:
        socket.getaddrinfo(address, None)
    except (OSError, ValueError) as error:
        raise UserError(
            f"rank 0 cannot resolve its own address {address!r} ({error}); set launcher.address to its node's name or "
            "IP address, with no port"
        ) from None
    return address


def _node_address() -> str:
    """The address at which the other nodes reach this one."""
    name = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    found = re.search(r"\bNodeAddr=(\S+)", ask("scontrol", "show", "node", name) or "")
    return found[1] if found else socket.gethostname()


def _wait_for(address_file: Path, seconds: float) -> tuple[str, int]:
    """The address and port of rank 0's store, once it has written them."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(OSError):
            if address_file in address_file.parent.iterdir():  # a listing refreshes what NFS remembers
                address, port = json.loads(address_file.read_text())
                return address, port
        time.sleep(0.2)
    raise RankError(f"rank 0 has left no address in {address_file.parent}; it must be on a disk that all nodes share")


def _is_loopback(address: str) -> bool:
    """Whether it is spelt as loopback. A host's name is not resolved: on the host itself it often gives loopback."""
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"
