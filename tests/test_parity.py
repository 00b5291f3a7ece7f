"""Set-ups on ranks that the drawn tests do not make, each against the reference."""

import pytest

from tests.parity import check, rows_for


@pytest.mark.parametrize(
    ("count", "layout"),
    [
        (1, "sp=zigzag zero=stage3 model.gradient_checkpointing=true model.offload_activations=true"),
        (4, "sp=ring sp.degree=1 zero=stage3 train.micro_tokens=40"),
        (4, "sp=ulysses zero=stage0 collator=padded"),
    ],
)
def test_the_update_on_pairs_and_their_prompts_is_the_references(ranks, llama, tmp_path, count, layout):
    check(ranks(count), llama, tmp_path, "pairs_probe", layout, evaluate=True)


def test_several_ranks_clip_and_mask_samples_as_the_reference(ranks, llama, tmp_path):
    _, expected = check(ranks(2), llama, tmp_path, "dapo", "zero=stage3 train.micro_tokens=40")
    assert expected.metrics[1]["clip_ratio/region_mean"] > 0


def test_kto_unpairs_paired_rows(ranks, llama, tmp_path):
    check(ranks(1), llama, tmp_path, "kto", "train.micro_tokens=10", rows=rows_for("dpo"))
