"""flash-linear-attention's delta rules and mamba-ssm's scan, called as on a GPU, against the rules in plain torch."""

import contextlib
import importlib.util
import sys
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from framework_plugins.models import gated_delta, mamba, rerouting

SIZE = 16


class _Counter(int):
    """A loop's variable, which is a tensor in a compiled kernel and an int in the interpreter."""

    def to(self, dtype):
        return tl.full((), int(self), dtype)


def _splat(builder, kind, scalar, splat=interpreter.InterpreterBuilder.create_splat):
    """The interpreter spreads the result of a comparison in the type of its operands, which no load takes as a mask."""
    if scalar.data.dtype == bool:
        scalar = interpreter.TensorHandle(scalar.data, tl.int1)
    return splat(builder, kind, scalar)


def _untuned(tuner, *given, **named):
    config = tuner.best_config = tuner.configs[0]
    if config.pre_hook:
        config.pre_hook(dict(zip(tuner.arg_names, given, strict=False)) | named)
    return tuner.fn.run(*given, **named | config.all_kwargs())


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    """Stands in for what the libraries ask of a GPU, and of the extension that mamba-ssm's own `__init__` imports."""
    package = importlib.util.module_from_spec(importlib.util.find_spec("mamba_ssm"))
    monkeypatch.setitem(sys.modules, "mamba_ssm", package)
    monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: mock.Mock(multi_processor_count=1))
    monkeypatch.setattr(triton.runtime.Autotuner, "run", _untuned)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_splat", _splat)
    # The interpreter lends its globals to the kernels.
    monkeypatch.setattr(interpreter, "range", lambda *bounds: list(map(_Counter, range(*bounds))), raising=False)


def on_kernels():
    return mock.patch.object(rerouting, "kernels_for", lambda _, module: importlib.import_module(module))


def case(name, batch, length, with_state=True):
    """A rule, and its inputs, weights and state. Values have more heads than keys, but in Kimi's form."""
    torch.manual_seed(0)
    heads = 1 if name == "kimi" else 2
    q, k, v = (torch.randn(batch, length, count, SIZE) for count in (1, 1, heads))
    decay, gate = -torch.rand(batch, length, heads, SIZE if name == "kimi" else 1) / 10, torch.rand_like(v[..., :1])
    state = [torch.randn(batch, heads, SIZE, SIZE)] * with_state
    if name == "mamba":
        return mamba.Rule(64), [q, k, v, gate / 10], [-torch.rand(heads, 1)], state
    return gated_delta.Rule(), [q, k, v, decay, gate], [], state


def results(rule, inputs, weights, state):
    leaves = [part.requires_grad_() for part in (*inputs, *weights, *state)]
    out, (last,) = rule(inputs, weights, tuple(state) or None)
    if not torch.is_grad_enabled():
        return out, last
    return out, last, *torch.autograd.grad((out, last), leaves, (torch.randn(out.shape), torch.randn(last.shape)))


def assert_near(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours - theirs).norm() <= 1e-5 * theirs.norm()


@pytest.mark.parametrize(("batch", "length", "with_state"), [(2, 70, True), (1, 5, False)])
@pytest.mark.parametrize("name", ["gated delta", "kimi", "mamba"])
def test_a_scans_kernels_equal_its_plain_rule_forward_and_backward(name, batch, length, with_state):
    with on_kernels():
        actual = results(*case(name, batch, length, with_state))
    assert_near(actual, results(*case(name, batch, length, with_state)))


@pytest.mark.parametrize("name", ["gated delta", "kimi"])
@torch.no_grad()
def test_a_step_of_decoding_equals_the_plain_rule(name):
    with on_kernels():
        actual = results(*case(name, 3, 1))
    assert_near(actual, results(*case(name, 3, 1)))


@pytest.mark.parametrize("name", ["gated delta", "kimi"])
def test_a_delta_rule_reads_nothing_from_the_device_and_no_batch_size_is_compiled_in(name):
    """Meta tensors have no values, so a read raises. Each launch is noted with its constants, and not run."""

    def constants(batch):
        found = []

        def note(kernel, *given, **named):
            values = dict(zip(kernel.arg_names, given, strict=False)) | named
            fixed = [key for key, kind in kernel.fn.__annotations__.items() if "constexpr" in str(kind)]
            found.append((kernel.fn.__name__, {key: values.get(key) for key in fixed}))

        with on_kernels(), mock.patch.object(interpreter.InterpretedFunction, "run", note), torch.device("meta"):
            results(*case(name, batch, 70))
        return found

    assert constants(2) == constants(5) != []
