"""The endpoint's protocols, through the makers' own clients, in front of a model whose replies the test gives."""

import asyncio
import json
import os
import queue
import socket
from concurrent.futures import Future
from contextlib import closing
from functools import cache
from urllib.parse import urlsplit

import anthropic
import numpy as np
import openai
import psutil
import pytest
import requests
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from framework.config.data import DataConfig
from framework.data.example import Example
from framework.data.tokenize.pictures import Album
from framework.online.episodes import EpisodeOver
from framework.online.episodes.agents import AgentHost
from framework.online.episodes.chat import Reply
from framework.online.episodes.driver import Driver
from framework.online.episodes.endpoint import Endpoint, without_address
from framework.online.episodes.episode import Limits
from framework.online.generation import Sample, Sampling
from tests.commands import wait_until
from tests.data.stand_ins import stand_in
from tests.data.vocabularies import assistant, user
from tests.online.harnesses import TOOLS

ASKED = {"model": "any", "messages": [user("When?")]}
RESPONSE_EVENT = TypeAdapter(ResponseStreamEvent)
CALLS = [
    {"id": f"c{n}", "type": "function", "function": {"name": "tide", "arguments": {"port": port}}}
    for n, port in enumerate(("Hull", "Łeba"))
]


def reply(message, finished=True, stop=None):
    sample = Sample(np.arange(3, dtype=np.int32), None, finished)
    return Reply(message, np.arange(7, dtype=np.int32), sample, stop=stop)


class Episode:
    """An episode's model and its client. It answers with `answer` at once, or not at all if that is None."""

    sampling = Sampling(max_new_tokens=9, temperature=0.7, top_p=1.0, stop_ids=(2,))

    def __init__(self, endpoint):
        self.answer, self.calls, self.waiting = reply(assistant("At six.")), [], queue.Queue()
        self.url, self.key = endpoint.open(self)
        self.client = openai.OpenAI(base_url=self.url, api_key=self.key, timeout=60)
        self.claude = anthropic.Anthropic(base_url=self.url.removesuffix("/v1"), api_key=self.key, timeout=60)

    def mark(self, picture):
        return Album(None).mark(picture)

    async def complete(self, prompt, **options):
        return await self.respond(prompt, None, **options)

    async def respond(self, messages, tools, **options):
        self.calls.append({"messages": messages, "tools": tools, **options})
        if self.answer is None:
            self.waiting.put(future := Future())
            return await asyncio.wrap_future(future)
        if isinstance(self.answer, Exception):
            raise self.answer
        return self.answer

    def ask(self, **fields):
        return self.client.chat.completions.create(**ASKED, extra_body=fields)

    def refused(self, **fields):
        with pytest.raises(openai.APIStatusError) as caught:
            self.ask(**fields)
        return caught.value


@pytest.fixture
def notes():
    return []


@pytest.fixture
def endpoint(notes):
    endpoint = Endpoint(cache(notes.append))
    yield endpoint
    endpoint.close()


@pytest.fixture
def episode(endpoint):
    return Episode(endpoint)


@pytest.mark.parametrize(
    ("streamed", "answer", "content", "calls", "reason"),
    [
        (True, reply(assistant("At\n\nsix.\u2028")), "At\n\nsix.\u2028", [], "stop"),
        (True, reply(assistant("", tool_calls=CALLS)), None, ['{"port": "Hull"}', '{"port": "Łeba"}'], "tool_calls"),
        (False, reply(assistant("At s"), finished=False), "At s", [], "length"),
    ],
)
def test_a_chat_completion_has_openais_shape(episode, streamed, answer, content, calls, reason):
    episode.answer = answer
    if streamed:
        with episode.client.chat.completions.stream(**ASKED, stream_options={"include_usage": True}) as stream:
            result = stream.get_final_completion()
    else:
        result = episode.ask()
    (choice,), usage = result.choices, result.usage
    assert (result.model, choice.message.content, choice.finish_reason) == ("any", content, reason)
    assert [(call.id, call.function.arguments) for call in choice.message.tool_calls or ()] == [
        (f"c{n}", arguments) for n, arguments in enumerate(calls)
    ]
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (7, 3, 10)


@pytest.mark.parametrize(
    ("answer", "types", "reason"),
    [
        (
            reply(assistant("So", reasoning_content="Hm", tool_calls=CALLS)),
            ["thinking", "text", *["tool_use"] * 2],
            "tool_use",
        ),
        (reply(assistant("At s"), finished=False), ["text"], "max_tokens"),
        (reply(assistant("At six. Then"), stop="."), ["text"], "stop_sequence"),
    ],
)
def test_messages_and_responses_have_their_makers_shapes_whole_and_streamed(episode, answer, types, reason):
    episode.answer, words = answer, answer.message["content"].partition(answer.stop or "?")[0]
    calls = [(call["id"], call["function"]["arguments"]) for call in answer.message.get("tool_calls", ())]

    whole = episode.claude.messages.with_raw_response.create(**ASKED, max_tokens=9)
    with episode.claude.messages.stream(**ASKED, max_tokens=9) as stream:
        assert "".join(stream.text_stream) == words
        streamed = stream.get_final_message()
    for message in (anthropic.types.Message.model_validate(whole.http_response.json()), streamed):
        assert [block.type for block in message.content] == types
        assert [(block.id, block.input) for block in message.content if block.type == "tool_use"] == calls
        assert all(block.thinking == "Hm" and block.signature for block in message.content if block.type == "thinking")
        assert (message.stop_reason, message.stop_sequence) == (reason, answer.stop)
        assert (message.usage.input_tokens, message.usage.output_tokens) == (7, 3)

    text = requests.post(f"{episode.url}/responses", json={"input": "When?", "stream": True}, timeout=60).text
    events = [RESPONSE_EVENT.validate_json(line[6:]) for line in text.split("\n") if line.startswith("data: ")]
    assert events[-1].type == ("response.incomplete" if reason == "max_tokens" else "response.completed")
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[-1].response.output
    assert [event.delta for event in events if event.type == "response.output_text.delta"] == [words]
    for response in (events[-1].response, episode.client.responses.create(model="any", input="When?")):
        assert (response.output_text, response.usage.input_tokens, response.usage.output_tokens) == (words, 7, 3)
        made = [item for item in response.output if item.type == "function_call"]
        assert [(item.call_id, json.loads(item.arguments)) for item in made] == calls


def test_what_coding_harnesses_send_reaches_the_model_as_one_request(episode, notes):
    function, cached = TOOLS[0]["function"], {"cache_control": {"type": "ephemeral"}}
    system = [{"type": "text", "text": text} | cached for text in ("x-anthropic-billing-header: cch=1;", "Be brief.")]
    bearer = anthropic.Anthropic(base_url=episode.claude.base_url, auth_token=episode.key, timeout=60)
    bearer.beta.messages.create(
        **{"model": "any", "max_tokens": 4, "system": system, "metadata": {"user_id": "me"}},
        messages=[user([{"type": "text", "text": "When?"} | cached])],
        tools=[{"name": "tide", "description": "High water", "input_schema": function["parameters"]} | cached],
        tool_choice={"type": "any", "disable_parallel_tool_use": True},
    )
    episode.client.responses.create(
        **{"model": "any", "max_output_tokens": 4, "instructions": "Be brief.", "store": False},
        **{"include": ["reasoning.encrypted_content"], "prompt_cache_key": "a", "reasoning": None},
        input=[{"type": "message"} | user([{"type": "input_text", "text": "When?"}])],
        tools=[{"type": "function", "strict": False, **function}],
        tool_choice="required",
        parallel_tool_calls=False,
    )
    messages = [{"role": "system", "content": "Be brief."}, user("When?")]
    choice = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    episode.ask(messages=messages, max_tokens=5, max_completion_tokens=4, **choice)
    given = [{name: value for name, value in call.items() if value not in (None, ())} for call in episode.calls]
    assert given == [{"messages": messages, "max_new_tokens": 4, **choice}] * 3
    assert not notes


def test_a_response_goes_on_from_an_earlier_one_of_its_own_episode_without_its_instructions(endpoint, episode):
    patch = {"id": "c0", "type": "function", "function": {"name": "patch", "arguments": {"input": "+1"}}}
    episode.answer, create = reply(assistant("", tool_calls=[patch])), episode.client.responses.create
    first = create(model="any", instructions="Be brief.", input="When?", tools=[{"type": "custom", "name": "patch"}])
    assert [(item.type, item.input) for item in first.output] == [("custom_tool_call", "+1")]
    result = {"type": "custom_tool_call_output", "call_id": "c0", "output": "Done"}
    create(model="any", previous_response_id=first.id, input=[result])
    create(model="any", input=[user("When?"), {"type": "item_reference", "id": first.output[0].id}, result])
    history = [user("When?"), episode.answer.message, {"role": "tool", "content": "Done", "tool_call_id": "c0"}]
    assert [call["messages"] for call in episode.calls[1:]] == [history] * 2
    with pytest.raises(openai.BadRequestError, match="stored nothing"):
        Episode(endpoint).client.responses.create(model="any", previous_response_id=first.id, input=[result])


def test_a_namespaces_tools_have_dotted_names_for_the_model_and_their_own_for_the_client(episode):
    tide, create = {"type": "function", **TOOLS[0]["function"]}, episode.client.responses.create
    tools = [tide, {"type": "namespace", "name": "sea", "description": "Charts", "tools": [tide]}]
    calls = [CALLS[0], CALLS[1] | {"function": CALLS[1]["function"] | {"name": "sea.tide"}}]
    episode.answer = reply(assistant("", tool_calls=calls))
    output = create(model="any", input="When?", tools=tools).output
    assert [(item.namespace, item.name) for item in output] == [(None, "tide"), ("sea", "tide")]
    create(model="any", input=[user("When?"), *output], tools=tools)
    assert episode.calls[1]["messages"][1] == episode.answer.message
    shown = [(tool["function"]["name"], tool["function"]["description"]) for tool in episode.calls[1]["tools"]]
    assert shown == [("tide", "High water"), ("sea.tide", "Charts\n\nHigh water")]


def test_a_plain_prompt_is_one_text_or_one_list_of_ids(episode):
    for prompt in ("When?", ["When?"], [0, 6], [[0, 6]]):
        assert episode.client.completions.create(model="any", prompt=prompt).choices[0].text == "At six."
    assert [call["messages"] for call in episode.calls] == ["When?", "When?", [0, 6], [0, 6]]
    for prompt in ("", [], ["a", "b"], [[1], [2]], [[]]):
        with pytest.raises(openai.BadRequestError, match="one text"):
            episode.client.completions.create(model="any", prompt=prompt)


def test_each_overridden_field_is_reported_once_a_run_and_harmless_ones_never(endpoint, notes):
    harmless = {"temperature": 0.7, "top_p": 1, "n": 1, "presence_penalty": 0.0, "seed": None, "logprobs": False}
    Episode(endpoint).ask(**harmless, user="me", store=False, response_format={"type": "text"})
    assert not notes
    overridden = {"temperature": 0, "top_p": 0.9, "top_k": 5, "frequency_penalty": 1, "presence_penalty": 1, "seed": 0}
    overridden |= {"logit_bias": {"3": 9}, "reasoning_effort": "low", "typical_p": 0.5}
    for _ in range(2):
        assert Episode(endpoint).ask(**overridden).choices[0].message.content == "At six."
    assert len(notes) == len(overridden)
    assert all(name in note for name, note in zip(sorted(overridden), notes, strict=True))
    Episode(endpoint).ask(tools=[TOOLS[0] | {"function": TOOLS[0]["function"] | {"strict": True}}])
    assert "strict" in notes[-1]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("functions", [TOOLS[0]["function"]]),
        ("tools", [{"type": "custom", "custom": {"name": "a"}}]),
        ("max_tokens", 0),
        ("messages", [user([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}}])]),
    ],
)
def test_what_cannot_be_answered_is_refused_before_the_model_is_asked(episode, field, value):
    error = episode.refused(**{field: value})
    assert (error.status_code, error.type, error.param, episode.calls) == (400, "invalid_request_error", field, [])


def test_a_body_that_is_no_json_object_is_refused_and_so_is_another_api(episode):
    for body in (b"[]", b"[" * 100_000):
        answer = requests.post(f"{episode.url}/chat/completions", body, timeout=60)
        assert (answer.status_code, answer.json()["error"]["code"]) == (400, "invalid_json")
    with pytest.raises(openai.NotFoundError, match="/v1/chat/completions"):
        episode.client.embeddings.create(model="any", input="When?")


@pytest.mark.parametrize(
    ("fault", "status", "code"),
    [(EpisodeOver("context"), 400, "context_length_exceeded"), (KeyError("bug"), 500, "server_error")],
)
def test_a_failed_call_is_an_error_that_the_client_does_not_retry(episode, fault, status, code):
    episode.answer = fault
    error = episode.refused()
    assert (error.status_code, error.code, len(episode.calls)) == (status, code, 1)
    if code == "context_length_exceeded":  # in the words that Claude Code and LiteLLM look for
        assert error.body["message"].startswith("prompt is too long: this model's maximum context length is")
    with pytest.raises(openai.APIStatusError) as of_responses:
        episode.client.responses.create(model="any", input="When?", stream=True)
    with pytest.raises(anthropic.APIStatusError) as of_messages:
        episode.claude.messages.create(**ASKED, max_tokens=9, stream=True)
    kind = "api_error" if status == 500 else "invalid_request_error"
    assert of_messages.value.body == {"type": "error", "error": {"type": kind, "message": error.body["message"]}}
    assert (of_responses.value.body, of_messages.value.status_code, len(episode.calls)) == (error.body, status, 3)


def test_a_client_reaches_the_endpoint_past_the_users_proxy(monkeypatch):
    with socket.socket() as proxy:  # bound, but it refuses all connections
        proxy.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.setenv(name, "example.org")
        with closing(Endpoint(print)) as own:
            assert [model.id for model in Episode(own).client.models.list()] == ["policy"]
    assert os.environ["no_proxy"].startswith("example.org,")


def test_the_url_names_the_episode_and_wrong_foreign_and_ended_keys_are_refused(endpoint):
    mine, other = Episode(endpoint), Episode(endpoint)
    mine.client.api_key = "sk-the-harness's-own"
    mine.ask()
    assert [model.id for model in mine.client.models.list()] == ["policy"]
    mine.client.api_key = other.key
    assert mine.refused().status_code == 401
    mine.client.api_key, mine.client.base_url = mine.key, mine.url.replace(mine.key, "guess")
    assert mine.refused().status_code == 401
    endpoint.revoke(other.key)
    assert other.refused().code == "invalid_api_key"
    assert (len(mine.calls), len(other.calls)) == (1, 0)


def test_a_url_without_a_key_needs_one_in_a_header(endpoint, episode):
    origin = episode.url.partition(f"/{episode.key}")[0]
    episode.client.base_url, episode.claude.base_url = f"{origin}/v1", origin
    episode.ask()
    episode.claude.messages.create(**ASKED, max_tokens=9)
    episode.client.api_key = episode.claude.api_key = "sk-the-harness's-own"
    assert episode.refused().status_code == 401
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        episode.claude.messages.create(**ASKED, max_tokens=9)
    assert len(episode.calls) == 2


def test_a_request_may_have_many_megabytes_and_beyond_the_limit_is_too_long(episode, monkeypatch):
    episode.ask(messages=[user("é" * 4_000_000)])
    monkeypatch.setattr("framework.online.episodes.endpoint._MOST_BYTES", 1000)
    with closing(Endpoint(print)) as own:
        assert Episode(own).refused(messages=[user("a" * 1000)]).code == "context_length_exceeded"


def test_it_listens_where_it_is_told_and_its_urls_have_the_name_that_it_is_given():
    with closing(Endpoint(print)) as own:
        own.listen("127.0.0.1", "localhost")
        episode = Episode(own)
        assert urlsplit(episode.url).hostname == "localhost"
        assert without_address(f"at {episode.url}") == "at <endpoint>/v1"
        episode.ask()


def test_a_waiting_request_is_answered_when_its_episode_ends(tmp_path):
    answers, row = queue.Queue(), Example(0, np.zeros(1, np.int32))

    async def agent(row, llm):
        url = f"{llm.base_url}/chat/completions"
        await asyncio.to_thread(lambda: answers.put(requests.post(url, json=ASKED, timeout=60).json()))

    with closing(AgentHost(stand_in("qwen3", tmp_path), DataConfig(), print)) as host:
        driver = Driver(host, object(), [(row, 0)], Episode.sampling, {row: (agent, Limits(1000))})
        assert driver.next_round(60)
        driver.abandon()
        assert answers.get(timeout=60)["error"]["code"] == "episode_over"


def test_a_retry_after_a_hang_up_gets_the_first_call_and_a_repeat_gets_a_new_one(endpoint, episode):
    episode.answer, url = None, urlsplit(episode.url)
    body = b'{"messages": [{"role": "user", "content": "When?"}]}'
    with socket.create_connection((url.hostname, url.port)) as client:
        head = f"POST {url.path}/chat/completions HTTP/1.1\r\nHost: here\r\nContent-Length: {len(body)}\r\n\r\n"
        client.sendall(head.encode() + body)
        call = episode.waiting.get(timeout=60)
    wait_until(lambda: endpoint._episodes[episode.key].abandoned, 60)
    call.set_result(reply(assistant("First")))
    episode.answer = reply(assistant("Second"))
    answers = [requests.post(f"{episode.url}/chat/completions", body, timeout=60).json() for _ in range(2)]
    assert [answer["choices"][0]["message"]["content"] for answer in answers] == ["First", "Second"]
    assert len(episode.calls) == 2


def test_it_listens_on_loopback_alone_and_only_between_the_first_episode_and_its_close(endpoint):
    def listening():
        return {c.laddr for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN} - before

    before = set()
    before = listening()
    episode = Episode(endpoint)
    episode.ask()
    assert listening() == {("127.0.0.1", urlsplit(episode.url).port)}
    endpoint.close()
    assert not listening()
