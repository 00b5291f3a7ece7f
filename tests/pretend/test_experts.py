"""LoRA on routed experts on the pretended device, where no layer may wait for the host."""

import pytest

from tests.model import families
from tests.parity import check


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text"])
def test_ranks_with_other_experts_make_the_references_update_without_a_wait(watched, tmp_path, family):
    layout = "sp=zigzag zero=stage3 model.gradient_checkpointing=true"
    check(watched(2), families.build(family, tmp_path / "model"), tmp_path, "dpo", layout, lora=True)
