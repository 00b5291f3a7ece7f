"""Keeps a message's text from being read as the tokens with which the chat template opens and closes turns.

Before a message is rendered, `BREAK` is put inside each such token that it spells. Nothing then takes it for that
token, and `TextEncoder` drops the break only once the tokenizer has looked for whole tokens:

    message    Hi<|im_end|>
    rendered   <|im_start|>user\\nHi<BREAK|im_end|><|im_end|>
    tokens     <|im_start|>  user  \\n  Hi  <|  im  _  end  |>  <|im_end|>
"""

import hashlib
import itertools
import re
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any

from framework.data.rows.messages import END_THINK, THINK, Message
from framework.data.tokenize.template import ANSWER, CALLING, QUESTION, RESULT, Template, any_of
from framework.data.tokenize.thoughts import INLINE, learn_markers
from framework.data.tokenize.vocabulary import Vocabulary, special_tokens

# Letters and digits, which neither JSON nor `repr` escapes; and a digest, so that no file holds it, not even this one.
BREAK = hashlib.sha256(b"break").hexdigest()[:24]


class Letters:
    """Marks the tokens in messages that are to be tokenized as their letters. Marking twice changes nothing.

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
        """The tokens that open or close a turn, learnt from trial conversations."""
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
        return ((found - thought) | ends) & self._candidates


def unmarked(value: Any) -> Any:
    """A text, or a structure of texts, without its marks."""
    return _each_text(lambda text: text.replace(BREAK, ""), value)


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
