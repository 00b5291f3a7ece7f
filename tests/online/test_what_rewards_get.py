"""What a reward is given in a whole run, and what becomes of its results."""

import json

import numpy as np
import pytest

from framework.checkpoint.migrate import note_tokens_added_by_runs
from framework.data.tokenize.vocabulary import Vocabulary, control_ids
from framework.errors import UserError
from framework.online.generation import Sample
from framework.testing import train
from framework.testing.tiny import tiny_tokenizer
from tests.online.test_rollouts import LISTED, run

TAGS = ["<think>", "</think>"]


class Says:
    """Always says `text`, and gives each token the log-prob `logp`."""

    def __init__(self, policy, longest, text="a<eos>", logp=None, more=0):
        tokenizer = tiny_tokenizer()
        tokenizer.add_tokens(TAGS)
        ids = np.int32(tokenizer.encode(text))
        self.sample = Sample(ids, None if logp is None else np.full(len(ids) + more, np.float32(logp)), True)

    def generate(self, requests, sampling):
        return [[self.sample] * len(request.seeds) for request in requests]

    def update(self):
        pass

    close = update


SAYS = f"generation=custom generation.name='{__file__}:Says'"


def logs(completions, value, log_metric, **_):
    for own in value:
        log_metric("seen", own)
    return [0] * len(completions)


@pytest.mark.slow
def test_tokens_that_an_earlier_run_added_reach_the_reward(ranks, llama, tmp_path):
    rows = [{"question": "two and two?", "answer": "<think>add</think>4"}]
    train(ranks(1), llama, rows, tmp_path / "sft", "algo=sft", "train.steps=1", f"data.special_tokens={TAGS}")
    model = (tmp_path / "sft" / "run" / "final").rename(tmp_path / "moved")
    said = "+generation.text='<think>add<turn></think>4<pad><eos>'"
    _, lines = run(ranks(1), model, tmp_path, f"{SAYS} {said} reward.functions=[format]")
    assert {(line["completion"], line["reward"]) for line in lines} == {("<think>add</think>4", 1)}


def test_a_model_with_no_list_of_added_tokens_has_them_from_the_runs_that_made_it(tmp_path):
    for name, base, tag in (("first", "some/model", TAGS[0]), ("second", tmp_path / "first" / "final", TAGS[1])):
        (tmp_path / name / "final").mkdir(parents=True)
        settings = {"model": {"path": str(base)}, "data": {"special_tokens": [tag], "chat_template": None}}
        (tmp_path / name / "final" / "tokenizer_config.json").write_text("{}")
        (tmp_path / name / "config.yaml").write_text(json.dumps(settings))
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(TAGS, special_tokens=True)
    note_tokens_added_by_runs(Vocabulary(tokenizer, ()), str(tmp_path / "second" / "final"))
    assert control_ids(tokenizer, [1]) == {0, 1, 2, 3}


def test_evaluation_keeps_logged_metrics_and_one_function_decides_a_pass(ranks, llama, tmp_path):
    functions = f"reward.functions=['{__file__}:logs',format] reward.params.format.pattern=a eval.pass_function=logs"
    overrides = f"{SAYS} {functions} data.eval_path={tmp_path}/rows.jsonl eval.batch_size=4 eval.at_start=false"
    (metrics,) = run(ranks(1), llama, tmp_path, overrides, value=[1, 1, 1, 1, 4, 4])[0].metrics
    assert (metrics["eval/seen"], metrics["eval/reward"], metrics["eval/pass@4"]) == (2, 1, 0)


def idle(completions, **_):
    return [None] * len(completions)


def test_a_run_warns_of_an_idle_reward_and_a_pass_that_no_function_decides(ranks, llama, tmp_path):
    functions = f"reward.functions=['{__file__}:idle',length]"
    run(ranks(1), llama, tmp_path, f"{SAYS} {functions} data.eval_path={tmp_path}/rows.jsonl")
    warnings = [line for line in (tmp_path / "run/logs/rank-0.log").read_text().splitlines() if "warning: " in line]
    for expected in ("set eval.pass_function", "`idle` gave None"):
        assert sum(expected in line for line in warnings) == 1, warnings


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (LISTED, "nothing was scored.*`listed` gave None for all 16 samples"),
        ("+generation.logp=-1 +generation.more=1", "3 log-probs for a sample of 2 tokens"),
    ],
)
def test_a_run_that_cannot_learn_stops_with_the_true_cause(ranks, llama, tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        run(ranks(1), llama, tmp_path, f"{SAYS} {overrides}", pattern=[[None]])


@pytest.mark.slow
def test_among_several_sources_a_row_is_given_with_its_own(ranks, llama, tmp_path):
    for name, values in (("a", [1, 1]), ("b", [1, 1, 1, "x"])):
        rows = (json.dumps({"prompt_ids": [5], "pattern": [value]}) + "\n" for value in values)
        (tmp_path / f"{name}.jsonl").write_text("".join(rows))
    paths = f"data.path=['{tmp_path}/a.jsonl','{tmp_path}/b.jsonl']"
    with pytest.raises(UserError, match=r"for row 3 of \S*b\.jsonl"):
        run(ranks(1), llama, tmp_path, f"{SAYS} {LISTED} {paths} train.steps=2")
    lines = map(json.loads, (tmp_path / "run" / "rollouts.jsonl").read_text().splitlines())
    assert [(line["source"], line["row"]) for line in lines][::4] == [(0, 0), (0, 1), (1, 0), (1, 1)]
