"""The way from prompts to advantages, in whole runs on real ranks."""

import json
import statistics
from pathlib import Path

import pytest
from transformers import GenerationConfig

from framework.errors import UserError
from framework.online.checks import Alarms
from framework.testing import assert_close, tiny_model, tiny_rows, train
from tests.drawn import routing
from tests.vision_models import tiny_picture, tiny_vision_model

SCRIPTED = Path(__file__).with_name("scripted.py")
LISTED = f"reward.functions=['{SCRIPTED}:listed']"


def run(ranks, model, folder, overrides="", generator=None, **columns):
    named = [f"generation.name='{SCRIPTED}:{generator}'"] if generator else []
    settings = ["algo=grpo", "algo.num_generations=4", "train.steps=1", *named, *overrides.split()]
    update = train(ranks, model, tiny_rows("prompts", **columns), folder, *settings)
    return update, [json.loads(line) for line in (folder / "run" / "rollouts.jsonl").read_text().splitlines()]


def test_unscored_samples_neither_move_the_baseline_nor_get_an_advantage(ranks, llama, tmp_path):
    patterns = [[1, None, 0, 1], [None, None, 5, None], [None] * 4, [0, 0, 0, 1]]
    update, lines = run(ranks(1), llama, tmp_path, LISTED, pattern=patterns)
    high, low = ((value - 2 / 3) / (statistics.stdev([1, 0, 1]) + 1e-4) for value in (1, 0))
    assert [line["advantage"] for line in lines[:4]] == pytest.approx([high, 0, low, high])
    assert [line["advantage"] for line in lines[4:12]] == [0] * 8
    assert [line["reward"] for line in lines] == [value for pattern in patterns for value in pattern]
    (metrics,) = update.metrics
    assert (metrics["reward"], metrics["rewards/listed/mean"], metrics["frac_unscored"]) == (1, 1, 0.5)
    assert metrics["grad_norm"] > 0


def test_any_declared_stop_token_finishes_a_sample_and_is_no_part_of_its_text(ranks, tmp_path):
    model, letters = tiny_model(tmp_path / "model"), {4: "a", 5: "b", 6: "c", 7: "d"}
    GenerationConfig(eos_token_id=[1, *letters]).save_pretrained(model)
    update, lines = run(ranks(1), model, tmp_path, "algo.mask_truncated_completions=true")
    assert any(line["completion_ids"][-1] in letters for line in lines)
    for line in lines:
        assert line["finished"] == (line["completion_ids"][-1] in (1, *letters))
        assert not set(line["completion"]) & set(letters.values())
    assert update.metrics[0]["trained_tokens"] == sum(len(x["completion_ids"]) for x in lines if x["finished"])


@pytest.mark.slow
def test_junk_log_probs_of_masked_samples_change_nothing(ranks, llama, tmp_path, monkeypatch):
    updates = []
    for junk in ("-1", "nan"):
        monkeypatch.setenv("JUNK", junk)
        updates.append(
            run(ranks(1), llama, tmp_path / junk, "algo.mask_truncated_completions=true", "JunkWhenCutOff")[0]
        )
        assert_close(updates[-1], updates[0], tolerance=0)
    assert 0 < updates[0].metrics[0]["completions/clipped_ratio"] < 1


@pytest.mark.slow
def test_the_generator_is_updated_once_for_each_version_and_released_before_training(
    ranks, llama, tmp_path, monkeypatch
):
    monkeypatch.setenv("CALLS", str(calls := tmp_path / "calls"))
    overrides = f"train.steps=3 algo.num_iterations=2 data.eval_path={tmp_path}/rows.jsonl eval.batch_size=3"
    update, _ = run(ranks(1), llama, tmp_path, overrides, "Off")
    said = calls.read_text().split()
    assert " ".join(call for call, before in zip(said, [None, *said], strict=False) if call != before) == (
        "update generate release generate release "  # the first evaluation, the check, and the first cycle
        "update generate release "
        "update generate close"
    )
    times = [metrics["time/generation"] for metrics in update.metrics]
    assert min(times[0], times[2]) > times[1] == 0


@pytest.mark.parametrize(
    ("generator", "overrides", "message"),
    [("Off", "generation.top_p=0.9", "differ from the trainer's by 0.0"), ("JunkWhenCutOff", "", "not finite for row")],
)
def test_a_generator_that_is_wrong_stops_the_run(ranks, llama, tmp_path, monkeypatch, generator, overrides, message):
    monkeypatch.setenv("OFF", "0.05")
    monkeypatch.setenv("JUNK", "nan")
    with pytest.raises(UserError, match=message):
        run(ranks(1), llama, tmp_path, overrides, generator)
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


@pytest.mark.slow
def test_merging_an_adapter_for_an_engine_never_wears_down_the_base(ranks, llama, tmp_path, monkeypatch):
    monkeypatch.setenv("CALLS", str(calls := tmp_path / "calls"))
    run(ranks(1), llama, tmp_path, "train.steps=2 peft=lora model.dtype=bfloat16 optim.lr=1", "Syncing")
    equal_to_base = [call for call in calls.read_text().split() if call in ("True", "False")]
    assert equal_to_base == ["True", "False"]


async def looking_in_turn(row, llm):
    """Two roles with a picture each, of which one goes on from its own reply, and the other sometimes sits out."""
    own, other = ({"role": "user", "content": [llm.picture(tiny_picture(n + llm.seed % 2))]} for n in (0, 2))
    first = await llm.role("a").chat([*row["prompt"], own])
    if llm.seed % 3:
        await llm.role("b").chat([*row["prompt"], other])
    await llm.role("a").chat([*row["prompt"], own, first, other])
    return {"a": llm.seed % 5, "b": llm.seed % 2}


@pytest.mark.slow
def test_each_role_is_trained_with_the_pictures_and_the_routing_that_it_sampled_under(ranks, tmp_path):
    model = tiny_vision_model(tmp_path / "model", "qwen3_vl_moe")
    (tmp_path / "row.png").write_bytes(tiny_picture(9))
    rows = [{"prompt": [{"role": "user", "content": "<image>a"}], "images": ["row.png"]}]
    settings = "algo=grpo", "algo.num_generations=3", "train.steps=1", "generation.max_new_tokens=4", "env=agent"
    settings += f"env.function='{__file__}:looking_in_turn'", f"generation.name='{routing.__file__}:Skewed'"
    (metrics,) = train(ranks(1), model, rows, tmp_path, *settings, "reward.functions=[]").metrics
    assert (metrics["roles/a/calls"], metrics["roles/b/calls"], metrics["images"]) == (2, 1, 5)
    assert metrics["sampling/sampling_logp_difference/mean"] < 1e-5


def test_a_streak_without_signal_is_warned_of_ever_more_rarely_and_so_are_samples_that_are_cut_off():
    alarms = Alarms((warnings := []).append)
    for step in range(1, 41):
        alarms.observe(step, has_signal=step == 7, clipped_ratio=0.5, max_new_tokens=9)
    assert [text.split(":")[1] for text in warnings] == [" step 15", " step 23", " step 39"]
    assert "8 steps in a row" in warnings[0]
    alarms.observe(41, has_signal=True, clipped_ratio=0.75, max_new_tokens=9)
    assert "75% of the samples were cut off at generation.max_new_tokens=9" in warnings[3]
