"""Appending to sampled ids gives the text that the chat template gives. The oracle is transformers' own rendering."""

import numpy as np
import pytest
from transformers.utils import chat_template_utils

from framework.config.data import DataConfig
from framework.online.episodes.chat import ChatFormat
from framework.online.generation import Sample
from tests.data.stand_ins import stand_in
from tests.data.test_every_template import TOOLS, Clock, stock
from tests.data.vocabularies import user

JSON_CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Hull"}}\n</tool_call><|im_end|>'
XML_CALL = "<tool_call>\n<function=tide>\n<parameter=port>\nHull\n</parameter>\n</function>\n</tool_call><|im_end|>"
GLM_CALL = "<tool_call>tide\n<arg_key>port</arg_key>\n<arg_value>Hull</arg_value>\n</tool_call><|observation|>"
OSS_THOUGHT = "<|channel|>analysis<|message|>Hmm<|end|><|start|>assistant"
OSS_CALL = ' to=functions.tide<|channel|>commentary json<|message|>{"port": "Hull"}<|call|>'
# What each model writes to call a tool and to answer, and whether its template keeps an answer after a new question.
FAMILIES = {
    "qwen2_5": (JSON_CALL, "At six.<|im_end|>", True),
    "qwen3": (f"<think>\nHmm\n</think>\n\n{JSON_CALL}", "<think>\nHmm\n</think>\n\nAt six.<|im_end|>", False),
    "qwen3_5_think": (f"Hmm\n</think>\n\n{XML_CALL}", "Hmm\n</think>\n\nAt six.<|im_end|>", False),
    "llama3_1": ('{"name": "tide", "parameters": {"port": "Hull"}}<|eot_id|>', "At six.<|eot_id|>", True),
    "gptoss": (OSS_THOUGHT + OSS_CALL, f"{OSS_THOUGHT}<|channel|>final<|message|>At six.<|return|>", False),
    "glm4moe": (f"\n<think>Hmm</think>\n{GLM_CALL}", "\n<think>Hmm</think>\nAt six.<|user|>", False),
}
RESULT = {"role": "tool", "name": "tide", "content": "06:00"}


class Talk:
    """A session with a model that says what it is told to."""

    def __init__(self, vocabulary, **data):
        self.tokenizer = vocabulary.tokenizer
        self.chat = ChatFormat(vocabulary, DataConfig(date="2026-01-01", **data))
        self.session = self.chat.session()

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def say(self, messages, said, tools=TOOLS, finished=True):
        call = self.session.call(messages, tools)
        ids = np.array(self.ids(said) if isinstance(said, str) else said, np.int32)
        return self.session.reply(call, Sample(ids, None, finished))

    def prompt(self, *arguments):
        return self.session.call(*arguments).prompt.ids

    def text(self, messages, tools=TOOLS):
        return self.tokenizer.decode(self.prompt(messages, tools).tolist())

    def extends(self, reply, messages, tools=TOOLS):
        so_far = [*reply.prompt, *reply.sample.ids]
        return self.prompt(messages, tools).tolist()[: len(so_far)] == so_far


@pytest.fixture(autouse=True)
def stopped_clock(monkeypatch):
    monkeypatch.setattr(chat_template_utils, "datetime", Clock)


def expected(name, messages, tools=TOOLS, **variables):
    spelt = [m | {"thinking": m["reasoning_content"]} if "reasoning_content" in m else m for m in messages]
    return stock(name, spelt, True, {"tools": tools, **variables})


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "qwen2_5"])
def test_each_prompt_is_the_templates_and_extends_the_last_unless_that_is_rewritten(name, tmp_path):
    talk, (call, answer, keeps) = Talk(stand_in(name, tmp_path)), FAMILIES[name]
    messages = [{"role": "system", "content": "Be brief."}, user("When?")]
    for said in [call, call, call, answer] * 3:
        reply = talk.say(messages, said)
        assert reply.malformed is None
        assert reply.sample.ids[-1] in talk.chat.stop_ids
        assert reply.message["content"] == ("" if said is call else "At six.")
        assert reply.message.get("reasoning_content") == ("Hmm" if "Hmm" in said else None)
        calls = [call["function"] for call in reply.message.get("tool_calls", ())]
        assert calls == [{"name": "tide", "arguments": {"port": "Hull"}}] * (said is call)
        messages += [reply.message, RESULT if said is call else user("And then?")]
        assert talk.text(messages) == expected(name, messages)
        assert talk.extends(reply, messages) == (said is call or keeps)


@pytest.mark.parametrize("name", ["qwen3_5_think", "glm4moe"])
def test_a_call_that_is_spelt_otherwise_than_by_the_template_is_kept_as_sampled(name, tmp_path):
    talk, call = Talk(stand_in(name, tmp_path)), FAMILIES[name][0]
    odd = call.replace('"port": "', '"port" :"').replace("\nHull\n", "Hull").replace("</arg_key>\n", "</arg_key>")
    assert odd != call
    messages = [user("When?")]
    for _ in range(4):
        messages += [talk.say(messages, odd).message, RESULT]
        assert talk.text(messages) == expected(name, messages).replace(call, odd)


@pytest.mark.parametrize(("name", "space"), [("qwen3_5_think", ""), ("llama3_1", " ")])
def test_a_cut_off_turn_is_closed_as_the_template_closes_it(name, space, tmp_path):
    talk, (_, answer, keeps) = Talk(stand_in(name, tmp_path)), FAMILIES[name]
    reply = talk.say([user("When?")], talk.ids(answer)[:-1] + talk.ids(space), None, finished=False)
    assert reply.message["content"].strip() == "At six."
    messages = [user("When?"), reply.message, user("And then?")]
    assert talk.text(messages, None).replace("six. ", "six.") == expected(name, messages, None).replace("six. ", "six.")
    assert talk.extends(reply, messages, None) == keeps


def test_a_stop_token_that_names_the_wrong_next_speaker_gives_way_to_the_templates(tmp_path):
    talk, call = Talk(stand_in("glm4moe", tmp_path)), FAMILIES["glm4moe"][0]
    messages = [user("When?"), talk.say([user("When?")], call.replace("observation", "user")).message, RESULT]
    assert talk.text(messages) == expected("glm4moe", messages)


@pytest.mark.parametrize(("name", "cut"), [("gptoss", False), ("glm4moe", True)])
def test_a_broken_call_is_flagged_and_the_conversation_goes_on(name, cut, tmp_path):
    talk, call = Talk(stand_in(name, tmp_path)), FAMILIES[name][0]
    broken = call.replace('"Hull"', "Hull").replace("<function=", "<fun=").replace("<tool_call>tide", "<tool_call> ")
    reply = talk.say([user("When?")], call.partition("Hull")[0] + "Hu" if cut else broken, finished=not cut)
    assert reply.malformed
    assert "tool_calls" not in reply.message
    messages = [user("When?"), reply.message, {"role": talk.chat.feedback_role, "content": "Try again"}]
    assert "Try again" in talk.text(messages)
    assert talk.text(messages).endswith(expected(name, messages).partition("Try again")[2])
    assert talk.prompt(messages, TOOLS).tolist()[: len(reply.prompt)] == reply.prompt.tolist()
