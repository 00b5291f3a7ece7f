"""Reasoning under templates that mark it in their own ways."""
# ruff: noqa: RUF001

import functools
import json
from pathlib import Path

import pytest

from framework.data.tokenize.turns import REASONING_LEFT_OUT, TAGS_AS_WORDS
from tests.data.stand_ins import encoder, stand_in, texts
from tests.data.vocabularies import assistant, user


def case(name):
    return json.loads((Path(__file__).parent / "cases" / f"{name}.jsonl").read_text())


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    """A row's outcome under one of TRL's templates, and then its texts if it was kept."""
    vocabulary = functools.cache(lambda name: stand_in(name, tmp_path_factory.mktemp(name)))

    def read(name, row, kind="completions"):
        outcome = encoder(vocabulary(name), kind)(row)
        return outcome, *(texts(vocabulary(name), outcome) if outcome.examples else ())

    return read


@pytest.mark.parametrize("name", ["reasoning", "think_tags"])
def test_a_prompt_that_closes_the_thought_is_followed_by_the_answer_alone(read, name):
    assert "leaves out the row's reasoning" in read("gemma4_v10", case(name))[0].bad  # its thinking is off by default
    outcome, prompt, answer = read("gemma4_v10", case(name) | {"chat_template_kwargs": {"enable_thinking": False}})
    assert prompt.endswith("<|channel>thought\n<channel|>")
    assert answer == "Four.<turn|>"
    assert outcome.notes == {REASONING_LEFT_OUT}


@pytest.mark.parametrize("name", ["reasoning", "think_tags"])
def test_think_tags_become_the_templates_own_thought(read, name):
    assert read("gptoss", case(name))[2] == (
        "<|channel|>analysis<|message|>Add them.<|end|><|start|>assistant<|channel|>final<|message|>Four.<|return|>"
    )


def test_words_that_only_mention_a_tag_stay_words(read):
    row = {"messages": [user("Q"), assistant("End it with </think> there.")]}
    assert read("gptoss", row)[2] == "<|channel|>final<|message|>End it with </think> there.<|return|>"


def test_tags_are_words_under_a_template_with_no_thoughts_and_are_counted(read):
    outcome, _, answer = read("qwen2_5", case("think_tags"))
    assert answer == "<think>\nAdd them.\n</think>\n\nFour.<|im_end|>"
    assert outcome.notes == {TAGS_AS_WORDS}


def test_reasoning_that_the_answer_repeats_is_still_put_back(read):
    row = {"messages": [user("Q"), assistant("It is four.", reasoning_content="four")]}
    assert read("deepseek_r1_distill", row)[2] == "four\n</think>\n\nIt is four.<｜end▁of▁sentence｜>"


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("deepseek_r1_distill", "<｜Assistant｜><think>\nFirst,"),
        ("deepseek_r1_distill_v2", "<｜Assistant｜><think>\nFirst,"),
        ("qwen3", "assistant\n<think>\nFirst,"),
        ("qwen3_8", "assistant\n<think>\nFirst,"),
        ("qwen2_5", "assistant\n<think>\nFirst,"),
        ("gptoss", "<|start|>assistant<|channel|>analysis<|message|>First,"),
        ("mistral_medium_3_5", "[/INST][THINK]First,"),
    ],
)
def test_a_prompt_may_end_inside_a_thought(read, name, ending):
    prompt = read(name, case("prefill"), "prompts")[1]
    assert prompt.endswith(ending)
    _, same, rest = read(name, case("prefill") | {"completion": [assistant(" add.\n</think>\n\nFour.")]})
    assert same == prompt
    assert rest.startswith(" add.")
    assert "Four." in rest


def test_a_prompt_cannot_end_inside_a_thought_when_thinking_is_off(read):
    assert "ends inside a thought" in read("gemma4_v10", case("prefill"), "prompts")[0].bad


def test_the_prompts_last_words_are_not_mistaken_for_the_templates(read):
    _, prompt, rest = read("gptoss", {"prompt": [user("Q"), assistant("final")], "completion": [assistant("ly")]})
    assert prompt.endswith("<|channel|>final<|message|>final")
    assert rest == "ly<|return|>"


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("deepseek_r1_distill", "<think>\n\n</think>\n\nIt is"),
        ("gemma4_v10", "<|channel>thought\n<channel|>It is"),
        ("nemotron_3_nano", "<think>\n</think>It is"),
    ],
)
def test_the_first_words_of_an_answer_follow_a_closed_thought(read, name, ending):
    row = {"prompt": [user("Q"), assistant("It is")], "completion": [assistant(" so")]}
    _, prompt, rest = read(name, row)
    assert prompt.endswith(ending)
    assert prompt == read(name, row, "prompts")[1]
    assert rest.startswith(" so<")
