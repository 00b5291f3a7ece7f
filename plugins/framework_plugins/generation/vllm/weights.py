"""Keeps the servers supplied with the weights of the last update, also after a fault."""

import importlib.util
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from framework.distributed.agreement import on_all, on_first
from framework.errors import UserError
from framework.model.runner import ModelRunner
from framework_plugins.generation.vllm.client import Server, ServerFault, in_threads
from framework_plugins.generation.vllm.completions import ServedModel
from framework_plugins.generation.vllm.server_info import AS_LOADED, INCOMPLETE, ServerInfo
from framework_plugins.generation.vllm.transfer import (
    AdapterTransfer,
    FolderTransfer,
    NcclTransfer,
    Transfer,
    post_to_all,
)


class ServerWeights:
    """The weights that the servers should hold, and the way there. All ranks call each method together.

    After a fault they are sent again from the policy. If the run is `lagged`, the policy has moved on since the update,
    so they come from the files that the update left.
    """

    def __init__(
        self,
        policy: ModelRunner,
        servers: Sequence[Server],
        inspect: Callable[[Server], ServerInfo],
        sync: str,
        folder: Path,
        host: str | None,
        lagged: bool,
    ) -> None:
        self._policy, self._servers, self._inspect, self._world = policy, servers, inspect, policy.mesh.world
        self._sync, self._folder, self._host, self._lagged = sync, folder, host, lagged
        self.infos: list[ServerInfo] = []
        self.served: list[ServedModel] | None = None  # None unless the servers are thought to hold the weights
        self._connected = False
        self._transfer: Transfer | None = None
        self._outlived: str | None = None  # the last update's version, if the policy may have moved since

    def connect(self) -> None:
        """Waits for the servers and inspects them, unless that was done since the last fault."""
        if self._connected:
            return
        tasks = [partial(self._inspect, server) for server in self._servers]
        found = on_first(self._world, lambda: in_threads(tasks, until_signal=True))
        for server, before, now in zip(self._servers, self.infos, found, strict=False):
            if now.root != before.root:
                raise UserError(f"{server} came back serving {now.root} in place of {before.root}; serve that again")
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
        elif isinstance(self._transfer, AdapterTransfer | FolderTransfer):
            version = self._publish(self._transfer.resend)
        else:
            version = self._still_held(self._outlived)
        self._outlived = version if self._lagged else None
        names = [version if self._as_adapter else info.name for info in self.infos]
        self.served = [
            ServedModel(server, info.logprobs_mode, version, name, AS_LOADED if self._as_adapter else version)
            for server, info, name in zip(self._servers, self.infos, names, strict=True)
        ]

    def distrust(self) -> None:
        """Forgets what is known of the servers, after a fault."""
        self.served, self._connected = None, False
        if self._outlived is None:
            self.close()

    def close(self) -> None:
        if self._transfer is not None and self._world.index == 0:
            self._transfer.close()
        self._transfer = self.served = None

    def _choose_transfer(self) -> Transfer:
        """The transfer that `sync` names; for auto, the first of adapter, NCCL and folder that can work."""
        policy, pairs = self._policy, list(zip(self._servers, self.infos, strict=True))
        obstacles = [f"{server}: {why}" for server, info in pairs if (why := info.adapter_obstacle(policy))]
        if self._sync == "adapter" and obstacles:
            raise UserError(f"generation.sync=adapter cannot update {obstacles[0]}; generation.sync=auto merges it")
        if self._sync in ("auto", "adapter") and not obstacles:
            return AdapterTransfer(policy, self._servers, self._folder)
        if policy.adapter is not None:
            policy.adapter.check_mergeable()

        without_nccl = [server for server, info in pairs if info.transfer != "nccl"]
        if self._sync == "nccl" and without_nccl:
            flag = """--weight-transfer-config '{"backend": "nccl"}'"""
            raise UserError(f"generation.sync=nccl, but {without_nccl[0]} was started without `{flag}`; add that")
        able = policy.mesh.device.type == "cuda" and not without_nccl and importlib.util.find_spec("vllm") is not None
        if self._sync == "nccl" or (self._sync == "auto" and able):
            return NcclTransfer(policy, self._servers, self.infos, self._host)
        return FolderTransfer(policy, self._servers, self._folder, keep=self._lagged)

    def _still_held(self, version: str) -> str:
        """The version, if all servers have kept it. Weights that went by NCCL are nowhere else."""
        for server, info in zip(self._servers, self.infos, strict=True):
            if info.version != version:
                raise UserError(
                    f"{server} has lost the weights that a batch under algo.rollout_lag still needs, and the policy "
                    "has moved on; run the same command again to resume from the newest checkpoint. With "
                    "generation.sync=folder a copy is kept, and the run goes on by itself"
                )
        return version

    def _publish(self, send: Callable[[str], None]) -> str:
        """Sends weights while the servers are paused, and gives their new version."""
        version = on_first(self._world, self._begin_update)
        on_all(self._world, partial(send, version))
        on_first(self._world, partial(self._end_update, version))
        return version

    def _begin_update(self) -> str:
        """Pauses the servers and marks their weights as incomplete. Gives the new version."""
        post_to_all(self._servers, "/pause")
        self._label(INCOMPLETE)
        return f"longrein-{uuid.uuid4().hex}"

    def _end_update(self, version: str) -> None:
        for server, answer in zip(self._servers, post_to_all(self._servers, "/reset_prefix_cache"), strict=True):
            if not answer["success"]:
                raise ServerFault(f"{server} did not clear its prefix cache")
        self._label(version, expected=INCOMPLETE)
        post_to_all(self._servers, "/resume")

    def _label(self, version: str, expected: str | None = None) -> None:
        """Labels the servers' weights. Under an adapter they keep their label, and the adapter's name does the job."""
        if self._as_adapter:
            return
        if expected is not None:  # or a server that restarted after the weights were sent would be labelled
            for server in self._servers:
                server.check_label(server.get("/weight_info"), expected)
        post_to_all(self._servers, "/update_weight_version", new_version=version)

    @property
    def _as_adapter(self) -> bool:
        return isinstance(self._transfer, AdapterTransfer)
