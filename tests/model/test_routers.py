"""The routers' load-balancing loss, against transformers' own on one padded batch of the step's whole sequences."""

import pytest

from framework.errors import UserError
from framework.testing import assert_close, tiny_model, tiny_rows, train
from tests import reference
from tests.model.families import FAMILIES
from tests.model.long_families import LONG_FAMILIES

slow = pytest.mark.slow
ASKING = {"output_router_logits": True, "router_aux_loss_coef": 0.7}


@pytest.mark.parametrize(
    ("name", "count", "layout"),
    [
        ("qwen3_moe", 2, "sp=zigzag zero=stage3 model.gradient_checkpointing=true train.micro_tokens=20"),
        pytest.param("gpt_oss", 3, "zero=stage2 collator=packed", marks=slow),
    ],
)
def test_in_any_layout_it_is_that_of_the_whole_step(ranks, tmp_path, name, count, layout):
    model, rows = tiny_model(tmp_path / "model", name, **FAMILIES[name] | ASKING), tiny_rows("pairs")
    actual = train(ranks(count), model, rows, tmp_path, "algo=simpo", "checkpoint.at_end=false", *layout.split())
    loss = reference.Balanced(reference.simpo, ASKING["router_aux_loss_coef"])
    assert_close(actual, reference.train(reference.load(model), loss, [rows[:4], rows[4:]]))


@pytest.mark.parametrize(
    ("name", "algo", "cause"),
    [
        ("lfm2_moe", "simpo", "its config has none"),
        ("llama4_text", "simpo", "its stock class has none"),
        ("mixtral", "reward", "a classifier does not have"),
    ],
)
def test_a_model_that_asks_for_it_and_has_none_is_refused(ranks, tmp_path, name, algo, cause):
    model = tiny_model(tmp_path / "model", name, **(FAMILIES | LONG_FAMILIES)[name], output_router_logits=True)
    with pytest.raises(UserError, match=f"{cause}; train without it"):
        train(ranks(1), model, tiny_rows("pairs"), tmp_path, f"algo={algo}")
