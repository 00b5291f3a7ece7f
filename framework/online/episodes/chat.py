"""Messages to a prompt's ids, and a sample to the assistant's message, over the turns of an episode.

Text does not lead back to the ids that were sampled, nor a parsed call to its text. So a session remembers each sample,
and when its message comes back in a later call, the prompt is the old prompt, the sample, and the ids of what is new.
Only what is new is read, rendered and tokenized, so a turn costs no more late in an episode than early.
"""

import copy
import hashlib
import itertools
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple, TypedDict

import numpy as np

from framework.config.data import DataConfig
from framework.data.example import Ids
from framework.data.picture import Picture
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
from framework.data.rows.pictures import SLOTS, as_parts, mark_of, marks_in
from framework.data.rows.shapes import Row
from framework.data.tokenize.pictures import Album, with_parts
from framework.data.tokenize.template import CALLING, MARK, QUESTION, RESULT, Template, any_of
from framework.data.tokenize.text import TextEncoder
from framework.data.tokenize.turns import Answers, Turns
from framework.data.tokenize.vocabulary import Vocabulary, special_tokens
from framework.errors import UserError
from framework.online.episodes.constraints import Choice, Json, ReplyForm, words_constraint
from framework.online.episodes.episode import EpisodeOver, Prompt
from framework.online.episodes.parsing import ReplyParser
from framework.online.generation import Constraint, Sample
from framework.system.redaction import masked

Tools = Sequence[Mapping[str, Any]] | None

_THOUGHT, _WORDS = "\ue000thought\ue000", "\ue000words\ue000"
_TRIAL_PICTURE = mark_of(Picture(1, b"", 0, size=(64, 64)))
_MOVED = "[picture below]"  # stays in a tool's result where the template cannot show a picture


class CallOptions(TypedDict, total=False):
    """What a call may ask for. The last three are spelt as for OpenAI's chat completions."""

    max_new_tokens: int | None  # lowers generation.max_new_tokens
    stop: str | Sequence[str]  # adds to generation.stop
    constraint: Constraint | None  # on the reply's words, which a thought may precede and calls may replace
    response_format: Any  # the same, for JSON
    tool_choice: Any
    parallel_tool_calls: bool


@dataclass(frozen=True, eq=False)
class Reply:
    """The model's answer to one call."""

    message: Message  # `role` and `content`, and perhaps `reasoning_content` and `tool_calls`
    prompt: Ids
    sample: Sample
    malformed: str | None = None  # why a tool call could not be read; the message then has it as content
    stop: str | None = None  # the call's stop string at which the content ends

    @property
    def words(self) -> str:
        """The content as an API gives it: without its stop string, which the sample keeps."""
        return str(self.message["content"].partition(self.stop)[0] if self.stop else self.message["content"])


def stop_strings(options: CallOptions) -> tuple[str, ...]:
    stop = options.get("stop") or ()
    strings = (stop,) if isinstance(stop, str) else tuple(stop)
    if not all(isinstance(string, str) and string for string in strings):
        raise UserError(f"an agent gave stop={stop!r}; give strings that are not empty")
    return strings


def _first_in(text: str, strings: Sequence[str]) -> str | None:
    return min((string for string in strings if string in text), key=text.index, default=None)


class ChatFormat:
    """How a run's model is prompted with messages, and how its samples are read. A rank has one."""

    def __init__(self, vocabulary: Vocabulary, data: DataConfig) -> None:
        tokenizer, self._pictures = vocabulary.tokenizer, vocabulary.pictures
        self._template = template = Template(tokenizer, data.chat_template_kwargs, data.date, self._pictures)
        self.sees = self._pictures is not None  # whether the model takes pictures
        self._writer = PromptWriter(vocabulary, template)
        self.stop_ids = self._writer.stop_ids  # the vocabulary's, and those that end a turn by opening the next
        vocabulary = replace(vocabulary, stop_ids=self.stop_ids)
        self._parser = ReplyParser(vocabulary, template, data.chat_template is None)
        self._form = lru_cache(64)(partial(ReplyForm, vocabulary, template))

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

    def steering(self, asked: "Conversation", options: CallOptions) -> tuple[Constraint | None, Sequence[str]]:
        """The constraint on a whole sample, and the further stop strings, that make a reply as `options` ask."""
        words = words_constraint(options.get("constraint"), options.get("response_format"))
        choice, many = Choice.of(options.get("tool_choice")), options.get("parallel_tool_calls") is not False
        tools, last = choice.allowed(asked.tools) if choice.required else asked.tools or [], asked.messages[-1]["role"]
        if not (words or choice.required) and (many or not tools):
            return None, ()
        form = self._form(last == "tool", json.dumps(asked.variables, default=str))
        if not (words or choice.required):
            return None, form.one_call_stops()
        if last == "assistant":
            raise UserError("a reply that the messages have begun cannot be constrained; leave that beginning out")
        # A function that is named is called once, as at OpenAI.
        return form.constraint(None if choice.required else words, tools, many and len(choice.names or ()) != 1), ()

    def session(self, album: Album | None = None) -> "ChatSession":
        """A new episode's memory of its turns. `album` holds the episode's pictures."""
        return ChatSession(self._writer, self._parser, self._template, album or Album(self._pictures))


class Entry(NamedTuple):
    """A message in standard form, and a digest of all that was said up to and with it.

    The digest leaves out what clients change in a reply: its reasoning, which they drop; the ids of its calls; blanks
    around its words; and the order and spelling of arguments.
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


class ChatCall(NamedTuple):
    """A prompt, and what it was made from."""

    prompt: Prompt
    messages: list[Message]  # for the transcript: copies, with no secrets, and with references for pictures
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

    def __init__(self, writer: "PromptWriter", parser: ReplyParser, template: Template, album: Album) -> None:
        self._writer, self._parser, self._album = writer, parser, album
        self.reader = HistoryReader(template, album)
        self._replies: dict[tuple[str, bytes], list[_Known]] = defaultdict(list)  # by settings and the last entry's key
        self._texts: dict[str, Ids] = {}  # each plain prompt with its sample

    def call(
        self, messages: Sequence[Message], tools: Tools, variables: Json | None = None, limit: int | None = None
    ) -> ChatCall:
        """The prompt from which the model answers `messages`. A last message of the assistant's is continued.

        Raises EpisodeOver rather than tokenize many times `limit`. A prompt that is given may still be longer.
        """
        try:
            entries, copies = self.reader.read(messages)
            variables = dict(variables or {})
            settings = json.dumps([read_tools(list(tools)) if tools else None, variables], default=str)
            known = self._latest_reply(settings, entries, messages)
            later = entries[len(known.entries) :] if known else entries
            new = [entry.message for entry in later]
            if known:
                new = _with_own_ids(new, entries[len(known.entries) - 1].message, known.entries[-1].message)
            new = self._writer.with_visible_pictures(new)
            # Not the assistant's, since a template may drop its thoughts.
            given = "".join(str(message["content"]).strip() for message in new if message["role"] != "assistant")
            if limit is not None and self._writer.text.exceeds(given, limit):
                raise EpisodeOver("context")
            if known is None:
                conversation = Conversation(new, json.loads(settings)[0], variables)
                ids = self._writer.rendered(conversation)
            else:
                entries, (conversation, ids) = [*known.entries, *later], self._writer.extended(known.turn, new)
            prompt = Prompt(ids)
            if shown := self._album.pictures and self._album.shown(conversation.messages):
                prompt = Prompt(ids, self._album.inputs(ids, conversation.messages), {each.key: each for each in shown})
        except BadRow as fault:
            raise UserError(f"the messages of a chat call cannot be made into a prompt: {fault}") from None
        return ChatCall(prompt, copies, settings, entries, conversation)

    def reply(self, call: ChatCall, sample: Sample, stop: Sequence[str] = ()) -> Reply:
        """Reads the sample that was drawn for a call, and remembers it in each form in which it may come back."""
        prompt = call.prompt.ids
        parsed, malformed = self._parser.parse(prompt, sample, call.conversation.tools)
        for number, tool_call in enumerate(parsed.get("tool_calls", ())):
            # Nine letters and digits, as Mistral's templates demand.
            digest = hashlib.sha256(prompt.tobytes() + sample.ids.tobytes() + bytes([number % 256]))
            tool_call["id"] = f"c{digest.hexdigest()[:8]}"
        turn, message = self._writer.turn(call.conversation, parsed, prompt, sample.ids)
        reply = Reply(message, prompt, sample, malformed, _first_in(message["content"], stop))
        echoes = [(call.entries, message), *[(call.entries, message | {"content": reply.words})] * bool(reply.stop)]
        if turn.begun:  # or in one message with its beginning
            asked = list(itertools.dropwhile(lambda entry: entry.message["role"] == "assistant", call.entries[::-1]))
            echoes += [(asked[::-1], turn.conversation.messages[-1])] * bool(asked)
        for before, echo in echoes:
            entries = [*before, self.reader.following(before[-1], echo)]
            self._replies[call.settings, entries[-1].key].append(_Known(entries, turn, message))
        return reply

    def text_prompt(self, text: str, limit: int) -> Ids:
        """The ids of a plain prompt. Where it starts with an earlier prompt and its sample, those keep theirs."""
        encoder, text = self._writer.text, masked(text)
        if encoder.exceeds(text, limit):
            raise EpisodeOver("context")
        if known := max(filter(text.startswith, self._texts), key=len, default=""):
            rest = encoder.following(known, text[len(known) :])[0]
            return np.concatenate([self._texts[known], np.array(rest, np.int32)])
        return np.array(encoder.opening(text), np.int32)

    def text_reply(self, text: str | None, prompt: Ids, sample: Sample, stop: Sequence[str]) -> Reply:
        """Reads the sample that was drawn for a plain prompt, and remembers it if that was given as `text`."""
        ids = self._writer.without_stop(sample.ids)
        words = self._writer.decoded(prompt, ids)
        if text is not None:
            self._texts[masked(text) + words] = np.concatenate([prompt, ids], dtype=np.int32)
        return Reply({"role": "assistant", "content": words}, prompt, sample, stop=_first_in(words, stop))

    def _latest_reply(self, settings: str, entries: list[Entry], messages: Sequence[Message]) -> _Known | None:
        """The last of the messages that is a reply of this session's, after the messages that it answered."""
        for index in reversed(range(len(entries))):
            replies = self._replies.get((settings, entries[index].key), ())
            if same := [known for known in replies if _has_same_reasoning(entries, known.entries)]:
                return min(same, key=lambda known: _unlikeness(known, entries[index], messages))
        return None


def _with_own_ids(later: list[Message], echo: Message, reply: Message) -> list[Message]:
    """`later`, whose results name the calls of `reply` in place of its echo's. Some templates look calls up by id."""
    pairs = zip(echo.get("tool_calls", ()), reply.get("tool_calls", ()), strict=True)
    ids = {str(theirs["id"]): own["id"] for theirs, own in pairs if "id" in theirs}
    results = list(itertools.takewhile(lambda message: message["role"] == "tool", later))
    renamed = [m | {"tool_call_id": own} if (own := ids.get(str(m.get("tool_call_id")))) else m for m in results]
    return [*renamed, *later[len(results) :]]


def _unlikeness(known: _Known, given: Entry, messages: Sequence[Message]) -> tuple[Any, ...]:
    """Ranks samples that read alike: by what still tells them apart, and then by their ids, never by their timing."""
    own, turn = known.entries[-1].message, known.turn
    return (
        not any(message is known.message for message in messages),
        own.get("tool_calls") != given.message.get("tool_calls"),  # only their ids can differ
        own.get("reasoning_content") != given.message.get("reasoning_content"),
        own["content"] != given.message["content"],
        turn.sampled.tobytes(),
        turn.prompt.tobytes(),
    )


class _Read(NamedTuple):
    """A message that has been read."""

    given: Any  # a copy
    entries: list[Entry]
    logged: list[Message]  # as a transcript has it


class HistoryReader:
    """The reader of one episode's messages. Those that the last call also started with are not read again."""

    def __init__(self, template: Template, album: Album) -> None:
        self._template, self._album = template, album
        self._last: list[_Read] = []
        self._marks: dict[str, str] = {}  # by URL, since a client sends all earlier pictures with each request

    def read(self, messages: Sequence[Message]) -> tuple[list[Entry], list[Message]]:
        """The messages' entries, and the messages as a transcript has them. Neither holds the environment's secrets."""
        if not isinstance(messages, list | tuple) or not messages:
            raise BadRow(f"they should be a list of one or more dicts, not {quoted(messages)}")
        entries: list[Entry] = []
        for index, given in enumerate(messages):
            if index == len(self._last) or self._last[index].given != given:
                del self._last[index:]
                self._last.append(self._read(entries[-1].key if entries else b"", copy.deepcopy(given), index))
            entries += self._last[index].entries
        return entries, [message for read in self._last[: len(messages)] for message in read.logged]

    def mark(self, picture: Any) -> str:
        """The text that stands for a picture in a message. No path is read. Raises BadRow with the cause."""
        if not isinstance(picture, str):
            return self._album.mark(picture)
        return self._marks.get(picture) or self._marks.setdefault(picture, self._album.mark(picture))

    def with_references(self, messages: Any) -> Any:
        """An agent's own transcript, with a reference in the place of each picture. All else stays as it is."""

        def logged(message: Any) -> list[Any]:
            with suppress(BadRow, UserError):
                if isinstance(message, Mapping) and isinstance(message.get("content"), list):
                    return self._read(b"", message, 0).logged
            return [message]

        return [own for message in messages for own in logged(message)] if isinstance(messages, list) else messages

    def _read(self, key: bytes, given: Any, index: int) -> _Read:
        entries = self._entries(key, safe := masked(given), index)
        standard = [entry.message for entry in entries]
        return _Read(given, entries, list(map(with_parts, standard)) if any(marks_in(standard)) else [safe])

    def following(self, last: Entry, message: Message) -> Entry:
        """The entry that a reply will have when it comes back."""
        return self._entries(last.key, copy.deepcopy(message), 0)[0]

    def _entries(self, key: bytes, given: Any, index: int) -> list[Entry]:
        """Some formats put several messages into one."""
        if isinstance(given, Mapping) and given.get("role") == "assistant":
            given = {name: value for name, value in given.items() if value is not None}
            given |= {"content": given.get("content") or ""}
        entries = []
        for message in read_messages([given], f"messages[{index}:]", set(), self.mark):
            if any(slot in str(message["content"]) for slot in SLOTS.values()):
                raise BadRow(f"messages[{index}] has a part for a picture, and no picture in it; use llm.picture(...)")
            key = hashlib.sha256(key + self._meaning(message).encode()).digest()
            entries.append(Entry(message, key))
        return entries

    def _meaning(self, message: Message) -> str:
        role, calls = message["role"], [call["function"] for call in message.get("tool_calls", ())]
        others = {name: message[name] for name in message.keys() - MESSAGE_KEYS if self._template.reads(role, name)}
        content = message["content"] if isinstance(message["content"], str) else [str(message["content"])]
        if role == "assistant":
            calls = json.loads(json.dumps(calls, default=str), parse_float=_number)
            content = message["content"].strip()
        return json.dumps([role, content, calls, others], sort_keys=True, default=str)


def _number(text: str) -> float:
    """JavaScript writes 1.0 as 1."""
    return int(number) if (number := float(text)).is_integer() else number


def _has_same_reasoning(given: Sequence[Entry], known: Sequence[Entry]) -> bool:
    """Whether each of the first messages of `given` has the reasoning that it has in `known`, or none."""
    return all(
        mine.message.get("reasoning_content", "").strip() in ("", theirs.message.get("reasoning_content", "").strip())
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
        self._template, self.text = template, TextEncoder(vocabulary)
        self._decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        special, stops = special_tokens(tokenizer), self.text.stops
        openers = template.openers(special, stops) if tokenizer.chat_template else []
        self.stop_ids: tuple[int, ...] = (*vocabulary.stop_ids, *tokenizer.convert_tokens_to_ids(openers))
        self._stop = any_of([*stops, *openers])
        self._special_ids = np.array(tokenizer.convert_tokens_to_ids([*special, *stops]), np.int32)
        self._turns, self._answers = Turns(vocabulary, template), Answers(vocabulary, template)
        self._sees, self._is_local = vocabulary.pictures is not None, lru_cache(64)(self._writes_turns_alike)

    def with_visible_pictures(self, messages: list[Message]) -> list[Message]:
        """`messages`, with tools' pictures in a user's message after the results, if only that can show them."""
        visible: list[Message] = []
        for of_tools, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
            turn = list(run)
            if of_tools and (marks := list(marks_in(turn))) and self._moves_tools_pictures:
                pictures = "".join(mark_of(Picture(key, b"", 0, size=size)) for key, size in marks)
                turn = [*map(_without_pictures, turn), {"role": "user", "content": pictures}]
            visible += turn
        return visible

    @cached_property
    def _moves_tools_pictures(self) -> bool:
        shown = {"content": _TRIAL_PICTURE}
        for moved, results in ((False, [RESULT | shown]), (True, [RESULT, QUESTION | shown])):
            if self._template.attempt([QUESTION, CALLING, *results], prompt=True):
                return moved
        raise UserError(
            "a tool returned a picture, which the chat template shows neither in a result nor in a user's message "
            "after one; set data.chat_template to one that does, or have the tool return text"
        )

    def rendered(self, conversation: Conversation) -> Ids:
        """The prompt that a row with this conversation has."""
        messages, tools, variables = conversation
        _check_text([messages, tools])
        text = self._turns.prompt(Row("chat", "chat", messages, tools=tools, template_kwargs=variables), set())
        return np.array(self.text.single_bos(self.text.ids(text)), np.int32)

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
            return conversation, np.concatenate([turn.prompt, self.without_stop(turn.sampled)], dtype=np.int32)
        try:
            ids = self._continued(turn, later)
            return conversation, self.rendered(conversation) if ids is None else ids
        except BadRow as fault:  # no misuse either: some templates refuse an empty answer
            raise ValueError(f"the conversation cannot go on from the model's reply: {fault}") from None

    def _continued(self, turn: SampledTurn, later: list[Message]) -> Ids | None:
        """The prompt, from as many of the turn's ids as the template keeps; None if it must be rendered whole."""
        messages, tools, variables = turn.conversation
        local = self._is_local(json.dumps(variables, default=str), self._sees and any(marks_in([*messages, *later])))
        *context, said = map(self._answers.tidied, _recent(messages, later) if local else messages)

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
        body, stopped = [turn.prompt, self.without_stop(turn.sampled)], self._has_stop(turn.sampled)
        stop, usual = self._stop.search(ending), self._template.ending()
        if not (stop and any(own.startswith(ending[: stop.start()]) for own in (usual, self._template.ending(1)))):
            return None if calls else self._with_text(body, MARK, ending)
        # Any stop token may stand for the usual one, but not for one that says who speaks next.
        if stopped and stop[0] in usual:
            return self._with_text([turn.prompt, turn.sampled], stop[0], ending[stop.end() :])
        return self._with_text(body, MARK, ending[stop.start() :] if calls or stopped else ending)

    def _with_text(self, parts: list[Ids], before: str, text: str) -> Ids:
        """`parts`, whose text ends in `before`, and then the ids of `text`."""
        return np.concatenate([*parts, np.array(self.text.following(before, text)[0], np.int32)], dtype=np.int32)

    def _has_stop(self, sampled: Ids) -> bool:
        return len(sampled) > 0 and int(sampled[-1]) in self.stop_ids

    def without_stop(self, sampled: Ids) -> Ids:
        return sampled[:-1] if self._has_stop(sampled) else sampled

    def decoded(self, prompt: Ids, sampled: Ids) -> str:
        """The text of a sample, with the first space that SentencePiece would drop without the token before it."""
        last = prompt[-1:].tolist()
        before, whole = self._decode(last), self._decode(last + sampled.tolist())
        return str(whole[len(before) :] if whole.startswith(before) else self._decode(sampled.tolist()))

    def _writes_turns_alike(self, variables: str, pictures: bool) -> bool:
        """Whether the template writes a turn alike whatever came before it. Some number the calls, or the pictures."""
        answer: Message = {"role": "assistant", "content": "Yes", "reasoning_content": "So"}
        questions = [QUESTION, *[QUESTION | {"content": _TRIAL_PICTURE}] * pictures]
        for turns, last in itertools.product(([CALLING, RESULT, CALLING, RESULT, answer], [answer]), questions):
            ending = [QUESTION | {"content": _WORDS}, *turns, last]
            trials = [[*[first, *turns] * rounds, *ending] for first in questions for rounds in (1, 2, 3)]
            texts = (self._template.attempt(trial, kwargs=json.loads(variables)) for trial in trials)
            if len({text.partition(_WORDS)[2] for text in texts}) > 1:
                return False
        return True


def _without_pictures(message: Message) -> Message:
    if not any(marks_in([message])):
        return message
    parts = as_parts(message["content"], lambda _: {"text": _MOVED})
    return message | {"content": "".join(part["text"] for part in parts)}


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
