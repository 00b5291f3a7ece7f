"""Keeps the servers supplied with the weights of the last update: as an adapter, through a folder, or by NCCL.

Rank 0 does all the talking. A transfer's `send` is still collective, since under ZeRO-3 every rank helps to gather each
layer; only rank 0 raises, once the others have nothing to wait for. Its `close` never raises, as servers may be gone.
"""

import importlib.util
import shutil
import socket
import uuid
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import wait
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch
from safetensors import SafetensorError
from torch import Tensor

from framework.errors import UserError, first_line
from framework.plugin import in_background
from framework.plugin.generation import ModelRunner, on_all, on_first, save_adapter, write_weights
from framework_plugins.generation.vllm.client import (
    INCOMPLETE,
    ServedModel,
    Server,
    ServerFault,
    ServerInfo,
    results,
    start,
)
from framework_plugins.generation.vllm.sampling import engine_weights, in_thread_on, quiet_vllm

Buckets = Iterator[dict[str, Tensor]]


@dataclass
class ServerWeights:
    """The weights that the servers should hold, and the way there. All ranks call each method together.

    Servers that still hold the last update get only the weights that change. After a fault all are sent again from the
    policy. If the run is `lagged`, the policy has moved on since the update, so they come from the files that it left.
    """

    policy: ModelRunner
    servers: Sequence[Server]
    inspect: Callable[[], list[ServerInfo]]
    sync: str
    folder: Path
    host: str | None
    lagged: bool

    def __post_init__(self) -> None:
        self._world = self.policy.mesh.world
        self.infos: list[ServerInfo] = []
        self.served: list[ServedModel] | None = None  # None unless the servers are thought to hold the weights
        self._connected = False
        self._transfer: _FolderTransfer | _NcclTransfer | None = None
        self._version: str | None = None  # the last that all servers took
        self._outlived: str | None = None  # the last update's version, if the policy may have moved since

    def connect(self) -> None:
        """Waits for the servers and inspects them, unless that was done since the last fault."""
        if self._connected:
            return
        found = on_first(self._world, self.inspect)
        for old, new in zip(self.infos, found, strict=False):
            if new.root != old.root:
                raise UserError(f"{new.server} came back serving {new.root} in place of {old.root}; serve that again")
        self.infos = found
        self._transfer = self._transfer or self._choose_transfer()
        self._connected = True

    def renew(self) -> None:
        """Makes the policy's present weights the ones that the servers should hold."""
        self.served = self._outlived = None

    def supply(self) -> None:
        """Gives the servers the weights that they should hold, unless they are thought to have them."""
        self.connect()
        if self.served is not None:
            return
        assert self._transfer is not None
        if self._outlived is None:
            version = self._publish(self._transfer.send)
        elif isinstance(self._transfer, _FolderTransfer):
            resend = self._transfer.resend
            version = self._publish(lambda version, _: resend(version))
        elif lost := [info.server for info in self.infos if info.version != self._outlived]:  # NCCL has left no copy
            raise UserError(
                f"{lost[0]} has lost the weights that a batch under algo.rollout_lag still needs, and the policy has "
                "moved on; run the same command again to resume from the newest checkpoint. With "
                "generation.sync=folder a copy is kept, and the run goes on by itself"
            )
        else:
            version = self._outlived
        self._outlived = version if self.lagged else None
        self.served = [ServedModel(self.policy, info, version, self._transfer.adapter) for info in self.infos]

    def distrust(self) -> None:
        """Forgets what is known of the servers, after a fault."""
        self.served, self._connected = None, False
        if self._outlived is None:
            self.close()

    def close(self) -> None:
        if self._transfer is not None and self._world.index == 0:
            self._transfer.close()
        self._transfer = self.served = None

    def _choose_transfer(self) -> "_FolderTransfer | _NcclTransfer":
        """The transfer that `sync` names; for auto, the first of adapter, NCCL and folder that can work."""
        policy, servers = self.policy, self.servers
        obstacles = [f"{info.server}: {why}" for info in self.infos if (why := info.adapter_obstacle(policy))]
        if self.sync == "adapter" and obstacles:
            raise UserError(f"generation.sync=adapter cannot update {obstacles[0]}; generation.sync=auto merges it")
        if self.sync in ("auto", "adapter") and not obstacles:
            return _FolderTransfer(policy, servers, self.folder, keep=True, adapter=True)
        if policy.adapter is not None:
            policy.adapter.check_mergeable()
        quantized = [info.server for info in self.infos if info.quantized]
        if quantized and getattr(policy.source.stored_config, "quantization_config", None):
            raise UserError(
                f"{quantized[0]} has loaded quantized files, and cannot take the policy's plain weights; serve a plain "
                "copy, such as the final/ of a run with train.steps=1 optim.lr=0, or use generation=vllm, or "
                "peft=lora with peft.target_modules that leave out the experts"
            )
        without_nccl = [info.server for info in self.infos if not info.nccl]
        if self.sync == "nccl" and without_nccl:
            flag = """--weight-transfer-config '{"backend": "nccl"}'"""
            raise UserError(f"generation.sync=nccl, but {without_nccl[0]} was started without `{flag}`; add that")
        able = policy.mesh.device.type == "cuda" and not without_nccl and importlib.util.find_spec("vllm") is not None
        if self.sync == "nccl" or (self.sync == "auto" and able):
            return _NcclTransfer(policy, servers, self.infos, self.host)
        return _FolderTransfer(policy, servers, self.folder, keep=self.lagged)

    def _publish(self, send: Callable[[str, bool], None]) -> str:
        """Sends weights while the servers are paused, and gives their new version."""
        servers = self.servers
        # Under an adapter their weights keep their label, and the adapter's name does the job.
        labelled = () if self._transfer and self._transfer.adapter else servers

        def begin() -> tuple[str, bool]:
            """The new version, and whether the servers need all weights."""
            _post_to_all(servers, "/pause")
            held = results(start(server.label() for server in servers))
            _post_to_all(labelled, "/update_weight_version", new_version=INCOMPLETE)
            return f"longrein-{uuid.uuid4().hex}", set(held) != {self._version}

        def end() -> None:
            for server, answer in zip(servers, _post_to_all(servers, "/reset_prefix_cache"), strict=True):
                if not answer["success"]:
                    raise ServerFault(f"{server} did not clear its prefix cache")
            results(start(server.check_label(INCOMPLETE) for server in labelled))  # one may have restarted since
            _post_to_all(labelled, "/update_weight_version", new_version=version)
            _post_to_all(servers, "/resume")

        version, whole = on_first(self._world, begin)
        on_all(self._world, partial(send, version, whole))
        on_first(self._world, end)
        self._version = version
        return version


@dataclass
class _FolderTransfer:
    """Writes the weights, or only the `adapter`, to a folder and has the servers load them from it.

    An adapter is named by its version, so no request reaches an older one.
    """

    policy: ModelRunner
    servers: Sequence[Server]
    folder: Path
    keep: bool  # the files stay until the next update
    adapter: bool = False
    _path: Path | None = None  # of the last weights, on rank 0
    _loaded: str | None = None  # the adapter that the servers have

    def send(self, version: str, whole: bool) -> None:
        path = self.folder / version  # never the same twice, or a network file system could serve an old file
        if self.policy.mesh.rank == 0:
            self.close()
            self._path = path

        def write(buckets: Buckets) -> None:
            path.mkdir(parents=True)
            write_weights(buckets, path)

        try:
            if self.adapter:
                save_adapter(self.policy, path)
            else:
                _stream(self.policy, whole or self.keep, write)
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"the weights cannot be written to {path} ({first_line(error)}); choose another generation.folder"
            ) from error
        self.resend(version)
        if not self.keep:
            self.close()

    def resend(self, version: str) -> None:
        """Has the servers load the last weights that were sent."""
        if self._path is None:
            return
        path = str(self._path)
        try:
            if self.adapter:
                self._unload()
                self._loaded = version
                _post_to_all(self.servers, "/v1/load_lora_adapter", lora_name=version, lora_path=path)
            else:
                _post_to_all(self.servers, "/collective_rpc", method="reload_weights", kwargs={"weights_path": path})
        except UserError as error:
            raise type(error)(f"{error} (it must be able to read {self.folder}, under generation.folder)") from error

    def close(self) -> None:
        self._unload()
        if self._path is not None:
            shutil.rmtree(self._path, ignore_errors=True)
            self._path = None

    def _unload(self) -> None:
        if self._loaded is not None:
            _ask_briefly(self.servers, "/v1/unload_lora_adapter", lora_name=self._loaded)
            self._loaded = None


@dataclass
class _NcclTransfer:
    """Broadcasts each layer once by vLLM's own protocol, in a group of rank 0 and the workers of all servers."""

    policy: ModelRunner
    servers: Sequence[Server]
    infos: Sequence[ServerInfo]
    host: str | None
    adapter = False
    _group: Any = None

    def send(self, version: str, whole: bool) -> None:
        _stream(self.policy, whole, self._broadcast)

    def close(self) -> None:
        if self._group is not None:
            # Both sides together. It aborts, which also ends a broadcast that waits for a dead server.
            group, self._group = self._group, None
            destroyed = in_background(group.destroy)
            _ask_briefly(self.servers, "/shutdown_weight_transfer_engine")
            destroyed.result()

    def _broadcast(self, buckets: Buckets) -> None:
        if self._group is None:
            self._join()
        _post_to_all(self.servers, "/start_weight_update")
        for bucket in buckets:
            description = {
                "names": list(bucket),
                "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in bucket.values()],
                "shapes": [list(tensor.shape) for tensor in bucket.values()],
            }
            tensors = [tensor.to(self.policy.mesh.device).contiguous() for tensor in bucket.values()]
            calls = [server.post("/update_weights", update_info=description) for server in self.servers]
            self._beside(calls, partial(self._send_tensors, tensors))
        _post_to_all(self.servers, "/finish_weight_update")

    def _join(self) -> None:
        """Forms the group, after ending whatever an earlier trainer has left open on the servers."""
        quiet_vllm()
        from vllm.distributed.weight_transfer import nccl_common

        # A server starts no update while that of a trainer that died is still open.
        wait(start(info.server.post("/finish_weight_update") for info in self.infos if info.version == INCOMPLETE))
        _ask_briefly(self.servers, "/shutdown_weight_transfer_engine")
        host = self.host or _own_address(self.servers[0])
        *firsts, size = accumulate((info.workers for info in self.infos), initial=1)
        try:
            with socket.create_server((host, 0)) as listener:
                port = listener.getsockname()[1]
        except OSError as error:
            raise UserError(f"generation.host={host} is no address of rank 0's node ({first_line(error)})") from error
        meeting = {"master_address": host, "master_port": port, "world_size": size, "packed": False}
        calls = [
            server.post("/init_weight_transfer_engine", init_info=meeting | {"rank_offset": first})
            for server, first in zip(self.servers, firsts, strict=True)
        ]
        joining = partial(nccl_common.stateless_init_process_group, host, port, 0, size, self.policy.mesh.device)
        self._group = self._beside(calls, joining)

    def _send_tensors(self, tensors: Sequence[Tensor]) -> None:
        device, group = self.policy.mesh.device, self._group
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        for tensor in tensors:
            group.broadcast(tensor, src=0, stream=stream)
        if stream is not None:
            stream.synchronize()

    def _beside(self, calls: Sequence[Coroutine[Any, Any, Any]], ours: Callable[[], Any]) -> Any:
        """Runs our side of a collective while the servers run theirs. NCCL has no time-out, so ours gets a thread."""
        try:
            running = in_thread_on(self.policy.mesh.device, ours)
            return results([running, *start(calls)], seconds=self.servers[0].timeout_seconds)[0]
        except (OSError, RuntimeError, UserError) as error:
            self.close()
            reason = error if isinstance(error, UserError) else first_line(error)
            raise ServerFault(
                f"weights did not reach generation.url over NCCL ({reason}), which needs servers on other GPUs than "
                "the trainer's and a route from them to generation.host; generation.sync=folder needs neither"
            ) from error


def _stream(policy: ModelRunner, whole: bool, consume: Callable[[Buckets], None]) -> None:
    """Gives rank 0's `consume` the weights a layer at a time, while the other ranks help to gather them."""
    buckets = engine_weights(policy, whole)
    try:
        if policy.mesh.rank == 0:
            consume(buckets)
    finally:
        for _ in buckets if policy.sharded else ():  # the gathers that are left, so that no rank waits for this one
            pass


def _post_to_all(servers: Sequence[Server], route: str, **body: Any) -> list[Any]:
    return results(start(server.post(route, **body) for server in servers))


def _ask_briefly(servers: Sequence[Server], route: str, **body: Any) -> None:
    """Posts to each server with a short time-out, and ignores failures."""
    wait(start(server.briefly.post(route, **body) for server in servers))


def _own_address(server: Server) -> str:
    """The address from which this node reaches the server. Connecting a datagram socket sends nothing."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        parts = urlsplit(server.url)
        probe.connect((parts.hostname, parts.port or 80))
        return str(probe.getsockname()[0])
