"""Messages to a prompt's ids, and a sample to the assistant's message, over the turns of an episode.

Text does not lead back to the ids that were sampled, nor a parsed call to its text. So a session remembers each sample,
and when its message comes back in a later call, the prompt is the old prompt, the sample, and the ids of what is new.
"""

import hashlib
import json
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from framework.config.data import DataConfig
from framework.data.example import Ids
from framework.data.read.raw_row import BadRow
from framework.data.rows.messages import Message
from framework.data.rows.tools import read_tools
from framework.data.tokenize.template import Template
from framework.data.tokenize.vocabulary import Vocabulary
from framework.errors import UserError
from framework.online.episodes.chat_history import Entry, HistoryReader, has_same_reasoning
from framework.online.episodes.chat_parsing import ReplyParser
from framework.online.episodes.chat_prompts import Conversation, PromptWriter, SampledTurn
from framework.online.generation import Sample

Tools = Sequence[Mapping[str, Any]] | None


class PromptTooLong(ValueError):
    """Says that a call's messages are far beyond its limit. `tokens` is only a lower bound: they were not all read."""

    def __init__(self, limit: int) -> None:
        super().__init__(f"prompt is too long: it has more than {limit:,} tokens")
        self.tokens = limit + 1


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

    def require_tools(self) -> None:
        """Raises UserError unless the chat template can write tool use, and the model's calls can be read."""
        if fault := self._parser.tool_fault:
            raise UserError(fault)

    @property
    def feedback_role(self) -> str:
        """The role of a message that answers a malformed call. Some templates take no result without a call."""
        return "tool" if self._template.writes_stray_results else "user"

    def session(self) -> "ChatSession":
        """A new episode's memory of its turns."""
        return ChatSession(self, self._writer, self._parser, HistoryReader(self._template))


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
    """The chat calls of one episode, which may come from any thread and branch from any earlier reply."""

    def __init__(self, chat: ChatFormat, writer: PromptWriter, parser: ReplyParser, reader: HistoryReader) -> None:
        self._chat, self._writer, self._parser, self._reader = chat, writer, parser, reader
        self._calls: dict[bytes, list[_Call]] = defaultdict(list)  # by the digest of the prompt
        self._replies: dict[tuple[str, bytes], list[_Known]] = defaultdict(list)  # by settings and the last entry's key
        self._lock = threading.Lock()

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
        if tools:
            self._chat.require_tools()
        try:
            with self._lock:
                call, ids = self._prompt(messages, tools, template_kwargs or {}, limit)
                self._calls[_digest(ids)].append(call)
                return ids
        except BadRow as fault:
            raise UserError(f"the messages of a chat call cannot be made into a prompt: {fault}") from None

    def reply(self, messages: Sequence[Message], tools: Tools, prompt: Ids, sample: Sample) -> Reply:
        """Reads the sample that was drawn for an earlier `prompt(messages, tools)`, and remembers it."""
        with self._lock:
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
            raise PromptTooLong(limit)
        if known is None:
            conversation = Conversation([entry.message for entry in entries], json.loads(settings)[0], dict(variables))
            return _Call(settings, entries, conversation), self._writer.rendered(conversation)
        conversation, ids = self._writer.extended(known.turn, [entry.message for entry in later])
        return _Call(settings, [*known.entries, *later], conversation), ids

    def _latest_reply(self, settings: str, entries: list[Entry], messages: Sequence[Message]) -> _Known | None:
        """The last of the messages that is a reply of this session's, after the messages that it answered."""
        for index in reversed(range(len(entries))):
            replies = self._replies.get((settings, entries[index].key), ())
            if same := [known for known in replies if has_same_reasoning(entries, known.entries)]:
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
