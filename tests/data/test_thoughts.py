"""Reasoning under templates that mark it in their own ways."""
# ruff: noqa: RUF001

import functools
import json
from pathlib import Path

import pytest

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


def test_words_that_only_mention_a_tag_stay_words(read):
    row = {"messages": [user("Q"), assistant("End it with </think> there.")]}
    assert read("gptoss", row)[2] == "<|channel|>final<|message|>End it with </think> there.<|return|>"


def test_reasoning_that_the_answer_repeats_is_still_put_back(read):
    row = {"messages": [user("Q"), assistant("It is four.", reasoning_content="four")]}
    assert read("deepseek_r1_distill", row)[2] == "four\n</think>\n\nIt is four.<｜end▁of▁sentence｜>"


@pytest.mark.parametrize(
    ("name", "ending"),
    [("deepseek_r1_distill", "<｜Assistant｜><think>\nFirst,"), ("qwen2_5", "assistant\n<think>\nFirst,")],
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
