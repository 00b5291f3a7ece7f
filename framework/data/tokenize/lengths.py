"""An example's length, and the ways to bring it within a limit: pieces, truncation, and abridging a huge row."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from framework.data.example import Continuation, Example
from framework.data.picture import PICTURE
from framework.data.rows.messages import END_THINK, Message, is_trained
from framework.data.rows.shapes import Row

HUGE = 2**20  # characters in a row

_FRAME = 8  # tokens that a cut leaves beside a picture, among which are those that open and close it
_MARGIN = 256  # tokens beside a cut, which it may change
# A run of one letter, or of digits, is tokenized in equal steps from its start. Losing a multiple of this keeps step.
_PERIOD = 2**8 * 3 * 5 * 7


def sequence_length(example: Example) -> int:
    """The tokens in an example's prompt and its longest continuation."""
    return len(example.prompt) + max((len(continuation.ids) for continuation in example.continuations), default=0)


def trimmed(continuation: Continuation, limit: int | None = None) -> Continuation:
    """`continuation` up to its last trained token within `limit`. It is empty if there is none."""
    trained = np.flatnonzero(continuation.trained[:limit])
    return continuation.cut(0, trained[-1] + 1 if len(trained) else 0)


def in_pieces(text: Example, limit: int, lead: Sequence[int]) -> list[Example]:
    """Cuts a text into sequences of at most `limit` tokens, which together train each of its tokens once.

    A later piece's prompt is `lead`, which the tokenizer puts before every text, and the token that precedes the piece.
    So `<s> a b c d e </s>` within 4 tokens is `<s> | a b c`, `<s> c | d e` and `<s> e | </s>`.
    """
    (whole,), found, prompt, start = text.continuations, [], text.prompt, 0
    while start < len(whole.ids):
        end = start + limit - len(prompt)
        piece = trimmed(whole.cut(start, end))
        if len(piece.ids):
            found.append(replace(text, prompt=prompt, continuations=(piece,)))
        prompt, start = np.array([*lead, *whole.ids[end - 1 : end]], np.int32), end
    return found


def truncated(example: Example, limit: int) -> Example:
    """Cuts whichever of prompt and continuations takes more than its half of `limit`.

    A prompt loses its middle, since its start holds the BOS and instructions, and its end the question and the
    assistant's header. A continuation loses its end, and gets no terminator: it did not stop there.

    A prompt with pictures loses the middle of its longest text, or nothing if that is too short, and so may stay too
    long. A continuation ends at a trained token, which is never inside a picture.
    """
    prompt = example.prompt
    keep = min(len(prompt), max(limit - (sequence_length(example) - len(prompt)), (limit + 1) // 2))
    head = keep // 2
    if PICTURE in example.inputs:
        edges = np.array([-1, *np.flatnonzero(example.inputs[PICTURE][:, 0]), len(prompt)])
        gap = np.diff(edges).argmax()
        spare = edges[gap + 1] - edges[gap] - 1 - (len(prompt) - keep)
        head, keep = (edges[gap] + 1 + spare // 2, keep) if spare >= 2 * _FRAME else (0, len(prompt))
    lost = slice(head, head + len(prompt) - keep)
    inputs = {name: np.delete(values, lost, 0) for name, values in example.inputs.items()}
    continuations = tuple(trimmed(continuation, max(limit - keep, 0)) for continuation in example.continuations)
    return replace(example, prompt=np.delete(prompt, lost), continuations=continuations, inputs=inputs)


def characters(row: Row) -> int:
    return sum(map(len, _strings([row.prompt, *row.sides, row.tools])))


class Abridger:
    """Cuts the middles out of a huge row, so that they are never rendered or tokenized.

    Truncation keeps at most `limit` tokens from either end of a prompt, and from the start of a continuation. So a text
    or a conversation that keeps more than that at both ends gives the same example, and is as surely too long.
    """

    def __init__(self, ids: Callable[[str], list[int]], limit: int) -> None:
        self._ids, self._enough = ids, limit + _MARGIN

    def row(self, row: Row) -> Row:
        if row.form == "chat":
            row = replace(row, prompt=self._prompt(row.prompt), sides=tuple(map(self._side, row.sides)))
            sides = tuple([self._value(message) for message in side] for side in row.sides)
            return replace(row, prompt=list(map(self._value, row.prompt)), sides=sides, tools=self._value(row.tools))
        return replace(row, prompt=self._text(row.prompt), sides=tuple(map(self._text, row.sides)))

    def _prompt(self, messages: list[Message]) -> list[Message]:
        return _without(messages, self._enough_of(messages), len(messages) - self._enough_of(messages[::-1]))

    def _side(self, messages: list[Message]) -> list[Message]:
        """Of a side's end, only its last trained turn matters."""
        last = max((index for index, message in enumerate(messages) if is_trained(message)), default=0)
        return _without(messages, self._enough_of(messages[:last]), last)

    def _enough_of(self, messages: list[Message]) -> int:
        """How many messages hold enough tokens, counting only what every template keeps of an earlier turn."""
        tokens = 0
        for count, message in enumerate(messages, 1):
            calls = [call["function"]["arguments"] for call in message.get("tool_calls", ())]
            for text in _strings(calls or message["content"]):
                text = text.rpartition(END_THINK)[2].strip()
                tokens += len(self._ids(text[: 8 * self._enough])) - 1
                if tokens >= self._enough:
                    return count
        return len(messages)

    def _value(self, value: Any) -> Any:
        """A message or a part of one. An item of a JSON list or object is at least one token."""
        if isinstance(value, list):
            return [self._value(item) for item in self._ends(value)]
        if isinstance(value, dict):
            return {key: self._value(value[key]) for key in self._ends(list(value))}
        return self._text(value) if isinstance(value, str) else value

    def _ends(self, items: list[Any]) -> list[Any]:
        return items[: self._enough] + items[-self._enough :] if len(items) > 2 * self._enough else items

    def _text(self, text: str) -> str:
        """Cuts each stretch apart, since a template may leave out a thought, or the white space around a text."""
        if len(text) <= 16 * self._enough:
            return text
        thought, tag, answer = text.partition(END_THINK)
        return "".join(map(self._stretch, (*_with_spaces_apart(thought), tag, *_with_spaces_apart(answer))))

    def _stretch(self, text: str) -> str:
        start = self._span(lambda size: text[:size], len(text))
        end = len(text) - self._span(lambda size: text[-size:], len(text) - start)
        if end <= start:
            return text
        word = max(start, text.rfind(" ", start, end), text.rfind("\n", start, end))  # the one that `end` lies in
        return text[:start] + text[word : word + (end - word) % _PERIOD] + text[end:]

    def _span(self, piece: Callable[[int], str], most: int) -> int:
        """The size of a piece that has enough tokens, or `most` if there is none."""
        size = self._enough // 4
        while size < most and (tokens := len(self._ids(piece(size)))) < self._enough:
            size = int(size * min(1.2 * self._enough / max(tokens, 1), 32))
        return min(size, most)


def _without(messages: list[Message], start: int, end: int) -> list[Message]:
    """`messages` less whole turns between `start` and `end`, so that calls keep their results and roles alternate."""
    answers = [index for index in range(start, min(end + 1, len(messages))) if messages[index]["role"] == "assistant"]
    if not answers:
        return messages[:start] + messages[max(start, end) :]
    turns = [messages[first:last] for first, last in itertools.pairwise(answers)]
    # Templates write the turns before the last question differently from those after it.
    asking = [turn for turn in turns if any(message["role"] == "user" for message in turn)]
    return [*messages[: answers[0]], *(asking[-1] if asking else ()), *messages[answers[-1] :]]


def _with_spaces_apart(text: str) -> Iterable[str]:
    start = len(text) - len(text.lstrip())
    end = max(start, len(text.rstrip()))
    return text[:start], text[start:end], text[end:]


def _strings(value: Any) -> Iterator[str]:
    """The texts in a structure. A number counts as its digits."""
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
    elif value is not None:
        yield str(value)
