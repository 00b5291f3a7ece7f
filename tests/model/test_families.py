import json
from datetime import timedelta

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

from framework.config.model import ModelConfig
from framework.data.example import Continuation, Example
from framework.model.head import LOGP, ReadOut
from framework.packing.collator import collate
from framework.parallel.mesh import Mesh
from framework.parallel.shard import Shard, Variant
from framework_plugins.collators import Packed, Padded, Tree
from tests import reference
from tests.model.families import FAMILIES
from tests.model.policies import plain_policy
from tests.parity import check

LAYOUTS = {
    "zigzag": (3, "sp=zigzag zero=stage1 train.micro_tokens=20"),
    "ulysses": (2, "sp=ulysses zero=stage3 model.gradient_checkpointing=true"),
}


@pytest.mark.parametrize(
    "layout", [name if name == "ulysses" else pytest.param(name, marks=pytest.mark.slow) for name in LAYOUTS]
)
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_trains_as_its_stock_class_does(ranks, family, tmp_path, name, layout):
    count, overrides = LAYOUTS[layout]
    check(ranks(count), family(name), tmp_path, "dpo", overrides)
    saved, given = (
        json.loads((folder / "config.json").read_text()) for folder in (tmp_path / "run/final", family(name))
    )
    assert saved == given, "what is turned off for training, such as dropout, is not saved"


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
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
    for algo, options in (("dpo", {}), ("grpo", {"beta": 0.3})):
        check(ranks(1), llama, tmp_path / f"plain-{algo}", algo, options=options)  # fills the cache for the plain model
        stock = reference.load(llama, rope_parameters=dict(rope))
        actual, _ = check(ranks(2), llama, tmp_path / algo, algo, f"sp=zigzag {setting}", options, stock=stock)
    assert actual.metrics[0]["sampling/sampling_logp_difference/mean"] < 1e-5
    assert json.loads((tmp_path / "grpo/run/final/config.json").read_text())["rope_parameters"] == rope


def _examples(seed_of_others):
    """The continuation that is watched comes after another document and after a sibling, and before one of each."""
    fixed, others = np.random.default_rng(0), np.random.default_rng(seed_of_others)

    def ids(draw, count):
        return draw.integers(4, 44, count, dtype=np.int32)

    def continuation(draw, count):
        return Continuation(ids(draw, count), np.ones(count, bool))

    siblings = continuation(others, 4), continuation(fixed, 7), continuation(others, 3)
    before, after = (Example(row, ids(others, 6), (continuation(others, 5),)) for row in (0, 2))
    return [before, Example(1, ids(fixed, 11), siblings), after]


def _watched_logps(folder):
    found = []
    variants = [("ring", 1), ("zigzag", 1), ("stripe", 1), ("llama3", 1), ("ulysses", 4), ("hybrid", 2)]
    policy = plain_policy(ModelConfig(path=folder))
    for index, (name, ulysses_degree) in enumerate(variants):
        mesh = Mesh.build(torch.device("cpu"), 4, ulysses_degree, timedelta(seconds=60))
        for collator in (Tree(4), (Packed(4), Padded(4))[index % 2]):
            with policy.frozen():
                shards = (Shard.of(collate(_examples(seed), collator), Variant(name), mesh) for seed in (1, 2))
                found += [policy.read(shard, ReadOut())[9:16, LOGP].numpy() for shard in shards]
        mesh.close()
    return found


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma2", "gpt_oss", "qwen3_next"])
def test_other_documents_and_siblings_leave_a_continuations_log_probs_alone_in_every_variant(ranks, family, name):
    watched = _examples(1)[1]
    alone = reference.score(
        reference.load(family(name)), watched.prompt.tolist(), watched.continuations[1].ids.tolist()
    )
    for logps in ranks(4).run(_watched_logps, str(family(name)))[0]:
        np.testing.assert_allclose(logps, alone.logp.detach(), atol=1e-5, rtol=0)
