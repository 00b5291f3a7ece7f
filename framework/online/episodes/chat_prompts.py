"""A conversation's prompt: rendered whole, or appended to a turn that was sampled.

To append, the template writes the conversation before the turn, and again with the turn and what follows it:

    before   <user>2+2?<end><assistant>
    after    <user>2+2?<end><assistant>{"sum": [2, 2]}<end><tool>4<end><assistant>
    sampled                            {"sum":[2,2]}<end>

If `after` starts with `before` and has all that the turn said, the text beyond the turn's end goes after the sampled
ids, however they spell it. Otherwise the template has rewritten history, and the prompt branches off where it did.
"""

import copy
import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from framework.data.example import Ids
from framework.data.read.raw_row import BadRow
from framework.data.rows.messages import END_THINK, THINK, Message, common_start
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
        tokenizer = vocabulary.tokenizer
        self._template, self._text = template, TextEncoder(vocabulary)
        special, stops = special_tokens(tokenizer), self._text.stops
        openers = template.openers(special, stops) if tokenizer.chat_template else []
        self.stop_ids: tuple[int, ...] = (*vocabulary.stop_ids, *tokenizer.convert_tokens_to_ids(openers))
        self._stop = any_of([*stops, *openers])
        self._special_ids = np.array(tokenizer.convert_tokens_to_ids([*special, *stops]), np.int32)
        self._turns, self._answers = Turns(vocabulary, template), Answers(vocabulary, template)

    def exceed(self, messages: list[Message], limit: int) -> bool:
        """Whether a part of `messages` shows that they have more than `limit` tokens. It costs about that many."""
        given = (
            message["content"] for message in messages if message["role"] != "assistant"
        )  # thoughts may be dropped
        return self._text.exceeds("".join(str(content).strip() for content in given), limit)

    def rendered(self, conversation: Conversation) -> Ids:
        """The prompt that a row with this conversation has."""
        messages, tools, variables = conversation
        _check_text([messages, tools])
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
        _check_text(later)
        if not later:
            return conversation, np.concatenate([turn.prompt, self._without_stop(turn.sampled)], dtype=np.int32)
        try:
            ids = self._continued(turn, later)
            return conversation, self.rendered(conversation) if ids is None else ids
        except BadRow as fault:  # no misuse either: some templates refuse an empty answer
            raise ValueError(f"the conversation cannot go on from the model's reply: {fault}") from None

    def _continued(self, turn: SampledTurn, later: list[Message]) -> Ids | None:
        """The prompt, from as many of the turn's ids as the template keeps; None if it must be rendered whole."""
        messages, tools, variables = turn.conversation
        *context, said = map(self._answers.tidied, _recent(messages, later) if self._is_local else messages)

        def prompt_after(*more: Message) -> str:
            row = Row("chat", "chat", [*context, *more], tools=tools, template_kwargs=variables)
            return self._turns.prompt(row, set())

        if not context:
            return None
        before, after = prompt_after(), prompt_after(said, *later)
        if not after.startswith(before):
            return self._branched(turn.prompt, before, after)
        text = self._answers.letters.decode(turn.sampled.tolist())
        if after.startswith(text, len(before)) and not turn.begun:
            return self._with_text([turn.prompt, turn.sampled], text or before, after[len(before) + len(text) :])
        outline, marks = self._outline(said, text, turn.sampled)
        written = prompt_after(outline, *later)[len(before) :]
        if all(mark in written for mark in marks):
            ending = written.partition(MARK)[2].rpartition(_WORDS)[2]
            if (ids := self._closed(turn, ending, "tool_calls" in said)) is not None:
                return ids
        return self._branched(turn.prompt, before, after)

    def _branched(self, prompt: Ids, before: str, after: str) -> Ids | None:
        """`prompt` up to the last special token that `before` and `after` share, and then the rest of `after`."""
        shared, tokens = len(common_start(before, after)), list(self._answers.special.finditer(before))
        back = 1 + sum(token.end() > shared for token in tokens)
        places = np.flatnonzero(np.isin(prompt, self._special_ids))
        if back > min(len(tokens), len(places)):
            return None
        token, place = tokens[-back], places[-back]
        if self._answers.letters.decode(prompt[place:].tolist()) != before[token.start() :]:
            return None
        return self._with_text([prompt[: place + 1]], token[0], after[token.end() :])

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
        return outline, [MARK, thought, words, *[END_THINK] * (closed and END_THINK in text)]

    def _closed(self, turn: SampledTurn, ending: str, calls: bool) -> Ids | None:
        """A turn and then `ending`, which is all that the template writes after its last word or argument."""
        body, stopped = [turn.prompt, self._without_stop(turn.sampled)], self._has_stop(turn.sampled)
        stop, usual = self._stop.search(ending), self._template.ending()
        if not (stop and any(own.startswith(ending[: stop.start()]) for own in (usual, self._template.ending(1)))):
            return None if calls else self._with_text(body, MARK, ending)
        # Any stop token may stand for the usual one, but not for one that says who speaks next.
        if stopped and stop[0] in usual:
            return self._with_text([turn.prompt, turn.sampled], stop[0], ending[stop.end() :])
        return self._with_text(body, MARK, ending[stop.start() :] if calls or stopped else ending)

    def _with_text(self, parts: list[Ids], before: str, text: str) -> Ids:
        """`parts`, whose text ends in `before`, and then the ids of `text`."""
        return np.concatenate([*parts, np.array(self._text.following(before, text)[0], np.int32)], dtype=np.int32)

    def _has_stop(self, sampled: Ids) -> bool:
        return len(sampled) > 0 and int(sampled[-1]) in self.stop_ids

    def _without_stop(self, sampled: Ids) -> Ids:
        return sampled[:-1] if self._has_stop(sampled) else sampled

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


def _check_text(value: Any) -> None:
    """Raises ValueError at half of a character, which cannot be tokenized. A tool may have written it."""
    json.dumps(value, ensure_ascii=False, default=str).encode()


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
