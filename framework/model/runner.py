"""A loaded model as the rest of the framework sees it: it scores shards, decodes, and hands out its weights."""

import copy
import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from framework.distributed.mesh import Mesh
from framework.model.adapter import Adapter
from framework.model.head import DeferredLogits, ReadOut
from framework.model.merging import merged_value, stock_parameters
from framework.model.packed_weights import packed_weights
from framework.model.scorer import Scorer
from framework.model.source import ModelSource
from framework.model.zero3 import gathered, is_sharded
from framework.packing.collator import filler
from framework.parallel.kernels import DEFAULT_KERNEL
from framework.parallel.mixer import Mixer
from framework.parallel.shard import Shard
from framework.parallel.variant import Variant

# (ids [1, tokens], positions [1, tokens], mixer, the tokens to read) -> their logits, in float32
Decode = Callable[[Tensor, Tensor, Mixer, Tensor], Tensor]


class ModelRunner:
    """A loaded model, which may be the policy or a frozen reference. Under ZeRO-3 every method is collective."""

    def __init__(
        self, scorer: Scorer, source: ModelSource, adapter: Adapter | None, mesh: Mesh, dtype: torch.dtype
    ) -> None:
        self.scorer, self.source, self.adapter, self.mesh, self.dtype = scorer, source, adapter, mesh, dtype
        self.sharded = any(map(is_sharded, scorer.parameters()))
        # The engine takes the scorer's place here once it has wrapped it.
        self.forward: Callable[..., Tensor] = scorer
        # ZeRO-3's hooks would cut gathered weights up again after each layer. This copy has the same tensors, and is
        # made before the hooks are.
        tensors = {id(tensor): tensor for tensor in (*scorer.parameters(), *scorer.buffers())}
        self._unhooked = copy.deepcopy(scorer, tensors) if self.sharded else scorer
        self.starting = False  # whether passes run with the adapter that the run began with
        self.kernel = DEFAULT_KERNEL  # the attention kernel, by its name in sp.kernel; a session sets it

    def read(self, shard: Shard, read_out: ReadOut) -> Tensor:
        """Runs a shard, and gives the whole pack's read-outs: a row for each target, in the head's columns."""
        own = self.forward(
            shard.ids, shard.positions, shard.mixer, shard.predictors, shard.labels, read_out, self.starting
        )
        return shard.gather(own)

    def read_with_routers(self, shard: Shard, read_out: ReadOut, repeats: Tensor) -> tuple[Tensor, Tensor]:
        """As `read`, and the routers' sums over this rank's tokens, each of which counts `repeats` times."""
        arguments = shard.ids, shard.positions, shard.mixer, shard.predictors, shard.labels, read_out
        own, sums = self.forward(*arguments, self.starting, repeats)
        return shard.gather(own), sums

    def router_sums(self, shard: Shard, repeats: Tensor) -> Tensor:
        """Those sums alone, without gradient."""
        with self.frozen():
            nothing = shard.predictors[:0]
            return self.forward(shard.ids, shard.positions, shard.mixer, nothing, nothing, ReadOut(), False, repeats)[1]

    def deferred_logits(self, shard: Shard) -> DeferredLogits:
        """Runs a shard without gradient, and gives what this rank's logits follow from. Nothing crosses ranks."""
        with self.frozen():
            arguments = shard.ids, shard.positions, shard.mixer, shard.predictors
            hidden, weight, bias = self.forward(*arguments, None, ReadOut(deferred=True))
        return DeferredLogits(hidden, weight, bias, self.scorer.head.logits)

    @contextmanager
    def frozen(self, starting: bool = False) -> Iterator[None]:
        """Inside, the model has no gradient and no dropout.

        With `starting`, it has the adapter that the run began with.
        """
        was_training = self.scorer.training
        self.scorer.eval()
        self.starting = starting
        try:
            with torch.no_grad(), self.adapter.as_started() if starting and self.adapter else nullcontext():
                yield
        finally:
            self.starting = False
            self.scorer.train(was_training)

    @contextmanager
    def decoding(self, gather: bool = True) -> Iterator[Decode]:
        """Gives a function for generation, which each rank may call as often as it likes.

        Sharded weights are gathered for the whole time; without `gather`, they are fetched layer by layer in each call.
        """
        with self.frozen():
            if gather or not self.sharded:
                with gathered(self.scorer.parameters()), packed_weights(self._unhooked.model, self._unhooked.head):
                    yield self._unhooked.eval()
                return

            def in_step(*arguments: Any) -> Tensor:
                self.mesh.world.gather_objects(True)
                return self.forward(*arguments)

            yield in_step
            idle = Shard.of(filler(), Variant(kernel=self.kernel), Mesh(self.mesh.device))
            while any(self.mesh.world.gather_objects(False)):
                self.forward(idle.ids, idle.positions, idle.mixer, idle.predictors)

    def weights(self) -> Iterator[dict[str, Tensor]]:
        """Copies of the weights under the stock model's names, a layer at a time, with any adapter merged in.

        A tied weight comes once, under its first name.
        """
        if self.adapter is not None:
            self.adapter.check_mergeable()
        distinct: dict[int, tuple[str, torch.nn.Parameter, list[Any]]] = {}
        for entry in stock_parameters(self.scorer.model):
            distinct.setdefault(id(entry[1]), entry)
        for _, group in itertools.groupby(distinct.values(), key=lambda entry: _layer_of(entry[0])):
            entries = list(group)
            adapters = (parameter for *_, layers in entries for layer in layers for parameter in layer.parameters())
            with gathered([*(parameter for _, parameter, _ in entries), *adapters]):
                bucket = {name: merged_value(parameter, layers, self.dtype) for name, parameter, layers in entries}
            yield bucket


def _layer_of(name: str) -> str:
    """Everything up to the first number in a name, or the name of its module."""
    found = re.match(r".*?\.\d+\.", name)
    return found.group() if found else name.rpartition(".")[0]
