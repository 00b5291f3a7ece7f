"""Reads the messages of an episode's calls, and keys each by the conversation up to it, however a client spells it."""

import copy
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from framework.data.read.raw_row import BadRow, quoted
from framework.data.rows.messages import MESSAGE_KEYS, Message, read_messages
from framework.data.tokenize.template import Template


class Entry(NamedTuple):
    """A message in standard form, and a digest of all that was said up to and with it.

    The digest leaves out reasoning, which clients drop, and the ids of calls, which they replace.
    """

    message: Message
    key: bytes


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


def has_same_reasoning(given: Sequence[Entry], known: Sequence[Entry]) -> bool:
    """Whether each of the first messages of `given` has the reasoning that it has in `known`, or none."""
    return all(
        mine.message.get("reasoning_content") in (None, theirs.message.get("reasoning_content"))
        for mine, theirs in zip(given, known, strict=False)
    )
