"""Counts the bytes of the tensors that a forward and backward pass hold at once."""

import os
import weakref
from collections.abc import Collection, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from framework.cli.compose import compose
from framework.parallel.mesh import Mesh
from framework.planning.layouts import keeping_layers
from framework.system.libraries import quiet_weight_bars
from framework.training.job import load_job
from framework.training.trainer import Trainer


class LiveBytes(TorchDispatchMode):
    """Of the tensors that operators create inside it, but for those of the `ignored` shapes."""

    def __init__(self, ignored: Collection[torch.Size] = ()) -> None:
        super().__init__()
        self.peak, self._live, self._ignored = 0, 0, ignored
        self._sizes: dict[int, int] = {}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        given = {id(tensor.untyped_storage()) for tensor in _tensors((args, kwargs))}
        for tensor in _tensors(result):
            storage = tensor.untyped_storage()
            if id(storage) not in given and id(storage) not in self._sizes and tensor.shape not in self._ignored:
                self._sizes[id(storage)] = storage.nbytes()
                self._live += storage.nbytes()
                weakref.finalize(storage, self._freed, id(storage))
        self.peak = max(self.peak, self._live)
        return result

    def _freed(self, storage: int) -> None:
        self._live -= self._sizes.pop(storage)


def peak_of_first_row(overrides: Sequence[str]) -> int:
    """On one of several connected ranks. A tensor of a weight's shape is that weight's gradient, and not counted."""
    ranks, config = dist.get_world_size(), compose([*overrides, "zero=stage0", "model.startup_check=false"])
    torch.set_num_threads(max(len(os.sched_getaffinity(0)) // ranks, 1))
    quiet_weight_bars()
    job = load_job(config, quiet=True)
    mesh = Mesh.build(torch.device("cpu"), *config.sp.degrees(ranks), timedelta(minutes=30))
    with Trainer(job, mesh, lambda note: None, keeping=keeping_layers(job, mesh)) as trainer:
        passes = trainer.passes(job.objective)
        with LiveBytes({weight.shape for weight in trainer.policy.module.parameters()}) as counter:
            passes.train([job.splits.train[0]], None, trainer.engine.backward, trainer.balancing)
    mesh.close()
    return counter.peak


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
