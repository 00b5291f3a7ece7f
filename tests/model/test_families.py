"""Each family that the drawn array lacks, against its stock class."""

import json
import random

import pytest
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

from framework.config.model import ModelConfig
from framework.errors import UserError
from framework.model import selfcheck
from framework.model.activations import chunk_mlps
from framework.testing import tiny_rows, train
from tests import reference
from tests.drawn.drawing import COMMON
from tests.model import in_a_pack
from tests.model.families import FAMILIES
from tests.model.long_families import LONG_FAMILIES, TEXT_PARTS
from tests.model.policies import plain_policy
from tests.parity import check
from tests.test_deep_parity import forest_of_pairs

# These take the same code of ours as a family that is drawn, or that is tested here.
ALIKE = "qwen3 olmo2 phi3 mistral mixtral qwen3_moe gemma3_text qwen3_5_text qwen4_text lfm2_moe"


@pytest.mark.parametrize(
    "name", [name for name in FAMILIES | LONG_FAMILIES | TEXT_PARTS if name not in (*COMMON["family"], *ALIKE.split())]
)
def test_on_a_deep_forest_and_in_chunks_it_is_its_stock_class_and_start_up_accepts_it(family, name):
    policy = plain_policy(ModelConfig(path=str(family(name))))
    chunk_mlps(policy.source.family.body(policy.model), 32)
    assert max(in_a_pack.errors(policy)) < 1e-4

    rounded = plain_policy(ModelConfig(path=str(family(name)), dtype="bfloat16"))
    before = rounded.model.config.to_dict()
    selfcheck.check_against_stock(rounded)
    assert rounded.model.config.to_dict() == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("phi3", "sp=ulysses"),
        ("qwen4_moe_text", "sp=zigzag model.mlp_chunk_tokens=40"),
        ("glm5_next", "sp=adaptive"),
    ],
)
def test_under_zero3_it_trains_as_its_stock_class_and_is_saved_with_its_own_config(
    ranks, family, tmp_path, name, layout
):
    stock = {"stock": reference.load(family(name), AutoModelForImageTextToText)} if name in TEXT_PARTS else {}
    rows, layout = forest_of_pairs(random.Random(0))[:6], f"{layout} zero=stage3 model.gradient_checkpointing=true"
    check(ranks(2), family(name), tmp_path, "simpo", layout, rows=rows, lr=0.02, **stock)
    saved, given = (json.loads((at / "config.json").read_text()) for at in (tmp_path / "run/final", family(name)))
    assert saved == given, "what is turned off for training, such as dropout, is not saved"


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.parametrize(("name", "lora"), [("falcon_h1", {"exclude_modules": ["out_proj"]}), ("qwen4_moe_text", {})])
def test_rollouts_train_an_adapter_under_zero3(ranks, family, tmp_path, name, lora):
    stock = reference.with_lora(reference.load(family(name)), **lora)
    layout = "sp=zigzag zero=stage3 peft=lora model.gradient_checkpointing=true"
    actual, _ = check(ranks(2), family(name), tmp_path, "grpo", layout, stock=stock)
    assert actual.metrics[0]["sampling/sampling_logp_difference/mean"] < 1e-5


@pytest.mark.slow
def test_weights_that_the_stock_class_keeps_in_float32_train_in_bfloat16(ranks, family, tmp_path):
    model, rows = family("glm5_next"), tiny_rows("completions")
    settings = "algo=sft", "train.steps=1", "sp=zigzag", "zero=stage3", "checkpoint.at_end=false"
    exact, rounded = (
        train(ranks(2), model, rows, tmp_path / dtype, *settings, f"model.dtype={dtype}")
        for dtype in ("float32", "bfloat16")
    )
    assert rounded.metrics[0]["loss"] == pytest.approx(exact.metrics[0]["loss"], rel=0.03)


def test_sparse_attention_refuses_ulysses_before_it_loads_weights(ranks, family, tmp_path):
    with pytest.raises(UserError, match=r"^model\.path: sparse attention .* use sp=zigzag"):
        train(ranks(2), family("deepseek_v32"), tiny_rows("pairs"), tmp_path, "sp=ulysses")


@pytest.mark.slow
def test_a_multimodal_checkpoint_trains_its_text_part_and_loads_as_before(ranks, family, tmp_path):
    name = "qwen3_5"
    stock = reference.load(family(name), AutoModelForImageTextToText)
    actual, _ = check(ranks(2), family(name), tmp_path, "sft", "sp=zigzag zero=stage3", stock=stock)
    final = tmp_path / "run/final"
    assert load_file(final / "model.safetensors").keys() == load_file(family(name) / "model.safetensors").keys()
    assert type(AutoModelForImageTextToText.from_pretrained(final)) is type(stock)
    vision = [change for key, change in actual.change.items() if "vis" in key]
    assert vision
    assert not any(change.any() for change in vision)


def test_config_overrides_reach_policy_reference_generator_and_the_saved_model(ranks, llama, tmp_path):
    rope = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64, "rope_theta": 10000.0}
    setting = "model.config_overrides={rope_scaling:{type:yarn,factor:8.0,original_max_position_embeddings:64}}"
    check(ranks(1), llama, tmp_path / "plain", "dpo")  # fills the reference's cache for the plain model
    for algo, options in (("dpo", {}), ("grpo", {"beta": 0.3})):
        stock = reference.load(llama, rope_parameters=dict(rope))
        actual, _ = check(ranks(1), llama, tmp_path / algo, algo, setting, options, stock=stock)
    assert actual.metrics[0]["sampling/sampling_logp_difference/mean"] < 1e-5
    assert json.loads((tmp_path / "grpo/run/final/config.json").read_text())["rope_parameters"] == rope
