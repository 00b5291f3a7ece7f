"""The token audit: with a marker in every message, all of the assistant's text is trained, and nothing else."""

import datetime
import re

import pytest
from transformers.utils import chat_template_utils

from framework.data.tokenize.turns import AS_HISTORY, NO_TERMINATOR, REASONING_LEFT_OUT
from framework.errors import UserError
from tests.data.vocabularies import CHATML, Model, assistant, template, user

# Template: the tokenizer's BOS and EOS, and the token that ends an answer.
FAMILIES = {
    "llama3_1": ("<|begin_of_text|>", "<|end_of_text|>", "<|eot_id|>"),
    "llama3_2": ("<|begin_of_text|>", "<|eot_id|>", "<|eot_id|>"),
    "qwen2_5": (None, "<|endoftext|>", "<|im_end|>"),
    "qwen3": (None, "<|im_end|>", "<|im_end|>"),
    "qwen3_8": (None, "<|im_end|>", "<|im_end|>"),
    "gemma": ("<bos>", "<eos>", "<end_of_turn>"),
    "phi3": (None, "<|endoftext|>", "<|end|>"),
    "gptoss": (None, "<|return|>", "<|return|>"),
}
# All that a model writes around an answer's own words, besides its terminator.
FRAMING = r"</?think>|<\|channel\|>final<\|message\|>|\s"

SCHEMA = {
    "name": "weather",
    "description": "SCHEMA0",
    "parameters": {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}},
}
CALL = {"id": "call00007", "type": "function", "function": {"name": "weather", "arguments": '{"city": "CALL1"}'}}
TOOL_ROW = {
    "tools": [{"type": "function", "function": SCHEMA}],
    "messages": [
        user("USER1"),
        assistant(None, tool_calls=[CALL]),
        {"role": "tool", "tool_call_id": "call00007", "name": "weather", "content": "RESULT1"},
        assistant("ANSWER1"),
        user("USER2"),
        assistant("ANSWER2"),
    ],
}


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    models = {}

    def get(name):
        if name not in models:
            bos, eos, _ = FAMILIES[name]
            folder = tmp_path_factory.mktemp(name)
            models[name] = Model(folder, chat_template=template(name), bos=bos, eos=eos, adds="bos" if bos else "")
        return models[name]

    return get


def spans(shown):
    return re.findall("«(.*?)»", "".join(shown), re.DOTALL)


def markers(text):
    return re.findall(r"[A-Z]{4,}\d", text)


def generation_prompt(model, messages, **kwargs):
    text = model.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **kwargs)
    return model.tokenizer(text, add_special_tokens=False)["input_ids"]


def prompts_of_turns(example):
    """The ids before each run of trained tokens."""
    for side in example.continuations:
        for index, trained in enumerate(side.trained):
            if trained and (index == 0 or not side.trained[index - 1]):
                yield [*example.prompt.tolist(), *side.ids[:index].tolist()]


@pytest.fixture
def clock(monkeypatch):
    def set_to(*day):
        class Clock(datetime.datetime):
            @classmethod
            def now(cls, tz=None):
                return cls(*day)

        monkeypatch.setattr(chat_template_utils, "datetime", Clock)

    return set_to


@pytest.mark.parametrize("name", ["qwen2_5", "gemma"])
def test_each_answer_is_trained_with_one_terminator_after_its_generation_prompt(family, clock, name):
    model, (bos, _, terminator) = family(name), FAMILIES[name]
    messages = [] if name == "gemma" else [{"role": "system", "content": "SYSTEM0"}]
    for turn in (1, 2, 3):
        messages += [user(f"USER{turn}"), assistant(f"ANSWER{turn}")]
    [example] = model.prepare([{"messages": messages}])

    trained = [re.sub(FRAMING, "", span) for span in spans(model.show(example))]
    assert trained == [f"ANSWER{turn}{terminator}" for turn in (1, 2, 3)]
    clock(2026, 1, 1)
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    assert list(prompts_of_turns(example)) == [generation_prompt(model, messages[:index]) for index in answers]
    assert model.tokenizer.convert_tokens_to_ids(terminator) in model.vocabulary.stop_ids
    assert all(side.trained[-1] for side in example.continuations)
    if bos:
        assert model.show(example)[0].count(bos) == 1


def test_tool_calls_are_trained_and_results_and_schemas_are_not(family):
    model = family("qwen3_8")
    [example] = model.prepare([TOOL_ROW])
    shown = model.show(example)

    assert [markers(span) for span in spans(shown)] == [["CALL1"], ["ANSWER1"], ["ANSWER2"]]
    assert {"USER1", "USER2", "RESULT1"} <= set(markers("".join(shown)))
    assert "weather" in spans(shown)[0]
    assert "\\" not in spans(shown)[0]
    stops = model.tokenizer.convert_ids_to_tokens(list(model.vocabulary.stop_ids))
    assert all(sum(map(span.count, stops)) == 1 and span.endswith(tuple(stops)) for span in spans(shown))
    assert "SCHEMA0" in shown[0]


def test_a_template_that_drops_a_result_or_a_second_call_refuses_the_row(family):
    messages = [user("USER1"), assistant("ANSWER1"), {"role": "tool", "content": "RESULT1"}, assistant("ANSWER2")]
    with pytest.raises(UserError, match=r"leaves out message 3 \(tool\)"):
        family("phi3").prepare([{"messages": messages}])
    with pytest.raises(UserError, match="leaves out a tool call of message 2"):
        family("gptoss").prepare([{"messages": [user("USER1"), assistant(None, tool_calls=[CALL, CALL])]}])


def test_reasoning_that_cannot_be_trained_makes_a_bad_row_unless_thinking_is_turned_off(family):
    row = {"messages": [user("USER1"), assistant("ANSWER1", reasoning_content="THOUGHT1")]}
    with pytest.raises(UserError, match="line 1: the chat template leaves out the row's reasoning"):
        family("llama3_1").prepare([row])
    without = family("llama3_1").prepare([row], chat_template_kwargs={"enable_thinking": False})
    assert without.summaries[0].notes == {REASONING_LEFT_OUT: 1}

    dataset = family("qwen3").prepare([row], chat_template_kwargs={"enable_thinking": False})
    prompt, answer = family("qwen3").show(dataset[0])
    assert prompt.endswith("assistant\n<think>\n\n</think>\n\n")
    assert answer == "«ANSWER1<|im_end|>»"
    assert dataset.summaries[0].notes == {REASONING_LEFT_OUT: 1}

    side = [row["messages"][1], user("USER2"), assistant("ANSWER2")]
    pair = {"prompt": [user("USER1")], "chosen": side, "rejected": [assistant("ANSWER3")]}
    with pytest.raises(UserError, match="drops the reasoning of a side's earlier turns") as refusal:
        family("qwen3").prepare([pair], "pairs")
    remedy = re.search(r"trl:\w+", str(refusal.value))[0]
    assert "THOUGHT1" in spans(family("qwen3").shown([pair], "pairs", chat_template=remedy)[0])[0]
    side[0] = assistant("ANSWER1")
    assert family("qwen3").prepare([pair], "pairs").summaries[0].notes == {AS_HISTORY: 1}


def test_tokens_depend_on_the_runs_date_and_not_on_the_clock(family, clock):
    name, date = "llama3_2", "05 Mar 2031"
    row, shown = {"messages": [user("Q"), assistant("A")]}, []
    for day in (1, 2):
        clock(2040, 6, day)
        shown += family(name).shown([row], date="2031-03-05")

    assert shown[0] == shown[1]
    assert date in shown[0][0]
    assert family(name).tokenizer.chat_template == template(name)  # the saved model still reads the clock


def test_a_message_can_opt_out_of_training(model):
    messages = [
        user("Q1"),
        assistant("A1"),
        user("Q2"),
        assistant("A2", weight=0),
        user("Q3"),
        assistant("A3", weight=1),
    ]
    assert spans(model.shown([{"messages": [*messages, user("Q4")]}])[0]) == ["A1<|im_end|>", "A3<|im_end|>"]


def test_an_answer_that_would_merge_with_its_header_leaves_the_prompt_alone(model):
    messages = [user("Q"), assistant("\n\nParis")]
    [example] = model.prepare([{"messages": messages}])
    whole = model.tokenizer.apply_chat_template(messages, return_dict=False)

    assert whole[: len(example.prompt)] != example.prompt.tolist()  # the merge is real
    assert example.prompt.tolist() == generation_prompt(model, messages[:1])
    assert model.show(example)[1] == "«\n\nParis<|im_end|>»"


def test_a_greeting_before_any_question_is_trained(model):
    [shown] = model.shown([{"messages": [assistant("Hi"), user("Q"), assistant("A")]}])
    assert shown[0] == "<|im_start|>assistant\n"
    assert spans(shown) == ["Hi<|im_end|>", "A<|im_end|>"]


def test_a_system_prompt_that_moves_to_the_last_question_stays_in_every_turns_prompt(tmp_path):
    moving = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[INST]{{ messages[0].content if loop.last }}"
        "{{ m.content }}[/INST]{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    )
    messages = [{"role": "system", "content": "S "}, user("Q1"), assistant("A1"), user("Q2"), assistant("A2")]
    [[prompt, first, second]] = Model(tmp_path, chat_template=moving, eos="</s>").shown([{"messages": messages}])
    assert prompt + first == "[INST]S Q1[/INST]«A1</s>»"
    assert prompt + second == "[INST]Q1[/INST]A1</s>[INST]S Q2[/INST]«A2</s>»"


def test_a_template_with_no_terminator_gets_the_eos_and_says_so(tmp_path):
    bare = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    model = Model(tmp_path, chat_template=bare, eos="</s>")
    dataset = model.prepare([{"messages": [user("Q"), assistant("A")]}])
    assert model.show(dataset[0]) == ["user: Q\nassistant:", "« A\n</s>»"]
    assert dataset.summaries[0].notes == {NO_TERMINATOR: 1}


def test_messages_need_a_template_and_a_broken_one_is_named(tmp_path):
    model, rows = Model(tmp_path, chat_template=None), [{"messages": [user("Q"), assistant("A")]}]
    with pytest.raises(UserError, match=r"has none; set data\.chat_template"):
        model.prepare(rows, skip_bad_rows=True)
    with pytest.raises(UserError, match="not valid Jinja"):
        model.prepare(rows, chat_template=CHATML + "{% endfor %}")
