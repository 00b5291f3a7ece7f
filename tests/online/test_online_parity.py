"""Rollouts, and what the loop does with them, against the reference."""

import json
import math

import pytest
import torch

from framework.testing import assert_close, train
from tests import reference
from tests.parity import GROUP, check, rows_for

ROWS = rows_for("grpo")
GRPO = "algo=grpo", f"algo.num_generations={GROUP}"


def lines(folder):
    return [json.loads(line) for line in (folder / "run/rollouts.jsonl").read_text().splitlines()]


def reward(folder, body):
    folder.mkdir(exist_ok=True)
    (folder / "reward.py").write_text(f"def reward(completion_ids, **columns):\n    return {body}\n")
    return f"reward.functions=['{folder / 'reward.py'}:reward']"


@pytest.mark.long
@pytest.mark.slow
def test_samples_depend_on_the_seed_and_not_on_the_layout(ranks, llama, tmp_path):
    def samples(count, *overrides):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        train(ranks(count), llama, [ROWS[0], *ROWS[:4]], folder, *GRPO, "optim.lr=0", "train.steps=3", *overrides)
        return [tuple(line["completion_ids"]) for line in lines(folder)]

    alone = samples(1)
    assert samples(3, "sp=zigzag", "zero=stage3") == alone
    assert samples(2, "zero=stage3", "generation.gather_weights=false", "generation.max_batch_tokens=40") == alone
    # Not within a group, nor for a prompt that comes twice in a step, nor in the next epoch, nor under another seed.
    longer = [ids for ids in alone + samples(1, "train.seed=1") if len(ids) > 4]
    assert len(set(longer)) == len(longer) > 40


@pytest.mark.slow
def test_several_steps_and_passes_share_one_generation(ranks, llama, tmp_path):
    cycle = "algo.steps_per_generation=2", "algo.num_iterations=2", "train.batch_size=2", "train.steps=null"
    actual = train(ranks(1), llama, ROWS, tmp_path, *GRPO, *cycle, "algo.beta=0.1", "optim.lr=0.03")
    rollouts = reference.read_rollouts(tmp_path / "run", GROUP)
    assert list(rollouts) == [1, 2, 5]
    batches = [rollouts[1], rollouts[2]] * 2 + [rollouts[5]] * 2
    loss = reference.Online("grpo", beta=0.1)
    assert_close(actual, reference.train(reference.load(llama), loss, batches, lr=0.03, generates={1, 5}))


@pytest.mark.slow
def test_gspo_clips_by_the_whole_sequence_where_one_shard_alone_would_decide_otherwise(ranks, llama, tmp_path):
    count, variant = 2, "ring"
    options = {"epsilon": 0.1, "epsilon_high": 0.1}
    _, expected = check(ranks(count), llama, tmp_path, "gspo", f"sp={variant}", options, lr=0.1)
    assert 0 < expected.metrics[1]["clip_ratio/region_mean"] < 1

    rollouts, old, moved = (
        reference.read_rollouts(tmp_path / "run", GROUP)[1],
        reference.load(llama),
        reference.load(llama),
    )
    reference.train(moved, reference.Online("gspo", temperature=0.8, **options), [rollouts], lr=0.1)

    def clips(log_ratios, advantage):
        return math.copysign(1, advantage) * (log_ratios.mean().exp() - 1) > 0.1

    disagreements = 0
    for line in rollouts:
        now, before = (reference.score(m, line["prompt_ids"], line["completion_ids"], 0.8).logp for m in (moved, old))
        shards = [part for part in torch.tensor_split(now - before, count) if len(part)]
        disagreements += not clips(now - before, line["advantage"]) and any(clips(s, line["advantage"]) for s in shards)
    assert disagreements


@pytest.mark.slow
def test_tied_groups_cost_no_backward_pass_and_still_count_in_the_mean(ranks, llama, tmp_path):
    rows = [row | {"tied": index != 1} for index, row in enumerate(ROWS)]
    varied = reward(tmp_path, "[0.95 if tied else sum(ids) % 7 for ids, tied in zip(completion_ids, columns['tied'])]")
    actual = train(ranks(2), llama, rows, tmp_path, *GRPO, varied, "zero=stage3", "sp=zigzag")
    rollouts = reference.read_rollouts(tmp_path / "run", GROUP)
    assert_close(actual, reference.train(reference.load(llama), reference.Online("grpo"), list(rollouts.values())))
    assert {line["advantage"] for line in lines(tmp_path) if line["row"] != 1} == {0}
    moving = len(ROWS[1]["prompt_ids"]) + sum(len(line["completion_ids"]) for line in rollouts[1] if line["row"] == 1)
    assert [(step["tokens"], step["frac_reward_zero_std"]) for step in actual.metrics] == [(moving, 0.75), (0, 1)]


@pytest.mark.slow
def test_a_step_whose_samples_are_all_masked_changes_nothing(ranks, llama, tmp_path):
    cut = "generation.max_new_tokens=1", "algo.mask_truncated_completions=true", "algo.beta=0.1", "train.batch_size=1"
    actual = train(ranks(2), llama, ROWS, tmp_path, "algo=dapo", "algo.num_generations=2", *cut, "zero=stage3")
    assert not any(line["finished"] for line in lines(tmp_path))
    assert [(step["loss"], step["grad_norm"], step["trained_tokens"]) for step in actual.metrics] == [(0, 0, 0)] * 2
    assert not any(change.any() for change in actual.change.values())


@pytest.mark.slow
def test_dapo_refills_tied_groups_up_to_its_limit(ranks, llama, tmp_path):
    rows = [row | {"tied": index in (0, 2, 3)} for index, row in enumerate(ROWS)]
    varied = reward(tmp_path, "[0 if tied else sum(ids) for ids, tied in zip(completion_ids, columns['tied'])]")
    for rounds, trained in ((1, [0, 1]), (5, [4, 1])):
        settings = f"algo.dynamic_sampling_rounds={rounds}", "algo.soft_punish_cache=0", "train.batch_size=2"
        folder = tmp_path / str(rounds)
        metrics = train(ranks(1), llama, rows, folder, "algo=dapo", varied, *settings, "train.steps=1").metrics
        assert [line["row"] for line in lines(folder)][::8] == trained
    assert (metrics[0]["dynamic_sampling/rounds"], metrics[0]["frac_reward_zero_std"]) == (2, 0.5)


@pytest.mark.slow
def test_dapos_length_penalty_is_trls(ranks, llama, tmp_path):
    from trl.rewards import get_soft_overlong_punishment

    settings = "algo=dapo", "algo.soft_punish_cache=8", "algo.dynamic_sampling_rounds=0"
    train(ranks(1), llama, ROWS, tmp_path, *settings, reward(tmp_path, "[1.0] * len(completion_ids)"))
    penalties = get_soft_overlong_punishment(13, 8)([line["completion_ids"] for line in lines(tmp_path)])
    assert [line["reward"] - 1 for line in lines(tmp_path)] == pytest.approx(penalties)
    assert len(set(penalties)) > 3


@pytest.mark.slow
def test_online_evaluation_has_its_own_sampling(ranks, llama, tmp_path):
    (tmp_path / "eval.jsonl").write_text("".join(json.dumps(row | {"n": n}) + "\n" for n, row in enumerate(ROWS[:5])))
    passes = reward(tmp_path, "[(sum(ids) % 2) * (len(ids) <= 5) for ids in completion_ids]")
    own = f"data.eval_path={tmp_path / 'eval.jsonl'}", "eval.num_generations=3", "eval.max_new_tokens=5", passes

    def evaluated(name, *overrides):
        train(ranks(1), llama, ROWS[:1], tmp_path / name, *GRPO, "train.steps=1", *own, *overrides)
        return json.loads((tmp_path / name / "run/eval.jsonl").read_text().splitlines()[0])

    sampled = evaluated("sampled")
    assert sampled["eval/pass@1"] == pytest.approx(sampled["eval/reward"])
    assert sampled["eval/pass@1"] < sampled["eval/pass@2"] <= sampled["eval/pass@3"]

    greedy, model = evaluated("greedy", "eval.temperature=0"), reference.load(llama)
    said = [model.generate(torch.tensor([row["prompt_ids"]]), max_new_tokens=5, do_sample=False) for row in ROWS[:5]]
    expected = sum(int(ids[0, len(row["prompt_ids"]) :].sum()) % 2 for ids, row in zip(said, ROWS, strict=False)) / 5
    assert greedy["eval/reward"] == greedy["eval/pass@3"] == pytest.approx(expected)
