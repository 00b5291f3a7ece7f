"""Fused layers: a model's norms, RoPE and MLP activations as compiled kernels.

What is compiled is the family's own code, so no formula is written twice, and a new family needs nothing here. Each
module is first tried on a few random tokens. One that is not a pure function of each token stays as it is.

Only one model's modules change, never their classes, so the start-up check and `task=verify` keep a stock model to
compare with. Projections are still called as modules, which is where LoRA and ZeRO-3 act.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from framework.model import compiled
from framework.model.activations import in_chunks
from framework.model.zero3 import full_shape

_ROTATIONS = "apply_rotary_pos_emb", "apply_rotary_pos_emb_interleave"
_TORCHS_OWN = frozenset(vars(nn.Module()))  # attributes, such as hooks and parameters
_PROBED = 2, 3  # rows and length of the tokens on which a module is tried
_ANY_WIDTH = 64  # of those, where no weight gives one


class _Fused(partial[Any]):
    """A method that stands in the place of a stock one."""

    part: str  # what the start-up summary calls it


def fuse(body: nn.Module) -> None:
    """Gives each module of the decoder that can have one a fused method. A family's own `forward` is left in place."""
    kinds = ("norms", "forward", _norm), ("RoPE", "forward", _attention), ("MLPs", "forward", _mlp)
    for module in body.modules():
        for part, name, build in (*kinds, ("experts' gates", "_apply_gate", _experts_gate)):
            if name not in vars(module) and (method := build(module)) is not None:
                method.part = part
                setattr(module, name, MethodType(method, module))


def fused_parts(model: nn.Module) -> list[str]:
    """What `fuse` has found in the model, in words."""
    methods = (getattr(value, "__func__", None) for module in model.modules() for value in vars(module).values())
    return sorted({method.part for method in methods if isinstance(method, _Fused)}, key=str.lower)


@contextmanager
def unfused(model: nn.Module) -> Iterator[None]:
    """Inside, the model's modules have their stock methods again, neither fused nor in chunks."""
    places = ((vars(module), name) for module in model.modules() for name in ("forward", "_apply_gate"))
    ours = [
        (own, name, own.pop(name))
        for own, name in places
        if isinstance(function := getattr(own.get(name), "__func__", None), _Fused) or function is in_chunks
    ]
    try:
        yield
    finally:
        for own, name, method in ours:
            own[name] = method


# A stock method as a pure function.


class _Bare:
    """A module's code and settings with no hooks. Its weights and projections are only those in `parts`."""

    def __init__(self, settings: SimpleNamespace, parts: Mapping[str, Any]) -> None:
        self._settings, self._parts = settings, parts

    def __getattr__(self, name: str) -> Any:
        return self._parts[name] if name in self._parts else getattr(self._settings, name)

    def __call__(self, *inputs: Any) -> Any:
        return self.forward(*inputs)


@functools.cache
def _bare(kind: Any) -> Any:
    bases = (base for base in reversed(kind.__mro__) if base not in nn.Module.__mro__)
    members = {name: value for base in bases for name, value in vars(base).items() if not name.startswith("__")}
    return type(kind.__name__, (_Bare,), {name: value for name, value in members.items() if hasattr(value, "__get__")})


def _settings(module: Any, training: bool) -> SimpleNamespace:
    """A module's plain attributes, with bare versions of its children that have no weights, such as an activation."""
    plain = {name: value for name, value in vars(module).items() if name not in _TORCHS_OWN}
    for name, child in module.named_children():
        if not list(child.parameters()):
            plain[name] = _bare(child.__class__)(_settings(child, training), {})
    return SimpleNamespace(**plain | {"training": training})


def _method(kind: Any, settings: SimpleNamespace, name: str, weights: Sequence[str], *tensors: Tensor) -> tuple[Tensor]:
    """The result of a method. The last of the tensors stand for its module's `weights`."""
    count = len(tensors) - len(weights)
    return (getattr(kind(settings, dict(zip(weights, tensors[count:], strict=True))), name)(*tensors[:count]),)


def _activation(kind: Any, settings: SimpleNamespace, ups: Sequence[str], down: str, *tensors: Tensor) -> tuple[Tensor]:
    """What an MLP gives its last projection, from the results of its others."""
    parts = {name: partial(_first, tensor) for name, tensor in zip(ups, tensors, strict=True)}
    return (kind(settings, parts | {down: _first})(None),)


def _first(*values: Any) -> Any:
    return values[0]


def _pure(
    module: Any, function: Any, arguments: Sequence[Any], widths: Sequence[int], weights: Sequence[Any] = ()
) -> compiled.Function | None:
    """The function for this module, if it treats each token on its own, has a gradient and draws no random numbers."""
    with suppress(Exception), torch.random.fork_rng(devices=[]):  # the module may need anything that a bare one lacks
        torch.default_generator.manual_seed(0)  # all ranks must find the same
        kind = _bare(module.__class__)
        scoring, training = (partial(function, kind, _settings(module, mode), *arguments) for mode in (False, True))
        inputs, own = [torch.randn(*_PROBED, width) for width in widths], [torch.randn(shape) for shape in weights]
        (whole,), backward = torch.func.vjp(training, *inputs, *own)[:2]
        backward((whole,))
        halves = zip(*(tensor.flatten(0, 1).tensor_split([2]) for tensor in inputs), strict=True)
        apart = torch.cat([scoring(*half, *own)[0] for half in halves])
        if apart.shape == whole.flatten(0, 1).shape and torch.allclose(apart, whole.flatten(0, 1), atol=1e-4):
            return scoring
    return None


def _on_tokens(function: compiled.Function, inputs: Sequence[Tensor], weights: Sequence[Tensor] = ()) -> Tensor:
    (result,) = compiled.with_gradient(function, [tensor.flatten(0, -2) for tensor in inputs], weights)
    return result.unflatten(0, inputs[0].shape[:-1])


def _decodes_few(tokens: int) -> bool:
    """Whether code that enters no module may as well be the stock one, which then takes less of the host's time."""
    return tokens < compiled.FEWEST_TOKENS and not torch.is_grad_enabled()


# Norms, with or without a gate, and the activation between the products of routed experts.


def _norm(module: nn.Module) -> _Fused | None:
    forward = type(module).forward
    if "Norm" not in type(module).__name__ or forward.__module__.startswith("torch.") or list(module.children()):
        return None  # torch's own norms are one kernel already
    shapes = {name: full_shape(weight) for name, weight in module.named_parameters()}
    if any(len(shape) != 1 for shape in shapes.values()):
        return None
    inputs, width = len(inspect.signature(forward).parameters) - 1, next(iter(shapes.values()), [_ANY_WIDTH])[0]
    function = _pure(module, _method, ("forward", tuple(shapes)), [width] * inputs, list(shapes.values()))
    return _Fused(_fused_method, function, inputs) if function else None


def _experts_gate(module: nn.Module) -> _Fused | None:
    function = _pure(module, _method, ("_apply_gate", ()), [_ANY_WIDTH]) if hasattr(module, "_apply_gate") else None
    return _Fused(_fused_method, function, 1) if function else None


def _fused_method(function: compiled.Function, count: int, module: nn.Module, /, *inputs: Any, **keywords: Any) -> Any:
    name, weights = function.args[2:]
    as_tried = len(inputs) == count and all(isinstance(t, Tensor) and t.shape == inputs[0].shape for t in inputs)
    if keywords or not as_tried or (name == "forward" and _decodes_few(inputs[0].shape[:-1].numel())):
        return getattr(type(module), name)(module, *inputs, **keywords)
    return _on_tokens(function, inputs, [getattr(module, weight) for weight in weights])


# MLPs: some projections of the input, an activation of their results, and a last projection.


def _mlp(module: Any) -> _Fused | None:
    widths = {name: child.out_features for name, child in module.named_children() if hasattr(child, "out_features")}
    calls: list[tuple[str, Tensor | None, Tensor]] = []

    def project(name: str, given: Tensor | None) -> Tensor:
        calls.append((name, given, torch.zeros(*_PROBED, widths[name])))
        return calls[-1][2]

    if len(widths) < 2:
        return None
    with suppress(Exception), torch.random.fork_rng(devices=[]):  # with no input, all but a projection of it fails
        projections = {name: partial(project, name) for name in widths}
        result = _bare(module.__class__)(_settings(module, True), projections)(None)
        ups, (down, _, last) = tuple(name for name, given, _ in calls if given is None), calls[-1]
        if result is last and sorted([*ups, down]) == sorted(name for name, *_ in calls) == sorted(widths):
            function = _pure(module, _activation, (ups, down), [widths[name] for name in ups])
            return _Fused(_fused_mlp, function) if function else None
    return None


def _fused_mlp(function: compiled.Function, mlp: nn.Module, /, *inputs: Any, **keywords: Any) -> Tensor:
    if keywords or len(inputs) != 1:
        return type(mlp).forward(mlp, *inputs, **keywords)
    ups, down = function.args[2:]
    return getattr(mlp, down)(_on_tokens(function, [getattr(mlp, name)(*inputs) for name in ups]))


# RoPE, which attention calls as a global function of its file.


def _attention(module: nn.Module) -> _Fused | None:
    forward = _with_fused_rotations(type(module).forward)
    return _Fused(forward) if forward else None


@functools.cache
def _with_fused_rotations(function: Any) -> Callable[..., Any] | None:
    """A copy of the function, within copies of its decorators, whose globals have fused RoPE; None if it calls none."""
    if not isinstance(function, FunctionType):
        return None
    names, closure = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        if not (ours := _with_fused_rotations(inner)) or not closure:
            return None
        closure = tuple(CellType(ours) if cell == CellType(inner) else cell for cell in closure)
    elif found := {n: r for n in _ROTATIONS if n in function.__code__.co_names and (r := _rotation(names.get(n)))}:
        names = names | found
    else:
        return None
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _rotation(stock: Any) -> Callable[..., Any] | None:
    if isinstance(stock, nn.Module):  # the `kernels` package wraps it in one
        stock = inspect.getclosurevars(type(stock).forward).nonlocals.get("func")
    heads = inspect.signature(stock).parameters.get("unsqueeze_dim") if isinstance(stock, FunctionType) else None
    return partial(_fused_rotation, stock, unsqueeze_dim=heads.default) if heads else None


def _fused_rotation(stock: Callable[..., Any], /, *inputs: Any, unsqueeze_dim: int, **keywords: Any) -> Any:
    """Queries and keys are [rows, length, size] with heads at `unsqueeze_dim`, and cosines and sines have no heads."""
    ranks = [tensor.ndim if isinstance(tensor, Tensor) else 0 for tensor in inputs]
    known = not keywords and unsqueeze_dim in (1, 2) and ranks in ([4, 4, 3, 3], [4, 3, 3])
    if not known or _decodes_few((tokens := torch.Size([len(inputs[0]), inputs[-1].shape[1]])).numel()):
        return stock(*inputs, unsqueeze_dim=unsqueeze_dim, **keywords)
    by_token = (t.movedim(unsqueeze_dim, 2) if t.ndim == 4 else t.expand(*tokens, -1) for t in inputs)
    results = compiled.with_gradient(partial(_rotated, stock, unsqueeze_dim), [t.flatten(0, 1) for t in by_token])
    results = tuple(result.unflatten(0, tokens).movedim(2, unsqueeze_dim) for result in results)
    return results if len(results) > 1 else results[0]


def _rotated(stock: Callable[..., Any], heads: int, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Stock RoPE on [tokens, heads, size] and [tokens, size]."""
    results = stock(*[t[None].movedim(2, heads) if t.ndim == 3 else t[None] for t in tensors], unsqueeze_dim=heads)
    return tuple(t.movedim(heads, 2)[0] for t in ([results] if isinstance(results, Tensor) else results))
