"""PPO, the parameters that a loss owns, and statistics over a step's own rows. tests/drawn has them in every layout."""

import json
import statistics
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import framework
from framework.cli.compose import compose
from framework.errors import UserError
from framework.loss import Groups, Pairs, Statistic, Term, Terms, Weight, needs, top_share
from framework.tasks import export
from framework.tasks.rank import checked_job
from framework.testing import assert_close, tiny_model, tiny_rows, train
from framework.training.forward_backward import ForwardBackward
from framework_plugins.losses.ppo import gae
from tests import reference
from tests.drawn import critics
from tests.drawn.owning import Owning
from tests.runs import Run, assert_identical, on_rank

HERE = Path(__file__).parent
PPO = "algo=ppo", "algo.vf_coef=1", "algo.cliprange_value=0.05"
_SHARES = st.sampled_from([0.0, 0.5, 0.9, 1.0])


def prompts(folder):
    (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in tiny_rows("prompts")))
    return folder / "prompts.jsonl"


def ppo_run(model, folder, *more):
    return Run(model, folder, (*PPO, f"data.path='{prompts(folder.parent)}'", *more))


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.lists(st.integers(1, 9), max_size=4), min_size=1, max_size=4), _SHARES, _SHARES, st.booleans())
def test_gae_is_its_definition_on_turns_in_any_order(sizes, gamma, lam, by_turn):
    draw = np.random.default_rng(sum(map(sum, sizes)))
    turns = [np.concatenate([[], *([t] * own[t] for t in draw.permutation(len(own)))]).astype(int) for own in sizes]
    values, kls = ([torch.from_numpy(draw.normal(size=len(own))) for own in turns] for _ in range(2))
    totals, given = draw.normal(size=len(sizes)), draw.normal(size=(len(sizes), 4))
    totals[1:2] = np.nan  # a sample that nothing scored
    per_turn = torch.tensor(given)[:, None]
    groups = Groups(torch.tensor(totals)[:, None], turn_of_token=turns, turn_rewards=per_turn, values=values)
    found = gae(replace(groups, token_kl=kls), gamma, lam, "turn" if by_turn else "token", 0.3, False)

    for place, own in enumerate(turns):
        mask = found.streams["value_mask"][place]
        if place == 1 or not len(own):
            assert found.values[place].isnan().all()
            assert not mask.any()
            continue
        calls, rewards = [np.flatnonzero(own == t).tolist() for t in range(own.max() + 1)], (-0.3 * kls[place]).tolist()
        for call, reward in zip(calls, given[place], strict=False):
            rewards[call[-1]] += reward
        rewards[calls[-1][-1]] += totals[place] - given[place, : len(calls)].sum()
        steps = calls if by_turn else [[token] for call in calls for token in call]
        advantages, returns = critics.estimates(steps, values[place].tolist(), rewards, gamma, lam)
        assert found.values[place].tolist() == pytest.approx(advantages)
        assert {int(i): float(found.streams["returns"][place][i]) for i in mask.nonzero()} == pytest.approx(returns)


@pytest.mark.slow
def test_lone_episodes_with_branches_turn_rewards_and_a_failure_make_the_references_update(ranks, llama, tmp_path):
    rows = [row | {"tokens": row["prompt_ids"], "place": place} for place, row in enumerate(tiny_rows("prompts"))]
    words = (
        "algo.gae_unit=turn algo.gamma=0.9 algo.lam=0.7 algo.kl_coef=0.2 algo.num_iterations=2 train.steps=4 "
        f"env=agent env.function='{HERE / 'turns.py'}:alternating' reward.functions=[] generation.max_new_tokens=4 "
        "algo.critic_lr=0.4 optim.groups=[{pattern:'*',weight_decay:0}] checkpoint.at_end=false"
    )
    actual = train(ranks(1), llama, rows, tmp_path, *PPO, *words.split())

    steps = reference.read_rollouts(tmp_path / "run", 1)
    assert [line["reward"] is None for line in steps[1]] == [False, True, False, False]
    known = {"calls_at": [0, 2, 1], "given": [0.5, 0.0, -0.25]}
    first, second = ([line | known for line in own if line["reward"] is not None] for own in steps.values())
    stock = critics.with_own_modules(reference.load(llama), "ppo", 0)
    *policy, weight, bias = stock.parameters()
    optimizer = torch.optim.SGD([{"params": policy, "lr": 0.05}, {"params": [weight, bias], "lr": 0.4}])
    loss = critics.PPO("ppo", gamma=0.9, lam=0.7, kl_coef=0.2, gae_unit="turn")
    batches = [first, first, second, second]
    assert_close(actual, reference.train(stock, loss, batches, generates={1, 3}, optimizer=optimizer))
    assert actual.metrics[1]["clip_ratio/values"] > 0
    assert "frac_reward_zero_std" not in actual.metrics[0]


@pytest.mark.slow
def test_each_roles_part_of_an_episode_has_returns_of_its_own(ranks, llama, tmp_path):
    rows = [row | {"tokens": row["prompt_ids"]} for row in tiny_rows("prompts")]
    words = (
        "algo.gamma=0.9 algo.lam=0.7 algo.num_generations=2 algo.critic_lr=0.05 generation.max_new_tokens=4 "
        f"env=agent env.function='{HERE / 'turns.py'}:two_roles' reward.functions=[] checkpoint.at_end=false"
    ).split()
    actual = train(ranks(1), llama, rows, tmp_path, *PPO, *words)
    lines, given = Run(llama, tmp_path / "run").lines("rollouts.jsonl"), {"asker": [0.5, 0.0], "answerer": [-0.25]}
    steps = [[line | {"given": given[line["role"]]} for line in lines if line["step"] == step] for step in (1, 2)]
    assert [line["role"] for line in steps[0]].count("answerer") == 4 < len(steps[0])
    stock, loss = critics.with_own_modules(reference.load(llama), "ppo", 0), critics.PPO("ppo", gamma=0.9, lam=0.7)
    assert_close(actual, reference.train(stock, loss, steps, generates={1, 2}))


@pytest.mark.slow
def test_a_step_whose_samples_have_all_failed_has_no_statistic_and_the_run_goes_on(ranks, llama, tmp_path):
    rows = [row | {"tokens": row["prompt_ids"], "place": place} for place, row in enumerate(tiny_rows("prompts"))]
    words = f"env=agent env.function='{HERE / 'turns.py'}:alternating' reward.functions=[] train.batch_size=1"
    words += f" algo=grpo algo.loss='{HERE.parent / 'drawn/top_entropy.py'}:top_entropy' algo.steps_per_generation=3"
    metrics = train(ranks(1), llama, rows, tmp_path, *words.split(), "train.steps=3").metrics
    assert [line["grad_norm"] > 0 for line in metrics] == [True, False, True]


@pytest.mark.slow
def test_a_lagged_run_resumes_exactly_and_trains_no_sample_that_was_cut_off(ranks, llama, tmp_path):
    words = "algo.rollout_lag=1 algo.steps_per_generation=2 algo.critic_warmup=2 algo.mask_truncated_completions=true"
    words += " algo.num_generations=3 generation.max_new_tokens=20 train.steps=4"
    unbroken, run = (ppo_run(llama, tmp_path / name, *words.split()) for name in ("unbroken", "run"))
    unbroken.train(ranks(1))
    run.stop(ranks(1), 1)
    run.train(ranks(1))
    assert_identical(run, unbroken)
    lines = run.lines("rollouts.jsonl")
    assert {line["finished"] for line in lines} == {True, False}
    trained = sum(len(line["completion_ids"]) for line in lines if line["finished"])
    assert sum(line["trained_tokens"] for line in run.lines()) == trained
    assert all((line["advantage"] != 0) == line["finished"] for line in lines)


@pytest.mark.slow
def test_dpo_branches_into_ppo_whose_warm_up_leaves_the_policy_and_that_into_grpo(ranks, llama, tmp_path):
    dpo = Run(llama, tmp_path / "dpo", ("train.steps=2", "schedule=constant"))
    dpo.train(ranks(1))
    ppo = ppo_run(llama, tmp_path / "ppo", f"run.resume_from='{dpo.folder}'", "algo.critic_warmup=2", "train.steps=4")
    ppo.train(ranks(1))
    torch.testing.assert_close(ppo.weights(), dpo.weights(), rtol=0, atol=0)
    assert ppo.lines()[-1]["values"] > 0
    tensors = json.loads((ppo.folder / "checkpoints/step-000004/checkpoint.json").read_text())["tensors"]
    assert (tensors["updates"], tensors["loss_updates"]) == (2, 2)

    export.run(compose(["task=export", f"run.dir='{ppo.folder}'", f"task.output='{ppo.folder / 'again'}'"]))
    torch.testing.assert_close(ppo.weights("again"), dpo.weights(), rtol=0, atol=0)
    grpo = f"run.resume_from='{ppo.folder}' run.dir='{tmp_path / 'grpo'}' algo=grpo train.steps=5"
    ranks(1).run(on_rank, compose(grpo.split()), {})
    assert Run(llama, tmp_path / "grpo").lines()[-1]["grad_norm"] > 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("algo=grpo algo.num_generations=1", "nothing to be compared with; use 2 or more, or algo=ppo"),
        ("algo.advantages=group_relative", "reads the stream 'returns'"),
        ("algo=grpo algo.beta=0.1 reference=cached", "use reference=live"),
        (f"task=eval algo=sft algo.loss='{HERE.parent}/drawn/owning.py:Owning'", "which an exported model lacks"),
    ],
)
def test_what_would_teach_nothing_or_the_wrong_thing_is_refused(llama, tmp_path, words, message):
    run = Run(llama, tmp_path / "run", () if "sft" in words else ("algo=ppo", f"data.path='{prompts(tmp_path)}'"))
    with pytest.raises(UserError, match=message):
        checked_job(run.config(*words.split()), 1, quiet=True)


def test_a_script_trains_the_head_that_it_was_opened_with_and_no_other(llama):
    rows = tiny_rows("completions")[:3]
    with framework.Trainer(f"model.path='{llama}'", "algo=ppo", "optim=sgd", "optim.max_grad_norm=0") as trainer:
        with pytest.raises(UserError, match="has a `head` of its own, and the trainer was not opened with that one"):
            trainer.forward_backward(rows, Owning)
        olds = [old for (old,) in trainer.values(rows)]
        samples = [row | {"advantage": 0, "returns": 1, "old_values": old} for row, old in zip(rows, olds, strict=True)]
        trainer.forward_backward(samples, "ppo", vf_coef=2.0)
        trainer.optim_step()
        found = np.concatenate([new for (new,) in trainer.values(rows)])
    with torch.no_grad():
        states = torch.cat([critics.hidden_states(reference.load(llama), row) for row in rows])
    states = torch.nn.functional.normalize(states)
    assert found == pytest.approx(2 * 3e-3 * (1 + states @ states.mean(0)).numpy(), rel=1e-4)


def _above_the_mean(step: Pairs, margin: float = 0.0):
    mean = torch.cat([step.chosen.divergence, step.rejected.divergence]).mean()
    return [side.divergence > mean + margin for side in (step.chosen, step.rejected)]


@needs(divergence=1.0, statistic=Statistic(value=_above_the_mean, stream="far"))
def _far_tokens(pairs: Pairs):
    far = [side.streams["far"] * side.divergence for side in (pairs.chosen, pairs.rejected)]
    return Terms(Term(torch.cat(far), per=Weight("far")))


@pytest.mark.slow
def test_a_statistic_sees_the_divergence_of_the_whole_step(llama, tmp_path):
    rows, teacher = tiny_rows("pairs"), tiny_model(tmp_path / "teacher", seed=1)
    sides = [row | {"completion_ids": row[side]} for row in rows for side in ("chosen_ids", "rejected_ids")]
    ours, theirs = (
        torch.cat([reference.distributions(model, side, 1.0)[0] for side in sides])
        for model in map(reference.load, (llama, teacher))
    )
    kls = (ours.exp() * (ours - theirs)).sum(1).tolist()
    with framework.Trainer(f"model.path='{llama}'", f"teacher.path='{teacher}'", "train.micro_tokens=20") as trainer:
        found = trainer.forward(rows, _far_tokens, margin=0.1)["loss"]
    assert found == pytest.approx(statistics.mean(kl for kl in kls if kl > statistics.mean(kls) + 0.1), rel=1e-4)


def _count_passes(config):
    with mock.patch.object(ForwardBackward, "read_outs", autospec=True, side_effect=ForwardBackward.read_outs) as read:
        on_rank(config, {})
    return read.call_count


@pytest.mark.slow
def test_the_pass_for_the_old_log_probs_serves_the_first_steps_statistic(ranks, llama, tmp_path):
    words = "algo=grpo", f"algo.loss='{HERE.parent / 'drawn/top_entropy.py'}:top_entropy'", "algo.num_iterations=2"
    config = Run(llama, tmp_path / "run", words).config("train.steps=2", "algo.num_generations=2")
    assert ranks(1).run(_count_passes, config) == [2]


def test_values_that_tie_but_for_rounding_are_on_the_same_side_of_the_top_share():
    values = torch.tensor([1.0, 3.0, 2.0 - 1e-6, 2.0, 2.0 + 1e-6, 0.0, 1.999, 0.5, 0.2, 0.1])
    assert top_share(values, 0.2).nonzero().flatten().tolist() == [1, 2, 3, 4]
    assert [int(top_share(values, share).sum()) for share in (0, 0.1, 0.7, 1)] == [0, 1, 7, 10]
