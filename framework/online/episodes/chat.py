"""Messages to a prompt's ids, and a sample to the assistant's message, over the turns of an episode.

Text does not lead back to the ids that were sampled, nor a parsed call to its text. So a session remembers each sample,
and when its message comes back in a later call, the prompt is the old prompt, the sample, and the ids of what is new.
"""

import copy
import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from framework.config.data import DataConfig
from framework.data.example import Ids
from framework.data.read.raw_row import BadRow, quoted
from framework.data.rows.messages import (
    END_THINK,
    MESSAGE_KEYS,
    THINK,
    Message,
    common_start,
    read_messages,
    read_tools,
)
from framework.data.rows.shapes import Row
from framework.data.tokenize.template import CALLING, MARK, QUESTION, RESULT, Template, any_of
from framework.data.tokenize.text import TextEncoder
from framework.data.tokenize.turns import Answers, Turns
from framework.data.tokenize.vocabulary import Vocabulary, special_tokens
from framework.errors import UserError
from framework.online.episodes.parsing import ReplyParser
from framework.online.generation import Sample

Tools = Sequence[Mapping[str, Any]] | None

_THOUGHT, _WORDS = "\ue000thought\ue000", "\ue000words\ue000"


class PromptTooLong(ValueError):
    """Says that a call's messages are so far beyond its limit that they were not all read."""


@dataclass(frozen=True, eq=False)
class Reply:
    """The model's answer to one chat call."""

    message: Message  # `role` and `content`, and perhaps `reasoning_content` and `tool_calls`
    prompt: Ids
    sample: Sample
    malformed: str | None = None  # why a tool call could not be read; the message then has it as content


class ChatFormat:
    """How a run's model is prompted with messages, and how its samples are read. A rank has one."""

    def __init__(self, vocabulary: Vocabulary, data: DataConfig) -> None:
        self._template = template = Template(vocabulary.tokenizer, data.chat_template_kwargs, data.date)
        self._writer = PromptWriter(vocabulary, template)
        self.stop_ids = self._writer.stop_ids  # the vocabulary's, and those that end a turn by opening the next
        self._parser = ReplyParser(replace(vocabulary, stop_ids=self.stop_ids), template, data.chat_template is None)

    @property
    def tool_fault(self) -> str | None:
        """Why the model cannot be given tools, and what to do about it; None if it can."""
        return self._parser.tool_fault

    def require_tools(self) -> None:
        """Raises UserError unless the chat template can write tool use, and the model's calls can be read."""
        if fault := self.tool_fault:
            raise UserError(fault)

    @property
    def feedback_role(self) -> str:
        """The role of a message that answers a malformed call. Some templates take no result without a call."""
        return "tool" if self._template.writes_stray_results else "user"

    def session(self) -> "ChatSession":
        """A new episode's memory of its turns."""
        return ChatSession(self._writer, self._parser, self._template)


class Entry(NamedTuple):
    """A message in standard form, and a digest of all that was said up to and with it.

    The digest leaves out reasoning, which clients drop, and the ids of calls, which they replace.
    """

    message: Message
    key: bytes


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


class _Call(NamedTuple):
    """What a prompt was made from."""

    settings: str  # the tools and the template's variables
    entries: list[Entry]  # the messages as the agent gave them
    conversation: Conversation  # the same, with earlier replies as they were sampled


class _Known(NamedTuple):
    """A reply that a later call may hold."""

    entries: list[Entry]  # its call's messages, and then itself
    turn: SampledTurn
    message: Message  # the very object that the agent was given


class ChatSession:
    """The chat calls of one episode, which may branch from any earlier reply. One thread at a time may use a format."""

    def __init__(self, writer: "PromptWriter", parser: ReplyParser, template: Template) -> None:
        self._writer, self._parser, self._reader = writer, parser, HistoryReader(template)
        self._calls: dict[bytes, list[_Call]] = defaultdict(list)  # by the digest of the prompt
        self._replies: dict[tuple[str, bytes], list[_Known]] = defaultdict(list)  # by settings and the last entry's key

    def prompt(
        self,
        messages: Sequence[Message],
        tools: Tools,
        template_kwargs: Mapping[str, Any] | None = None,
        limit: int | None = None,
    ) -> Ids:
        """The ids from which the model answers `messages`. A last message of the assistant's is continued.

        Raises PromptTooLong rather than tokenize many times `limit`. A prompt that is given may still be longer.
        """
        if tools and (refusal := self._parser.tool_fault):
            raise UserError(refusal)
        try:
            call, ids = self._prompt(messages, tools, template_kwargs or {}, limit)
        except BadRow as fault:
            raise UserError(f"the messages of a chat call cannot be made into a prompt: {fault}") from None
        self._calls[_digest(ids)].append(call)
        return ids

    def reply(self, messages: Sequence[Message], tools: Tools, prompt: Ids, sample: Sample) -> Reply:
        """Reads the sample that was drawn for an earlier `prompt(messages, tools)`, and remembers it."""
        call = self._call_of(prompt, messages)
        parsed, malformed = self._parser.parse(prompt, sample, call.conversation.tools)
        for number, tool_call in enumerate(parsed.get("tool_calls", ())):
            # Nine letters and digits, as Mistral's templates demand.
            tool_call["id"] = f"c{_digest(prompt, sample.ids, bytes([number % 256])).hex()[:8]}"
        turn, message = self._writer.turn(call.conversation, parsed, prompt, sample.ids)
        entries = [*call.entries, self._reader.following(call.entries[-1], message)]
        self._replies[call.settings, entries[-1].key].append(_Known(entries, turn, message))
        return Reply(message, prompt, sample, malformed)

    def _prompt(
        self, messages: Sequence[Message], tools: Tools, variables: Mapping[str, Any], limit: int | None
    ) -> tuple[_Call, Ids]:
        entries = self._reader.read(messages)
        settings = json.dumps([read_tools(list(tools)) if tools else None, dict(variables)], default=str)
        known = self._latest_reply(settings, entries, messages)
        later = entries[len(known.entries) :] if known else entries
        if limit is not None and self._writer.exceed([entry.message for entry in later], limit):
            raise PromptTooLong(f"prompt is too long: it has more than {limit:,} tokens")
        if known is None:
            conversation = Conversation([entry.message for entry in entries], json.loads(settings)[0], dict(variables))
            return _Call(settings, entries, conversation), self._writer.rendered(conversation)
        conversation, ids = self._writer.extended(known.turn, [entry.message for entry in later])
        return _Call(settings, [*known.entries, *later], conversation), ids

    def _latest_reply(self, settings: str, entries: list[Entry], messages: Sequence[Message]) -> _Known | None:
        """The last of the messages that is a reply of this session's, after the messages that it answered."""
        for index in reversed(range(len(entries))):
            replies = self._replies.get((settings, entries[index].key), ())
            if same := [known for known in replies if _has_same_reasoning(entries, known.entries)]:
                return min(same, key=lambda known: _unlikeness(known, entries[index], messages))
        return None

    def _call_of(self, prompt: Ids, messages: Sequence[Message]) -> _Call:
        """Different messages may give one prompt, and an agent may have changed its list while it waited."""
        calls = self._calls[_digest(prompt)]
        if len({call.entries[-1].key for call in calls}) == 1:
            return calls[-1]
        key = self._reader.read(messages)[-1].key
        return next((call for call in calls if call.entries[-1].key == key), calls[-1])


def _unlikeness(known: _Known, given: Entry, messages: Sequence[Message]) -> tuple[Any, ...]:
    """Ranks samples that read alike: by what still tells them apart, and then by their ids, never by their timing."""
    own, turn = known.entries[-1].message, known.turn
    return (
        not any(message is known.message for message in messages),
        own.get("tool_calls") != given.message.get("tool_calls"),  # only their ids can differ
        own.get("reasoning_content") != given.message.get("reasoning_content"),
        turn.sampled.tobytes(),
        turn.prompt.tobytes(),
    )


def _digest(*parts: Ids | bytes) -> bytes:
    return hashlib.sha256(b"".join(part if isinstance(part, bytes) else part.tobytes() for part in parts)).digest()


class HistoryReader:
    """The reader of one episode's messages. Those that the last call also started with are not read again."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._last: list[tuple[Any, list[Entry]]] = []  # a copy of each message as it was given, and how it reads

    def read(self, messages: Sequence[Message]) -> list[Entry]:
        if not isinstance(messages, list | tuple) or not messages:
            raise BadRow(f"they should be a list of one or more dicts, not {quoted(messages)}")
        entries: list[Entry] = []
        for index, given in enumerate(messages):
            if index == len(self._last) or self._last[index][0] != given:
                del self._last[index:]
                kept = copy.deepcopy(given)
                self._last.append((kept, self._entries(entries[-1].key if entries else b"", kept, index)))
            entries += self._last[index][1]
        return entries

    def following(self, last: Entry, message: Message) -> Entry:
        """The entry that a reply will have when it comes back."""
        return self._entries(last.key, copy.deepcopy(message), 0)[0]

    def _entries(self, key: bytes, given: Any, index: int) -> list[Entry]:
        """Some formats put several messages into one."""
        if isinstance(given, Mapping) and given.get("role") == "assistant":
            given = {name: value for name, value in given.items() if value is not None}
            given |= {"content": given.get("content") or ""}
        entries = []
        for message in read_messages([given], f"messages[{index}:]", set()):
            key = hashlib.sha256(key + self._meaning(message).encode()).digest()
            entries.append(Entry(message, key))
        return entries

    def _meaning(self, message: Message) -> str:
        role, calls = message["role"], [call["function"] for call in message.get("tool_calls", ())]
        others = {name: message[name] for name in message.keys() - MESSAGE_KEYS if self._template.reads(role, name)}
        content = message["content"] if isinstance(message["content"], str) else [str(message["content"])]
        return json.dumps([role, content, calls, others], sort_keys=True, default=str)


def _has_same_reasoning(given: Sequence[Entry], known: Sequence[Entry]) -> bool:
    """Whether each of the first messages of `given` has the reasoning that it has in `known`, or none."""
    return all(
        mine.message.get("reasoning_content") in (None, theirs.message.get("reasoning_content"))
        for mine, theirs in zip(given, known, strict=False)
    )


class PromptWriter:
    """Writes a conversation's prompt: whole, or appended to a turn that was sampled.

    To append, the template writes the conversation before the turn, and again with the turn and what follows it:

        before   <user>2+2?<end><assistant>
        after    <user>2+2?<end><assistant>{"sum": [2, 2]}<end><tool>4<end><assistant>
        sampled                            {"sum":[2,2]}<end>

    If `after` starts with `before` and has all that the turn said, the text beyond the turn's end goes after the
    sampled ids, however they spell it. Otherwise the template has rewritten history, and the prompt branches off
    where it did.
    """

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
        # A template may drop the assistant's thoughts.
        given = (message["content"] for message in messages if message["role"] != "assistant")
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
