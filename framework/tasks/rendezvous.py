"""Brings ranks together before they form groups. Importing it does not import torch.

- `hosted_store`, `one_node` and `joined` give them a place to meet, on a port that is known to be free, and torchrun's
  variables, whoever has started them.
- `settle` then checks that each has a GPU of its own, and gives gloo an interface that works.
"""

import ipaddress
import json
import os
import re
import socket
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import psutil

from framework.config import Config
from framework.errors import RankError, UserError
from framework.system.disk import replace_text, writing
from framework.system.process import RankEnv, ask, number
from framework.system.terminal import say

if TYPE_CHECKING:
    import torch

LOOPBACK = "127.0.0.1"
_INTERFACE = "GLOO_SOCKET_IFNAME"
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


def one_node(ranks: int, port: int) -> dict[str, object]:
    """The variables that torchrun would give rank 0 of a single node."""
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK"), 0),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), ranks),
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": port,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        _INTERFACE: os.environ.get(_INTERFACE) or ("lo0" if sys.platform == "darwin" else "lo"),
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
    with ExitStack() as stack:
        values = {} if rank_env.starter == "torchrun" else _as_rank(config, rank_env, folder, stack)
        stack.enter_context(environment(values | {"LOCAL_RANK": index}))
        yield


def _as_rank(config: Config, rank_env: RankEnv, folder: Path, stack: ExitStack) -> dict[str, object]:
    """The variables that torchrun would have set for a task of srun or submitit, but for LOCAL_RANK.

    Rank 0 hosts the store until `stack` closes, and leaves its address in `folder`.
    """
    wanted = config.launcher.nproc
    if wanted is not None and wanted * rank_env.nodes != rank_env.ranks:
        raise UserError(
            f"launcher.nproc={wanted}, but {rank_env.starter} has started {rank_env.ranks} tasks on "
            f"{rank_env.nodes} nodes, and each task is one rank; ask for {wanted} tasks per node, or remove "
            "launcher.nproc"
        )
    address_file = folder / "-".join([".rendezvous", *filter(None, map(os.environ.get, _ATTEMPT))])
    if rank_env.rank == 0:
        address = _own_address(config, rank_env)
        port = stack.enter_context(hosted_store(address))
        with writing(address_file):
            folder.mkdir(parents=True, exist_ok=True)
            replace_text(address_file, json.dumps([address, port]))
        stack.callback(address_file.unlink, missing_ok=True)
    else:
        address, port = _wait_for(address_file, config.run.timeout_seconds)
    return {
        "RANK": rank_env.rank,
        "WORLD_SIZE": rank_env.ranks,
        "LOCAL_WORLD_SIZE": rank_env.ranks // rank_env.nodes,
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
        "TORCHELASTIC_USE_AGENT_STORE": True,  # so that rank 0 does not open a second store
    }


def _own_address(config: Config, rank_env: RankEnv) -> str:
    """The address that rank 0 gives the others. torch would try one that does not resolve for minutes."""
    address = config.launcher.address or os.environ.get("MASTER_ADDR") or (LOOPBACK if rank_env.nodes == 1 else None)
    if address is None:
        node = ask("scontrol", "show", "node", os.environ.get("SLURMD_NODENAME") or socket.gethostname())
        address = found[1] if (found := re.search(r"\bNodeAddr=(\S+)", node or "")) else socket.gethostname()
    try:
        socket.getaddrinfo(address, None)
    except (OSError, ValueError) as error:
        raise UserError(
            f"rank 0 cannot resolve its own address {address!r} ({error}); set launcher.address to its node's name or "
            "IP address, with no port"
        ) from None
    return address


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


class _Placement(NamedTuple):
    """What a rank tells rank 0 about itself."""

    host: str
    gpu: str | None  # its UUID, since each task may call another GPU cuda:0
    visible_gpus: int
    address: str | None  # from which it reaches rank 0; None on rank 0's own node


def settle(store: "torch.distributed.Store", device: "torch.device", rank: int, ranks: int) -> None:
    """Refuses ranks that share a GPU, and chooses gloo's interface unless the user has. Collective, over `store`.

    Gloo would listen at the address of the host's name, which on many machines is loopback. So a rank takes the
    interface that routes to rank 0. On rank 0's own node that route says nothing, and the ranks there take the one to
    another node.
    """
    import torch

    cuda = device.type == "cuda"
    source, target = _route(os.environ["MASTER_ADDR"])
    mine = _Placement(
        host=socket.gethostname(),
        gpu=str(torch.cuda.get_device_properties(device).uuid) if cuda else None,
        visible_gpus=torch.cuda.device_count() if cuda else 0,
        address=None if source == target or _is_loopback(source) else source,
    )
    store.set(f"place/{rank}", json.dumps(mine))
    if rank == 0:
        places = [_Placement(*json.loads(text)) for text in store.multi_get([f"place/{n}" for n in range(ranks)])]
        if cuda:
            _check_gpus(places)
        store.set("another node", next((place.address for place in places if place.address), LOOPBACK))
    other = store.get("another node").decode()
    if not os.environ.get(_INTERFACE) and (name := _interface(mine.address or _route(other)[0])):
        os.environ[_INTERFACE] = name


def _check_gpus(places: Sequence[_Placement]) -> None:
    owners: dict[tuple[str, str | None], int] = {}
    for rank, place in enumerate(places):
        if (first := owners.setdefault((place.host, place.gpu), rank)) != rank:
            raise UserError(
                f"ranks {first} and {rank} would share one GPU on {place.host}, where a rank sees "
                f"{place.visible_gpus}; start no more ranks on a node than it has GPUs, or ask for a GPU for each, as "
                "in `srun --ntasks-per-node=8 --gpus-per-node=8`"
            )
    neighbours = sum(place.host == places[0].host for place in places)
    if places[0].visible_gpus < neighbours:
        say(
            "note: the ranks of a node do not see one another's GPUs. If cgroups hide them, NCCL's peer-to-peer "
            "transport can fail or be slow; then add --gpu-bind=none to srun, or use --gpus-per-node"
        )


def _route(host: str) -> tuple[str, str]:
    """The addresses at both ends of the route to a host; empty if there is none. No packet is sent to it."""
    with suppress(OSError):
        for family, kind, _, _, target in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)
                return probe.getsockname()[0], probe.getpeername()[0]
    return "", ""


def _interface(address: str) -> str | None:
    """The interface that has this address. Not loopback for a routed one, since gloo takes an interface's first."""
    for name, entries in psutil.net_if_addrs().items():
        own = [one.address.partition("%")[0] for one in entries if one.family in (socket.AF_INET, socket.AF_INET6)]
        if address in own and _is_loopback(own[0]) == _is_loopback(address):
            return name
    return None


def _is_loopback(address: str) -> bool:
    """Whether it is spelt as loopback. A host's name is not resolved: on the host itself it often gives loopback."""
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"
