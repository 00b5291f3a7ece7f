"""Distillation against TRL's trainer, and against whole distributions of stock models in every layout."""

import json

import pytest
import trl
from transformers import AutoTokenizer

from benchmarks.distillation import peak
from framework.errors import UserError
from framework.tasks.rank import checked_job
from framework.testing import assert_close, tiny_model, tiny_rows, train
from tests import reference
from tests.episodes.test_updates import lines
from tests.model.families import FAMILIES
from tests.runs import Run
from tests.trl_runs import PROMPTS, assert_same, replaying, trl_update

ROWS = tiny_rows("prompts", n=list(range(6)), teacher_id=["wide", "wide", "hybrid"])
WIDER = {"hidden_size": 48, "num_attention_heads": 6, "num_hidden_layers": 2}


@pytest.fixture(scope="module")
def teachers(tmp_path_factory):
    """Other families and sizes than the student. `wide` has windows, soft caps, and rows that only pad its head."""
    folder = tmp_path_factory.mktemp("teachers")
    return {
        "plain": tiny_model(folder / "plain", "qwen2", seed=1, **WIDER),
        "wide": tiny_model(folder / "wide", "gemma2", seed=2, **FAMILIES["gemma2"] | WIDER | {"vocab_size": 64}),
        "hybrid": tiny_model(folder / "hybrid", "qwen3_5_text", seed=3, **FAMILIES["qwen3_5_text"]),
    }


def by_step(folder):
    return list(reference.read_rollouts(folder / "run", 1).values())


@pytest.mark.slow
def test_the_update_is_trls(ranks, llama, teachers, tmp_path):
    beta = 0.3
    own = f"teacher.path='{teachers['plain']}'", f"algo.beta={beta}", "generation.temperature=0.8"
    actual = train(ranks(1), llama, PROMPTS, tmp_path, "algo=distill", "reward.functions=[]", *own)
    trainer = replaying(trl.DistillationTrainer, lines(tmp_path)[::-1])
    settings, teacher = (
        {"beta": beta, "temperature": 0.8, "max_completion_length": 13},
        reference.load(teachers["plain"]),
    )
    assert_same(
        actual, *trl_update(trainer, trl.DistillationConfig, llama, PROMPTS, tmp_path, settings, teacher_model=teacher)
    )


@pytest.mark.slow
def test_each_row_learns_from_its_own_teacher_in_any_layout(ranks, llama, teachers, tmp_path):
    beta = 0
    paths = [f"teacher.path.{name}='{teachers[name]}'" for name in ("wide", "hybrid")]
    own = "algo=distill", "algo.num_generations=2", f"algo.beta={beta}", "generation.temperature=0.8"
    actual = train(ranks(2), llama, ROWS, tmp_path, *own, *paths, "zero=stage3", "train.micro_tokens=20")
    stock, model = {name: reference.load(path) for name, path in teachers.items()}, reference.load(llama)
    loss = reference.jsd(lambda line: stock[ROWS[line["row"]]["teacher_id"]], beta, 0.8)
    assert_close(actual, reference.train(model, loss, by_step(tmp_path)))


@pytest.mark.slow
def test_the_sampled_token_form(ranks, llama, teachers, tmp_path):
    own = "algo=distill", f"teacher.path='{teachers['wide']}'", "sp=zigzag", "algo.sampled_token=true"
    actual, teacher = train(ranks(2), llama, ROWS, tmp_path, *own), reference.load(teachers["wide"])
    loss = reference.jsd(lambda _: teacher, 1, 1.0, True)
    assert_close(actual, reference.train(reference.load(llama), loss, by_step(tmp_path)))


def distilling(llama, teacher, folder, *more):
    (data := folder.parent / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    own = "algo=distill", f"teacher.path='{teacher}'", f"data.path='{data}'", "reward.functions=[]", "train.steps=1"
    return Run(llama, folder, (*own, *more))


@pytest.mark.slow
def test_evaluation_measures_the_divergence(ranks, llama, teachers, tmp_path):
    run, teacher = distilling(llama, teachers["wide"], tmp_path / "run"), reference.load(teachers["wide"])
    run.train(ranks(1), "data.eval_share=0.3")
    sampled = [line for line in run.lines("eval_rollouts.jsonl") if not line["step"]]
    expected, _ = reference.jsd(lambda _: teacher, 1)(reference.load(llama), None, sampled)
    assert run.lines("eval.jsonl")[0]["eval/loss"] == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.slow
def test_a_teacher_may_have_a_dtype_of_its_own(ranks, llama, teachers, tmp_path):
    half = distilling(llama, teachers["plain"], tmp_path / "half", "teacher.dtype=bfloat16", "zero=stage0")
    whole = distilling(llama, teachers["plain"], tmp_path / "whole", "zero=stage0")
    for each in (half, whole):
        each.train(ranks(1))
    assert 0 < abs(half.lines()[0]["loss"] / whole.lines()[0]["loss"] - 1) < 0.02


def test_a_teacher_that_cannot_be_compared_is_refused(llama, teachers, tmp_path):
    def refused(message, *more, student=llama):
        with pytest.raises(UserError, match=message):
            checked_job(distilling(student, teachers["plain"], tmp_path / "run").config(*more), 1, quiet=True)

    other = tiny_model(tmp_path / "other", vocab_size=64)
    tokenizer = AutoTokenizer.from_pretrained(other)
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(other)
    refused("has another vocabulary", f"teacher.path='{other}'")
    refused("has 44 logits, and the policy has 64", student=teachers["wide"])
    refused("set teacher.path", "teacher.path=null")
    refused("uses none", "algo=grpo", "reward.functions=[length]")
    refused("is 'hybrid'; it should be one of wide", f"teacher.path={{wide:'{teachers['wide']}'}}")
    refused("only the reverse KL", "algo.sampled_token=true", "algo.beta=0")
    refused("does not learn from rewards", "algo.dynamic_sampling_rounds=1")
    refused("teacher.config_overrides.layers is not a known key", "teacher.config_overrides.layers=1")


@pytest.mark.slow
def test_a_larger_vocabulary_costs_a_few_chunks_however_long_the_sequence(ranks):
    tokens, chunk, small, large = 400, 16, 2048, 8192
    more = peak(ranks(1), tokens, large, chunk) - peak(ranks(1), tokens, small, chunk)
    assert 0 < more <= 10 * chunk * (large - small) * 4
