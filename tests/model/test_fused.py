"""Fused layers against the stock ones. Most tests run the functions that would be compiled, and one compiles them."""

import copy
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from framework.model import compiled
from framework.model.activations import recompute_layers
from framework.model.fused import fuse, fused_parts, unfused
from framework.model.head import DeferredLogits, Head, HeadSettings, ReadOut
from framework.testing import tiny_model
from tests.model import families

DENSE = ["MLPs", "norms", "RoPE"]


@pytest.fixture
def uncompiled():
    with torch.compiler.set_stance("force_eager"):
        yield


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, use_kernels=False)


def results(model, rows, length):
    ids = torch.randint(20, (rows, length), generator=torch.Generator().manual_seed(length))
    hidden = model.get_decoder()(input_ids=ids, use_cache=False)[0]
    trained = [weight for weight in model.get_decoder().parameters() if weight.requires_grad]
    return [hidden, *torch.autograd.grad(hidden.sin().sum(), trained, materialize_grads=True)]


def assert_near(actual, expected):
    rounding = 1e-6 * max(theirs.norm() for theirs in expected)  # all that some gradients are, with a single token
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours - theirs).norm() <= 1e-4 * theirs.norm() + rounding


def test_a_fused_model_and_its_copy_give_the_stock_results_and_gradients(uncompiled, tmp_path):
    stock, parts = load(families.build("qwen3_next", tmp_path)), ["experts' gates", *DENSE]
    fused = copy.deepcopy(stock)
    fuse(fused.get_decoder())
    fused, original = copy.deepcopy(fused), fused
    original.requires_grad_(False)  # a copy that still used these weights would lose their gradients
    assert fused_parts(fused) == parts
    for size in (1, 1), (2, 19):
        assert_near(results(fused, *size), results(stock, *size))
    with unfused(fused):
        assert fused_parts(fused) == []
    assert fused_parts(fused) == parts


class MLP(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.up, self.down, self.formula, self.noise = nn.Linear(4, 4), nn.Linear(4, 4), formula, nn.Dropout(0.5)

    def forward(self, x):
        return self.formula(self, x)


@pytest.mark.parametrize(
    "formula",
    [lambda m, x: m.down(m.up(x).cumsum(-2)), lambda m, x: m.down(m.noise(m.up(x))), lambda m, x: 2 * m.down(m.up(x))],
)
def test_a_module_is_fused_only_if_all_its_work_is_a_pure_function_of_each_token(formula):
    module, state = MLP(formula), torch.get_rng_state()
    fuse(module)
    assert not fused_parts(module)
    assert torch.equal(torch.get_rng_state(), state)


def head_results(fused, targets):
    draw = torch.Generator().manual_seed(targets)
    stock, hidden = nn.Linear(8, 50, bias=False), torch.randn(targets, 8, generator=draw, requires_grad=True)
    stock.weight.data.normal_(generator=draw)
    how = HeadSettings(0.5, 3.0, 64, fused)
    teacher = DeferredLogits(torch.randn(targets, 4, generator=draw), torch.randn(50, 4, generator=draw), None, how)
    read_out = ReadOut(0.7, entropy=True, teacher=teacher, divergence=0.3)
    out = Head(stock, None, how)(hidden, torch.randint(50, (targets,), generator=draw), read_out)
    return [out, *torch.autograd.grad(out.sin().sum(), [hidden, stock.weight])]


@pytest.mark.slow
def test_compiled_kernels_give_the_stock_results_and_are_made_once_for_packs_of_any_size(tmp_path):
    stock = load(tiny_model(tmp_path))
    fused = copy.deepcopy(stock)
    fuse(fused.get_decoder())
    recompute_layers(fused, offload=False)
    assert fused_parts(fused) == DENSE
    graphs = torch._dynamo.utils.counters["stats"]
    before = graphs["unique_graphs"]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="a fused layer falls back")
        for step, (rows, length) in enumerate([(1, 32), (1, 1), (1, 33), (3, 64), (40, 1), (1, 2), (30, 120)]):
            with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
                expected = results(stock, rows, length)
                assert_near(results(fused, rows, length), expected)
                for targets in rows * length, 0:
                    assert_near(head_results(True, targets), head_results(False, targets))
                with torch.no_grad():
                    fused(input_ids=torch.zeros(rows, length, dtype=torch.long))
    assert graphs["unique_graphs"] - before == 2 * 4  # each way, for a norm, RoPE, the MLP and the head


def test_a_function_that_does_not_compile_runs_plainly_with_one_warning():
    def unruly(factor, values):
        torch._dynamo.graph_break()
        return (factor * values,)

    function, values = partial(unruly, 3), torch.ones(compiled.FEWEST_TOKENS, 2)
    with pytest.warns(UserWarning, match="falls back to plain torch") as caught:
        assert [compiled.without_gradient(function, values)[0].mean() for _ in range(2)] == [3, 3]
    assert sum("falls back" in str(warning.message) for warning in caught) == 1


@pytest.mark.slow
@pytest.mark.long
def test_a_layer_of_llama_8bs_shape_has_at_most_100_operators_that_move_11_gb():
    from benchmarks.layer import count_layer

    counted = count_layer(fused=True)
    assert counted.operators.total() <= 100
    assert counted.moved.total() <= 11e9
