"""A sample as the assistant's message, by transformers' `parse_response` and the model's or TRL's response template."""

import importlib.resources
import json
import re
from contextlib import suppress
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from framework.data.example import Ids
from framework.data.read.raw_row import BadRow
from framework.data.rows.messages import END_THINK, THINK, Message, read_messages
from framework.data.tokenize.answers import Answers
from framework.data.tokenize.control import control_ids
from framework.data.tokenize.letters import unmarked
from framework.data.tokenize.template import CALLING, MARK, QUESTION, RESULT, TOOLS, Template, any_of, calling
from framework.data.tokenize.thoughts import TAG
from framework.data.tokenize.vocabulary import Vocabulary
from framework.errors import first_line
from framework.online.episodes.chat_calls import CallSyntax, call_syntax, with_structures
from framework.online.generation import Sample

_THOUGHT_TAGS = (THINK, END_THINK)
_HEADER = 64  # tokens; more than any template writes between the last message and the first sampled token


class ReplyParser:
    """The reader of a model's samples. `own_template` says that the chat template is the one that it came with."""

    def __init__(self, vocabulary: Vocabulary, template: Template, own_template: bool) -> None:
        tokenizer, stop_ids = vocabulary.tokenizer, vocabulary.stop_ids
        self._tokenizer, self._template, self._own_template = tokenizer, template, own_template
        self._stop_ids, self._control = stop_ids, control_ids(tokenizer, stop_ids)
        # A template finds a thought in a message's text by these, so they stay there even if they are special.
        self._thought_ids = {i for i, token in tokenizer.added_tokens_decoder.items() if token.content in _THOUGHT_TAGS}
        self._answers = Answers(vocabulary, template)

    def parse(self, prompt: Ids, sample: Sample, tools: list[dict[str, Any]] | None) -> tuple[Message, str | None]:
        """A sample's message, and why its tool call cannot be read, if so. Without `tools`, a call is only text."""
        ids, malformed = sample.ids.tolist(), None
        if self._schema is not None and ids:
            try:
                message = self._message(prompt[-_HEADER:].tolist(), ids, tools)
                if "tool_calls" in message and not sample.finished:
                    raise ValueError("it was cut off")
                if len(message) > 2 or message["content"]:
                    return message, None
            except (ValueError, BadRow) as fault:
                malformed = unmarked(first_line(fault)) if tools else None
        words = [token for token in ids if token not in self._control or token in self._thought_ids]
        text = self._tokenizer.decode(words, clean_up_tokenization_spaces=False)
        return {"role": "assistant", "content": text}, malformed

    def _message(self, prefix: list[int], ids: list[int], tools: list[dict[str, Any]] | None) -> Message:
        """Raises ValueError or BadRow unless the sample reads as a message that can be part of a later prompt."""
        parsed = self._parsed(prefix, ids, tools)
        sampled = any_of(self._tokenizer.convert_ids_to_tokens(list(self._control.intersection(ids))))
        content = str(parsed.get("content") or "")
        message: Message = {"role": "assistant", "content": sampled.sub("", content)}
        if reasoning := parsed.get("reasoning_content") or parsed.get("thinking") or parsed.get("reasoning"):
            message["reasoning_content"] = sampled.sub("", reasoning)
        if calls := parsed.get("tool_calls"):
            message["tool_calls"] = [with_structures(_checked_call(call), tools or []) for call in calls]
        elif tools and self._call_tag.search(content + self._tokenizer.decode(ids[-1:])):
            raise ValueError("it is not in the form that was asked for")
        message = unmarked(message)
        json.dumps(message, ensure_ascii=False).encode()  # JSON's escapes can spell half of a character
        read_messages(message, "the reply", set())
        self._template.render([QUESTION, self._answers.tidied(message)])
        return message

    def _parsed(self, prefix: list[int], ids: list[int], tools: list[dict[str, Any]] | None) -> dict[str, Any]:
        """A response template may know only one of the tokens that end a call: Llama's lacks `<|eom_id|>`."""
        assert self._schema is not None
        fields = {name: field for name, field in self._schema["fields"].items() if tools or name != "tool_calls"}
        if syntax := self._syntax if tools else None:
            fields["tool_calls"] = syntax.field
        schema, body = self._schema | {"fields": fields}, ids[:-1] if ids[-1] in self._stop_ids else ids
        decode = self._answers.letters.decode  # a tag that the model spelt out of other tokens is only text
        faults = []
        for attempt in (ids, *([*body, stop] for stop in self._stop_ids if stop != ids[-1])):
            try:
                text = syntax.standard(decode(attempt)) if syntax else decode(attempt)
                parsed = self._tokenizer.parse_response(text, schema, prefix=decode(prefix), tools=tools)
            except (ValueError, TypeError, LookupError, RecursionError) as fault:
                faults.append(fault)
            else:
                if not faults or parsed.get("tool_calls"):
                    return dict(parsed)
        raise ValueError(first_line(faults[0]))

    @cached_property
    def _schema(self) -> dict[str, Any] | None:
        """The response template. The tokenizer's own comes second if `data.chat_template` is set."""
        own: dict[str, Any] | None = getattr(self._tokenizer, "response_template", None)
        if not self._tokenizer.chat_template or (own and self._own_template):
            return own
        from trl.chat_template_utils import add_response_schema

        # The tokenizer is saved with the model, so it is not TRL's to change.
        holder: Any = SimpleNamespace(chat_template=self._tokenizer.get_chat_template(None, TOOLS))
        with suppress(ValueError):
            return dict(add_response_schema(holder).response_template)
        return own

    @cached_property
    def _syntax(self) -> CallSyntax | None:
        field = (self._schema or {}).get("fields", {}).get("tool_calls")
        return call_syntax(field, self._template) if field else None

    @cached_property
    def _call_tag(self) -> re.Pattern[str]:
        """A pattern for the tags that the template writes only around a call."""
        answer: Message = {"role": "assistant", "content": "Yes", "reasoning_content": "So"}
        plain = self._template.attempt([QUESTION, answer, QUESTION, answer])
        call = self._template.attempt([QUESTION, CALLING])
        tags = {*self._answers.special.findall(call), *TAG.findall(call)}
        return any_of(tag for tag in tags if tag not in plain)

    @cached_property
    def tool_fault(self) -> str | None:
        """Why tools cannot be used with this model, and what to do about it; None if they can."""
        if not self._writes_tools():
            found = "the chat template cannot write tools, calls and their results"
        elif not self._reads_calls():
            found = "neither the tokenizer nor TRL has a response template that reads this chat template's tool calls"
        else:
            return None
        folder = importlib.resources.files("trl") / "chat_templates"
        return (
            f"{found}; choose a model that was trained to use tools, or one of TRL's templates, as in "
            f"data.chat_template={folder / 'qwen2_5.jinja'} (a model that is new to it needs SFT with it first)"
        )

    def _writes_tools(self) -> bool:
        if not self._tokenizer.chat_template:
            return False
        try:
            used = self._template.render([QUESTION, CALLING, RESULT | {"content": MARK}], True, TOOLS)
        except BadRow:
            return False
        return self._template.writes_tools and used.count(MARK) > 1

    def _reads_calls(self) -> bool:
        """Whether a call that the template has written is read back."""
        if self._schema is None:
            return False

        def render(messages: Any, prompt: bool = False) -> str:
            return self._template.render(messages, prompt, TOOLS)

        message = calling("value")  # not `MARK`, by which `turn` finds the end of the question
        with suppress(ValueError, BadRow):
            turn = self._answers.turn(render, [QUESTION], message, set())
            prefix, ids = (self._tokenizer.encode(text, add_special_tokens=False) for text in turn[:2])
            calls = self._message(prefix, ids, TOOLS).get("tool_calls", ())
            return [call["function"] for call in calls] == [call["function"] for call in message["tool_calls"]]
        return False


def _checked_call(call: Any) -> dict[str, Any]:
    """A parsed call in OpenAI's form. The model's JSON may be of any shape."""
    match call:
        case {"function": {"name": str(name), **rest}} if name and not rest:
            arguments: dict[str, Any] = {}
        case {"function": {"name": str(name), "arguments": dict(arguments)}} if name:
            pass
        case _:
            raise ValueError("it should have a name, and arguments that are a JSON object")
    return {"type": "function", "function": {"name": name, "arguments": arguments}}
