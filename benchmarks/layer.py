"""Counts the operators of one layer of Llama 3 8B's shape, and the bytes that they move. No GPU is needed.

    python -m benchmarks.layer

A checkpointed layer takes one sequence forward, forward again and backward, on tensors without values, and its weights'
gradients join their float32 sums as under `zero=stage1`. Views are no operators, and bytes leave out the matrix
products and flash attention. A compiled function counts as the kernels that Inductor schedules for an H100, each with
the bytes that it reads and writes.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._inductor import compile_fx, config, scheduler
from torch._inductor.runtime.hints import DeviceProperties
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from benchmarks.trial import table
from framework.model import compiled
from framework.model.activations import recompute_layers
from framework.model.attention import register
from framework.model.fused import fuse
from framework.model.head import Head, HeadSettings, ReadOut
from framework.parallel import exchanges
from framework.parallel.forest import Forest, Segment
from framework.parallel.kernels.flash import TorchVarlen
from framework.parallel.mesh import Mesh
from framework.parallel.shard import Pack, Shard, Variant

_TOKENS, _HIDDEN, _VOCABULARY = 8192, 4096, 128_256
_PRODUCTS = ("mm", "addmm", "bmm", "_flash_attention_forward", "_flash_attention_backward")
_H100 = DeviceProperties("cuda", 0, 132, 90, 9, 65536, 2048, 1024, 32)
_META, _CUDA = torch.device("meta"), torch.device("cuda", 0)


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operators, self.moved = Counter[str](), Counter[str]()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = operator(*args, **(kwargs or {})), operator.overloadpacket.__name__
        touched = {"copy_": args, "gather": result, "scatter_add_": args[-1:]}.get(name, (args, result))
        if name.endswith(("zeros", "_like", "new_full")):  # which read nothing
            touched = result
        tensors = [value for value in tree_leaves(touched) if isinstance(value, Tensor) and value.is_meta]
        if tensors and not operator.is_view and "empty" not in name and name != "_unsafe_view":
            self.operators[name] += 1
            self.moved[name] += sum(map(_bytes, tensors)) * (name not in _PRODUCTS)
        return result

    def compile(self, step: Any, variant: Any) -> Callable[..., Any]:
        """Stands in for `compiled._kernels`."""

        def call(function: Any, wanted: Any, tokens: list[Tensor], weights: list[Tensor]) -> Any:
            with _disable_current_modes(), mock.patch.object(torch.compiler, "is_compiling", return_value=True):
                if (step, variant) not in _SCHEDULED:
                    _SCHEDULED[step, variant] = _kernels(lambda t, w: step(function, wanted, t, w), tokens, weights)
                self.operators["compiled"] += len(_SCHEDULED[step, variant])
                self.moved["compiled"] += sum(_SCHEDULED[step, variant])
                return step(function, wanted, tokens, weights)

        return call


_SCHEDULED: dict[Any, list[int]] = {}


def _bytes(tensor: Tensor) -> int:
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())  # a broadcast tensor is read once


class _Scheduled(BaseException):
    """Ends a compilation before any code is written, with each kernel's bytes."""


def _kernels(function: Any, tokens: list[Tensor], weights: list[Tensor]) -> list[int]:
    def stop(nodes: list[Any]) -> Any:
        kernels = (node for node in nodes if not isinstance(node, scheduler.NopKernelSchedulerNode))
        raise _Scheduled([int(node.get_read_write_buffers_sizes()) for node in kernels])

    def flat(*inputs: Tensor) -> list[Tensor]:
        results = function(list(inputs[: len(tokens)]), list(inputs[len(tokens) :]))
        return [result for result in results if result is not None]

    graph = make_fx(flat)(*tokens, *weights)
    for node in graph.graph.nodes:
        node.kwargs = {name: _CUDA if name == "device" else value for name, value in node.kwargs.items()}
    graph.recompile()
    with FakeTensorMode():
        inputs = [torch.empty(tensor.shape, dtype=tensor.dtype, device=_CUDA) for tensor in (*tokens, *weights)]
    options = compiled._OPTIONS | {"_post_fusion_custom_pass": stop, "force_disable_caches": True}
    options |= {"use_joint_graph_passes": False, "use_post_grad_passes": False}  # these need a build for CUDA
    with (
        config.patch(options),
        mock.patch.object(scheduler, "has_triton", return_value=True),
        mock.patch.object(compile_fx, "_check_triton_bf16_support"),
        mock.patch.object(DeviceProperties, "create", return_value=_H100),
        mock.patch.object(torch.cuda, "get_device_properties", return_value=SimpleNamespace(**_H100._asdict())),
    ):
        try:
            compile_fx.compile_fx(graph, inputs)
        except _Scheduled as scheduled:
            return list(scheduled.args[0])
    raise AssertionError("Inductor made no schedule")


def _empty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=_META)


def count_layer(fused: bool) -> _Counter:
    shape = LlamaConfig(hidden_size=_HIDDEN, intermediate_size=14336, num_attention_heads=32, num_key_value_heads=8)
    shape._attn_implementation = register()
    with _META:
        layer = LlamaDecoderLayer(shape, 0).bfloat16()
    if fused:
        fuse(layer)
    recompute_layers(layer, offload=False)
    ids = torch.arange(_TOKENS)
    mixer = Shard.of(Pack(ids, ids, Forest((Segment(0, _TOKENS),)), ids, ids), Variant(), Mesh(_META)).mixer
    hidden, rotary = _empty(1, _TOKENS, _HIDDEN).requires_grad_(), (_empty(1, _TOKENS, 128), _empty(1, _TOKENS, 128))
    with mock.patch.object(exchanges, "kernel_for", return_value=TorchVarlen()):
        return _second_pass(lambda: layer(hidden, position_embeddings=rotary, mixer=mixer), hidden, layer)


def count_head(fused: bool) -> _Counter:
    stock = torch.nn.Linear(_HIDDEN, _VOCABULARY, bias=False, device=_META, dtype=torch.bfloat16)
    head, hidden = Head(stock, None, HeadSettings(1.0, None, 1024, fused)), _empty(_TOKENS, _HIDDEN).requires_grad_()
    return _second_pass(lambda: head(hidden, _empty(_TOKENS, dtype=torch.long), ReadOut()), hidden, head)


def _second_pass(forward: Callable[[], Tensor], hidden: Tensor, module: torch.nn.Module) -> _Counter:
    """The first makes what all layers share, such as attention's plan."""
    for counter in _Counter(), _Counter():
        with counter, mock.patch.object(compiled, "_kernels", counter.compile):
            out = forward()
            for grad in torch.autograd.grad(out, [hidden, *module.parameters()], torch.empty_like(out))[1:]:
                torch.empty_like(grad, dtype=torch.float32).add_(grad.float())
    return counter


def report() -> Iterator[str]:
    lines = []
    for name, count in ("A layer", count_layer), ("The head", count_head):
        for fused in False, True:
            counted = count(fused)
            products = sum(counted.operators[name] for name in _PRODUCTS)
            figures = counted.operators.total(), products, f"{counted.moved.total() / 1e9:.1f}"
            lines.append((name, "fused" if fused else "plain", *figures))
    yield table((f"{_TOKENS:,} tokens", "Layers", "Operators", "Of which products", "GB moved"), lines)


if __name__ == "__main__":
    print(*report())
