"""Set-ups on ranks that the drawn tests do not make, each against the reference."""

import pytest

from tests.parity import check, rows_for


@pytest.mark.slow
def test_several_ranks_clip_and_mask_samples_as_the_reference(ranks, llama, tmp_path):
    _, expected = check(ranks(2), llama, tmp_path, "dapo", "zero=stage3 train.micro_tokens=40")
    assert expected.metrics[1]["clip_ratio/region_mean"] > 0


def test_kto_unpairs_paired_rows(ranks, llama, tmp_path):
    check(ranks(1), llama, tmp_path, "kto", "train.micro_tokens=10", rows=rows_for("dpo"))
