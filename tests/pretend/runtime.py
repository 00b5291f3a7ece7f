"""Turns this process into a rank with a GPU: `torch.cuda`, DeepSpeed's accelerator, autograd and threads."""

import threading
from contextlib import contextmanager, nullcontext
from functools import cache
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from tests.pretend import nccl
from tests.pretend.device import GPU, tensors_in
from tests.pretend.memory import on_device, unseen
from tests.pretend.operators import Operators
from tests.pretend.tensors import Calls, replace_methods

NAME = "Pretended H100"


@contextmanager
def pretending():
    """Inside, CUDA seems to exist. The process stays changed afterwards, so call this only on a rank of its own."""
    _install()
    with Operators(), Calls():
        yield


class _Queue:
    """A stream or an event. All work is done as it is asked for, so only the host's waits matter."""

    cuda_stream = 0

    def __init__(self, *args, **kwargs):
        self.device = GPU.name

    def record(self, other=None):
        pass

    wait = wait_event = wait_stream = record

    def record_event(self, event=None):
        return event or _Queue()

    def query(self):
        return True

    def elapsed_time(self, other):
        return 1.0

    def synchronize(self):
        GPU.wait("a stream or an event is synchronised")


def _cuda():
    """What each of `torch.cuda`'s functions gives, whatever its arguments."""
    stream = _Queue()
    answers = {
        "is_available": lambda: True,
        "is_bf16_supported": lambda: True,
        "is_current_stream_capturing": lambda: False,
        "device_count": lambda: 8,
        "current_device": lambda: GPU.index,
        "get_device_name": lambda: NAME,
        "get_device_capability": lambda: (9, 0),
        "get_device_properties": _properties,
        "current_stream": lambda: stream,
        "default_stream": lambda: stream,
        "stream": nullcontext,
        "device": nullcontext,
        "synchronize": lambda: GPU.wait("the device is synchronised"),
        "get_rng_state": lambda: torch.zeros(16, dtype=torch.uint8),
        "mem_get_info": lambda: (GPU.memory.capacity - GPU.memory.live, GPU.memory.capacity),
        "memory_stats": dict,
        "reset_peak_memory_stats": lambda: GPU.memory.reset_peak(),
    }
    answers |= dict.fromkeys(("memory_allocated", "memory_reserved"), lambda: GPU.memory.live)
    answers |= dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), lambda: GPU.memory.peak)
    return answers | dict.fromkeys(("empty_cache", "set_stream", "set_rng_state", "manual_seed_all"), lambda: None)


def _properties():
    clocks = {"clock_rate": 1_980_000, "memory_clock_rate": 2_619_000, "memory_bus_width": 5120}
    sizes = {"total_memory": GPU.memory.capacity, "multi_processor_count": 132}
    return SimpleNamespace(name=NAME, uuid=f"GPU-{GPU.index}", major=9, minor=0, **sizes, **clocks)


def _compile(function, **_):
    """Stands in for `torch.compile`. The function runs as it is, and as with a kernel only its results take memory."""

    def kernel(*arguments):
        given = tensors_in(arguments)
        if not all(map(on_device, given)):
            raise RuntimeError("Expected all tensors of a compiled function to be on the device")
        with _disable_current_modes(), unseen(), GPU.placement.operating():
            # A kernel writes to none of its inputs.
            results = function(*tree_map_only(torch.Tensor, torch.clone, arguments))
            return tree_map_only(torch.Tensor, lambda result: GPU.hold(result.clone()), results)

    return kernel


@cache
def _install():
    import bitsandbytes  # noqa: F401  # imported later, it would look for CUDA's libraries
    from deepspeed.accelerator import set_accelerator
    from deepspeed.accelerator.cuda_accelerator import CUDA_Accelerator

    torch._dynamo.trace_rules.get_torch_obj_rule_map()  # it looks up torch's functions once, and wants the real ones
    for name, answer in _cuda().items():
        setattr(torch.cuda, name, lambda *args, _answer=answer, **kwargs: _answer())
    torch.cuda.set_device = GPU.is_named_by
    torch.cuda.Stream = torch.cuda.Event = _Queue
    torch.cuda.nccl.version = lambda: (2, 28, 0)
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = lambda *args: 0
    torch.compile = _compile
    set_accelerator(CUDA_Accelerator())
    replace_methods()
    nccl.rename_gloo()
    _follow_backward()
    _follow_threads()


def _follow_backward():
    """A function mode is off inside a call that it handles, such as `backward`, where hooks and Functions need it."""
    run_backward = torch.autograd._engine_run_backward

    def run(outputs, *args, **kwargs):
        with Calls(), GPU.placement.of(None, any(map(on_device, tensors_in(outputs)))):
            return run_backward(outputs, *args, **kwargs)

    torch.autograd._engine_run_backward = run


def _follow_threads():
    """Modes belong to a thread, and a device to the process."""
    start = threading.Thread.start

    def start_pretending(thread):
        thread.run = pretending()(thread.run)
        start(thread)

    threading.Thread.start = start_pretending
