"""Whatever value a chat template writes into a call is read back the same."""

import functools
import re
from contextlib import suppress
from types import SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from trl.chat_template_utils import add_response_schema

from tests.data.stand_ins import encoder, stand_in
from tests.data.test_every_template import TOOLS
from tests.data.vocabularies import TEMPLATES, assistant, template, user
from tests.online.test_chat_templates import OSS_THOUGHT, RESULT, Talk

AWKWARD = [*" \n\r\t\\'\",)(]}{:=é😀\x00\x01", "\\n"]
WORDS = ["a", "1", "None", "true", "</parameter>", "</arg_value>", "<think>", "</think>", "<|im_end|>", '<|"|>']
# LFM2.5's first templates escape nothing, so they write such a string just as they write two arguments or two calls.
AMBIGUOUS = re.compile(r"""['"](,\s*\w+=|\),\s*\w+\()""")
TEXTS = st.lists(st.sampled_from(AWKWARD + WORDS), max_size=5).map("".join).filter(lambda t: not AMBIGUOUS.search(t))
KEYS = st.sampled_from(["a", "from", "two words", "x-y", "é"])
SCALARS = TEXTS | st.integers(-(2**40), 2**40) | st.floats(-1e9, 1e9) | st.booleans() | st.none()
NESTED = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2))
VALUES = {
    "text": ("string", TEXTS),
    "from": ("integer", st.integers(-(2**40), 2**40)),
    "share": ("number", st.floats(-1e9, 1e9)),
    "dry-run": ("boolean", st.booleans()),
    "crew": ("array", st.lists(NESTED, max_size=2)),
    "extra": ("object", st.dictionaries(KEYS, NESTED, max_size=2)),
}
PROPERTIES = {key: {"type": kind, "description": "A value"} for key, (kind, _) in VALUES.items()}
NOTE = {"name": "keep-note", "description": "Keeps it", "parameters": {"type": "object", "properties": PROPERTIES}}
OFFERED = [{"type": "function", "function": NOTE}]
HARD = {"text": "    it's (a, b)\\n\ntwo\n", "from": 3, "crew": ["O'Neil", None, [[[True]]]], "extra": {"a b": "\x01"}}


def has_readable_calls(name):
    with suppress(ValueError):
        holder = add_response_schema(SimpleNamespace(chat_template=template(name)))
        return "tool_calls" in holder.response_template["fields"] and re.search(r"\btools\b", template(name))
    return False


NAMES = sorted(f.stem for f in TEMPLATES.glob("*.jinja") if "training" not in f.stem and has_readable_calls(f.stem))


@pytest.fixture(scope="module")
def vocabulary_of(tmp_path_factory):
    return functools.cache(lambda name: stand_in(name, tmp_path_factory.mktemp(name)))


@pytest.mark.slow
@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(NAMES), st.fixed_dictionaries({}, optional={key: own for key, (_, own) in VALUES.items()}))
@example("qwen2_5", HARD)
@example("llama3_1", HARD)
@example("gptoss", HARD)
@example("qwen3_coder", HARD)
@example("qwen3_6", HARD)
@example("nemotron_3_nano", HARD)
@example("glm4moe", HARD)
@example("gemma4", HARD)
@example("lfm2_2_5", HARD)
@example("lfm2_2_5_v3", HARD)
def test_a_call_that_is_trained_is_read_back_the_same(vocabulary_of, name, arguments):
    function = {"name": NOTE["name"], "arguments": arguments}
    said = assistant("", tool_calls=[{"id": "call00001", "type": "function", "function": function}])
    [row] = encoder(vocabulary_of(name))({"messages": [user("Q"), said], "tools": OFFERED}).examples
    reply = Talk(vocabulary_of(name)).say([user("Q")], row.continuations[0].ids.tolist(), OFFERED)
    assert [call["function"] for call in reply.message.get("tool_calls", ())] == [function], reply.malformed


@pytest.mark.parametrize(
    ("name", "said", "values"),
    [
        (
            "qwen3_coder",
            "<tool_call>\n<function=tide>\n<parameter=port>\n    return x\n\n</parameter>\n</function>\n</tool_call>",
            ["    return x\n"],
        ),
        ("lfm2_2_5_v3", "So.</think><|tool_call_start|>[tide(port='one\\ntwo')]<|tool_call_end|>", ["one\ntwo"]),
        ("lfm2_2_5", "<|tool_call_start|>[tide(port='a\\nb'), tide(port=\"c\")]<|tool_call_end|>", ["a\\nb", "c"]),
    ],
)
def test_a_value_keeps_its_blanks_and_loses_its_escapes(vocabulary_of, name, said, values):
    reply = Talk(vocabulary_of(name)).say([user("Q")], f"{said}<|im_end|>")
    assert reply.malformed is None
    assert [call["function"]["arguments"]["port"] for call in reply.message.get("tool_calls", ())] == values


@pytest.mark.parametrize("body", ["tide(port='Hull'", "tide(port={1, 2})"])
def test_what_is_no_list_of_calls_is_malformed(vocabulary_of, body):
    said = f"So.</think><|tool_call_start|>[{body}]<|tool_call_end|><|im_end|>"
    assert Talk(vocabulary_of("lfm2_2_5_v3")).say([user("Q")], said).malformed


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.tide <|constrain|>json",
        " to=functions.tide<|channel|>commentary <|constrain|>json",
    ],
)
def test_a_call_as_gpt_oss_writes_it_is_read_and_kept(tmp_path, header):
    vocabulary = stand_in("gptoss", tmp_path)
    vocabulary.tokenizer.add_tokens(["<|constrain|>"], special_tokens=True)
    talk = Talk(vocabulary)
    reply = talk.say([user("Q")], f'{OSS_THOUGHT}{header}<|message|>{{"port":"Hull"}}<|call|>')
    assert [call["function"] for call in reply.message["tool_calls"]] == [
        {"name": "tide", "arguments": {"port": "Hull"}}
    ]
    messages = [user("Q"), reply.message, RESULT]
    assert talk.extends(reply, messages)
    assert talk.text(messages, TOOLS).endswith('<|message|>"06:00"<|end|><|start|>assistant')
