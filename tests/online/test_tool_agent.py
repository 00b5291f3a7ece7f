"""`env=tools` in real runs, whose model says what the test has written for it."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import time
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
from transformers import AutoTokenizer

from framework.config.data import DataConfig
from framework.data.tokenize.text import TextEncoder
from framework.errors import UserError
from framework.online.episodes import ChatFormat, EpisodeOver
from framework.testing import train
from framework_plugins.agents.servers import ServerLost
from framework_plugins.agents.tools import ToolAgent
from framework_plugins.isolation import Isolation
from tests.data.stand_ins import stand_in
from tests.data.vocabularies import user
from tests.online.toys import HERE, called, connect, huge, scripted, tool_model

SERVER = f"{sys.executable} {HERE.with_name('mcp_server.py')}"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tool_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def play(ranks, model, tmp_path):
    """Trains on a row for each script, and gives the update, and each script's lines of rollouts.jsonl."""

    def play(scripts, *overrides, columns=None):
        rows = [{"prompt": [user(f"[{name}]")], **(columns or {}).get(name, {})} for name in scripts]
        usual = "algo=grpo", "algo.num_generations=2", "train.steps=1", f"train.batch_size={len(rows)}"
        usual += ("checkpoint.at_end=false", *scripted(tmp_path, scripts))
        update = train(ranks(1), model, rows, tmp_path, *usual, *overrides)
        lines = [json.loads(line) for line in (tmp_path / "run/rollouts.jsonl").read_text().splitlines()]
        return update, {name: [line for line in lines if line["row"] == row] for row, name in enumerate(scripts)}

    return play


def answers(line):
    return [message["content"] for message in line["messages"][1:] if message["role"] != "assistant"]


def test_faults_go_back_to_the_model_and_are_counted(play):
    scripts = {
        "order": [[called("shout", text="a") + called("divide", a=6, b=3), "Done"]],
        "raises": [[called("divide", a=1, b=0), called("divide", c=1), "Done"]],
        "leaves": [[called("leave", how="exit") + called("leave", how="stop"), called("shout", text=""), "Done"]],
        "lists": [[called("leave", how="list") + called("leave", how="blocks"), "Done"]],
        "unknown": [[called("multiply"), "Done"]],
        "malformed": [["<tool_call>\n{oops}\n</tool_call>", "Done"]],
    }
    update, lines = play(scripts, f"env.tools=['{HERE}:divide','{HERE}:shout','{HERE}:leave']")
    told = {name: answers(own[0]) for name, own in lines.items()}
    assert told["order"] == ["A", "2.0"]
    assert told["raises"][0] == "{'error': 'division by zero'}"
    assert "unexpected keyword argument 'c'" in told["raises"][1]
    assert told["leaves"] == ["{'error': 'exited with 2'}", "{'error': 'StopIteration'}", "{'error': 'cancelled'}"]
    assert told["lists"] == ["['a', 1]", [{"type": "text", "text": "Bye"}]]
    assert told["unknown"] == ["{'error': 'Tool multiply not found.'}"]
    assert "Malformed tool call" in told["malformed"][0]
    assert {(line["ending"], len(line["sequences"])) for own in lines.values() for line in own} == {("done", 1)}
    counts = {"tool_calls": 10, "tool_errors": 5, "unknown_tools": 1, "malformed_calls": 1}
    assert {name: update.metrics[0][f"episodes/{name}"] * 6 for name in counts} == pytest.approx(counts)


@pytest.mark.slow
def test_an_environment_answers_ends_episodes_and_scores_those_that_meet_a_limit(play):
    scripts = {
        "wins": [["1", "7"]],
        "resigns": [["1", called("resign") + called("hang")]],
        "turns": [["1", "2", "3"]],
        "tokens": [["1" * 180, "2" * 180]],
        "length": [["1" * 250]],
        "time": [["1", called("hang")]],
        "context": [["1", called("flood")]],
        "counts": [[called("add", step=1)] * 3],
    }
    columns = {name: {"environment": "game"} for name in scripts}
    columns["counts"] = {"environment": "counter", "target": 4}
    limits = "env.max_turns=3", "env.max_tokens=300", "env.timeout_seconds=3"
    _, lines = play(scripts, f"env.factory='{HERE}:BOTH'", "reward.functions=[]", *limits, columns=columns)
    assert {name: (own[0]["ending"], own[0]["reward"], answers(own[0])) for name, own in lines.items()} == {
        "wins": ("done", 12, ["Not 1"]),
        "resigns": ("done", 11, ["Not 1", "You lose"]),
        "turns": ("turns", 13, ["Not 1", "Not 2"]),
        "tokens": ("tokens", 11, ["Not " + "1" * 180]),
        "length": ("length", 10, []),
        "time": ("time", None, ["Not 1"]),
        "context": ("context", 11, ["Not 1"]),
        "counts": ("turns", -0.5, ["1", "2"]),
    }


@pytest.mark.slow
def test_an_environment_is_reused_but_only_after_its_episode_is_scored(play):
    options = f"env.factory='{HERE}:Counter'", f"reward.functions=['{HERE}:number']", "env.concurrency=1"
    _, lines = play({"a": [["Done"]]}, *options, "train.steps=2", columns={"a": {"target": 0}})
    first, second = ({line["reward"] for line in lines["a"] if line["step"] == step} for step in (1, 2))
    assert len(first) == 2
    assert first == second


@pytest.mark.slow
def test_an_environment_keeps_one_thread_and_a_failed_reset_is_tried_again(play):
    _, lines = play({"a": [[called("query"), "Done"]]}, f"env.factory='{HERE}:Database'", "train.steps=2")
    assert [(answers(line), line["rewards"]["env"]) for line in lines["a"]] == [(["42"], 42)] * 4


@pytest.mark.parametrize("catch", [False, True])
@pytest.mark.slow
def test_a_tool_that_needs_the_main_thread_stops_the_run(play, catch):
    with pytest.raises(UserError, match="only works in main thread"):
        play({"a": [[called("alarmed", catch=catch), "Done"]]}, f"env.tools='{HERE}:alarmed'")


def is_running(pid):
    return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


def sleepers(completions, **_):
    """How many processes of the hung tools are left, while the run goes on."""
    note = completions[0][0]["tool_calls"][0]["function"]["arguments"]["note"].replace("left", "hung")
    pids, end = list(map(int, Path(note).read_text().split())), time.monotonic() + 20
    while any(map(is_running, pids)) and time.monotonic() < end:  # one that is killed needs a core to end on
        time.sleep(0.05)
    return [sum(map(is_running, pids))] * len(completions)


@pytest.mark.slow
def test_a_hung_tool_is_not_scored_and_no_tools_process_is_left(play, tmp_path):
    notes = {name: tmp_path / name for name in ("hung", "left")}
    scripts = {name: [[called("spawn", note=str(note), wait=name == "hung"), "Done"]] for name, note in notes.items()}
    options = f"env.tools='{HERE}:spawn'", f"reward.functions=['{__file__}:sleepers']", "env.timeout_seconds=1"
    _, lines = play(scripts, *options, "generation.max_new_tokens=400")
    pids = [int(pid) for note in notes.values() for pid in note.read_text().split()]
    _, alive = psutil.wait_procs([psutil.Process(pid) for pid in pids if is_running(pid)], timeout=1)
    left = [process for process in alive if is_running(process.pid)]
    for process in left:
        process.kill()
    assert (len(pids), left) == (4, [])
    assert [(line["ending"], line["reward"]) for own in lines.values() for line in own[:1]] == [
        ("time", None),
        ("done", 0),
    ]


@pytest.mark.parametrize("agent", [f"env.tools='{HERE}:leak'", f"env=agent env.function='{HERE}:leaking_agent'"])
@pytest.mark.slow
def test_a_secret_of_the_environments_reaches_neither_the_model_nor_a_file(play, model, tmp_path, monkeypatch, agent):
    monkeypatch.setenv("SEARCH_API_KEY", secret := "made-up-0123456789")
    _, lines = play({how: [[called("leak", how=how), "Done"]] for how in ("raise", "return")}, *agent.split())
    tokenizer = AutoTokenizer.from_pretrained(model)
    read = [tokenizer.decode(line["sequences"][0]["ids"]) for own in lines.values() for line in own]
    assert ["api_key=<redacted>" in text for text in read] == [True] * 4
    files = [path for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert [path for path in files if secret.encode() in path.read_bytes()] == []


async def tokenized_of_a_huge_result(row, llm):
    """Its reward is the number of characters that the tokenizer was given."""
    messages = [*row["prompt"], await llm.chat(row["prompt"]), user(huge())]
    with patch.object(TextEncoder, "ids", autospec=True, side_effect=TextEncoder.ids) as ids, suppress(EpisodeOver):
        await llm.chat(messages)
    return sum(len(call.args[1]) for call in ids.call_args_list)


def test_a_huge_message_ends_its_episode_by_its_length_and_is_not_tokenized_whole(play):
    _, lines = play({"a": [["Hello"]]}, "env=agent", f"env.function='{__file__}:tokenized_of_a_huge_result'")
    assert [(line["ending"], 0 < line["rewards"]["env"] < 300_000) for line in lines["a"]] == [("context", True)] * 2


def test_a_rows_own_schemas_and_system_prompt_give_the_data_pipelines_prompt(play):
    schema = {"type": "function", "function": {"name": "shout", "description": "The row's own"}}
    row = {"prompt": None, "question": "[a]", "system": "Be loud.", "tools": [schema]}
    script = [called("shout", text="a") + called("divide", a=1, b=1), "Done"]
    _, lines = play({"a": [script]}, f"env.tools=['{HERE}:divide','{HERE}:shout']", columns={"a": row})
    line = lines["a"][0]
    [sequence] = line["sequences"]
    assert sequence["ids"][: sequence["trained"][0][0]] == line["prompt_ids"]
    assert answers(line) == ["[a]", "A", "{'error': 'Tool divide not found.'}"]


@pytest.mark.slow
def test_an_mcp_server_drives_a_run_and_ends_with_it(play):
    scripts = {"a": [[called("root", name=49) + called("pid"), "7"], [called("root", name=-1) + called("pid"), "No"]]}
    update, lines = play(scripts, f"env.mcp=['{SERVER}']", "train.steps=2")
    results, pids = map(set, zip(*map(answers, lines["a"]), strict=True))
    assert {"negative" if "'error'" in text and "negative" in text else text for text in results} == {"7", "negative"}
    assert update.metrics[0]["episodes/tool_errors"] == 0.5
    assert update.metrics[0]["grad_norm"] > 0
    [pid] = pids
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid), 0)


@pytest.mark.slow
def test_a_server_is_reached_at_its_url_and_its_loss_is_not_the_models_error():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    async def use():
        async with AsyncExitStack() as stack:
            tools = {tool.name: tool.function for tool in await connect(f"http://127.0.0.1:{port}/mcp", stack)}
            assert await tools["root"](name=81) == "9"
            with pytest.raises(ServerLost):
                await tools["crash"]()

    with subprocess.Popen([*SERVER.split(), str(port)]) as server:
        try:
            while server.poll() is None and not is_listening(port):
                time.sleep(0.1)
            asyncio.run(use())
        finally:
            server.kill()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.parametrize(
    ("template", "options", "message"),
    [
        ("qwen3", {}, "set env.tools, env.factory or env.mcp"),
        ("qwen3", {"tools": "divide"}, "file.py:name"),
        ("qwen3", {"tools": f"{HERE}:untyped"}, "untyped cannot be described"),
        ("qwen3", {"tools": f"{HERE}:Counter"}, "as env.factory"),
        ("qwen3", {"tools": [f"{HERE}:divide"] * 2}, "two tools are called divide"),
        ("qwen3", {"factory": f"{HERE}:Scripted"}, "has no reset"),
        ("qwen3", {"factory": {"a": f"{HERE}:divide"}}, "called with no arguments"),
        ("qwen3", {"factory": f"{HERE}:Counter", "max_turns": 0}, "env.max_turns=0"),
        ("qwen3", {"tools": f"{HERE}:divide", "isolation": Isolation(network=True)}, "only for the tools shell"),
        ("qwen3", {"mcp": [{"command": SERVER, "headers": {"A": "b"}}]}, "env.mcp is not valid"),
        ("qwen3", {"mcp": "no-such-command --stdio"}, "does not answer as an MCP server"),
    ],
)
def test_wrong_settings_are_refused_at_the_start(template, options, message, tmp_path):
    chat = ChatFormat(stand_in(template, tmp_path), DataConfig())

    def start():
        ToolAgent.check(chat, options)
        asyncio.run(ToolAgent(**options).start(chat))

    with pytest.raises(UserError, match=message):
        start()
