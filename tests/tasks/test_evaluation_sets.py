"""Evaluation sets and training sources with rewards, agents and sampling of their own."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import torch

from framework.checkpoint.identity import Identity
from framework.cli.compose import compose
from framework.cli.objects import words_for
from framework.config.plays import Plays
from framework.errors import UserError
from framework.report.intervals import interval, mean_over
from framework.report.metrics_log import MetricNames
from framework.report.model_card import shared_settings
from framework.system.redaction import stored_settings
from framework.tasks.rank import checked_job
from framework.testing import tiny_rows
from tests.runs import GRPO, Run

HERE = __file__


def even(completion_ids, **_):
    return [float(ids[0] % 2 == 0) for ids in completion_ids]


def above(completion_ids, answer, margin: int = 0, **_):
    """Only the rows of one set or source have an `answer`."""
    return [float(ids[0] > own + margin) for ids, own in zip(completion_ids, answer, strict=True)]


def given(mark, **_):
    return mark


@dataclass  # and so not hashable
class Twice:
    bonus: float = 0.0

    async def __call__(self, row, llm):
        first = await llm.generate(row["prompt_ids"])
        await llm.generate([*row["prompt_ids"], *first.ids.tolist(), 9])
        return self.bonus + first.ids[0] % 3


class Even:
    """Notes each time that it is built."""

    def __init__(self, log: str):
        with Path(log).open("a") as file:
            file.write("built\n")

    def __call__(self, completion_ids, **_):
        return even(completion_ids)


async def thrice(row, llm):
    for token in (7, 8, 9):
        await llm.generate([*row["prompt_ids"], token])


def file_of(folder, name, rows):
    (path := folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return f"'{path}'"


def three_sets(folder):
    return (
        f"data.eval_path.pairs={file_of(folder, 'held', tiny_rows('pairs')[:4])}",
        f"data.eval_path.even={file_of(folder, 'even', tiny_rows('prompts'))}",
        f"data.eval_path.above={file_of(folder, 'above', tiny_rows('prompts', answer=[15, 30])[:5])}",
        f"eval.sets.even={{rewards:['{HERE}:even'],num_generations:4,max_new_tokens:3}}",
        *(f"+eval.sets.above.rewards=['{HERE}:above']", "eval.sets.above.reward_params.above.margin=1"),
        *("eval.sets.above.temperature=0", "eval.max_new_tokens=2"),
    )


@pytest.mark.parametrize(
    ("count", "layout"),
    [(1, ()), pytest.param(2, ("sp=zigzag", "zero=stage3", "peft=lora"), marks=pytest.mark.long)],
    ids=["plain", "sharded"],
)
@pytest.mark.slow
def test_dpo_keeps_the_best_model_by_the_mean_accuracy_of_two_sets(ranks, llama, tmp_path, count, layout):
    common = *layout, "train.epochs=2", "optim.lr=0.05", "checkpoint.at_end=false"
    run, plain = Run(llama, tmp_path / "run", common), Run(llama, tmp_path / "plain", common)
    patient = "callbacks.names=[early_stopping]", "callbacks.params.early_stopping.patience=9"
    run.train(ranks(count), *three_sets(tmp_path), *patient, "eval.every=1", "checkpoint.best_metric=eval/pass@1")
    plain.train(ranks(count))
    torch.testing.assert_close(run.weights(), plain.weights(), rtol=0, atol=0)

    samples, means = run.lines("eval_rollouts.jsonl"), []
    for step, line in enumerate(run.lines("eval.jsonl")):
        evens, others = ([s for s in samples if (s["step"], s["set"]) == (step, name)] for name in ("even", "above"))
        assert (len(evens), len(others)) == (6 * 4, 5)
        assert [max(len(s["completion_ids"]) for s in own) for own in (evens, others)] == [3, 2]
        first = fmean(s["completion_ids"][0] % 2 == 0 for s in evens)
        second = fmean(s["completion_ids"][0] > (16, 31)[s["row"] % 2] for s in others)
        means.append(line["eval/pass@1"])
        found = line["eval/even/pass@1"], line["eval/above/reward"], line["eval/pass@1"], line["eval/reward"]
        assert found == pytest.approx((first, second, *[(first + second) / 2] * 2))
        assert "eval/even/pass@4" in line
        assert not line.keys() & {"eval/pass@4", "eval/even/loss", "eval/pairs/reward"}
        assert line["eval/loss"] == line["eval/pairs/loss"]
        for name in ("pass@1", "above/reward", "even/pass@4", "pairs/rewards/accuracies"):
            assert line[f"eval/{name}/ci_low"] <= line[f"eval/{name}"] <= line[f"eval/{name}/ci_high"]
    best = json.loads((run.folder / "best/selection.json").read_text())
    assert (len(means), best["step"], best["value"]) == (5, means.index(max(means)), max(means))
    assert len({tuple(s["completion_ids"][0] for s in samples if s["step"] == step) for step in (0, 4)}) == 2


@pytest.mark.slow
def test_sets_are_measured_alike_without_training_and_in_any_layout(ranks, llama, tmp_path):
    _, *sampled = three_sets(tmp_path)
    agent = f"eval.sets.even.env={{function:'{HERE}:thrice'}}"
    results = []
    for count, layout in ((1, "sp=none"), (2, "zero=stage3")):
        run = Run(llama, tmp_path / str(count), ("task=eval", "data.path=null", *sampled, agent, layout))
        results.append(run.train(ranks(count))[0])
    assert results[0] == pytest.approx(results[1])
    assert results[0]["eval/even/episodes/calls"] == 3
    assert not results[0].keys() & {"eval/loss", "eval/above/episodes/calls"}


def test_task_eval_samples_under_a_loss_with_trained_parameters(ranks, llama, tmp_path):
    rows = f"data.path={file_of(tmp_path, 'rows', tiny_rows('prompts'))}"
    run = Run(llama, tmp_path / "run", ("algo=ppo", "task=eval", rows, f"reward.functions=['{HERE}:even']"))
    (metrics,) = run.train(ranks(1))
    firsts = [line["completion_ids"][0] for line in run.lines("eval_rollouts.jsonl")]
    assert metrics["eval/reward"] == pytest.approx(fmean(token % 2 == 0 for token in firsts))


@pytest.mark.slow
def test_each_source_is_played_and_scored_in_its_own_way(ranks, llama, tmp_path):
    rows = tiny_rows("prompts", answer=[20])
    bare = [{"prompt_ids": row["prompt_ids"]} for row in rows]
    sources = (
        f"{{path:{file_of(tmp_path, 'sums', rows[:2])},rewards:['{HERE}:above','{HERE}:Even'],reward_weights:[2,3]}}",
        f"{{path:{file_of(tmp_path, 'a', bare[2:4])},name:game,rewards:[],env:{{function:'{HERE}:Twice',bonus:10}}}}",
        f"{{path:{file_of(tmp_path, 'tools', bare[4:])},env:'{HERE}:thrice'}}",
    )
    words = *GRPO, f"data.path=[{','.join(sources)}]", f"reward.functions=['{HERE}:Even']", "algo.advantages=gdpo"
    words += (f"reward.params.Even.log='{tmp_path / 'built'}'",)
    runs = [Run(llama, tmp_path / str(count), (*words, "train.batch_size=6", "train.steps=1")) for count in (1, 2)]
    for count, run in enumerate(runs, 1):
        run.train(ranks(count), "optim=sgd", "checkpoint.at_end=false")
    torch.testing.assert_close(runs[0].weights(), runs[1].weights())
    assert (tmp_path / "built").read_text() == "built\n" * (1 + 2)  # once on each rank of the two runs

    lines, (metrics,) = runs[1].lines("rollouts.jsonl"), runs[1].lines()
    for place, name in enumerate(("sums", "game", "tools")):
        own = [line for line in lines if line["source"] == place]
        firsts = [line["completion_ids"][0] for line in own]
        rewards = [(2 * (t > 20) + 3 * (t % 2 == 0), 10 + t % 3, t % 2 == 0)[place] for t in firsts]
        assert [line["reward"] for line in own] == rewards
        assert [line.get("calls", 1) for line in own] == [place + 1] * 6
        assert metrics[f"sources/{name}/reward"] == pytest.approx(fmean(rewards))
    assert metrics["episodes/calls"] == 2.5


@pytest.mark.slow
def test_each_source_says_which_of_its_rows_are_solved(ranks, llama, tmp_path):
    rows = [{"prompt_ids": [5 + place], "mark": mark} for place, mark in enumerate((0.5, 0.25))]
    file, rewards = file_of(tmp_path, "marks", rows), f"rewards:['{HERE}:given','{HERE}:even'],pass_function:given"
    paths = f"data.path=[{{path:{file},{rewards},pass_reward:0.5}},{{path:{file},{rewards}}}]"
    words = *GRPO, paths, "reward.functions=[]", "sampler=unsolved", "sampler.revisit=0", "train.batch_size=1"
    run = Run(llama, tmp_path / "run", (*words, "train.steps=10", "algo.beta=0", "generation.max_new_tokens=1"))
    run.train(ranks(1))
    later = {(line["source"], line["row"]) for line in run.lines("rollouts.jsonl") if line["step"] > 4}
    assert later == {(0, 1), (1, 0), (1, 1)}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("eval.sets.evens.rewards=[math]", "`evens` is no set of data.eval_path; use one of pairs, even, above"),
        ("eval.sets.pairs.num_generations=2", "samples a set only if it has eval.sets.pairs.rewards"),
        ("eval.sets.even.reward_params.math.column=a", "eval.sets.even.reward_params.math belongs to none of"),
        ("reward.functions=[math]", "has its own rewards"),
        ("data.eval_path.even={path:a,rewards:[math]}", "set eval.sets.even.rewards"),
        ("data.path=[{path:'ROWS',rewards:[math]}]", "algo=dpo generates nothing"),
        ("algo=reward", "is a classifier"),
    ],
)
def test_what_nothing_would_read_is_refused_before_weights_load(llama, tmp_path, words, message):
    run = Run(llama, tmp_path / "run", three_sets(tmp_path))
    with pytest.raises(UserError) as refusal:
        checked_job(run.config(words.replace("ROWS", str(tmp_path / "pairs.jsonl"))), 1, quiet=True)
    assert message in str(refusal.value)


def test_a_server_that_only_evaluates_is_asked_for_no_log_probs_that_training_would_need(llama, tmp_path):
    sampling = "generation=vllm_server", "generation.temperature=0.6", "generation.top_p=0.9"
    checked_job(Run(llama, tmp_path / "run", (*three_sets(tmp_path), *sampling)).config(), 1, quiet=True)


def test_a_file_and_python_objects_say_the_same_as_words(tmp_path):
    file, rows = tmp_path / "mine.yaml", tiny_rows("prompts")
    file.write_text("eval:\n  sets:\n    math: {rewards: math, num_generations: 4}\n")
    assert compose([str(file)]).eval == compose(["eval.sets={math:{rewards:[math],num_generations:4}}"]).eval
    words = words_for(["algo=grpo"], {"a": rows, "b": rows}, {"b": rows, "c": rows}, {"b": "math", "c": ["format"]})
    plays = Plays.of(compose(words), online=True)
    found = [(play.name, play.config.reward.functions) for play in plays.used]
    assert found == [("a", []), ("b", ["math"]), ("b", ["math"]), ("c", ["format"])]


def test_a_sources_rewards_and_agent_are_part_of_the_experiment(tmp_path):
    code = tmp_path / "mine.py"

    def identity(own, text="pass"):
        code.write_text(text)
        found = Identity.of_config(compose(["algo=grpo", f"data.path=[a,{{path:b,{own}}}]"]))
        return Identity(found.config, {"data.": "the same rows"}, found.code)

    usual = f"rewards:['{code}:f'],env:{{name:tools,timeout_seconds:5}}"
    begun = identity(usual)
    assert not identity(usual.replace(":5", ":6") + ",name:other").changes_from(begun)
    assert list(identity(usual, "edited = 1").changes_from(begun)) == [str(code)]
    assert list(identity(usual + ",reward_weights:[2]").changes_from(begun)) == ["data.path[1].reward_weights"]
    assert list(identity(usual.replace("tools", "none")).changes_from(begun)) == ["data.path[1].env"]


def test_their_secrets_are_kept_as_the_runs_are():
    own = "env:{name:tools,judge_key:hunter22},reward_params:{math:{judge_key:hunter22,rubric:private}}"
    settings = compose([f"data.path=[{{path:a,{own}}}]", f"eval.sets.monkey={{rewards:[math],{own}}}"]).to_dict()
    assert "hunter22" not in str(stored_settings(settings))
    assert stored_settings(settings)["eval"]["sets"]["monkey"]["rewards"] == ["math"]
    assert not any(text in str(shared_settings(settings)) for text in ("hunter22", "private"))


def test_the_interval_on_rows_that_are_right_or_wrong_is_agresti_and_coulls():
    right, rows = 7, 30
    centre = (right + 1.959964**2 / 2) / (count := rows + 1.959964**2)
    half = 1.959964 * math.sqrt(centre * (1 - centre) / count)
    for samples in (1, 16):  # that repeat their row's verdict, and so add nothing
        found = interval("x", [[float(row < right)] * samples + [None] for row in range(rows)])
        assert list(found.values()) == pytest.approx([max(centre - half, 0), min(centre + half, 1)])
    assert interval("x", [[2.0]] * rows)["x/ci_low"] < 2


def test_intervals_hold_the_truth_although_rows_differ_in_difficulty():
    truth = 0.03
    draw, held, widths = np.random.default_rng(0), [], []

    def measured(samples):
        rows = draw.random((30, samples)) < draw.beta(truth, 1 - truth, (30, 1))
        return {"x": rows.mean(), **interval("x", rows.tolist())}

    for _ in range(300):
        one = measured(16)
        held.append([own["x/ci_low"] <= truth <= own["x/ci_high"] for own in (one, mean_over([one, measured(1)]))])
        widths.append(one["x/ci_high"] - one["x/ci_low"])
    assert np.mean(held, 0).min() > 0.92
    assert fmean(widths) < 0.33


def test_the_terminal_shows_each_set_and_the_mean_with_their_intervals():
    names = MetricNames.of({"data": {"eval_path": {"pairs": "a", "math": "b"}}})
    own = {"pass@1": 0.5, "pass@1/ci_low": 0.4012, "pass@1/ci_high": 0.6}
    metrics = {"eval/pairs/loss": 2, "eval/math/reward": 0.5} | {f"eval/math/{name}": own[name] for name in own}
    assert names.evaluation_table("", metrics | {"eval/pairs/reward": 1, "eval/loss": 2, "eval/reward": 0.75}) == [
        ["", "pairs", "math", "mean"],
        ["  loss", "2", "", ""],
        ["  reward", "1", "0.5", "0.75"],
        ["  pass@1", "", "0.5 [0.401, 0.6]", ""],
    ]
