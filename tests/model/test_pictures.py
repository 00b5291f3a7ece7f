"""Pictures in packs: each is encoded once, and the model that sees it is the stock one."""

import json
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLVisionModel

import framework
from framework.cli.compose import compose
from framework.data.example import Continuation, Example
from framework.errors import UserError
from framework.testing import tiny_rows, train
from framework_plugins.models.decoder import Decoder
from tests.drawn import drawing
from tests.drawn.judge import Judge
from tests.runs import on_rank
from tests.vision_models import tiny_picture, tiny_vision_model


@pytest.fixture(scope="module")
def judge(ranks, tmp_path_factory):
    return Judge(ranks, tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return tiny_vision_model(tmp_path_factory.mktemp("qwen"), "qwen3_vl")


def pair(seed):
    return {"prompt": [{"role": "user", "content": "<image>1 2"}], "images": [tiny_picture(seed)]} | {
        side: [{"role": "assistant", "content": text}] for side, text in (("chosen", "3"), ("rejected", "4 5"))
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [
        "smolvlm",
        "llava",
        "gemma4",
        "mistral3",
        *(pytest.param(name, marks=pytest.mark.long) for name in ("idefics3", "qwen2_5_vl")),
    ],
)
def test_a_family_that_the_array_lacks_makes_the_references_update_when_ranks_cut_its_pictures(judge, tmp_path, family):
    """The first step has two pictures of one size under the same text. In the second, two ranks or all have none."""
    judge.check(
        drawing.parsed(f"family={family}+pictures mesh=1x3 sp=zigzag zero=3 checkpointing=keeping".split()), tmp_path
    )


@pytest.mark.slow
def test_routing_is_replayed_beside_pictures(judge, tmp_path):
    words = "family=qwen3_vl_moe+pictures routing=replayed objective=grpo rollouts=episodes mesh=1x2 sp=zigzag"
    judge.check(drawing.parsed(words.split()), tmp_path)


def _encodings(model, words, step):
    """How often the stock tower ran on this rank in `step(trainer)`, and the metrics."""
    counting = mock.patch.object(Qwen3VLVisionModel, "forward", autospec=True, side_effect=Qwen3VLVisionModel.forward)
    with framework.Trainer(f"model.path={model}", "model.startup_check=false", *words) as trainer, counting as tower:
        metrics = step(trainer)
        return tower.call_count, metrics


def _a_group_and_an_episode(trainer):
    processor, turn = trainer.spec.vocabulary.pictures, np.array([5, 6], np.int32)
    shots = [processor.read(tiny_picture(seed)) for seed in range(11)]

    def example(pictures, samples):
        ids = np.array([token for picture in pictures for token in (*processor.sequence(picture), 7)], np.int32)
        continuations = tuple(Continuation(turn + number, np.ones(2, bool)) for number in range(samples))
        shown = {picture.key: picture for picture in pictures}
        return Example(0, ids, continuations, inputs=processor.inputs(ids, pictures), pictures=shown)

    # Each of the episode's calls repeats all the screenshots before it.
    calls = [example(shots[1 : last + 1], 1) for last in range(1, 11)]
    return trainer.forward_backward([example(shots[:1], 8)]), trainer.forward_backward(calls)


@pytest.mark.slow
def test_all_ranks_together_encode_a_groups_picture_once_and_an_episodes_ten(ranks, qwen):
    words = "sp=zigzag", "zero=stage3"
    counts, metrics = zip(*ranks(3).run(_encodings, qwen, words, _a_group_and_an_episode), strict=True)
    assert sorted(counts) == [3, 3, 5]
    assert [own["images"] for own in metrics[0]] == [1, 10]


def _tower_weights_of_other_modules(trainer):
    trainer.forward_backward([pair(0)], "simpo")
    borrowed = {key for module in trainer.policy.module.modules() for key in getattr(module, "_external_params", ())}
    return len(borrowed & set(map(id, trainer.policy.tower.parameters())))


@pytest.mark.slow
def test_zero3_holds_the_towers_weights_only_while_it_runs(ranks, qwen):
    words = "zero=stage3", "zero.persistence_threshold=0", "zero.bucket_size=200"
    assert [count for _, count in ranks(2).run(_encodings, qwen, words, _tower_weights_of_other_modules)] == [0, 0]


def _two_pairs(trainer):
    return trainer.forward_backward([pair(0), pair(1)], "dpo")


def test_a_frozen_tower_is_not_run_again_for_the_reference(ranks, qwen):
    assert ranks(1).run(_encodings, qwen, ["peft=lora"], _two_pairs)[0][0] == 2


def _refusal(model, *words, patch=None):
    with patch or mock.patch.dict({}), framework.Trainer(f"model.path={model}", *words) as trainer:
        trainer.forward_backward([{"prompt_ids": [5, 6], "chosen_ids": [7], "rejected_ids": [8]}], "dpo")
        with pytest.raises(UserError) as refusal:
            trainer.forward_backward([pair(0)], "dpo")
    return str(refusal.value)


def _with_a_fault(model, owner, name, value):
    return _refusal(model, patch=mock.patch.object(owner, name, value))


def test_a_family_whose_masks_or_positions_are_not_known_trains_on_text_alone(ranks, tmp_path):
    (message,) = ranks(1).run(_with_a_fault, tiny_vision_model(tmp_path, "gemma3"), Decoder, "both_ways", ())
    assert "gives other logits for a picture in a pack" in message


def test_a_reference_must_take_pictures_as_the_policy_does(ranks, qwen, tmp_path):
    other = tiny_vision_model(tmp_path / "other", "qwen3_vl")
    file = other / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"image_mean": [0.1, 0.2, 0.3]}))
    assert "otherwise than the policy" in ranks(1).run(_refusal, qwen, f"reference.path={other}")[0]


def _without_its_picture(trainer):
    processor = trainer.spec.vocabulary.pictures
    ids = np.array(processor.sequence(processor.read(tiny_picture(0))), np.int32)
    with pytest.raises(UserError, match="placeholders, but no picture"):
        trainer.forward_backward([Example(0, ids, (Continuation(ids[-1:], np.ones(1, bool)),))])


def test_placeholders_that_have_lost_their_picture_are_refused(ranks, qwen):
    assert ranks(1).run(_encodings, qwen, [], _without_its_picture)[0][0] == 0


def _carried_on(model, run, folder):
    with framework.Trainer(f"model.path={model}", "optim=sgd", "optim.lr=0.1") as trainer:
        trainer.load(run)
        trainer.export(folder / "loaded")
        trainer.forward_backward([pair(0)], "simpo")
        trainer.optim_step()
        trainer.export(folder / "trained")


def test_a_run_on_text_leaves_the_tower_out_and_a_script_can_go_on_from_it_with_pictures(ranks, qwen, tmp_path):
    train(ranks(1), qwen, tiny_rows("completions"), tmp_path, "algo=sft", "optim.weight_decay=0.1")
    ranks(1).run(_carried_on, qwen, tmp_path / "run", tmp_path)
    start, final, loaded, trained = (
        load_file(folder / "model.safetensors")
        for folder in (qwen, tmp_path / "run/final", tmp_path / "loaded", tmp_path / "trained")
    )
    assert all(torch.equal(final[name], loaded[name]) for name in start)
    assert all(torch.equal(start[name], final[name]) == ("visual" in name) for name in start)
    assert not any(torch.equal(start[name], trained[name]) for name in start if "visual" in name and "weight" in name)


def _decayed(model, stage, folder):
    words = "optim=adamw", "optim.lr=0.1", "optim.weight_decay=0.5", f"zero=stage{stage}"
    with framework.Trainer(f"model.path={model}", *words) as trainer:
        trainer.forward_backward([pair(0)], "simpo")
        trainer.optim_step()
        trainer.export(folder)


@pytest.mark.parametrize(("count", "stage"), [(1, 0), pytest.param(2, 3, marks=pytest.mark.slow)])
def test_weight_decay_leaves_what_no_picture_passes_as_the_stock_model_does(ranks, tmp_path, count, stage):
    """LLaVA reads its tower's last layer but one, so the last has no gradient."""
    model = tiny_vision_model(tmp_path / "model", "llava")
    ranks(count).run(_decayed, model, stage, tmp_path / "trained")
    start, trained = (load_file(folder / "model.safetensors") for folder in (model, tmp_path / "trained"))
    same = {name: start[name].equal(trained[name]) for name in start if start[name].ndim > 1}
    assert any(same.values())
    assert same == {name: "encoder.layers.1." in name for name in same}


@pytest.mark.slow
def test_verify_passes_on_rows_with_and_without_pictures(ranks, tmp_path):
    model, rows = tiny_vision_model(tmp_path / "model", "gemma3"), [pair(0), pair(1), pair(2) | {"images": []}]
    rows[2]["prompt"] = [{"role": "user", "content": "1 2"}]
    for number, row in enumerate(rows[:2]):
        (tmp_path / f"{number}.png").write_bytes(row["images"][0])
        row["images"] = [f"{number}.png"]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    words = f"task=verify algo=orpo model.path={model} data.path={tmp_path}/rows.jsonl run.dir={tmp_path}/run"
    found = ranks(2).run(on_rank, compose([*words.split(), "train.batch_size=3", "sp=zigzag", "zero=stage3"]), {})
    assert found[0]["gradient_difference"] < 1e-4


def _quantized(model):
    with framework.Trainer(f"model.path={model}", "peft=qlora", "model.dtype=bfloat16", "zero=stage1") as trainer:
        trainer.forward_backward([pair(0)], "simpo")
        return [name for name, weight in trainer.policy.model.named_parameters() if weight.dtype == torch.uint8]


def test_qlora_quantizes_the_language_models_layers_alone(ranks, qwen):
    (names,) = ranks(1).run(_quantized, qwen)
    assert names
    assert all("language_model.layers" in name for name in names)
