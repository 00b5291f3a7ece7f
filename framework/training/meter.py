"""What a step's training pass costs: arithmetic, traffic and waiting; and a profiler's trace of chosen steps."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch

from framework.config import Config
from framework.config.model import PeftConfig
from framework.distributed.mesh import Mesh
from framework.model.runner import ModelRunner
from framework.planning.flops import peak_flops, training_flops
from framework.planning.shape import ModelShape
from framework.planning.workload import PackSize
from framework.report.run_folder import step_name
from framework.step.tally import Tally
from framework.system.disk import writing


class Meter:
    """Measures one rank's training passes. On a GPU it times by events, and so never waits for the device."""

    def __init__(self, policy: ModelRunner) -> None:
        self._mesh, self._adapter = policy.mesh, policy.adapter is not None
        self._peak = peak_flops(policy.mesh.device, policy.dtype)
        self._shape: ModelShape | None = None
        with suppress(Exception):  # a family that the estimate does not understand may still train
            self._shape = ModelShape.of(policy.source, PeftConfig())
        self._marks: list[Any] = []
        self._sent = 0

    @contextmanager
    def passing(self) -> Iterator[None]:
        """Surrounds a step's forward and backward passes."""
        before, self._marks = self._mesh.sp_bytes_sent, [self._mark()]
        yield
        self._marks.append(self._mark())
        self._sent = self._mesh.sp_bytes_sent - before

    def own(self, tally: Tally) -> dict[str, float]:
        """This rank's part of the costs, to be summed over all. Call it after the update, which awaits the device."""
        began, ended = self._marks
        seconds = ended - began if isinstance(began, float) else began.elapsed_time(ended) / 1000
        costs = {"sp_bytes_sent": self._sent, f"seconds/{self._mesh.rank}": seconds}
        if self._shape is not None and self._mesh.sp.index == 0:
            costs["flops"] = training_flops(self._shape, [PackSize.of(*pack) for pack in tally.packs], self._adapter)
        return costs

    def metrics(self, costs: Mapping[str, float], update_seconds: float) -> dict[str, float]:
        """The step's metrics, from those sums."""
        seconds = [costs[f"seconds/{rank}"] for rank in range(self._mesh.world.size)]
        found = {name: costs[name] for name in ("flops", "sp_bytes_sent") if name in costs}
        if self._peak is not None and "flops" in found:
            found["mfu"] = found["flops"] / (update_seconds * self._peak * len(seconds))
        return found | {"time/waiting": max(seconds) - sum(seconds) / len(seconds)}

    def _mark(self) -> Any:
        if self._mesh.device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


@contextmanager
def profiling(config: Config, mesh: Mesh, step: int) -> Iterator[None]:
    """Writes this rank's trace of the step to profile/, if `run.profile` names it."""
    if step not in config.run.profile:
        yield
        return
    with torch.profiler.profile(record_shapes=True) as profiler:
        yield
    file = config.run_dir / "profile" / f"{step_name(step)}-rank-{mesh.rank}.json.gz"
    with writing(file):
        file.parent.mkdir(exist_ok=True)
        profiler.export_chrome_trace(str(file))
