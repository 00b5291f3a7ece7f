"""Prompts with pictures through the real back ends, against stock transformers."""

from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from transformers import AutoModelForImageTextToText

from framework.config.data import DataConfig
from framework.config.model import ModelConfig
from framework.data.tokenize.vocabulary import load_vocabulary
from framework.errors import UserError
from framework.model.tower import Tower, tower_parameters
from framework.online.generation import Request, Sampling
from tests.model.policies import plain_policy
from tests.vision_models import VISION_FAMILIES, tiny_picture, tiny_vision_model
from tests.vllm.runs import run, written
from tests.vllm.test_sampling import connected, opened


def seeing(folder, family):
    """With heads as narrow as vLLM takes, and the settings and tokens that it reads from a published model."""
    settings, own = {"head_dim": 32, "hidden_size": 64, "num_attention_heads": 2}, VISION_FAMILIES[family]
    if rope := own.text.get("rope_parameters"):
        settings["rope_parameters"] = rope | {"mrope_section": [6, 5, 5], "mrope_interleaved": family == "qwen3_vl"}
        settings["vision_config"] = {"out_hidden_size": 64}
    breaks = ["\n" * count for count in (2, 3, 4)] if family == "gemma3" else []
    with mock.patch.dict(VISION_FAMILIES, {family: own._replace(tokens=(*own.tokens, *breaks))}):
        return tiny_vision_model(folder, family, **settings)


def policy_of(model):
    policy, processor = plain_policy(ModelConfig(path=str(model))), load_vocabulary(str(model), DataConfig()).pictures
    policy.tower = Tower(policy.model, policy.source.family, processor, policy.dtype)
    return policy


def assert_sees_as_stock(generator, policy, model):
    """Prompts with equal ids and different pictures, which fill a block of the cache; before and after an update."""
    processor, stock = policy.tower.processor, AutoModelForImageTextToText.from_pretrained(model)
    token = VISION_FAMILIES[policy.source.config.model_type].written
    cases = []
    for seeds in ((0, 1), (2, 1), (0, 0)):
        pictures = [
            processor.read(tiny_picture(seed, *size)) for seed, size in zip(seeds, ((24, 16), (16, 32)), strict=True)
        ]
        text = f"a\n{token}b{token}{'abc ' * 32}"
        made = processor.processor(text=[text], images=[[p.open() for p in pictures]], return_tensors="pt")
        ids = made.pop("input_ids")[0].numpy()
        given = {"inputs": processor.inputs(ids, pictures), "pictures": {p.key: p for p in pictures}}
        cases.append((Request(ids, (1, 2, 3), **given), made))
    sampling = Sampling(12, 1.0, 1.0, (), banned_ids=(*processor.reserved_ids, *range(5, 25)))

    for updates in range(2):
        generator.update()
        for (request, made), group in zip(cases, generator.generate([r for r, _ in cases], sampling), strict=True):
            for sample in group:
                assert not set(sample.ids.tolist()) & set(sampling.banned_ids)
                ids = torch.tensor([[*request.prompt, *sample.ids]])
                # Without token_type_ids Gemma 3 attends causally inside a picture, as the CPU build does.
                given = {name: made[name] for name in made.keys() - {"attention_mask", "token_type_ids"}}
                given |= {name: (ids == processor.placeholder_id).long() for name in given if "type_ids" in name}
                with torch.no_grad():
                    logps = stock(ids, **given).logits[0, -13:-1].log_softmax(1)
                np.testing.assert_allclose(
                    sample.logps, logps[range(12), sample.ids.tolist()], atol=1e-3, err_msg=f"{updates=}"
                )
        for own in (policy.model, stock):
            for parameter in tower_parameters(own, policy.source.family):
                parameter.data *= 1.3

    request = cases[0][0]
    other = {key: processor.read(tiny_picture(9, 8, 32)) for key in request.pictures}
    if {picture.tokens for picture in other.values()} != {picture.tokens for picture in request.pictures.values()}:
        other = {key: replace(request.pictures[key], key=new.key, source=new.source) for key, new in other.items()}
        with pytest.raises(UserError, match="vLLM turns a prompt with pictures into"):
            generator.generate([replace(request, pictures=other)], sampling)


def test_an_agent_whose_tool_shows_pictures_trains_the_tower_through_an_engine_that_stays_awake(ranks, tmp_path):
    model, agent = seeing(tmp_path / "model", "idefics3"), Path(__file__).with_name("agent.py")
    settings = f"env=agent env.function='{agent}:looking' reward.functions=[] generation.sleep=false zero=stage3"
    update = run(ranks(2), model, tmp_path, "Engine", f"{settings} data.eval_path=null train.batch_size=2")
    for metrics in update.metrics:
        assert 0 < metrics["sampling/sampling_logp_difference/mean"] < 1e-4
        assert metrics["images"] >= 2
    assert any("vision" in name for name in written(tmp_path, "sent")[-1])


def see_in_engine(model):
    policy = policy_of(model)
    with opened(policy, 300, "generation=vllm", "generation.sleep=false") as engine:
        assert_sees_as_stock(engine, policy, model)


@pytest.mark.long
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl", "idefics3", "llava", "gemma3", "mistral3"])
def test_the_engine_sees_each_picture_with_the_towers_present_weights(ranks, tmp_path, family):
    if family != "idefics3":
        pytest.importorskip("torchvision", reason="vLLM's class imports it")
    ranks(1).run(see_in_engine, seeing(tmp_path, family))


@pytest.mark.long
def test_a_server_does_so_too(serve, tmp_path):
    model = seeing(tmp_path / "model", "idefics3")
    server, policy = serve(model, "--enable-scale-out", "--logprobs-mode", "raw_logprobs").ready(), policy_of(model)
    with connected(server, model, tmp_path, policy) as generator:
        assert_sees_as_stock(generator, policy, model)
