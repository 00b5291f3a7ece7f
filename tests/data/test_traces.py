"""The traces that agents leave, and a run's own logs, as data with no settings."""

import base64
import json

import pyarrow.parquet
import pytest

from framework.cli.compose import compose
from framework.config.data import DataConfig
from framework.data.dataset import DataNeeds, prepare_data
from framework.data.rows.traces import CALLS_LEFT_OUT, CUT_TURN, NO_SCHEMAS
from framework.data.tokenize.vocabulary import load_vocabulary
from framework.errors import UserError
from framework.training.job import TrainerSpec
from framework.training.objective import Objective
from framework.training.rows import RowReader
from tests.data.test_formats import END, called, spans, text
from tests.data.vocabularies import assistant, user, write_rows
from tests.vision_models import tiny_picture, tiny_vision_model

SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
TIDE = {"name": "tide", "description": "Tide at a port", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": TIDE}]
BREST, CORK = {"port": "Brest"}, {"port": "Cork"}
SYSTEM = {"role": "system", "content": "Be brief."}
CALLS = [
    {"id": name, "type": "function", "function": {"name": "tide", "arguments": a}}
    for name, a in (("a", BREST), ("b", CORK))
]
RESULTS = [{"role": "tool", "content": said, "tool_call_id": name} for name, said in (("a", "4 m"), ("b", "1 m"))]
# What each trace holds: a thought, two calls whose results came back in the other order, and an answer.
EPISODE = [
    SYSTEM,
    user("Tides?"),
    assistant("Looking.", reasoning_content="Ask.", tool_calls=CALLS),
    *RESULTS,
    assistant("High."),
]


def step(source, message, **keys):
    return {"step_id": 1, "source": source, "message": message, **keys}


def atif(*steps, **keys):
    agent = {"name": "agent", "version": "1", "tool_definitions": TOOLS}
    return {"schema_version": "ATIF-v1.7", "session_id": "s", "agent": agent, "steps": list(steps), **keys}


def event(uuid, parent, role, content, reply=None, **keys):
    message = {"role": role, "content": content} | ({"id": reply} if reply else {})
    return {"type": role, "uuid": uuid, "parentUuid": parent, "sessionId": "s", "message": message, **keys}


def use(name, arguments):
    return {"type": "tool_use", "id": name, "name": "tide", "input": arguments}


def result(name, content):
    return {"type": "tool_result", "tool_use_id": name, "content": content}


def chained(kind, **kwargs):
    return {"lc": 1, "type": "constructor", "id": ["langchain", "schema", "messages", kind], "kwargs": kwargs}


def run(history, reply, **keys):
    return {
        "run_type": "llm",
        "extra": {"invocation_params": {"model": "large", "tools": TOOLS}},
        "inputs": {"messages": [history]},
        "outputs": {"generations": [[{"text": "", "message": reply}]]},
        **keys,
    }


REQUEST = {
    "instructions": "Be brief.",
    "input": [{"role": "user", "content": [{"type": "input_text", "text": "Tides?"}]}],
    "tools": [{"type": "function", **TIDE, "strict": True}],
}
OUTPUT = [
    {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "Ask."}]},
    {"type": "function_call", "call_id": "a", "name": "tide", "arguments": json.dumps(BREST)},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]},
    {"type": "function_call", "call_id": "b", "name": "tide", "arguments": json.dumps(CORK), "status": "completed"},
    {"type": "function_call_output", "call_id": "b", "output": "1 m"},
    {"type": "function_call_output", "call_id": "a", "output": "4 m"},
    {"type": "reasoning", "summary": [], "encrypted_content": "x"},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "High."}]},
]
THOUGHT = {"type": "thinking", "thinking": "Ask.", "signature": "x"}
ASKED = [chained("SystemMessage", content="Be brief."), chained("HumanMessage", content="Tides?", type="human")]
CALLING = chained(
    "AIMessageChunk",
    type="AIMessageChunk",
    content=[THOUGHT, text("Looking."), use("a", {}), use("b", {})],  # a stream leaves their arguments out here
    tool_calls=[{"name": "tide", "args": BREST, "id": "a"}, {"name": "tide", "args": CORK, "id": "b"}],
)
ANSWERED = [chained("ToolMessage", content=said, tool_call_id=name) for name, said in (("b", "1 m"), ("a", "4 m"))]
TRACES = {
    "atif": [
        atif(
            step("system", "Be brief."),
            step("user", [text("Tides?")]),
            step(
                "agent",
                "Looking.",
                reasoning_content="Ask.",
                tool_calls=[
                    {"tool_call_id": n, "function_name": "tide", "arguments": a} for n, a in (("a", BREST), ("b", CORK))
                ],
                observation={
                    "results": [{"source_call_id": "b", "content": "1 m"}, {"source_call_id": "a", "content": "4 m"}]
                },
            ),
            step("agent", "High.", metrics={"prompt_tokens": 9}),
        )
    ],
    "gym": [{"responses_create_params": REQUEST, "response": {"output": OUTPUT, "error": None}, "reward": 1.0}],
    "gemini": [
        {
            "system_instruction": {"parts": [{"text": "Be brief."}]},
            "tools": [
                {
                    "functionDeclarations": [
                        TIDE | {"parameters": {"type": "OBJECT", "properties": {"port": {"type": "STRING"}}}}
                    ]
                }
            ],
            "toolConfig": {"functionCallingConfig": {"mode": "AUTO"}},
            "contents": [
                {"parts": [{"text": "Tides?"}]},
                {
                    "role": "model",
                    "parts": [
                        {"text": "Ask.", "thought": True},
                        {"text": "Looking."},
                        {"functionCall": {"id": "a", "name": "tide", "args": BREST}, "thoughtSignature": "x"},
                        {"function_call": {"id": "b", "name": "tide", "args": CORK}},
                    ],
                },
                {
                    "role": "user",
                    "parts": [
                        {"functionResponse": {"id": n, "name": "tide", "response": r}}
                        for n, r in (("b", "1 m"), ("a", "4 m"))
                    ],
                },
                {"role": "model", "parts": [{"text": "High."}, {"thoughtSignature": "x"}]},
            ],
        }
    ],
    "bedrock": [
        {
            "schemaVersion": "bedrock-conversation-2024",
            "system": [{"text": "Be brief."}, {"cachePoint": {"type": "default"}}],
            "toolConfig": {
                "tools": [
                    {"toolSpec": {"name": "tide", "description": TIDE["description"], "inputSchema": {"json": SCHEMA}}}
                ]
            },
            "messages": [
                user([{"text": "Tides?"}]),
                assistant(
                    [
                        {"reasoningContent": {"reasoningText": {"text": "Ask."}}},
                        {"text": "Looking."},
                        *(
                            {"toolUse": {"toolUseId": n, "name": "tide", "input": a}}
                            for n, a in (("a", BREST), ("b", CORK))
                        ),
                    ]
                ),
                user(
                    [
                        {"toolResult": {"toolUseId": n, "content": [{"text": r}]}}
                        for n, r in (("b", "1 m"), ("a", "4 m"))
                    ]
                ),
                assistant([{"text": "High."}]),
            ],
        }
    ],
    "langsmith": [
        run(ASKED, CALLING),
        {"run_type": "tool", "inputs": BREST, "outputs": {"output": "4 m"}},
        run(ASKED, CALLING, error="Overloaded"),
        run([*ASKED, CALLING, *ANSWERED], chained("AIMessage", content="High.", type="ai")),
    ],
    "event_log": [
        {"type": "queue-operation", "operation": "enqueue", "sessionId": "s", "content": "Tides?"},
        event("1", None, "user", "Tides?"),
        event("2", "1", "assistant", [text("API Error")], "m0", isApiErrorMessage=True),
        event("3", "2", "assistant", [THOUGHT], "m1"),
        event("4", "3", "assistant", [text("Looking."), use("a", BREST)], "m1"),
        event("5", "4", "assistant", [use("b", CORK)], "m1"),
        {"type": "progress", "uuid": "6", "parentUuid": "5", "sessionId": "s"},
        event("7", "6", "user", [result("b", "1 m")]),
        event("8", "4", "user", [result("a", [text("4 m")])], toolUseResult={"stdout": "4 m"}),
        event("9", "8", "assistant", [text("High.")], "m2"),
        event("9", "8", "assistant", [text("High.")], "m2"),
        {"type": "summary", "summary": "Tides", "leafUuid": "9"},
    ],
}


def rendered(model, messages, tools=TOOLS, prompt=False):
    return model.tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, add_generation_prompt=prompt)


def unmarked(shown):
    return "".join(shown).replace("«", "").replace("»", "")


def contexts(model, rows):
    """For each example, what its users and its assistant say, with what is trained in «»."""
    texts = ("".join(shown).split(END + "\n", 1)[1] for shown in model.shown(rows))
    turns = (own.replace(END, "").split("<|im_start|>")[1:] for own in texts)
    return [[turn.partition("\n")[2].strip() for turn in own] for own in turns]


@pytest.mark.parametrize("name", TRACES)
def test_a_trace_gives_its_episode_and_online_its_prompt(qwen3, name):
    messages, tools = (EPISODE[1:], None) if name == "event_log" else (EPISODE, TOOLS)  # it holds neither
    shown = qwen3.shown(TRACES[name])
    calling = f"<think>\nAsk.\n</think>\n\nLooking.\n{called('Brest')}\n{called('Cork')}{END}"
    assert [span for row in shown for span in spans(row)] == [calling, f"<think>\n\n</think>\n\nHigh.{END}"]
    assert unmarked(shown[-1]) + "\n" == rendered(qwen3, messages, tools)
    # Tuning rows are conversations, which lose only their last answer.
    asked = messages[:-1] if name in ("gemini", "bedrock") else messages[:-4]
    assert qwen3.shown(TRACES[name], "prompts")[0] == [rendered(qwen3, asked, tools, prompt=True)]
    assert (NO_SCHEMAS in qwen3.prepare(TRACES[name]).summaries[0].notes) == (tools is None)


def test_a_row_may_add_what_an_event_log_lacks(qwen3):
    row = {"messages": TRACES["event_log"], "system": "Be brief.", "tools": TOOLS}
    assert qwen3.shown([row]) == qwen3.shown(TRACES["atif"])


def test_a_trace_reads_alike_indented_and_in_parquet(qwen3, tmp_path):
    (tmp_path / "trace.json").write_text(json.dumps(TRACES["gym"][0], indent=1))
    (row,) = json.loads(json.dumps(TRACES["gym"]))
    row["response"]["output"][0]["content"] = []  # Arrow has no column of both text and lists
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "trace.parquet")
    assert qwen3.shown(tmp_path / "trace.json") == qwen3.shown(tmp_path / "trace.parquet") == qwen3.shown([row])


def test_each_context_of_a_trajectory_is_an_example_and_only_what_the_model_wrote_there_is_trained(qwen):
    summary = {"results": [{"content": "So far"}]}
    trajectory = atif(
        step("user", "Go"),
        step("agent", "Copied", is_copied_context=True),
        step("agent", "ls", observation={"results": [{"content": "a.txt"}]}),
        step("user", "Aside", extra={"is_sidechain": True, "agent_id": "x"}),
        step("agent", "Scripted", llm_call_count=0),
        step("agent", "Side", extra={"is_sidechain": True, "agent_id": "x"}),
        step("user", "On"),
        step("agent", "Yes"),
        step("system", "Compacted", observation=summary, extra={"context_management": {"boundary": "replace"}}),
        step("agent", "Done"),
        subagent_trajectories=[atif(step("user", "Help"), step("agent", "Helped"))],
    )
    assert contexts(qwen, [trajectory]) == [
        ["Go", "Copied", "«ls»", "a.txt", "Scripted", "On", "«Yes»"],
        ["So far", "«Done»"],
        ["Aside", "«Side»"],
        ["Help", "«Helped»"],
    ]


def test_each_path_of_an_event_log_is_an_example_and_each_reply_is_trained_once(qwen):
    events = [
        event("1", None, "user", "Old", sessionId="before"),
        event("2", "1", "assistant", "Copied", "m1", sessionId="before"),
        event("3", "2", "user", "Go"),
        event("4", "3", "assistant", "Shared", "m2"),
        event("5", None, "user", "Aside", isSidechain=True),
        event("6", "4", "user", "Left"),
        event("7", "6", "assistant", "L", "m3"),
        event("8", "5", "assistant", "Side", "m4", isSidechain=True),
        event("9", "4", "user", "Right"),
        event("10", "9", "assistant", "R", "m2"),  # some servers give every reply one id
        {"type": "system", "subtype": "compact_boundary", "uuid": "11", "parentUuid": None, "sessionId": "s"},
        event("12", "11", "user", "So far", isCompactSummary=True),
        event("13", "12", "assistant", "Done", "m6"),
        event("14", "13", "user", "More"),
        event("15", "14", "assistant", "", "m7")
        | {"message": {"id": "m7", "content": "Cut", "stop_reason": "max_tokens"}},
    ]
    expected = [
        ["Old", "Copied", "Go", "«Shared»", "Right", "«R»"],
        ["Old", "Copied", "Go", "Shared", "Left", "«L»"],
        ["Aside", "«Side»"],
        ["So far", "«Done»"],
    ]
    assert contexts(qwen, events) == expected
    assert sorted(contexts(qwen, [{"messages": events}])) == sorted(expected)
    assert CUT_TURN in qwen.prepare(events).summaries[0].notes


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (atif(step("user", "Go"), {"source": "agent"}), "starts as ATIF does, but .*'message'"),
        (atif(step("agent", "Hello")), "starts with an answer"),
        (atif(step("system", "", extra={"context_management": {"boundary": "truncate"}})), "context is unknown"),
        (
            {"responses_create_params": REQUEST, "response": {"output": [{"type": "web_search_call"}]}},
            "web_search_call",
        ),
        (TRACES["gemini"][0] | {"tools": [{"googleSearch": {}}]}, "provider's own"),
        ({"messages": [user([{"document": {"format": "pdf"}}]), assistant("A")]}, "type 'document'"),
        (atif(step("Agent", "Hello")), "the source 'Agent'"),
        (event("1", None, "Assistant", "Go"), "the type 'Assistant'"),
        (event("2", "1", "user", "Go"), "follows one that the log lacks"),
    ],
)
def test_what_cannot_be_read_exactly_is_refused(qwen, row, message):
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        qwen.prepare([row])


def test_a_traced_reply_is_not_trained_if_it_was_cut_off_or_lacks_its_history(qwen3):
    whole = {"run_type": "llm", "inputs": REQUEST, "outputs": {"output": OUTPUT[-1:]}}
    incomplete = whole | {"outputs": {"output": OUTPUT[-1:], "status": "incomplete"}}
    gemini = run(ASKED, chained("AIMessage", content="Hi", response_metadata={"finish_reason": "MAX_TOKENS"}))
    dataset = qwen3.prepare([whole, incomplete, gemini], max_dropped=1)
    assert ([e.row for e in dataset], dataset.summaries[0].dropped) == ([0], {"an answer that was cut off": 2})
    with pytest.raises(UserError, match="lacks its history"):
        qwen3.prepare([whole | {"inputs": REQUEST | {"previous_response_id": "r"}}])


def test_a_traces_pictures_reach_the_model(tmp_path):
    content = tiny_picture(1)
    (tmp_path / "a.png").write_bytes(content)
    inline = {"inline_data": {"mime_type": "image/png", "data": base64.urlsafe_b64encode(content).decode()}}
    bedrock = {"image": {"format": "png", "source": {"bytes": base64.b64encode(content).decode()}}}
    rows = [
        atif(
            step("user", [{"type": "image", "source": {"media_type": "image/png", "path": "a.png"}}]),
            step("agent", "A"),
        ),
        {"contents": [{"parts": [inline]}, {"role": "model", "parts": [{"text": "A"}]}]},
        {"messages": [user([bedrock]), assistant([{"text": "A"}])]},
        line(prompt=[user([{"type": "image_url", "image_url": {"url": "a.png"}}])], pictures=["a.png"]),
    ]
    del rows[0]["agent"]["tool_definitions"]
    data = DataConfig(path=write_rows(tmp_path / "rows.jsonl", rows))
    vocabulary = load_vocabulary(str(tiny_vision_model(tmp_path / "model", "qwen3_vl")), data)
    examples = prepare_data(data, vocabulary, DataNeeds("completions", 512), True).train
    assert [[picture.content() for picture in example.pictures.values()] for example in examples] == [[content]] * 4


def line(**keys):
    sample = {"prompt_ids": [1, 2], "completion_ids": [3], "completion": "A", "finished": True, "reward": 1.0}
    return {"step": 1, "row": 0} | sample | keys


def episode(**keys):
    sequences = [{"ids": [1, 2, 3, 4, 5, 6], "trained": [[2, 3], [4, 6]]}, {"ids": [1, 7, 8], "trained": [[2, 3]]}]
    messages = [user("Q"), assistant("A"), user("More"), assistant("B")]
    own = {"ending": "done", "calls": 3, "error": None, "messages": messages, "prompt_messages": 1}
    return line(**own | {"completion_ids": [3, 5, 6, 8], "sequences": sequences} | keys)


def test_another_tokenizers_log_is_read_through_its_messages(qwen):
    mark = "tokenizer-other"
    rows = [episode(ids_for=mark), episode(ending="length"), line(ids_for=mark, prompt=[user("Q")])]
    assert contexts(qwen, rows) == [["Q", "«A»", "More", "«B»"], ["Q", "«A»"], ["Q", "«A»"]]
    assert qwen.prepare(rows).summaries[0].notes == {CALLS_LEFT_OUT: 2, CUT_TURN: 1}
    assert qwen.shown(rows, "prompts") == [[rendered(qwen, [user("Q")], None, prompt=True)]] * 3
    trimmed = {name: rows[0][name] for name in ("sequences", "ending", "messages", "ids_for")}
    assert contexts(qwen, [trimmed]) == [["Q", "«A»", "More", "«B»"]]
    for row, message in [
        (line(ids_for=mark, prompt="Q", finished=False), "cut off"),
        (line(ids_for=mark), "another tokenizer's"),
        (line(pictures=["picture:1"]), "only thumbnails"),
        ({"row": 0, "completion": "A", "finished": True, "prompt_end": "Q"}, "run.rollouts=compact"),
    ]:
        with pytest.raises(UserError, match=message):
            qwen.prepare([row])


def test_a_scripts_rows_may_be_traces_and_logged_episodes(llama):
    spec = TrainerSpec.load(compose([f"model.path='{llama}'"]), classifier=False)
    reader, grpo = RowReader(spec, print), Objective.of(compose(["algo=grpo"]))
    (example,) = reader.for_loss([episode(ids_for=spec.vocabulary.ids_for, advantage=0.5)], grpo)
    assert [[c.advantage for c in entry] for entry in example.entries] == [[0.5, 0.5]]
    events = [event("1", None, "user", "a"), event("2", "1", "assistant", "b"), event("3", "1", "assistant", "c")]
    rows = [{"messages": events}, {"messages": [user("a"), assistant("c")]}]
    last, first, plain = reader.for_loss(rows, Objective.of(compose(["algo=sft"])))
    assert (
        last.continuations[0].ids.tolist() == plain.continuations[0].ids.tolist() != first.continuations[0].ids.tolist()
    )
    assert [own.prompt.tolist() for own in reader.prompts(rows, 1)] == [plain.prompt.tolist()] * 2
    with pytest.raises(UserError, match="row 0 makes 2 examples"):
        reader.for_logprobs(rows)
