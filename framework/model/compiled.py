"""Runs a function of tokens as a few kernels, which `torch.compile` makes once for any number of tokens.

Only plain tensors reach the compiler, with no gradient, and only their first size may vary. So one compilation of the
function and one of its gradient serve every pack, in training, scoring and decoding alike. The function itself is the
plain twin of its kernels.
"""

import functools
import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from framework.errors import first_line

FEWEST_TOKENS = 32  # below this the plain function runs: the compiler would take sizes 0 and 1 for constants
_TYPICAL_NUMBERS, _TYPICAL_TOKENS = 2**25, 1024
_OPTIONS = {
    "compile_threads": 1,  # or each rank would start a pool of processes
    "triton.mix_order_reduction": False,  # it would compile again as packs pass certain sizes
}

# It gives a tuple of tensors. Its first bound argument tells its variants apart, and is hashable.
Function = partial[tuple[Tensor, ...]]


def with_gradient(function: Function, tokens: Sequence[Tensor], weights: Sequence[Tensor] = ()) -> tuple[Tensor, ...]:
    """`function(*tokens, *weights)`, which must treat each row of `tokens` on its own. It keeps only its inputs.

    It is one autograd node for any number of tokens, compiled or not, because ZeRO relies on the order of hooks.
    """
    return _Recomputing.apply(function, len(tokens), *tokens, *weights)


def without_gradient(function: Function, *tokens: Tensor) -> tuple[Tensor, ...]:
    """`function(*tokens)`, which may overwrite its inputs."""
    return _run(_forward, function, None, tokens, ())


@functools.cache
def compiler_failure(device: torch.device) -> str | None:
    """Why no kernel can be made for this device, as when there is no C compiler; or None."""
    try:
        _compile(_forward)(partial(torch.std_mean, dim=1), None, [torch.ones(2, 2, device=device)], [])
    except Exception as error:
        return first_line(getattr(error, "inner_exception", error))
    return None


class _Recomputing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Function, count: int, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.function, ctx.count = function, count
        ctx.save_for_backward(*inputs)
        # Autograd would forbid changing a result in place if it were a view that was made in here.
        return tuple(result.detach() for result in _run(_forward, function, None, inputs[:count], inputs[count:]))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs, wanted = ctx.saved_tensors, ctx.needs_input_grad[2:]
        return None, None, *_run(_backward, ctx.function, wanted, grads + inputs[: ctx.count], inputs[ctx.count :])


def _forward(function: Function, _: None, tokens: list[Tensor], weights: list[Tensor]) -> tuple[Tensor, ...]:
    if torch.compiler.is_compiling():  # where a copy is free, and writing to an input is not
        tokens = [tensor.clone() for tensor in tokens]
    return function(*tokens, *weights)


def _backward(function: Function, wanted: tuple[bool, ...], tokens: list[Tensor], weights: list[Tensor]) -> Any:
    """The wanted gradients of the inputs. `tokens` starts with the gradients of the results."""
    results = len(tokens) + len(weights) - len(wanted)
    grads = torch.func.vjp(function, *tokens[results:], *weights)[1](tuple(tokens[:results]))
    return [grad if want else None for grad, want in zip(grads, wanted, strict=True)]


@torch.no_grad()
def _run(step: Any, function: Function, wanted: Any, tokens: Sequence[Tensor], weights: Sequence[Tensor]) -> Any:
    if len(tokens[0]) < FEWEST_TOKENS:
        return step(function, wanted, [t.detach() for t in tokens], [w.detach() for w in weights])
    # Equal sizes then have equal strides, even along a size of 1.
    tokens, weights = ([t.contiguous().view(-1).view(t.shape).detach() for t in own] for own in (tokens, weights))
    typical = _typical(tokens)
    for tensor in tokens:
        torch._dynamo.mark_dynamic(tensor, 0, hint_override=typical)
    sizes = *((t.shape[1:], t.dtype) for t in tokens), *((w.shape, w.dtype) for w in weights)
    return _kernels(step, (function.func, function.args[0], wanted, sizes))(function, wanted, tokens, weights)


def _typical(tokens: Sequence[Tensor]) -> int | None:
    """The number of tokens to tune a GPU's kernels for, since the first call may have few. None is this call's own.

    The compiler also decides by it whether indices fit in 32 bits, and on a CPU how to sum, which must suit the call.
    """
    if not tokens[0].is_cuda or any(tensor.numel() >= 2**31 for tensor in tokens):
        return None
    return max(_TYPICAL_NUMBERS // tokens[0][0].numel(), _TYPICAL_TOKENS)


@functools.cache
def _kernels(step: Any, variant: Hashable) -> Callable[..., Any]:
    """`step`, compiled for one variant. Should that fail, it is the plain function from then on."""
    chosen = _compile(step)

    def call(*arguments: Any) -> Any:
        nonlocal chosen
        try:
            return chosen(*arguments)
        except Exception as error:  # a family's code and a machine's compiler can fail in any way
            if chosen is step or isinstance(error, torch.OutOfMemoryError):
                raise
            why = first_line(getattr(error, "inner_exception", error))
            warnings.warn(f"a fused layer falls back to plain torch, which is exact but slower: {why}", stacklevel=1)
        chosen = step
        return step(*arguments)

    return call


def _compile(step: Any) -> Callable[..., Any]:
    # The compiler keeps only a few variants of one code object, and tries them in turn. So each gets a copy.
    own = FunctionType(step.__code__.replace(), step.__globals__)
    return torch.compile(own, fullgraph=True, dynamic=False, options=dict(_OPTIONS))
