"""Text to ids, a piece at a time, so that no token straddles the end of a prompt."""

import bisect
import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from framework.data.example import Ids
from framework.data.read.raw_row import BadRow, quoted
from framework.data.tokenize.letters import BREAK
from framework.data.tokenize.vocabulary import Vocabulary
from framework.errors import UserError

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
        ending = self._stop_ids[0]
        while found := _final(text, self.stops):
            text, ending = text.rstrip().removesuffix(found), self._stop_ids[self.stops.index(found)]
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


def _check_characters(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRow(f"the text holds {quoted(text[error.start])}, half of a character; remove it") from None


def _final(text: str, tokens: Sequence[str]) -> str | None:
    text = text.rstrip()
    return next((token for token in tokens if text.endswith(token)), None)
