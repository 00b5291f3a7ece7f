import json

import pytest
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

from framework.model.export import export
from framework.training.models import load_policy
from tests import reference
from tests.drawn.drawing import COMMON
from tests.model.families import FAMILIES
from tests.model.long_families import LONG_FAMILIES
from tests.model.test_routes import CPU, job_for
from tests.parity import check

LAYOUTS = {
    "zigzag": (3, "sp=zigzag zero=stage1 train.micro_tokens=20"),
    "ulysses": (2, "sp=ulysses zero=stage3 model.gradient_checkpointing=true"),
}


@pytest.mark.parametrize("layout", ["ulysses", pytest.param("zigzag", marks=[pytest.mark.slow, pytest.mark.long])])
@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in COMMON["family"]])
def test_a_family_that_the_drawn_array_lacks_trains_as_its_stock_class_does(ranks, family, tmp_path, name, layout):
    count, overrides = LAYOUTS[layout]
    check(ranks(count), family(name), tmp_path, "dpo", overrides)
    saved, given = (
        json.loads((folder / "config.json").read_text()) for folder in (tmp_path / "run/final", family(name))
    )
    assert saved == given, "what is turned off for training, such as dropout, is not saved"


@pytest.mark.parametrize("name", [name for name in FAMILIES | LONG_FAMILIES if name in COMMON["family"]])
def test_a_family_of_the_drawn_array_is_saved_with_the_config_that_it_came_with(family, tmp_path, name):
    job = job_for(family(name), tmp_path)
    export(load_policy(job, CPU), job.vocabulary, tmp_path / "saved")
    saved, given = (json.loads((folder / "config.json").read_text()) for folder in (tmp_path / "saved", family(name)))
    assert saved == given


@pytest.mark.parametrize(("name", "stage"), [("gemma3", 1), ("gemma3", 3), ("qwen3_5", 3)])
def test_a_multimodal_checkpoint_trains_its_text_part_and_loads_as_before(ranks, family, tmp_path, name, stage):
    stock = reference.load(family(name), AutoModelForImageTextToText)
    actual, _ = check(ranks(2), family(name), tmp_path, "sft", f"sp=zigzag zero=stage{stage}", stock=stock)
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
