"""Settles where the ranks are before they form groups: each on a GPU of its own, and gloo on an interface that works.

Gloo would listen at the address of the host's name, which on many machines is loopback. So a rank takes the interface
that routes to rank 0. On rank 0's own node that route says nothing, and the ranks there take the one to another node.
"""

import ipaddress
import json
import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import psutil
import torch
import torch.distributed as dist

from framework.errors import UserError
from framework.system.terminal import say

_INTERFACE = "GLOO_SOCKET_IFNAME"


class Placement(NamedTuple):
    """What a rank tells rank 0 about itself."""

    host: str
    gpu: str | None  # its UUID, since each task may call another GPU cuda:0
    visible_gpus: int
    address: str | None  # from which it reaches rank 0; None on rank 0's own node


def settle(store: dist.Store, device: torch.device, rank: int, ranks: int) -> None:
    """Refuses ranks that share a GPU, and chooses gloo's interface unless the user has. Collective, over `store`."""
    cuda = device.type == "cuda"
    source, target = _route(os.environ["MASTER_ADDR"])
    mine = Placement(
        host=socket.gethostname(),
        gpu=str(torch.cuda.get_device_properties(device).uuid) if cuda else None,
        visible_gpus=torch.cuda.device_count() if cuda else 0,
        address=None if source == target or _is_loopback(source) else source,
    )
    store.set(f"place/{rank}", json.dumps(mine))
    if rank == 0:
        places = [Placement(*json.loads(text)) for text in store.multi_get([f"place/{n}" for n in range(ranks)])]
        if cuda:
            _check_gpus(places)
        store.set("another node", next((place.address for place in places if place.address), "127.0.0.1"))
    other = store.get("another node").decode()
    if not os.environ.get(_INTERFACE) and (name := _interface(mine.address or _route(other)[0])):
        os.environ[_INTERFACE] = name


def _check_gpus(places: Sequence[Placement]) -> None:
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
    return ipaddress.ip_address(address).is_loopback
