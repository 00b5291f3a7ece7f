"""LoRA on routed experts. The expected updates are stock PEFT's, which forms each adapted stack whole."""

import copy
from unittest import mock

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import BitsAndBytesConfig

from framework.config.model import ModelConfig, PeftConfig
from framework.errors import UserError
from framework.model.adapter import Adapter, stock_parameters
from framework.model.experts import group_llama4
from framework.model.source import ModelSource
from framework.testing import tiny_model
from tests import reference
from tests.model import families
from tests.model.adapters import move
from tests.model.test_adapters import IDS, logits
from tests.parity import check
from tests.runs import Run, assert_identical

slow = pytest.mark.slow
SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
_OTHERS = {
    "qwen3_5_moe_text": families.FAMILIES["qwen3_next"] | families.FAMILIES["qwen3_5_text"],
}


def build(family, folder):
    return tiny_model(folder, family, **_OTHERS[family]) if family in _OTHERS else families.build(family, folder)


def attached(folder, **settings):
    model = reference.load(folder)
    group_llama4(model)
    source = ModelSource.describe(ModelConfig(path=str(folder)))
    return model, Adapter.attach(model, source, PeftConfig(name="lora", **{"r": 3} | settings), False)


def adapted(model):
    return {name for name, _, layers in stock_parameters(model) if layers}


class Shapes(TorchDispatchMode):
    """Notes the shape of every tensor that is made."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.seen.add(tuple(sorted(result.shape)))
        return result


@pytest.mark.parametrize(
    ("family", "targets"), [("gpt_oss", SEVEN), ("llama4_text", "all-linear"), ("nemotron_h", "all-linear")]
)
def test_experts_are_adapted_as_peft_loads_them_and_no_stack_is_formed(tmp_path, family, targets):
    folder = build(family, tmp_path / "model")
    model, adapter = attached(folder, target_modules=targets)
    stacks = {name: value for name, value, _ in stock_parameters(model) if ".experts." in name and value.ndim == 3}
    assert stacks
    assert stacks.keys() <= adapted(model)
    assert not [name for name in adapted(model) if {"gate", "router"} & set(name.split("."))]

    move(adapter.wrapper)
    adapter.wrapper.save_pretrained(tmp_path / "adapter")
    stock = PeftModel.from_pretrained(reference.load(folder), tmp_path / "adapter", is_trainable=True)
    with Shapes() as shapes:
        model(input_ids=IDS).logits.square().mean().backward()
    stock(input_ids=IDS).logits.square().mean().backward()
    assert not shapes.seen & {tuple(sorted(value.shape)) for value in stacks.values()}
    ours, theirs = ({n: p.grad for n, p in m.named_parameters() if p.requires_grad} for m in (adapter.wrapper, stock))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)
    with adapter.as_started():
        torch.testing.assert_close(logits(model), logits(reference.load(folder)))


def test_experts_that_run_one_at_a_time_give_the_same(tmp_path):
    model, adapter = attached(build("qwen3_moe", tmp_path))
    move(adapter.wrapper)
    other = copy.deepcopy(model)
    other.set_experts_implementation("eager")
    torch.testing.assert_close(logits(other), logits(model))


@pytest.mark.parametrize(
    ("family", "targets", "expected"),
    [
        ("qwen3_5_moe_text", ["gate"], "0.mlp.gate.weight 1.mlp.gate.weight"),
        ("qwen3_moe", r".*\.1\..*\.(down|o)_proj", "1.mlp.experts.down_proj 1.self_attn.o_proj.weight"),
    ],
)
def test_just_what_is_named_is_adapted(tmp_path, family, targets, expected):
    model, _ = attached(build(family, tmp_path), target_modules=targets)
    assert {name for name in adapted(model) if int(name.split(".")[2]) < 2} == {
        f"model.layers.{name}" for name in expected.split()
    }


def test_half_of_a_fused_matrix_is_refused(tmp_path):
    with pytest.raises(UserError, match="has up_proj but not gate_proj"):
        attached(build("gpt_oss", tmp_path), target_modules=["q_proj", "up_proj"])


def test_dropout_reaches_the_experts_and_peft_still_loads_the_adapter(tmp_path):
    folder = build("mixtral", tmp_path / "model")
    model, adapter = attached(folder, target_modules=["w2"], dropout=0.5)
    move(adapter.wrapper)
    adapter.wrapper.save_pretrained(tmp_path / "adapter")
    still = logits(model)
    torch.testing.assert_close(still, logits(PeftModel.from_pretrained(reference.load(folder), tmp_path / "adapter")))
    model.model.layers[0].mlp.experts.lora_dropout.train()
    assert not torch.allclose(model(input_ids=IDS).logits, still, atol=1e-3)


@pytest.mark.slow
def test_under_zero3_an_adapter_on_experts_is_merged_as_peft_merges_it(ranks, tmp_path):
    model = build("gpt_oss", tmp_path / "model")
    move(stock := reference.with_lora(reference.load(model)))
    stock.save_pretrained(tmp_path / "start")
    settings = "algo=sft", "train.steps=1", "optim.lr=0", "peft=lora", "peft.merge=true", "zero=stage3"
    Run(tmp_path / "start", tmp_path / "run", settings).train(ranks(2))
    torch.testing.assert_close(logits(reference.load(tmp_path / "run/final")), logits(stock), atol=1e-4, rtol=0)


@pytest.mark.long
@slow
def test_a_continued_adapter_on_experts_is_its_own_reference(ranks, tmp_path):
    model = build("qwen3_5_moe_text", tmp_path / "model")
    move(start := reference.with_lora(reference.load(model)))
    start.save_pretrained(tmp_path / "start")
    stock = reference.with_lora(reference.load(model), tmp_path / "start")
    check(ranks(2), tmp_path / "start", tmp_path, "dpo", "peft=lora sp=zigzag zero=stage3", stock=stock)


@pytest.mark.long
@slow
def test_qlora_adapts_experts_that_stay_unquantized(ranks, tmp_path):
    model = tiny_model(tmp_path / "model", "mixtral", hidden_size=64, intermediate_size=64, head_dim=16)
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    quantized = reference.load(model, quantization_config=nf4, device_map={"": "cpu"})
    check(
        ranks(1),
        model,
        tmp_path,
        "dpo",
        "peft=qlora",
        stock=reference.with_lora(reference.dequantized(quantized, model)),
    )


class WithPeftsTargets:
    """Ranks that leave `all-linear` to PEFT, as the earlier releases did."""

    def __init__(self, ranks):
        self.ranks = ranks

    def run(self, *call):
        return self.ranks.run(_with_pefts_targets, *call)


def _with_pefts_targets(function, *arguments):
    former = {"target_modules": "all-linear", "exclude_modules": []}
    with mock.patch("framework.model.adapter.Targets.arguments", return_value=former):
        return function(*arguments)


@pytest.mark.slow
def test_a_run_resumes_with_the_targets_that_it_began_with(ranks, tmp_path):
    model, settings = build("qwen3_moe", tmp_path / "model"), ("algo=sft", "peft=lora", "train.steps=2")
    unbroken, run = (Run(model, tmp_path / name, settings) for name in ("whole", "stopped"))
    unbroken.train(WithPeftsTargets(ranks(1)))
    run.stop(WithPeftsTargets(ranks(1)), 1)
    run.train(ranks(1))
    assert_identical(run, unbroken)
    names = " ".join(load_file(run.folder / "final/adapter_model.safetensors"))
    assert ".gate.lora_A" in names
    assert "lm_head" not in names


@pytest.mark.long
@slow
def test_a_run_with_frozen_experts_resumes(ranks, tmp_path):
    model = build("gpt_oss", tmp_path / "model")
    settings = "algo=sft", "peft=lora", "train.steps=2", "model.freeze=[experts,layers.0]"
    unbroken, run = (Run(model, tmp_path / name, settings) for name in ("whole", "stopped"))
    unbroken.train(ranks(1))
    run.stop(ranks(1), 1)
    run.train(ranks(1))
    assert_identical(run, unbroken)
