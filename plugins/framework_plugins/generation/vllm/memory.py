"""How much of a GPU an engine may take, given what the trainer will allocate after the engine has started.

vLLM measures free memory once, and maps the same amount each time that it wakes. Adam's moments appear only in the
first update, so an engine that just fits at the start would fail at the second rollout.
"""

import math
from dataclasses import dataclass

from framework.config import Config
from framework.engine.optimizer import state_bytes
from framework.errors import UserError

GIB = 2**30
# For a layer's weights on their way into the engine, and for the buffers that NCCL and cuBLAS add in the first step.
_SPARE = 2 * GIB
# The least that an engine needs beside its weights, for activations and a cache.
_LEAST_CACHE = GIB
_REMEDY = (
    "shard more (more ranks, zero=stage3, generation.tensor_parallel_size), or use zero.offload_optimizer=true, "
    "peft=lora or generation=vllm_server"
)


@dataclass(frozen=True)
class GpuMemory:
    """One GPU before its engine starts, in bytes."""

    total: int
    free: int
    later: int  # what the trainer will add, and hold while the engine has its memory

    @property
    def room(self) -> int:
        return self.free - self.later - _SPARE


def later_bytes_per_parameter(config: Config, ranks: int, sleeps: bool) -> float:
    """What a rank's GPU will hold beside the engine for each trained parameter, and does not hold at the start."""
    optim, zero = config.optim, config.zero
    if not config.task.trains:
        return 0.0
    state = 0.0 if zero.offload_optimizer else state_bytes(optim) / (ranks if zero.stage else 1)
    # Stage 3, and stage 1 in bfloat16, allocate gradients at the start. The others do in backward, and free them again.
    if sleeps or zero.stage == 3 or (zero.stage == 1 and config.model.dtype != "float32"):
        return state
    return state + (4 if zero.stage < 2 else 0 if zero.offload_optimizer else 4 / ranks)


def engine_share(wanted: float, memory: GpuMemory, weights: int, cache: int | None = None) -> float:
    """The largest `gpu_memory_utilization` up to `wanted` that will still fit later. Raises UserError if none does.

    `weights` is the engine's bytes of weights on this GPU. With a `cache` of fixed bytes, vLLM ignores the share.
    """
    if cache is None and wanted * memory.total <= memory.room:
        return wanted
    needed = weights + (_LEAST_CACHE if cache is None else cache)
    if needed > memory.room:
        smaller = "" if cache is None else "lower generation.engine_args.kv_cache_memory_bytes, "
        raise UserError(
            f"generation=vllm needs at least {needed / GIB:.1f} GiB of each GPU, but {describe(memory)}; "
            f"{smaller}{_REMEDY}"
        )
    return min(wanted, math.floor(1000 * memory.room / memory.total) / 1000)


def describe(memory: GpuMemory) -> str:
    return (
        f"of the {memory.free / GIB:.1f} GiB that are free, training will take {memory.later / GIB:.1f} from its first "
        f"update on, and {_SPARE / GIB:g} are kept spare"
    )
