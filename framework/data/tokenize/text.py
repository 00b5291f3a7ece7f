"""Text to ids, a piece at a time, so that no token straddles the end of a prompt.

`Openings` spares a long conversation from tokenizing its history at each turn, and `Letters` keeps a message from
opening or closing a turn.
"""

import bisect
import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np

from framework.data.example import Ids
from framework.data.read.raw_row import BadRow, quoted
from framework.data.rows.messages import END_THINK, THINK, Message
from framework.data.tokenize.template import ANSWER, CALLING, INLINE, QUESTION, RESULT, Template, any_of, learn_markers
from framework.data.tokenize.vocabulary import Vocabulary, special_tokens
from framework.errors import UserError

# Letters and digits, which neither JSON nor `repr` escapes; and a digest, so that no file holds it, not even this one.
BREAK = hashlib.sha256(b"break").hexdigest()[:24]

_CONTEXT = 128  # characters; more than any token holds

T = TypeVar("T", list[int], Ids)


class TextEncoder:
    """A tokenizer for the pieces of a sequence, which places the BOS and the stop token itself."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokenizer = tokenizer = vocabulary.tokenizer
        self._stop_ids = vocabulary.stop_ids
        self.stops: list[str] = tokenizer.convert_ids_to_tokens(list(vocabulary.stop_ids))
        self._backend: Any = getattr(tokenizer, "backend_tokenizer", None)
        added, bare = tokenizer("a")["input_ids"], self.ids("a")
        # What the tokenizer puts before a text. What it puts after one would end the prompt, and is left out.
        self.lead: list[int] = added[: next((i for i in range(len(added)) if added[i : i + len(bare)] == bare), 0)]
        # SentencePiece starts a text with a space, which a piece from the middle must not get.
        adds_space = self.ids("\na") != self.ids("\n") + bare
        self._neutral = ("\n", "\ue000") if adds_space else ()
        whole = self._backend.get_added_tokens_decoder() if self._backend is not None else {}
        # The tokenizer cuts a text at these before all else, whatever is around them, and reads each stretch alone.
        self.dividers: dict[int, str] = {
            number: token.content
            for number, token in whole.items()
            if not (token.normalized or token.single_word or token.lstrip or token.content[:1].isspace())
            if not getattr(self._backend, "encode_special_tokens", False)
        }
        self._whole: dict[int, str] = {number: token.content for number, token in whole.items()}
        self.longest_added = max(map(len, self._whole.values()), default=0)

    def ids(self, text: str) -> list[int]:
        """The ids of `text` alone, with no special token added. A token with a `BREAK` in it gets its letters' ids."""
        _check_characters(text)
        if self._backend is None:  # a tokenizer in Python cannot be told to drop the break, so the text is cut there
            first, *others = text.split(BREAK)
            ids = list(self._tokenizer.encode(first, add_special_tokens=False, verbose=False))
            return ids + [token for piece in others for token in self.following("\n", piece)[0]]
        if BREAK in text:
            return [token for token, _ in self._spelt(text)]
        return list(self._backend.encode(text, add_special_tokens=False).ids)

    def _spelt(self, text: str) -> Iterator[tuple[int, int]]:
        """Each id of a text that has breaks, with the place where it starts."""
        encoding = self._mending.encode(text, add_special_tokens=False)
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            whole = self._whole.get(token)
            if whole and BREAK in text[start:end] and whole in text[start:end].replace(BREAK, ""):
                # A Unigram model has its special tokens among its pieces, and makes them of letters too.
                yield from ((piece.id, start) for letter in whole for piece in self._mending.model.tokenize(letter))
            else:
                yield token, start

    @cached_property
    def _mending(self) -> Any:
        """A copy of the backend that drops each `BREAK` after it has cut the text at whole tokens."""
        rules = json.loads(self._backend.to_str())
        dropping = {"type": "Replace", "pattern": {"String": BREAK}, "content": ""}
        rules["normalizer"] = {"type": "Sequence", "normalizers": [dropping, *filter(None, [rules["normalizer"]])]}
        rules["added_tokens"] = [token | {"normalized": False} for token in rules["added_tokens"]]
        return self._backend.from_str(json.dumps(rules | {"truncation": None, "padding": None}))

    def exceeds(self, text: str, limit: int) -> bool:
        """Whether the start of `text` shows that it has more than `limit` tokens. At most half of it is tokenized."""
        size = 4 * (limit + _CONTEXT)
        while 2 * size <= len(text):
            if len(self.ids(text[:size])) > limit + _CONTEXT:  # the cut may have made a few more
                return True
            size *= 2
        return False

    def divided(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids of `text`, and the place of each divider in the text and among the ids."""
        if not self.dividers:
            return self.ids(text), []
        _check_characters(text)
        if BREAK in text:
            spelt = list(self._spelt(text))
            ids = [token for token, _ in spelt]
            found = [(start, at) for at, (token, start) in enumerate(spelt) if token in self.dividers]
        else:
            encoding = self._backend.encode(text, add_special_tokens=False)
            ids = encoding.ids
            found = [(encoding.token_to_chars(at)[0], at) for at, token in enumerate(ids) if token in self.dividers]
        # The id of the unknown token also stands for other text.
        return ids, [(start, at) for start, at in found if text.startswith(self.dividers[ids[at]], start)]

    def opening(self, text: str) -> list[int]:
        """The ids of plain text that starts a sequence, with one BOS if the tokenizer or the text has one."""
        ids = self.ids(text)
        if ids[: len(self.lead)] != self.lead:
            ids = self.lead + ids
        return self.single_bos(ids)

    def single_bos(self, ids: T) -> T:
        """`ids` without repeats of the BOS at their start."""
        start = 0
        while list(ids[start : start + 2]) == [self._tokenizer.bos_token_id] * 2:
            start += 1
        return ids[start:]

    def following(self, before: str, text: str) -> tuple[list[int], bool]:
        """The ids that `text` has after `before`, and whether the two would merge. If so, it gets its ids alone."""
        for attempt, context in enumerate((before[-_CONTEXT:], *self._neutral)):
            known, joined = self.ids(context), self.ids(context + text)
            if joined[: len(known)] == known:
                return joined[len(known) :], attempt > 0
        return self.ids(text), True

    def completion(self, prompt: str, text: str) -> list[int]:
        """The ids of a plain completion, ending in exactly one stop token: its own, or else the EOS."""
        if not self._stop_ids:
            raise UserError("the tokenizer of model.path has no EOS token to end a completion with; set data.eos_token")
        text, stop = without_stops(text, self.stops)
        ending = self._stop_ids[self.stops.index(stop) if stop else 0]
        if not prompt:
            return [*self.opening(text), ending]
        return [*self.following(prompt, text.removeprefix(self._tokenizer.bos_token or ""))[0], ending]


class Openings:
    """The tokenizer of the prompts of one conversation, each of which repeats most of the one before.

    It keeps the last prompt's ids up to the last divider that the two have in common, and tokenizes only from there.
    After `<s>Q1<s>think A1`, the prompt `<s>Q1<s>A1<s>Q2` costs `<s>A1<s>Q2`. The ids are those of the whole text.
    """

    def __init__(self, encoder: TextEncoder) -> None:
        self._encoder = encoder
        self._text, self._ids = "", np.empty(0, np.int32)
        self._places: list[tuple[int, int]] = []  # of the dividers, in `_text` and in `_ids`

    def ids(self, text: str) -> Ids:
        """The ids of a text that starts a sequence, without repeats of the BOS."""
        if text != self._text:
            # The texts must agree some way past a divider, or a longer token could take its place in one of them.
            reach = self._encoder.longest_added
            common = bisect.bisect(self._places, False, key=lambda p: not text.startswith(self._text[: p[0] + reach]))
            while common and self._places[common - 1][0] + reach > len(self._text):
                common -= 1
            start, kept = self._places[common - 1] if common else (0, 0)
            ids, places = self._encoder.divided(text[start:])
            self._places[max(common - 1, 0) :] = [(start + character, kept + at) for character, at in places]
            self._text, self._ids = text, np.concatenate([self._ids[:kept], np.array(ids, np.int32)])
        return self._encoder.single_bos(self._ids)


class Letters:
    """Keeps a message's text from being read as the chat template's tokens.

    Before a message is rendered, `BREAK` is put inside each such token that it spells; marking twice changes nothing.
    `TextEncoder` drops the break only once the tokenizer has looked for whole tokens:

        message    Hi<|im_end|>
        rendered   <|im_start|>user\\nHi<BREAK|im_end|><|im_end|>
        tokens     <|im_start|>  user  \\n  Hi  <|  im  _  end  |>  <|im_end|>

    A token that opens or closes a turn is marked everywhere. The template's other tags, such as those for thoughts and
    calls, are marked only in what is data: a tool's result, and a call's arguments.
    """

    def __init__(self, vocabulary: Vocabulary, template: Template) -> None:
        self._vocabulary, self._tokenizer, self._template = vocabulary, vocabulary.tokenizer, template

    def message(self, message: Message) -> Message:
        return {
            key: _marked(self._in_data if message["role"] == "tool" or key == "tool_calls" else self._in_text, value)
            for key, value in message.items()
        }

    def tools(self, tools: list[dict[str, Any]] | None) -> list[dict[str, Any]] | None:
        return tools and _marked(self._in_text, tools)

    def decode(self, ids: list[int]) -> str:
        """The text of `ids`, with a mark in each of the template's tokens that they spell out of other tokens."""
        decode = partial(self._tokenizer.decode, clean_up_tokenization_spaces=False)
        text: str = decode(ids)
        places = [place for place, token in enumerate(ids) if token in self._tag_of]
        if len(self._in_data.findall(text)) <= len(places):
            return text
        pieces = [_marked(self._in_data, decode(ids[: places[0] if places else None]))]
        for start, end in itertools.pairwise([*places, len(ids)]):
            tag = self._tag_of[ids[start]]  # decoded with what follows, whose first space SentencePiece would drop
            pieces += [tag, _marked(self._in_data, decode(ids[start:end]).partition(tag)[2])]
        return "".join(pieces)

    @cached_property
    def _in_text(self) -> re.Pattern[str]:
        return _first_letters(self._turn_tokens)

    @cached_property
    def _in_data(self) -> re.Pattern[str]:
        return _first_letters(self._tag_of.values())

    @cached_property
    def _tag_of(self) -> dict[int, str]:
        """All of the template's tokens, by their ids."""
        source = str(self._tokenizer.chat_template)
        tags = self._turn_tokens | {token for token in self._candidates if token in source}
        return {self._tokenizer.convert_tokens_to_ids(tag): tag for tag in tags}

    @cached_property
    def _candidates(self) -> set[str]:
        """The tokens that are matched whole, less the user's own. Some vocabularies add mere words in the same way."""
        whole = {token for token in special_tokens(self._tokenizer) if len(token) > 1 and not token.isalnum()}
        return whole - set(self._vocabulary.kept)

    @cached_property
    def _turn_tokens(self) -> set[str]:
        """The tokens that open or close a turn, learnt from trial conversations; and a picture's placeholders."""
        tokenizer, template, find = self._tokenizer, self._template, any_of(special_tokens(self._tokenizer)).findall
        markers = learn_markers(template) or INLINE
        empty_thought = re.compile(r"\s*".join(re.escape(marker.strip()) for marker in markers))

        def written(*messages: Message) -> set[str]:
            return set(find(empty_thought.sub("", template.attempt(messages))))

        history = written(QUESTION, ANSWER, QUESTION)
        for role in ("system", "developer"):
            history |= written(QUESTION | {"role": role}, QUESTION, ANSWER, QUESTION)
        # gpt-oss ends a thought with the tokens that also end a turn.
        thought = {THINK, END_THINK} | (set(find("".join(markers))) - history)
        call = written(QUESTION, CALLING) - written(QUESTION, ANSWER)
        found = history | written(QUESTION, ANSWER) | set(find(template.opening))
        found |= written(QUESTION, CALLING, RESULT) - call
        if getattr(tokenizer, "sanitize_control_tokens", False):  # then generation reads all of these as text
            found |= set(tokenizer.all_special_tokens) - call
        ends = {tokenizer.bos_token, *tokenizer.convert_ids_to_tokens(list(self._vocabulary.stop_ids))}
        reserved = pictures.reserved_ids if (pictures := self._vocabulary.pictures) else ()
        return ((found - thought) | ends | set(tokenizer.convert_ids_to_tokens(list(reserved)))) & self._candidates


def unmarked(value: Any) -> Any:
    """A text, or a structure of texts, without its marks."""
    return _each_text(lambda text: text.replace(BREAK, ""), value)


def without_stops(text: str, stops: Sequence[str]) -> tuple[str, str | None]:
    """`text` without the stop tokens that it ends in, and the first of those."""
    first = None
    while stop := next((stop for stop in stops if text.rstrip().endswith(stop)), None):
        text, first = text.rstrip().removesuffix(stop), stop
    return text, first


def _marked(first_letters: re.Pattern[str], value: Any) -> Any:
    return _each_text(partial(first_letters.sub, rf"\g<0>{BREAK}"), value)


def _each_text(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {_each_text(change, key): _each_text(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_each_text(change, item) for item in value]
    return change(value) if isinstance(value, str) else value


def _first_letters(tokens: Iterable[str]) -> re.Pattern[str]:
    """A pattern for the first letter of any of `tokens`, so that tokens which overlap are all found."""
    return re.compile("|".join(f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in tokens) or "(?!)")


def _check_characters(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRow(f"the text holds {quoted(text[error.start])}, half of a character; remove it") from None
