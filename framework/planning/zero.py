"""What DeepSpeed holds on a rank under each ZeRO stage: all the time, and on top of that at each moment of a step."""

from dataclasses import dataclass

from framework.engine.fetching import working_elements
from framework.engine.optimizer import state_bytes
from framework.planning.setup import Setup

Parts = dict[str, float]  # bytes, by what they hold


@dataclass(frozen=True)
class ZeroMemory:
    """The engine's tensors in one setup. Below, a size is in elements unless its name says bytes."""

    setup: Setup

    def resting(self) -> Parts:
        """Weights, gradient sums, optimizer state and frozen models, with the buffers that are never freed."""
        setup, zero = self.setup, self.setup.config.zero
        reference = setup.reference if setup.live_reference else None
        frozen = float(setup.plugin_parameters * setup.itemsize)
        frozen += reference.weight_bytes(setup.itemsize) * self._weight_share if reference else 0
        frozen += sum(teacher.weight_bytes(setup.teacher_itemsize) for teacher in setup.teachers) * self._weight_share
        gradients = 4 * self._trained / (self._ranks if self._stage >= 2 else 1)
        return {
            "weights": setup.shape.weight_bytes(setup.itemsize) * self._weight_share,
            "gradients": 0 if zero.offload_optimizer and self._stage == 3 else gradients,
            "optimizer": 0 if zero.offload_optimizer else self._optimizer_bytes,
            "frozen models": frozen,
            "buffers": zero.bucket_size * setup.itemsize * (self._stage == 3),
        }

    def host_bytes(self) -> float:
        zero, setup = self.setup.config.zero, self.setup
        weights = setup.shape.weight_bytes(setup.itemsize) / self._ranks
        optimizer = self._optimizer_bytes + (4 + 6 * (self._stage == 3)) * self._trained / self._ranks
        return zero.offload_params * weights + zero.offload_optimizer * optimizer

    def during_head(self) -> Parts:
        return {"buffers": self._gathered_bytes}

    def during_layer(self) -> Parts:
        """While a layer runs backward, and one of its matrices has its gradient. Stage 2's share is at its largest."""
        shape = self.setup.shape
        matrix = max((size for size in shape.trained if size != shape.head), default=0)
        return {"buffers": self._gathered_bytes + self._bucket_bytes + matrix * self.setup.itemsize}

    def during_reduction(self) -> Parts:
        """While the largest gradient is widened to float32 and summed."""
        setup = self.setup
        largest = max(setup.shape.trained)
        copies = {0: 4, 1: setup.itemsize + 4, 2: setup.itemsize + 4, 3: 2 * setup.itemsize + 4}[self._stage]
        return {"buffers": self._gathered_bytes + self._bucket_bytes + largest * copies}

    def during_update(self) -> Parts:
        share, largest = self._trained / self._ranks, max(self.setup.shape.trained)
        if self._stage == 3:
            return {"buffers": 4 * min(share, working_elements(self.setup.config.zero) + largest / self._ranks)}
        return {"buffers": 8 * min(largest, share) * (self._stage == 2)}

    @property
    def _stage(self) -> int:
        """A lone rank in float32 has nothing to shard, and runs stages 1 and 2 as stage 0."""
        zero = self.setup.config.zero
        alone = self._ranks == 1 and self.setup.itemsize == 4 and zero.stage < 3 and not zero.offload_optimizer
        return 0 if alone else zero.stage

    @property
    def _ranks(self) -> int:
        return self.setup.hardware.gpus

    @property
    def _trained(self) -> int:
        return sum(self.setup.shape.trained)

    @property
    def _weight_share(self) -> float:
        return 1 if self._stage < 3 else 0 if self.setup.config.zero.offload_params else 1 / self._ranks

    @property
    def _optimizer_bytes(self) -> float:
        """Float32 master weights, which stage 0 has no need of, and the optimizer's moments."""
        moments = state_bytes(self.setup.config.optim)
        return moments * self._trained if self._stage == 0 else (4 + moments) * self._trained / self._ranks

    @property
    def _bucket_bytes(self) -> float:
        """What stage 2 holds until a backward pass ends: its buckets, and its share of the gradients that fit none."""
        zero, trained = self.setup.config.zero, self.setup.shape.trained
        if self._stage != 2:
            return 0
        large = sum(size for size in trained if size > zero.bucket_size) / self._ranks
        staging = max(trained) * zero.offload_optimizer
        return (zero.bucket_size * (1 + zero.overlap_comm) + large + staging) * self.setup.itemsize

    @property
    def _gathered_bytes(self) -> float:
        """Stage 3's whole weights: the head's, those prefetched, and those kept for the backward pass."""
        zero, shape = self.setup.config.zero, self.setup.shape
        if self._stage < 3:
            return 0
        elements = shape.head + zero.bucket_size * zero.overlap_comm + working_elements(zero) / 2
        return min(elements, shape.parameters) * self.setup.itemsize
