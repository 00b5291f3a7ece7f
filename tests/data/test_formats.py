"""Other frameworks' formats: whatever could change the trained tokens is read, counted or refused."""

import json
import re
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from framework.errors import UserError
from tests.data.vocabularies import CHATML, Model, assistant, user

CASES = Path(__file__).parent / "cases"
END = "<|im_end|>"
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": SCHEMA}}]
BREST = {"port": "Brest"}
CALL = {"type": "function", "function": {"name": "tide", "arguments": BREST}}
EPISODE = [user("Q"), assistant("So", tool_calls=[CALL]), {"role": "tool", "content": "high"}, assistant("A")]
USE = {"type": "tool_use", "id": "t1", "name": "tide", "input": BREST}
LANGCHAIN = [
    {"type": "human", "content": "Q", "additional_kwargs": {}, "id": None},
    {"type": "ai", "content": "So", "tool_calls": [{"name": "tide", "args": BREST, "id": "t1", "type": "tool_call"}]},
    {"type": "tool", "content": "high", "tool_call_id": "t1", "status": "success"},
    {"type": "ai", "content": "A", "tool_calls": [], "invalid_tool_calls": []},
]


def spans(shown):
    return re.findall("«(.*?)»", "".join(shown), re.DOTALL)


def called(port):
    return f'<tool_call>\n{{"name": "tide", "arguments": {{"port": "{port}"}}}}\n</tool_call>'


def text(value, **keys):
    return {"type": "text", "text": value, **keys}


@pytest.mark.parametrize(
    ("case", "kind", "trained"),
    [
        ("swift_calls", "completions", [[f"Let me look.\n{called('Brest')}\n{called('Cork')}", "High, and low."]]),
        ("anthropic", "completions", [[f"Looking.\n{called('Brest')}", "It is high."]]),
        ("bare_list", "completions", [["Four."], ["Two."]]),
        ("openai_dpo", "completions", [["Four."]]),
        ("swift_dpo", "pairs", [["Four.", "Five."]]),
    ],
)
def test_a_file_of_another_framework_needs_no_settings(qwen, case, kind, trained):
    shown = qwen.shown(CASES / f"{case}.jsonl", kind)
    assert list(map(spans, shown)) == [[span + END for span in row] for row in trained]
    assert all(row[0].endswith(f"?{END}\n<|im_start|>assistant\n") for row in shown)


def test_a_thought_before_a_call_is_its_reasoning(qwen3):
    [shown] = qwen3.shown(CASES / "thought_call.jsonl")
    assert spans(shown) == [f"<think>\nLook it up.\n</think>\n\n{called('Brest')}{END}"]


EPISODES = [
    LANGCHAIN,
    [{"type": message["type"], "data": message} for message in LANGCHAIN],
    [{"lc": 1, "type": "constructor", "id": ["langchain"], "kwargs": message} for message in LANGCHAIN],
    [["human", "Q"], LANGCHAIN[1] | {"content": [text("So"), USE]}, *LANGCHAIN[2:]],
    [user("Q"), {"type": "ai", "content": "So", "additional_kwargs": {"tool_calls": [CALL]}}, *LANGCHAIN[2:]],
    [
        user([text("Q", cache_control={"type": "ephemeral"})]),
        assistant([text("So"), USE]),
        user([{"type": "tool_result", "tool_use_id": "t1", "content": [text("high")], "is_error": False}]),
        assistant("", refusal="A"),
    ],
    [
        user([{"type": "input_text", "text": "Q"}]),
        {"type": "message"} | assistant([{"type": "output_text", "text": "So"}]),
        {"type": "function_call", "call_id": "t1", "name": "tide", "arguments": json.dumps(BREST)},
        {"type": "function_call_output", "call_id": "t1", "output": "high"},
        assistant("A"),
    ],
    [
        user([{"type": "text", "value": "Q"}]) | {"loss_weight": 0.0},
        assistant([{"type": "text", "value": "So"}, {"type": "tool_call", "value": json.dumps(CALL["function"])}]),
        {"role": "tool", "content": [{"type": "text", "value": "high"}]},
        assistant("A", loss_weight=1.0),
    ],
]


def test_every_spelling_of_an_episode_gives_the_templates_own_text(qwen):
    tools = [{"name": "tide", "input_schema": SCHEMA, "cache_control": {"type": "ephemeral"}}]
    shown, *others = qwen.shown([{"system": [text("S")], "tools": tools, "messages": own} for own in EPISODES])
    standard = [{"role": "system", "content": "S"}, *EPISODE]
    expected = qwen.tokenizer.apply_chat_template(standard, tools=TOOLS, tokenize=False).removesuffix("\n")
    assert re.sub("[«»]", "", "".join(shown)) == expected
    assert spans(shown) == [f"So\n{called('Brest')}{END}", f"A{END}"]
    assert others == [shown] * (len(EPISODES) - 1)


REASONED = [
    [assistant([{"type": "thinking", "thinking": "T", "signature": "x"}, text("A")])],
    [{"type": "ai", "content": "A", "additional_kwargs": {"reasoning_content": "T"}}],
    [{"type": "reasoning", "summary": [{"type": "summary_text", "text": "T"}]}, assistant("A")],
    [assistant("T", channel="analysis"), assistant("A", channel="final")],
    [assistant("<think>\nT\n</think>\n\nA", reasoning="T")],
]


def test_every_spelling_of_reasoning_is_trained_as_the_thought(qwen3):
    shown = qwen3.shown([{"messages": [user("Q"), *answer]} for answer in REASONED])
    assert list(map(spans, shown)) == [[f"<think>\nT\n</think>\n\nA{END}"]] * len(REASONED)


EARLIER = [user("P"), assistant("E"), user("Q")]


PAIRS = [
    {"messages": [*EARLIER, assistant("A")], "rejected_response": "B"},
    {"messages": [*EARLIER, assistant("A")], "rejected_response": [assistant("B")]},
    {"messages": [*EARLIER, assistant("A")], "rejected_messages": [*EARLIER, assistant("B")]},
    {"chosen_messages": [*EARLIER, assistant("A")], "rejected_messages": [*EARLIER, assistant("B")]},
    {"query": "Q", "history": [["P", "E"]], "response": "A", "rejected_response": "B"},
    {"prompt": "Q", "history": EARLIER[:2], "chosen": "A", "rejected": "B"},
    {"input": {"messages": EARLIER}, "preferred_output": [assistant("A")], "non_preferred_output": "B"},
]


def test_every_spelling_of_a_pair_keeps_its_history_and_its_sides(model):
    prompt = model.tokenizer.apply_chat_template(EARLIER, add_generation_prompt=True, tokenize=False)
    assert model.shown(PAIRS, "pairs") == [[prompt, f"«A{END}»", f"«B{END}»"]] * len(PAIRS)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([assistant("A", loss_scale=2.0)], "loss_scale=2.0"),
        ([assistant([text("A", weight=0), text("B")])], "a part with weight"),
        ([user("Q") | {"loss_weight": 1.0}, assistant("A")], "only the assistant is trained"),
        ([user("Q") | {"images": ["a.png"]}, assistant("A")], "has images"),
        ([assistant("", tool_calls=[{"name": "tide", "params": BREST}])], "no arguments, but has ['params']"),
        ([assistant("", tool_calls=[{"name": "tide", "args": BREST, "input": {"a": 1}}])], "both args and input"),
        ([assistant("<think>U</think>A", reasoning="T")], "both in a key and in <think> tags"),
        ([assistant("A", loss=False), {"role": "tool_call", "content": CALL}], "only one is trained"),
    ],
)
def test_what_cannot_be_trained_as_written_makes_a_bad_row(qwen3, messages, cause):
    with pytest.raises(UserError, match=f"line 1: .*{re.escape(cause)}"):
        qwen3.prepare([{"messages": [user("Q"), *messages]}])


def test_a_column_of_media_is_refused_unless_it_is_set_aside(model):
    kind = "completions"
    media = {"audio": {"path": "a"}}
    row, [name] = {"prompt": "Q", "chosen": "A", "rejected": "B"} | media, media
    with pytest.raises(UserError, match=rf"line 1: column '{name}' holds media.*data\.columns\.unused={name}"):
        model.prepare([row], kind)
    assert model.shown([row], kind, columns={"unused": name}, chat=False)[0][0] == "Q"


def test_images_in_parquet_are_refused_online_and_an_empty_column_or_a_containers_name_is_not(model, tmp_path):
    rows = [{"prompt": "Q", "image": "python:3.12", "images": images} for images in ([], [{"bytes": b"\x89PNG"}])]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    with pytest.raises(UserError, match="row 1: column 'images' holds media"):
        model.prepare(tmp_path / "rows.parquet", "prompts")


def test_keys_that_the_template_passes_over_are_named_and_those_that_it_reads_are_not(qwen, tmp_path):
    failed = user([{"type": "tool_result", "tool_use_id": "t1", "content": "no", "is_error": True}])
    messages = [user("Q") | {"name": "Ann", "weight": 1}, EPISODE[1], failed, assistant("A", score=3, notes=[])]
    lines = list(qwen.prepare([{"messages": messages}]).summaries[0].lines())
    assert lines[1:] == ["  keys of messages not used: 'is_error', 'name', 'score', 'weight'"]

    naming = Model(tmp_path, chat_template=CHATML.replace("m.role", "m.name or m.role"))
    dataset = naming.prepare([{"messages": [user("Q") | {"name": "Ann"}, assistant("A")]}])
    assert naming.show(dataset[0])[0].startswith("<|im_start|>Ann\n")
    assert dataset.summaries[0].unused_keys == []


def test_a_history_that_holds_no_turns_is_just_a_column(model):
    history = [1, 2]
    [example] = model.prepare([{"prompt": "Q", "history": history}], "prompts")
    assert (model.show(example), example.columns) == (["Q"], {"history": history, "prompt": "Q"})


def test_a_prompts_messages_reach_rewards_with_the_keys_and_order_that_checkpoints_know(qwen3):
    thought = [{"type": "thinking", "thinking": "T"}, text("So")]
    calling = assistant(thought, tool_calls=[CALL], loss_scale=1, refusal=False)
    prompt = [user("Q") | {"channel": "analysis"}, calling, EPISODE[2]]
    [example] = qwen3.prepare([{"prompt": prompt}], "prompts")
    standard = assistant("So", loss_scale=1, tool_calls=[CALL], reasoning_content="T")
    assert json.dumps(example.columns["prompt"]) == json.dumps([prompt[0], standard, prompt[2]])


def completion(message, reason="stop", count=1):
    choices = [{"index": index, "finish_reason": reason, "message": message} for index in range(count)]
    return {"id": "1", "model": "teacher", "object": "chat.completion", "choices": choices}


def test_the_answer_in_an_api_log_is_its_reply_and_not_the_models_name(qwen):
    assert spans(qwen.shown(CASES / "api_log.jsonl")[0]) == [f"Looking.\n{called('Brest')}{END}"]


def test_a_logged_reply_is_trained_after_earlier_turns_too(qwen):
    history = EPISODE[:3]
    reply = completion(assistant("A"))
    assert spans(qwen.shown([{"messages": history} | reply])[0]) == [f"A{END}"]


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (completion(assistant("A"), count=2), "has 2 choices"),
        (completion(assistant("A"), "length"), "was cut off"),
        ({"user": "Q", "model": "teacher", "response": "A"}, "has no role"),
    ],
)
def test_a_reply_that_is_not_one_whole_answer_makes_a_bad_row(qwen, reply, cause):
    with pytest.raises(UserError, match=f"line 1: .*{cause}"):
        qwen.prepare([{"messages": [user("Q")], "response": reply}])


def test_an_exchange_has_one_answer(qwen3):
    exchange, thought = {"human": "Q", "assistant": "A", "model": "teacher"}, ""
    assert spans(qwen3.shown([{"messages": [exchange]}])[0]) == [f"<think>\n{thought}\n</think>\n\nA{END}"]


def results(shown):
    return re.findall("<tool_response>\n(.*?)\n", "".join(shown))


def calling(*ids):
    return assistant("", tool_calls=[{"id": own, "name": f"tool_{own}", "args": {}} for own in ids])


def test_results_that_came_back_out_of_order_follow_their_calls(qwen):
    assert results(qwen.shown(CASES / "result_order.jsonl")[0]) == ["high", "low"]
    by_name = [{"role": "tool", "name": f"tool_{own}", "content": own} for own in "cab"]
    [shown] = qwen.shown([{"messages": [user("Q"), calling(*"abc"), *by_name, assistant("A")]}])
    assert results(shown) == ["a", "b", "c"]


def test_results_that_cannot_be_lined_up_with_their_calls_make_a_bad_row(qwen):
    messages = [user("Q"), calling(*"ab"), *({"role": "tool", "tool_call_id": own, "content": "R"} for own in "xa")]
    with pytest.raises(UserError, match=r"line 1: .*one result for each call"):
        qwen.prepare([{"messages": [*messages, assistant("A")]}])


def test_a_row_is_not_trained_without_its_question(model, tmp_path):
    with pytest.raises(UserError, match="line 2: column 'instruction' has no value"):
        model.prepare(CASES / "no_instruction.json")
    (tmp_path / "rows.csv").write_text("instruction,input,output\nQ,I,A\n,I,A\n")
    with pytest.raises(UserError, match="line 3: column 'instruction' has no value"):
        model.prepare(tmp_path / "rows.csv")
    for name in ("instruction", "question", "prompt"):
        for gap in ({name: None}, {}):
            with pytest.raises(UserError, match=r"line 2: .*(has no value|only 'input')"):
                model.prepare([{name: "Q", "output": "A"}, gap | {"input": "I", "output": "A"}])
    assert (
        len(model.prepare([{"instruction": "", "input": "Q", "output": "A"}, {"input": "Q", "output": "A"}][::-1])) == 2
    )


def test_a_question_is_not_trained_without_what_it_asks_about(model):
    beside = {"choices": ["C", "D"]}
    row, [name] = {"question": "Q", "answer": "A"} | beside, beside
    with pytest.raises(UserError, match=rf"line 1: column '{name}' .*data\.columns\.unused={name}"):
        model.prepare([row])
    assert (
        len(model.prepare([row], columns={"unused": name})) == len(model.prepare([row | {"question": "C or D?"}])) == 1
    )
    passage = {"question": "Q", "answer": "A", "context": "C"}
    assert "Q\n\nC" in model.shown([passage], columns={"instruction": "question"})[0][0]


def test_an_answer_to_an_empty_message_makes_a_bad_row(model):
    with pytest.raises(UserError, match="line 1: the prompt is empty"):
        model.prepare([{"messages": [user(" "), assistant("A")]}])


def test_a_system_column_that_differs_from_the_system_message_makes_a_bad_row(model):
    messages = [{"role": "system", "content": "S"}, user("Q"), assistant("A")]
    with pytest.raises(UserError, match=r"line 2: .*two system prompts"):
        model.prepare([{"system": system, "messages": messages} for system in "ST"])
