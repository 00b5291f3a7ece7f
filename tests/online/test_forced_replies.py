"""Structured output and forced calls: what a model of each family would write is allowed, and is read back."""

import asyncio
import json
import random
from contextlib import closing
from functools import partial

import numpy as np
import pytest
from pydantic import BaseModel, ConfigDict, Field

from framework.config.data import DataConfig
from framework.data.example import Example
from framework.data.tokenize.vocabulary import load_vocabulary
from framework.errors import UserError
from framework.online.episodes.agents import LLM, AgentHost
from framework.online.episodes.episode import Limits, LiveEpisode
from framework.online.generation import Constraint, Sample, Sampling
from tests.data.stand_ins import stand_in
from tests.data.vocabularies import assistant, save_tokenizer, template, user
from tests.online.test_chat_templates import FAMILIES, RESULT

ASKED = [user("When?")]


class Unit(BaseModel):
    model_config = ConfigDict(extra="forbid")
    metric: bool


class Tide(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    days: int = Field(1, ge=1, le=9)
    port: str | None
    unit: Unit | None = None


class Named(BaseModel):
    model_config = ConfigDict(extra="forbid")
    name: str  # as a call starts


def tool(name, parameters):
    return {"type": "function", "function": {"name": name, "description": "Tides", "parameters": parameters}}


TOOLS = [tool("tide", Tide.model_json_schema()), tool("tide2", {"type": "object", "properties": {}})]
FORMAT = {"type": "json_schema", "json_schema": {"name": "named", "schema": Named.model_json_schema()}}


class Steered:
    """An episode whose calls the test answers."""

    def __init__(self, vocabulary):
        self.host = AgentHost(vocabulary, DataConfig(), print)
        self.calls, self.tokenizer = [], self.host.vocabulary.tokenizer
        episode = LiveEpisode(Example(0, np.zeros(1, np.int32)), 0, Limits(10**6))
        self.llm = LLM(episode, self.host, Sampling(999, 1, 1, self.host.chat.stop_ids), self._answer)

    def close(self):
        self.host.close()

    def _answer(self, call):
        self.calls.append(call)
        ids, grammar = np.array(self.says(call.prompt.grammar), np.int32), call.prompt.grammar
        sample = Sample(ids, None, True, constrained=grammar and self.host.grammars.traced(grammar, ids))
        call.future.set_result(call.episode.answer(call, sample))

    def ask(self, tools=TOOLS, messages=ASKED, says=lambda grammar: [], **options):
        self.says = says
        return asyncio.run(self.llm.respond(messages, tools, **options))

    def allows(self, text, tools=TOOLS, **options):
        self.ask(tools, **options)
        matcher = self.host.grammars.matcher(self.calls[-1].prompt.grammar)
        return matcher.consume_tokens(self.tokenizer.encode(text, add_special_tokens=False)) and matcher.is_stopped()

    def drawn(self, draw, grammar):
        """Ids at random within the grammar. Free text is a letter, and ends as soon as it can."""
        matcher, ids = self.host.grammars.matcher(grammar), []
        while not matcher.is_stopped():
            more = [draw.choice(allowed := _allowed(matcher))]
            if len(allowed) > 100:
                tags = [self.tokenizer.decode(token) for token in allowed if token > 255]
                for ending in [*tags, "\n</parameter>", "</arg_value>", '"']:
                    more, trial = self.tokenizer.encode(f"q{ending}", add_special_tokens=False), matcher.deep_copy()
                    if trial.consume_tokens(more) and len(_allowed(trial)) < 100:
                        break
            assert matcher.consume_tokens(more)
            ids += more
        return ids


def _allowed(matcher):
    return np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little").nonzero()[0].tolist()


@pytest.fixture
def model(name, tmp_path):
    with closing(Steered(stand_in(name, tmp_path))) as steered:
        yield steered


@pytest.mark.parametrize("name", ["qwen3_5_think", "llama3_1", "gptoss"])
def test_each_choice_allows_what_the_model_writes_for_it_with_its_thought_and_forbids_the_rest(name, model):
    call, words, _ = FAMILIES[name]
    fitting, other = (words.replace("At six.", json.dumps({key: "Hull"})) for key in ("name", "port"))
    texts = [call, call.replace("port", "town"), call.replace("tide", "ebb"), words, fitting, other]
    for options, allowed in [
        ({"tool_choice": "required"}, [call]),
        ({"tool_choice": {"type": "function", "function": {"name": "tide"}}, "response_format": FORMAT}, [call]),
        ({"tool_choice": {"type": "function", "name": "tide2"}}, []),
        ({"response_format": FORMAT}, [call, fitting]),
        ({"response_format": FORMAT, "tool_choice": "none"}, [fitting]),
        ({"constraint": Constraint.choice(["At six.", "Never"]), "tools": None}, [words]),
    ]:
        assert [text for text in texts if model.allows(text, **options)] == allowed, options


def test_tags_that_are_no_tokens_of_their_own_are_spelt_out(tmp_path):
    (tmp_path / "qwen3.jinja").write_text(template("qwen3"))
    vocabulary = load_vocabulary(save_tokenizer(tmp_path), DataConfig(chat_template=str(tmp_path / "qwen3.jinja")))
    call, words, _ = FAMILIES["qwen3"]
    assert len(vocabulary.tokenizer.encode("</think>")) > 1
    with closing(Steered(vocabulary)) as model:
        texts = [call, call.partition("\n\n")[2], call.replace("</think>", ""), words]
        assert [model.allows(text, tool_choice="required") for text in texts] == [True, True, False, False]


@pytest.mark.parametrize("name", ["qwen3_5_think"])
def test_whatever_the_grammar_allows_is_read_as_calls_or_words_that_fit_their_schemas(model):
    draw = random.Random(0)
    for options in [{"tool_choice": "required", "parallel_tool_calls": False}, {"response_format": FORMAT}] * 6:
        reply = model.ask(says=partial(model.drawn, draw), **options)
        calls = [call["function"] for call in reply.message.get("tool_calls", ())]
        assert reply.malformed is None
        assert len(calls) == 1 or "response_format" in options
        assert calls or Named.model_validate_json(reply.message["content"])
        assert all(Tide(**call["arguments"]) if call["name"] == "tide" else not call["arguments"] for call in calls)


@pytest.mark.parametrize("name", ["glm4moe", "llama3_1"])
def test_without_parallel_calls_a_reply_ends_at_its_first_call_and_the_conversation_goes_on_from_it(name, model):
    call = FAMILIES[name][0]
    twice = call.replace("</tool_call>", "</tool_call>\n" + call[call.find("<tool_call>") :], 1)
    reply = model.ask(parallel_tool_calls=False, says=lambda _: model.tokenizer.encode(twice, add_special_tokens=False))
    assert model.calls[-1].prompt.grammar is None
    assert len(reply.message["tool_calls"]) == 1
    model.ask(messages=[*ASKED, reply.message, RESULT])
    so_far = [*reply.prompt, *reply.sample.ids]
    assert model.calls[-1].prompt.ids.tolist()[: len(so_far)] == so_far


@pytest.mark.parametrize(
    ("name", "options", "found"),
    [
        ("lfm2_2_5", {"tool_choice": "required"}, "neither as JSON nor between tags"),
        ("lfm2_2_5", {"parallel_tool_calls": False}, "no tag at the end of each call"),
        ("gemma4", {"tool_choice": "required"}, "such as `unit`"),
        ("qwen3", {"tool_choice": "required", "tools": None}, "give `tools`"),
        ("qwen3", {"tool_choice": "often"}, "is not known"),
        ("qwen3", {"response_format": {"type": "json_schema"}}, "is not known"),
        ("qwen3", {"response_format": FORMAT, "messages": [*ASKED, assistant("{")]}, "have begun"),
        ("qwen3", {"temperature": 0}, "the option `temperature`"),
    ],
)
def test_what_cannot_be_forced_is_refused_before_the_model_is_asked(model, options, found):
    with pytest.raises(UserError, match=found):
        model.ask(**options)
    assert not model.calls
