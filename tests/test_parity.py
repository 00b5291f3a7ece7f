"""The same update in any layout: each case is real gloo ranks against the reference.

The rows have prime lengths, lengths below the degree, and a prompt that leaves ranks without a trained token. The
second offline step has two rows, which is fewer than three or four ranks.
"""

import math

import pytest

from tests import reference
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
]


@pytest.mark.parametrize(
    ("algo", "count", "layout"),
    [
        pytest.param(algo, count, layout, marks=[pytest.mark.slow] if algo == "grpo" and count > 2 else [])
        for algo in ("dpo", "grpo")
        for count, layout in LAYOUTS
    ],
)
def test_the_update_is_the_references_in_any_layout(ranks, llama, tmp_path, monkeypatch, algo, count, layout):
    monkeypatch.setenv("LONGREIN_CACHE", str(tmp_path / "cache"))  # each layout scores its own reference
    actual, expected = check(ranks(count), llama, tmp_path, algo, layout, {"beta": 0.2} if algo == "grpo" else {})
    if algo == "dpo":
        assert actual.metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    else:
        assert expected.metrics[1]["clip_ratio/region_mean"] > 0


OBJECTIVE_LAYOUTS = {
    "sp": (3, "sp=zigzag train.micro_tokens=12", False),
    "dp-zero3": (2, "zero=stage3 train.micro_tokens=40", False),
    "lora-dp-sp-zero3": (4, "sp=ulysses sp.degree=2 zero=stage3 model.gradient_checkpointing=true", True),
}
FIRST_LOSS = {"dpo": math.log(2), "kto": 0.5, "ipo": 1 / (4 * 0.1**2)}


@pytest.mark.parametrize(
    "layout", [name if name == "dp-zero3" else pytest.param(name, marks=pytest.mark.slow) for name in OBJECTIVE_LAYOUTS]
)
@pytest.mark.parametrize("algo", [*reference.OFFLINE, *reference.ONLINE])
def test_every_objective_logs_evaluates_and_updates_as_the_reference(ranks, llama, tmp_path, algo, layout):
    count, overrides, lora = OBJECTIVE_LAYOUTS[layout]
    lr = {"ipo": 0.002, "rloo": 0.01, "gspo": 0.05}.get(algo, 0.05)
    actual, _ = check(ranks(count), llama, tmp_path, algo, overrides, lr=lr, lora=lora, evaluate=True)
    if algo in FIRST_LOSS:
        assert actual.metrics[0]["loss"] == pytest.approx(FIRST_LOSS[algo], rel=1e-5)


OPTIONS = {
    "sft": {"completion_only_loss": False},
    "dpo": {"beta": 0.3, "label_smoothing": 0.2, "rpo_alpha": 0.7},
    "ipo": {"beta": 2.0},
    "cpo": {"beta": 0.05, "label_smoothing": 0.2, "cpo_alpha": 0.3},
    "simpo": {"beta": 1.5, "simpo_gamma": 1.1, "label_smoothing": 0.1, "cpo_alpha": 0.4},
    "orpo": {"beta": 0.7},
    "kto": {"beta": 0.3, "desirable_weight": 1.7, "undesirable_weight": 0.6},
    "grpo": {
        "beta": 0.5,
        "epsilon": 0.1,
        "epsilon_high": 0.05,
        "use_bias_correction_kl": True,
        "scale_rewards": "batch",
    },
    "gspo": {"beta": 0.5, "epsilon": 0.1, "epsilon_high": 0.15, "mask_truncated_completions": True},
    "dapo": {"beta": 0.3, "epsilon": 0.05, "mask_truncated_completions": False, "scale_rewards": "none"},
    "dr_grpo": {"beta": 0.3, "epsilon": 0.01, "scale_rewards": "group"},
    "rloo": {"beta": 0.2, "epsilon": 0.6, "epsilon_high": 2.0, "normalize_advantages": True},
}


@pytest.mark.parametrize("algo", OPTIONS)
def test_options_given_on_the_command_line_mean_what_the_papers_say(ranks, llama, tmp_path, algo):
    check(ranks(2), llama, tmp_path, algo, "sp=stripe train.micro_tokens=20", OPTIONS[algo])


def test_kto_unpairs_paired_rows(ranks, llama, tmp_path):
    check(ranks(4), llama, tmp_path, "kto", "sp=zigzag sp.degree=2 train.micro_tokens=10", rows=rows_for("dpo"))
