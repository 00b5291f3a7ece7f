"""The endpoint's protocol, through OpenAI's own client, in front of a model whose replies the test gives."""

import os
import queue
import socket
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from urllib.parse import urlsplit

import numpy as np
import openai
import psutil
import pytest
import requests

from framework.data.tokenize.pictures import Album
from framework.errors import UserError
from framework.online.episodes import EpisodeOver
from framework.online.episodes.chat import Reply
from framework.online.episodes.endpoint import Endpoint
from framework.online.generation import Sample, Sampling
from tests.commands import wait_until
from tests.data.vocabularies import assistant, user
from tests.online.harnesses import TOOLS

ASKED = {"model": "any", "messages": [user("When?")]}
CALLS = [
    {"id": f"c{n}", "type": "function", "function": {"name": "tide", "arguments": {"port": port}}}
    for n, port in enumerate(("Hull", "Łeba"))
]


def reply(message, finished=True):
    return Reply(message, np.arange(7, dtype=np.int32), Sample(np.arange(3, dtype=np.int32), None, finished))


class Episode:
    """An episode's model and its client. It answers with `answer` at once, or not at all if that is None."""

    sampling = Sampling(max_new_tokens=9, temperature=0.7, top_p=1.0, stop_ids=(2,))

    def __init__(self, endpoint):
        self.answer, self.calls, self.waiting = reply(assistant("At six.")), [], queue.Queue()
        self.url, self.key = endpoint.open(self)
        self.client = openai.OpenAI(base_url=self.url, api_key=self.key, timeout=60)

    def mark(self, picture):
        return Album(None).mark(picture)

    def submit_chat(self, messages, tools, *, max_new_tokens=None, stop=()):
        self.calls.append({"messages": messages, "tools": tools, "max_new_tokens": max_new_tokens, "stop": stop})
        future = Future()
        if self.answer is None:
            self.waiting.put(future)
        else:
            (future.set_exception if isinstance(self.answer, Exception) else future.set_result)(self.answer)
        return future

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
    endpoint = Endpoint(notes.append)
    yield endpoint
    endpoint.close()


@pytest.fixture
def episode(endpoint):
    return Episode(endpoint)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("answer", "content", "calls", "reason"),
    [
        (reply(assistant("At\n\nsix.\u2028")), "At\n\nsix.\u2028", [], "stop"),
        (reply(assistant("", tool_calls=CALLS)), None, ['{"port": "Hull"}', '{"port": "Łeba"}'], "tool_calls"),
        (reply(assistant("At s"), finished=False), "At s", [], "length"),
    ],
)
def test_a_reply_is_the_same_whole_and_streamed(episode, streamed, answer, content, calls, reason):
    episode.answer = answer
    if streamed:
        with episode.client.chat.completions.stream(**ASKED, stream_options={"include_usage": True}) as stream:
            try:
                result = stream.get_final_completion()
            except openai.LengthFinishReasonError as error:
                result = error.completion
    else:
        result = episode.ask()
    (choice,), usage = result.choices, result.usage
    assert (result.model, choice.message.content, choice.finish_reason) == ("any", content, reason)
    assert [(call.id, call.function.arguments) for call in choice.message.tool_calls or ()] == [
        (f"c{n}", arguments) for n, arguments in enumerate(calls)
    ]
    if usage or reason != "length":  # the client gives a cut-off stream up before its last event
        assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (7, 3, 10)


def test_a_stream_has_usage_only_if_asked(episode):
    chunks = list(episode.client.chat.completions.create(**ASKED, stream=True))
    assert all(chunk.choices and chunk.usage is None for chunk in chunks)


def test_limits_stop_strings_and_tools_reach_the_model(episode, notes):
    episode.answer = reply(assistant("At six. Then"))
    result = episode.ask(max_tokens=5, max_completion_tokens=4, stop=".", tools=TOOLS, tool_choice="auto")
    assert result.choices[0].message.content == "At six"
    episode.ask(max_tokens=5, stop=["a", "b"], tools=TOOLS, tool_choice="none")
    assert episode.calls == [
        {"messages": ASKED["messages"], "tools": TOOLS, "max_new_tokens": 4, "stop": (".",)},
        {"messages": ASKED["messages"], "tools": None, "max_new_tokens": 5, "stop": ("a", "b")},
    ]
    assert not notes


def test_messages_reach_the_model_in_the_form_that_templates_read(episode):
    call = {"id": "c0", "type": "function", "function": {"name": "tide", "arguments": '{"port": "Hull"}'}}
    developer, result = {"role": "developer", "content": "Be brief."}, {"role": "tool", "content": "06:00"}
    parts = [{"type": "text", "text": "Wh"}, {"type": "text", "text": "en?"}]
    episode.ask(messages=[developer, user(parts), assistant(None, tool_calls=[call], refusal=None), result])
    assert episode.calls[0]["messages"] == [developer, user("When?"), assistant("", tool_calls=CALLS[:1]), result]


def test_each_overridden_field_is_reported_once_a_run_and_harmless_ones_never(endpoint, notes):
    harmless = {"temperature": 0.7, "top_p": 1, "n": 1, "presence_penalty": 0.0, "seed": None, "logprobs": False}
    Episode(endpoint).ask(**harmless, user="me", store=False, response_format={"type": "text"})
    assert not notes
    overridden = {"temperature": 0, "top_p": 0.9, "top_k": 5, "frequency_penalty": 1, "presence_penalty": 1, "seed": 0}
    overridden |= {"logit_bias": {"3": 9}, "tool_choice": "required", "parallel_tool_calls": False}
    overridden |= {"response_format": {"type": "json_object"}, "reasoning_effort": "low", "guided_regex": "a+"}
    for _ in range(2):
        assert Episode(endpoint).ask(**overridden).choices[0].message.content == "At six."
    assert len(notes) == len(overridden)
    assert all(name in note for name, note in zip(sorted(overridden), notes, strict=True))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("n", 2),
        ("logprobs", True),
        ("response_format", {"type": "json_schema", "json_schema": {"name": "a"}}),
        ("functions", [TOOLS[0]["function"]]),
        ("modalities", ["text", "audio"]),
        ("tools", [{"type": "custom", "custom": {"name": "a"}}]),
        ("max_tokens", 0),
        ("stop", [1]),
        ("messages", []),
        ("messages", [user([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}}])]),
        ("messages", [{"role": "narrator", "content": "Once"}]),
    ],
)
def test_what_cannot_be_answered_is_refused_before_the_model_is_asked(episode, field, value):
    error = episode.refused(**{field: value})
    assert (error.status_code, error.type, error.param, episode.calls) == (400, "invalid_request_error", field, [])


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b"[" * 100_000], ids=range(5))
def test_a_body_that_is_no_json_object_is_refused(episode, body):
    answer = requests.post(f"{episode.url}/chat/completions", body, timeout=60)
    assert (answer.status_code, answer.json()["error"]["code"]) == (400, "invalid_json")


@pytest.mark.parametrize(
    ("fault", "status", "code"),
    [
        (EpisodeOver("context"), 400, "context_length_exceeded"),
        (EpisodeOver("tokens"), 400, "episode_over"),
        (UserError("the chat template cannot write tools"), 400, "invalid_value"),
        (KeyError("bug"), 500, "server_error"),
    ],
)
def test_a_failed_call_is_an_error_that_the_client_does_not_retry(episode, fault, status, code):
    episode.answer = fault
    error = episode.refused()
    assert (error.status_code, error.code, len(episode.calls)) == (status, code, 1)


def test_an_overflow_is_told_in_the_words_that_harnesses_look_for(episode):
    episode.answer = EpisodeOver("context")
    message = episode.refused().body["message"]
    assert message.startswith("prompt is too long")
    assert "this model's maximum context length is" in message  # one of the phrases that LiteLLM knows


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


def test_another_api_is_refused_with_the_remedy(episode):
    with pytest.raises(openai.NotFoundError, match="use chat completions"):
        episode.client.responses.create(model="any", input="When?")


def test_a_prompt_of_many_megabytes_passes(episode):
    messages = [user("é" * 4_000_000)]
    episode.ask(messages=messages)
    assert episode.calls[0]["messages"] == messages


@pytest.mark.parametrize("end", ["revoked", "closed", "cancelled"])
def test_a_waiting_request_is_answered_when_its_episode_ends(endpoint, episode, end):
    episode.answer = None
    with ThreadPoolExecutor() as pool:
        asking, call = pool.submit(episode.refused), episode.waiting.get(timeout=60)
        {"revoked": lambda: endpoint.revoke(episode.key), "closed": endpoint.close, "cancelled": call.cancel}[end]()
        assert asking.result(60).code == "episode_over"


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
