"""The same update in any layout: each case is real gloo ranks against the reference.

Losses never see ranks. So the layouts run the probes, which ask for everything, and `tests/loss/test_papers.py` runs
each real loss on one rank. A new layout adds a line here, and a new loss adds a line there.

The rows have prime lengths, lengths below the degree, and a prompt that leaves ranks without a trained token. The
second offline step has two rows, which is fewer than three or four ranks.
"""

import math

import pytest

from tests.parity import check, rows_for

LAYOUTS = [
    (1, "zero=stage0"),
    (1, "sp=zigzag zero=stage3 collator=packed train.micro_tokens=1"),
    (2, "zero=stage0 train.micro_tokens=20"),
    (2, "zero=stage1 zero.offload_optimizer=true train.micro_tokens=1"),
    (2, "zero=stage2 zero.offload_optimizer=true train.micro_tokens=1 collator=padded"),
    (2, "zero=stage3 zero.offload_optimizer=true zero.offload_params=true train.micro_tokens=24 sp=stripe"),
    (2, "zero=stage3 model.head_chunk_tokens=3"),
    (2, "sp=ring zero=stage2 train.micro_tokens=16"),
    (2, "sp=zigzag zero=stage1 model.gradient_checkpointing=true reference=live"),
    (2, "sp=llama3 zero=stage0 collator=padded"),
    (2, "sp=ulysses zero=stage3 collator=packed model.gradient_checkpointing=true"),
    (3, "zero=stage2 train.micro_tokens=30"),
    (3, "sp=ring zero=stage3 collator=packed model.head_chunk_tokens=2 train.micro_tokens=1"),
    (3, "sp=zigzag zero=stage0 train.micro_tokens=7"),
    (3, "sp=stripe zero=stage1 collator=padded"),
    (3, "sp=llama3 sp.heads_k_stride=2 zero=stage2 train.micro_tokens=1"),
    (3, "sp=ulysses zero=stage1 train.micro_tokens=1"),
    (4, "zero=stage3 train.micro_tokens=40 reference=live"),
    (4, "sp=ring zero=stage1 collator=padded train.micro_tokens=20"),
    (4, "sp=zigzag zero=stage3 train.micro_tokens=1 model.gradient_checkpointing=true model.head_chunk_tokens=2"),
    (4, "sp=stripe zero=stage2 collator=packed"),
    (4, "sp=ulysses zero=stage0 collator=padded"),
    (4, "sp=hybrid zero=stage3 train.micro_tokens=1"),
    (4, "sp=hybrid zero=stage1 collator=padded"),
    (4, "sp=zigzag sp.degree=2 zero=stage3 train.micro_tokens=12 collator=padded"),
    (4, "sp=stripe sp.degree=2 zero=stage0 train.micro_tokens=1"),
    (4, "sp=llama3 sp.degree=2 zero=stage2 collator=packed train.micro_tokens=25"),
    (4, "sp=ring sp.degree=1 zero=stage1"),
    (1, "zero=stage2 train.micro_tokens=20"),
    (2, "sp=zigzag zero=stage3 model.gradient_checkpointing=true model.offload_activations=true"),
    (3, "sp=adaptive zero=stage3 train.micro_tokens=30 model.gradient_checkpointing=true model.mlp_chunk_tokens=7"),
    (2, "sp=adaptive collator=padded model.gradient_checkpointing=true model.keep_attention=false"),
]


@pytest.fixture
def _empty_cache(cache):
    """Makes each layout score its own reference."""


@pytest.mark.usefixtures("_empty_cache")
@pytest.mark.parametrize(("count", "layout"), LAYOUTS)
def test_the_update_on_pairs_is_the_references_in_any_layout(ranks, llama, tmp_path, count, layout):
    # With the prompt's tokens as targets, no rank would be left without one.
    actual, _ = check(ranks(count), llama, tmp_path, "pairs_probe", layout, {"prompt": False})
    assert actual.metrics[0]["by_pair"] == pytest.approx(math.log(2), abs=1e-6)


@pytest.mark.parametrize(
    ("count", "layout"), [pytest.param(n, layout, marks=[pytest.mark.slow] * (n > 2)) for n, layout in LAYOUTS]
)
def test_the_update_on_rollouts_is_the_references_in_any_layout(ranks, llama, tmp_path, count, layout):
    _, expected = check(ranks(count), llama, tmp_path, "rollouts_probe", layout)
    assert 0 < expected.metrics[1]["clip_ratio/region_mean"] < 1


# (ranks, overrides, whether with LoRA)
MIXED_LAYOUTS = [
    pytest.param(3, "sp=zigzag train.micro_tokens=12", False, id="sp", marks=pytest.mark.slow),
    pytest.param(2, "zero=stage3 train.micro_tokens=40", False, id="dp-zero3"),
    pytest.param(
        4,
        "sp=ulysses sp.degree=2 zero=stage3 model.gradient_checkpointing=true",
        True,
        id="lora-dp-sp-zero3",
        marks=pytest.mark.slow,
    ),
]


@pytest.mark.parametrize(("count", "layout", "lora"), MIXED_LAYOUTS)
@pytest.mark.parametrize("algo", ["pairs_probe", "dpo", "kto"])
def test_several_ranks_log_evaluate_and_update_as_the_reference(ranks, llama, tmp_path, algo, count, layout, lora):
    actual, _ = check(ranks(count), llama, tmp_path, algo, layout, lora=lora, evaluate=True)
    name, first = {"pairs_probe": ("by_pair", math.log(2)), "dpo": ("loss", math.log(2)), "kto": ("loss", 0.5)}[algo]
    assert actual.metrics[0][name] == pytest.approx(first, abs=1e-6)


@pytest.mark.parametrize(("count", "layout", "lora"), MIXED_LAYOUTS)
@pytest.mark.parametrize(("algo", "options"), [("grpo", {"beta": 0.2}), ("dapo", {})], ids=["grpo", "dapo"])
def test_several_ranks_clip_and_mask_samples_as_the_reference(
    ranks, llama, tmp_path, algo, options, count, layout, lora
):
    _, expected = check(ranks(count), llama, tmp_path, algo, layout, options, lora=lora)
    assert expected.metrics[1]["clip_ratio/region_mean"] > 0


@pytest.mark.slow
def test_an_adapter_gives_a_loss_on_rollouts_all_that_it_asks_for(ranks, llama, tmp_path):
    count, layout, _ = MIXED_LAYOUTS[-1].values
    check(ranks(count), llama, tmp_path, "rollouts_probe", layout, lora=True)


def test_kto_unpairs_paired_rows(ranks, llama, tmp_path):
    check(ranks(4), llama, tmp_path, "kto", "sp=zigzag sp.degree=2 train.micro_tokens=10", rows=rows_for("dpo"))
