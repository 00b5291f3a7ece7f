"""A session knows its own replies however a client spells them, and only those."""

import asyncio
import copy
import json
from collections import Counter
from contextlib import closing

import numpy as np
import pytest
from trl.chat_template_utils import qwen3_template

from framework.config.data import DataConfig
from framework.data.example import Example
from framework.data.tokenize.template import Template
from framework.data.tokenize.text import TextEncoder
from framework.data.tokenize.vocabulary import load_vocabulary
from framework.errors import UserError
from framework.online.episodes.agents import LLM, AgentHost
from framework.online.episodes.episode import Limits, LiveEpisode
from framework.online.generation import Sample, Sampling
from framework.system import redaction
from tests.data.stand_ins import encoder, stand_in
from tests.data.test_every_template import TOOLS
from tests.data.vocabularies import CHATML, Model, assistant, template, user
from tests.online.test_chat_templates import FAMILIES, JSON_CALL, RESULT, Talk

ODD_CALL = "<think>\nHmm\n</think>\n\n" + JSON_CALL.replace('"port": ', '"port":')  # no rendering gives this
ASKED = [user("When?")]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return stand_in("qwen3", tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="module")
def merging(tmp_path_factory):
    """Its tokenizer has merges, so that a text has several spellings."""
    return Model(tmp_path_factory.mktemp("chatml")).vocabulary


def through_a_client(message):
    calls = [
        {"index": 0, "id": "theirs", "type": "function", "function": f | {"arguments": json.dumps(f["arguments"])}}
        for f in (call["function"] for call in message["tool_calls"])
    ]
    nulls = dict.fromkeys(("content", "refusal", "audio", "function_call"))
    return {"role": "assistant", "tool_calls": calls, "annotations": [], **nulls}


def test_a_reply_that_comes_back_through_a_client_is_the_sampled_turn(qwen):
    talk, messages = Talk(qwen), [user([{"type": "text", "text": "When?"}])]
    for more in ({}, {"reasoning": "Hmm"}, {}):
        reply = talk.say(messages, ODD_CALL)
        messages = [*ASKED, *messages[1:], through_a_client(reply.message) | more, RESULT]
        assert talk.extends(reply, messages)


def test_a_reply_is_known_trimmed_with_respelt_numbers_without_its_stop_string_or_joined_to_its_beginning(qwen):
    talk = Talk(qwen)
    reply = talk.say(ASKED, " So \n" + JSON_CALL.replace('"Hull"', '1.0, "day":2'))
    call = {"name": "tide", "arguments": '{"day":2,"port":1}'}
    assert talk.extends(reply, [*ASKED, assistant("So", tool_calls=[call]), RESULT])

    sample = Sample(np.array(talk.ids("At six. T"), np.int32), None, True)
    reply = talk.session.reply(talk.session.call(ASKED, TOOLS), sample, ["T", "."])
    assert (reply.words, reply.stop) == ("At six", ".")
    assert talk.extends(reply, [*ASKED, assistant("At six"), RESULT])

    reply = talk.say([*ASKED, assistant("Well")], "\n" + JSON_CALL.replace('"port": ', '"port":'))
    assert talk.extends(reply, [*ASKED, reply.message | {"content": "Well"}, RESULT])


def test_results_with_a_clients_own_ids_still_belong_to_their_calls(tmp_path):
    talk = Talk(stand_in("gemma4", tmp_path))  # its template looks a result's function up by the id
    reply = talk.say(ASKED, '<|tool_call>call:tide{port:<|"|>Hull<|"|>}<tool_call|><|tool_response>')
    result = {"role": "tool", "tool_call_id": "theirs", "content": "06:00"}
    assert "response:tide{" in talk.text([*ASKED, through_a_client(reply.message), result])


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        (lambda m: m[1].update(reasoning_content="Aha"), "Aha"),
        (lambda m: m[1]["tool_calls"][0]["function"]["arguments"].update(port="Leith"), "Leith"),
    ],
)
def test_a_history_that_was_changed_in_place_is_rendered_again(qwen, change, shown):
    talk, messages = Talk(qwen), copy.deepcopy(ASKED)
    messages += [talk.say(messages, ODD_CALL).message, RESULT]
    assert ODD_CALL in talk.text(messages)
    change(messages)
    assert shown in talk.text(messages)
    stock = talk.tokenizer.apply_chat_template(messages, TOOLS, add_generation_prompt=True, tokenize=False)
    assert talk.text(messages) == stock


def test_other_tools_start_a_new_context(qwen):
    talk = Talk(qwen)
    messages = [*ASKED, talk.say(ASKED, ODD_CALL).message, RESULT]
    assert "Tides" not in talk.text(messages, None)


def test_turns_before_a_changed_one_stay_as_they_were_sampled(qwen):
    talk = Talk(qwen)
    first = talk.say(ASKED, ODD_CALL)
    second = talk.say([*ASKED, first.message, RESULT], ODD_CALL)
    messages = [*ASKED, first.message, RESULT, second.message | {"content": "Wait"}, RESULT]
    assert talk.extends(first, messages)
    assert not talk.extends(second, messages)


def test_each_of_two_samples_with_one_text_is_continued_from_its_own_ids(merging):
    talk = Talk(merging)
    spellings = [
        talk.ids("The answer<|im_end|>"),
        [i for piece in [*"The answer", "<|im_end|>"] for i in talk.ids(piece)],
    ]
    assert spellings[0] != spellings[1]
    spellings.sort(key=lambda ids: np.array(ids, np.int32).tobytes())
    replies = [talk.say(ASKED, ids, None) for ids in (*spellings[::-1], spellings[1])]
    for reply in replies:
        assert talk.extends(reply, [*ASKED, reply.message, user("So?")], None)
    # A copy could be either, and is the same one whichever came first or last.
    chosen = min(replies, key=lambda reply: reply.sample.ids.tobytes())
    assert talk.extends(chosen, [*ASKED, assistant("The answer"), user("So?")], None)


def test_two_samples_of_one_call_are_told_apart_by_ids_that_depend_on_nothing_else(qwen):
    texts, talk, other = [ODD_CALL, ODD_CALL.replace('"port":', '"port" :')], Talk(qwen), Talk(qwen)
    replies = [talk.say(ASKED, text) for text in texts]
    assert [other.say(ASKED, text).message for text in texts[::-1]] == [reply.message for reply in replies[::-1]]
    for reply in replies:
        assert talk.extends(reply, [*ASKED, copy.deepcopy(reply.message), RESULT])


def test_a_begun_or_cut_off_answer_is_continued(merging):
    talk, begun = Talk(merging), [*ASKED, assistant("The")]
    cut = talk.say(begun, [i for letter in " answer" for i in talk.ids(letter)], None, finished=False)
    assert cut.message == assistant(" answer")
    assert talk.prompt([*begun, cut.message], None).tolist() == [*cut.prompt, *cut.sample.ids]
    rest = talk.say([*begun, cut.message], " is yes.<|im_end|>", None)
    messages = [*begun, cut.message, rest.message, user("So?")]
    assert talk.extends(rest, messages, None)
    whole = [*ASKED, assistant("The answer is yes."), user("So?")]
    assert talk.text(messages, None) == talk.tokenizer.apply_chat_template(
        whole, add_generation_prompt=True, tokenize=False
    )


def test_a_call_that_a_stop_string_ended_is_read_and_closed(qwen):
    talk = Talk(qwen)
    reply = talk.say(ASKED, ODD_CALL.removesuffix("<|im_end|>"))
    closing = (
        "<|im_end|>\n<|im_start|>user\n<tool_response>\n06:00\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    )
    prompt = talk.prompt([*ASKED, reply.message, RESULT], TOOLS)
    assert prompt.tolist() == [*reply.prompt, *reply.sample.ids, *talk.ids(closing)]


def test_a_first_prompt_is_the_data_pipelines(tmp_path):
    vocabulary, variables = stand_in("gptoss", tmp_path), {"enable_thinking": False, "reasoning_effort": "low"}
    messages = [{"role": "developer", "content": "Be brief."}, user(f"Is {vocabulary.tokenizer.eos_token} a token?")]
    row = encoder(vocabulary, "prompts")({"prompt": messages, "tools": TOOLS, "chat_template_kwargs": variables})
    (example,) = row.examples
    assert Talk(vocabulary).prompt(messages, TOOLS, variables).tolist() == example.prompt.tolist()


def test_a_turn_copies_masks_renders_and_tokenizes_no_more_late_in_an_episode_than_early(tmp_path, monkeypatch):
    counts = [Counter()]

    def count(owner, function, characters):
        def counting(*arguments, own=getattr(owner, function), **options):  # noqa: B008
            result = own(*arguments, **options)
            counts[-1][function] += len(str(characters(arguments, result)))
            return result

        monkeypatch.setattr(owner, function, counting)

    for owner, function in ((copy, "deepcopy"), (redaction, "without"), (Template, "render")):
        count(owner, function, lambda _, result: result if isinstance(result, str) else "")
    count(TextEncoder, "ids", lambda arguments, _: arguments[1])
    vocabulary, (call, answer, _) = stand_in("qwen3", tmp_path), FAMILIES["qwen3"]
    script = [call, call, answer] * 5 + [call] * 10
    said = (np.array(vocabulary.tokenizer.encode(text, add_special_tokens=False)) for text in script)
    with closing(AgentHost(vocabulary, DataConfig(), print)) as host:
        episode, messages = LiveEpisode(Example(0, np.zeros(1, np.int32)), 0, Limits(10**6)), list(ASKED)
        llm = LLM(episode, host, Sampling(999, 1, 1, ()), lambda c: c.future.set_result(Sample(next(said), None, True)))
        for text in script:
            counts.append(Counter())
            messages += [asyncio.run(llm.chat(messages, TOOLS)), RESULT if text is call else user("So?")]
    assert len(counts[-1]) == 4
    assert counts[7:10] == counts[13:16]
    assert counts[19] == counts[-1]


def test_a_template_that_numbers_its_turns_is_given_them_all(tmp_path):
    numbering = CHATML.replace("{{ m.role }}", "{{ m.role }}{{ loop.index if m.role == 'user' }}")
    talk, messages = Talk(Model(tmp_path, chat_template=numbering).vocabulary), list(ASKED)
    for _ in range(6):
        messages += [talk.say(messages, "Yes<|im_end|>", None).message, user("So?")]
    assert talk.text(messages, None).endswith("user13\nSo?<|im_end|>\n<|im_start|>assistant\n")


@pytest.mark.parametrize(
    "body",
    ['{"arguments": {}}', '{"name": "tide", "arguments": {"a": "\\ud800"}}'],
)
def test_json_that_is_no_call_is_malformed(qwen, body):
    talk = Talk(qwen)
    reply = talk.say(ASKED, f"<tool_call>\n{body}\n</tool_call><|im_end|>")
    assert reply.malformed
    assert talk.extends(reply, [*ASKED, reply.message, {"role": "tool", "content": "No"}])


def test_llamas_own_way_to_call_is_read(tmp_path):
    talk = Talk(stand_in("llama3_1", tmp_path))
    reply = talk.say(ASKED, '<|python_tag|>{"name": "tide", "parameters": {"port": "Hull"}}<|eom_id|>')
    assert [call["function"]["arguments"] for call in reply.message["tool_calls"]] == [{"port": "Hull"}]
    assert talk.extends(reply, [*ASKED, reply.message, RESULT])


@pytest.mark.parametrize(("name", "ends"), [("glm4moe", ["<|observation|>", "<|user|>"]), ("gptoss", ["<|call|>"])])
def test_the_end_of_a_call_stops_a_model_that_declares_only_its_eos(name, ends, tmp_path):
    tokenizer = stand_in(name, tmp_path).tokenizer
    (tmp_path / "generation_config.json").unlink()
    stops = Talk(load_vocabulary(str(tmp_path), DataConfig())).chat.stop_ids
    assert set(tokenizer.convert_ids_to_tokens(list(stops))) == {tokenizer.eos_token, *ends}


def test_a_template_without_tools_is_refused_with_a_remedy_that_works(merging):
    with pytest.raises(UserError, match="cannot write tools") as refusal:
        Talk(merging).chat.require_tools()
    remedy = str(refusal.value).partition("data.chat_template=")[2].split()[0]
    vocabulary = load_vocabulary(merging.tokenizer.name_or_path, DataConfig(chat_template=remedy))
    reply = Talk(vocabulary, chat_template=remedy).say(ASKED, JSON_CALL)  # whose tags are ordinary tokens here
    assert reply.message["tool_calls"][0]["function"] == {"name": "tide", "arguments": {"port": "Hull"}}
    assert vocabulary.tokenizer.response_template is None  # it is saved with the model


def test_a_template_that_trl_does_not_know_needs_the_tokenizers_own_response_template(tmp_path):
    model = Model(tmp_path, chat_template="{# ours #}" + template("qwen2_5"))
    with pytest.raises(UserError, match="response template"):
        Talk(model.vocabulary).chat.require_tools()
    model.tokenizer.response_template = qwen3_template
    assert Talk(model.vocabulary).say(ASKED, JSON_CALL).message["tool_calls"]


@pytest.mark.parametrize("messages", ["When?", [user([{"type": "image"}])]])
def test_what_is_no_conversation_is_refused(qwen, messages):
    with pytest.raises(UserError, match="cannot be made into a prompt"):
        Talk(qwen).text(messages)


def test_a_template_that_drops_thoughts_does_so_without_a_response_template(tmp_path):
    talk = Talk(Model(tmp_path, chat_template="{# ours #}" + template("qwen3")).vocabulary)
    messages = [*ASKED, talk.say(ASKED, FAMILIES["qwen3"][1], None).message, user("So?")]
    assert messages[1] == assistant("<think>\nHmm\n</think>\n\nAt six.")
    assert "assistant\nAt six.<|im_end|>" in talk.text(messages, None)
