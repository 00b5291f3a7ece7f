"""The families that are built for long context, against their stock classes.

On ranks each family that the drawn array lacks takes one of two layouts in turn. With `EVERY_LAYOUT=1` it takes both.
"""

import json
import os
import random

import pytest
import torch
from transformers import AutoModelForImageTextToText

from framework.config.model import ModelConfig
from framework.errors import UserError
from framework.model import selfcheck
from framework.model.head import LOGP, ReadOut
from framework.model.selfcheck import build_twin
from framework.parallel.shard import Pack, Shard, Variant
from framework.testing import tiny_rows, train
from tests import reference
from tests.drawn.drawing import COMMON
from tests.model import in_a_pack
from tests.model.long_families import LONG_FAMILIES
from tests.model.policies import plain_policy
from tests.parallel import dense
from tests.parity import check
from tests.test_deep_parity import forest_of_pairs

slow = pytest.mark.slow
MULTIMODAL = "glm5_next", "qwen4", "llama4", "gemma4"
SPARSE = "deepseek_v32", "glm_moe_dsa", "qwen4_text", "qwen4_moe_text", "glm5_next"
ON_RANKS = [
    (name, layout)
    for number, name in enumerate([*LONG_FAMILIES, "glm5_next"])
    if name not in COMMON["family"]
    for layout in ((0, 1) if os.environ.get("EVERY_LAYOUT") else (number % 2,))
]


def stock_of(family, name):
    return {"stock": reference.load(family(name), AutoModelForImageTextToText)} if name in MULTIMODAL else {}


@pytest.mark.parametrize("name", [*LONG_FAMILIES, *MULTIMODAL])
def test_on_a_deep_forest_it_is_its_stock_class_and_no_token_sees_a_stranger(family, name):
    policy, forest = plain_policy(ModelConfig(path=str(family(name)))), in_a_pack.FOREST
    assert max(in_a_pack.errors(policy)) < 1e-4

    on_path = dense.visible(forest)[forest.chains.end[0]]
    own, others = torch.randint(44, (2, forest.size), generator=torch.Generator().manual_seed(0))
    path, positions = on_path.nonzero()[:, 0], forest.positions(torch.arange(forest.size))
    packs = (Pack(ids, positions, forest, path, own[path]) for ids in (own, own.where(on_path, others)))
    with policy.frozen():
        before, after = (policy.read(Shard.of(pack, Variant(), policy.mesh), ReadOut())[:, LOGP] for pack in packs)
    torch.testing.assert_close(after, before, atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", [*LONG_FAMILIES, "glm5_next"])
def test_in_bfloat16_it_passes_the_start_up_check_and_so_does_its_twin(family, name):
    policy = plain_policy(ModelConfig(path=str(family(name)), dtype="bfloat16"))
    assert selfcheck._compare(policy, seed=0) < selfcheck._TOLERANCE[torch.bfloat16]
    assert selfcheck._compare(build_twin(policy.source), seed=0) < 1e-4


@slow
@pytest.mark.parametrize(("name", "layout"), ON_RANKS)
def test_on_ranks_it_trains_and_is_saved_as_its_stock_class(ranks, family, tmp_path, name, layout):
    count, overrides = (
        (2, f"sp={'adaptive' if name in SPARSE else 'ulysses'} zero=stage1 train.micro_tokens=90"),
        (2, "sp=zigzag zero=stage3 model.gradient_checkpointing=true"),
    )[layout]
    overrides += " model.mlp_chunk_tokens=40" * (name in ("qwen4_moe_text", "falcon_h1"))
    rows = forest_of_pairs(random.Random(0))[:6]
    check(ranks(count), family(name), tmp_path, "simpo", overrides, rows=rows, lr=0.02, **stock_of(family, name))
    saved, given = (json.loads((at / "config.json").read_text()) for at in (tmp_path / "run/final", family(name)))
    assert saved == given


@pytest.mark.long
@slow
@pytest.mark.parametrize(
    ("name", "lora"), [("falcon_h1", {"exclude_modules": ["out_proj"]}), ("qwen4_moe_text", {}), ("llama4_text", {})]
)
def test_rollouts_train_an_adapter_under_zero3(ranks, family, tmp_path, name, lora):
    stock = reference.with_lora(reference.load(family(name)), **lora)
    layout = "sp=zigzag zero=stage3 peft=lora model.gradient_checkpointing=true"
    actual, _ = check(ranks(2), family(name), tmp_path, "grpo", layout, stock=stock)
    assert actual.metrics[0]["sampling/sampling_logp_difference/mean"] < 1e-5


@slow
@pytest.mark.parametrize(("name", "zero"), [("nemotron_h", "stage1"), ("glm5_next", "stage3")])
def test_weights_that_the_stock_class_keeps_in_float32_train_in_bfloat16(ranks, family, tmp_path, name, zero):
    settings = "algo=sft", "train.steps=1", "sp=zigzag", f"zero={zero}", "checkpoint.at_end=false"
    exact, rounded = (
        train(ranks(2), family(name), tiny_rows("completions"), tmp_path / dtype, *settings, f"model.dtype={dtype}")
        for dtype in ("float32", "bfloat16")
    )
    assert rounded.metrics[0]["loss"] == pytest.approx(exact.metrics[0]["loss"], rel=0.03)


def test_sparse_attention_refuses_ulysses_before_it_loads_weights(ranks, family, tmp_path):
    with pytest.raises(UserError, match=r"^model\.path: sparse attention .* use sp=zigzag"):
        train(ranks(2), family("deepseek_v32"), tiny_rows("pairs"), tmp_path, "sp=ulysses")
