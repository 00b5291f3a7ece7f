"""A conversation's prompt: rendered whole, or appended to a turn that was sampled.

To append, the template writes the conversation before the turn, and again with the turn and what follows it:

    before   <user>2+2?<end><assistant>
    after    <user>2+2?<end><assistant>{"sum": [2, 2]}<end><tool>4<end><assistant>
    sampled                            {"sum":[2,2]}<end>

If `after` starts with `before` and has all that the turn said, the text beyond the turn's end goes after the sampled
ids, however they spell it. Otherwise the template has rewritten history, and the prompt is rendered whole.
"""

import copy
import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from framework.data.example import Ids
from framework.data.rows.messages import END_THINK, THINK, Message
from framework.data.rows.shapes import Row
from framework.data.tokenize.answers import Answers
from framework.data.tokenize.template import CALLING, MARK, QUESTION, RESULT, Template, any_of
from framework.data.tokenize.text import TextEncoder
from framework.data.tokenize.turns import Turns
from framework.data.tokenize.vocabulary import Vocabulary, special_tokens

_THOUGHT, _WORDS = "\ue000thought\ue000", "\ue000words\ue000"


class Conversation(NamedTuple):
    """All that a chat template is given."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None
    variables: dict[str, Any]


class SampledTurn(NamedTuple):
    """A conversation whose last message was sampled, with the ids that the model read and wrote."""

    conversation: Conversation
    prompt: Ids
    sampled: Ids
    begun: bool  # whether the prompt holds the first words of that message


class PromptWriter:
    """The writer of prompts, for one vocabulary and template."""

    def __init__(self, vocabulary: Vocabulary, template: Template) -> None:
        self._tokenizer = tokenizer = vocabulary.tokenizer
        self._template, self._text = template, TextEncoder(vocabulary)
        special, stops = special_tokens(tokenizer), self._text.stops
        openers = template.openers(special, stops) if tokenizer.chat_template else []
        self.stop_ids: tuple[int, ...] = (*vocabulary.stop_ids, *tokenizer.convert_tokens_to_ids(openers))
        self._stop = any_of([*stops, *openers])
        self._turns, self._answers = Turns(template, stops, special), Answers(template, stops, special)
        sanitizes = getattr(tokenizer, "sanitize_control_tokens", False)
        self._forbidden = any_of(tokenizer.all_special_tokens) if sanitizes else None

    def rendered(self, conversation: Conversation) -> Ids:
        """The prompt that a row with this conversation has."""
        messages, tools, variables = conversation
        self._check_text([messages, tools])
        text = self._turns.prompt(Row("chat", "chat", messages, tools=tools, template_kwargs=variables), set())
        return np.array(self._text.single_bos(self._text.ids(text)), np.int32)

    def turn(self, asked: Conversation, message: Message, prompt: Ids, sampled: Ids) -> tuple[SampledTurn, Message]:
        """The turn that a sample makes, and the agent's message, which lacks any words that the prompt supplied."""
        context, whole = asked.messages, copy.deepcopy(message)
        if continued := context[-1]["role"] == "assistant":
            *context, begun = context
            message = message | {"content": message["content"].removeprefix(begun["content"])}
            whole = begun | whole | {"content": begun["content"] + message["content"]}
        return SampledTurn(asked._replace(messages=[*context, whole]), prompt, sampled, continued), message

    def extended(self, turn: SampledTurn, later: list[Message]) -> tuple[Conversation, Ids]:
        """The conversation of a sampled turn and the messages after it, and its prompt."""
        conversation = turn.conversation._replace(messages=[*turn.conversation.messages, *later])
        self._check_text(later)
        if not later:
            return conversation, np.concatenate([turn.prompt, self._without_stop(turn.sampled)], dtype=np.int32)
        if (appended := self._appended(turn, later)) is None:
            return conversation, self.rendered(conversation)
        kept, before, text = appended
        added = np.array(self._text.following(before, text)[0], np.int32)
        return conversation, np.concatenate([turn.prompt, kept, added], dtype=np.int32)

    def _appended(self, turn: SampledTurn, later: list[Message]) -> tuple[Ids, str, str] | None:
        """The sampled ids to keep, the template's text for them, and the text to add; None if history is rewritten."""
        messages, tools, variables = turn.conversation
        *context, said = map(self._answers.tidied, _recent(messages, later) if self._is_local else messages)

        def prompt_after(*more: Message) -> str:
            row = Row("chat", "chat", [*context, *more], tools=tools, template_kwargs=variables)
            return self._turns.prompt(row, set())

        if not context:
            return None
        before, after = prompt_after(), prompt_after(said, *later)
        if not after.startswith(before):
            return None
        text = self._tokenizer.decode(turn.sampled.tolist(), clean_up_tokenization_spaces=False)
        if after.startswith(text, len(before)) and not turn.begun:
            return turn.sampled, text or before, after[len(before) + len(text) :]
        outline, marks = self._outline(said, text, turn.sampled)
        written, _, ending = prompt_after(outline, *later)[len(before) :].partition(MARK)
        if not (ending and all(mark in written + MARK + ending for mark in marks)):
            return None
        return self._joined(turn.sampled, ending.rpartition(_WORDS)[2], len(said.get("tool_calls", ())))

    def _outline(self, said: Message, text: str, sampled: Ids) -> tuple[Message, list[str]]:
        """A message with marks for the parts of `said`, and what a template that keeps them all must write.

        `MARK` stands at its end: in the last call, or else in the words, or in a thought that was cut off.
        """
        reasoning, words = self._answers.parts(said)
        markers, calls = self._answers.markers, said.get("tool_calls")
        closed = markers is not None and markers.closing.strip() in text
        thinking = bool(reasoning) and not (calls or words.strip() or closed or self._has_stop(sampled))
        thought = (MARK if thinking else _THOUGHT) if reasoning else ""
        words = "" if thinking else MARK if not calls else _WORDS if words.strip() else ""
        outline = said | {"content": words}
        if "reasoning_content" in said:
            outline["reasoning_content"] = thought
        elif END_THINK in said["content"] and markers is not None and markers.inline:
            outline["content"] = f"{THINK}\n{thought}\n{END_THINK}\n\n{words}"
        if calls:
            last = calls[-1] | {"function": calls[-1]["function"] | {"arguments": {"key": MARK}}}
            outline["tool_calls"] = [*calls[:-1], last]
        return outline, [thought, words, *[END_THINK] * (closed and END_THINK in text)]

    def _joined(self, sampled: Ids, ending: str, calls: int) -> tuple[Ids, str, str] | None:
        """Joins a sample to `ending`, which is all that the template writes after the turn's last word or argument."""
        body, stop = self._without_stop(sampled), self._stop.search(ending)
        closings = (self._template.ending(), self._template.ending(calls=1))
        if stop and (calls or self._has_stop(sampled)) and any(c.startswith(ending[: stop.start()]) for c in closings):
            if sampled[-1] == self._tokenizer.convert_tokens_to_ids(stop[0]):
                return sampled, stop[0], ending[stop.end() :]
            return body, MARK, ending[stop.start() :]
        return None if calls else (body, MARK, ending)

    def _has_stop(self, sampled: Ids) -> bool:
        return len(sampled) > 0 and int(sampled[-1]) in self.stop_ids

    def _without_stop(self, sampled: Ids) -> Ids:
        return sampled[:-1] if self._has_stop(sampled) else sampled

    def _check_text(self, value: Any) -> None:
        """Raises ValueError at what would make a row bad. It is no misuse: a tool may have written it."""
        text = json.dumps(value, ensure_ascii=False, default=str)
        text.encode()  # half of a character cannot be tokenized
        if self._forbidden and (found := self._forbidden.search(text)):
            raise ValueError(f"a message holds {found[0]}, which this tokenizer reads as text in generation; remove it")

    @cached_property
    def _is_local(self) -> bool:
        """Whether the template writes a turn alike however many came before it. Some number the calls."""
        answer: Message = {"role": "assistant", "content": "Yes", "reasoning_content": "So"}
        exchange = [QUESTION, CALLING, RESULT, CALLING, RESULT, answer]
        for turns in (exchange, [QUESTION, answer]):
            trials = [[*turns * rounds, QUESTION | {"content": _WORDS}, *turns[1:], QUESTION] for rounds in (1, 2, 3)]
            if len({self._template.attempt(trial).partition(_WORDS)[2] for trial in trials}) > 1:
                return False
        return True


def _recent(messages: list[Message], later: Sequence[Message]) -> list[Message]:
    """`messages` without the turns that `later` cannot make a template rewrite, so that a turn's cost does not grow.

    A question may rewrite all since the last question. One more turn is kept, for templates that look back.
    """
    start = len(messages) - 1
    if any(message["role"] != "tool" for message in later):
        start = next((index for index in range(start, 0, -1) if messages[index]["role"] == "user"), 0)
    start = next((index for index in range(start - 1, 0, -1) if messages[index]["role"] == "assistant"), 0)
    first = next(index for index, message in enumerate(messages) if message["role"] == "assistant")
    return [*messages[:first], *messages[max(first, start) :]]
