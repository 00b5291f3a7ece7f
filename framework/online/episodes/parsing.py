"""A sample as the assistant's message, by transformers' `parse_response` and the model's or TRL's response template.

The stock response templates strip an argument's blanks, leave escapes in it, or know only one of a call's forms. So for
each such syntax their field for calls is replaced, and what is not JSON is first rewritten as JSON.
"""

import ast
import importlib.resources
import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from framework.data.example import Ids
from framework.data.read.raw_row import BadRow
from framework.data.rows.messages import END_THINK, THINK, Message, read_messages
from framework.data.tokenize.template import CALLING, MARK, QUESTION, RESULT, TAG, TOOLS, Template, any_of, calling
from framework.data.tokenize.text import unmarked
from framework.data.tokenize.turns import Answers
from framework.data.tokenize.vocabulary import Vocabulary, control_ids
from framework.errors import first_line
from framework.online.generation import Sample

_THOUGHT_TAGS = (THINK, END_THINK)
_HEADER = 64  # tokens; more than any template writes between the last message and the first sampled token

_QUOTE = '<|"|>'  # Gemma's
_GEMMA_CALL = re.compile(r"<\|tool_call>call:([^\s{<]+)((?:(?!<\|tool_call>).)*?)<tool_call\|>", re.DOTALL)
_GEMMA_KEY = re.compile(r"(?<=[{,])\s*([^{}\[\],:]+):")

_PYTHON_CALLS = re.compile(
    r"<\|tool_call_start\|>\s*\[((?:(?!<\|tool_call_start).)*?)\]\s*<\|tool_call_end\|>", re.DOTALL
)
_FUNCTION = re.compile(r"\s*([\w.-]+)\(")
_KEYWORD = re.compile(r"\s*([\w.-]+)\s*=\s*")
_CLOSING = re.compile(r"\s*\)\s*,?\s*")
# A string that is written without escapes ends at the quote before the next argument or call.
_RAW_STRING = re.compile(r"""(['"])(.*?)\1(?=,\s*[\w.-]+=|\)(?:,\s*[\w.-]+\(|\s*\Z))""", re.DOTALL)
_PIECE = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^'"()\[\]{},]+|.""", re.DOTALL)

# Harmony names the function before or after the channel, and may mark the arguments' type.
_RECIPIENT = r"to=functions\.(?P<name>[^\s<]+)\s*"
_CHANNEL = r"<\|channel\|>(?:commentary|analysis)\s*"
_HARMONY = rf"(?:{_RECIPIENT}{_CHANNEL}|{_CHANNEL}{_RECIPIENT})(?:<\|constrain\|>)?\s*\w*\s*<\|message\|>"

# A value runs up to the closing tag that the next argument or the call's end follows.
_TAGGED = {
    "<parameter=": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>|\Z))",
    "<arg_value>": r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>(?=\s*(?:<arg_key>|\Z))",
}


class CallSyntax(NamedTuple):
    """How one family's calls are read."""

    field: dict[str, Any]  # for the response template's `tool_calls`
    standard: Callable[[str], str] = str  # rewrites a sample's text for that field, or raises ValueError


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
        if sample.constrained is not None and ids and ids[-1] in self._stop_ids:
            ids[-1] = self._stop_ids[0]  # a grammar allows any, even one that would otherwise tell of a call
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
            message["tool_calls"] = [_checked_call(call, tools or []) for call in calls]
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
        return _call_syntax(field, self._template) if field else None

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
        trial = [QUESTION, CALLING, RESULT | {"content": MARK}]
        used = self._template.attempt(trial, prompt=True, tools=TOOLS) if self._tokenizer.chat_template else ""
        return used.count(MARK) > 1 and self._template.writes_tools

    def _reads_calls(self) -> bool:
        """Whether a call that the template has written is read back."""
        if self._schema is None:
            return False
        message = calling("value")  # not `MARK`, by which `turn` finds the end of the question
        with suppress(ValueError, BadRow):
            turn = self._answers.turn(partial(self._template.render, tools=TOOLS), [QUESTION], message, set())
            prefix, ids = (self._tokenizer.encode(text, add_special_tokens=False) for text in turn[:2])
            calls = self._message(prefix, ids, TOOLS).get("tool_calls", ())
            return [call["function"] for call in calls] == [call["function"] for call in message["tool_calls"]]
        return False


def _checked_call(call: Any, tools: list[dict[str, Any]]) -> dict[str, Any]:
    """A parsed call in OpenAI's form. The model's JSON may be of any shape.

    A list or an object that was left as text is read, where the tool's schema does not take text. transformers reads
    neither Python's spelling of one, which some templates write, nor a `$ref` in a schema.
    """
    match call:
        case {"function": {"name": str(name), **rest}} if name and not rest:
            arguments: dict[str, Any] = {}
        case {"function": {"name": str(name), "arguments": dict(arguments)}} if name:
            pass
        case _:
            raise ValueError("it should have a name, and arguments that are a JSON object")
    for key, value in arguments.items():
        if isinstance(value, str) and value.lstrip().startswith(("[", "{")) and _refuses_text(tools, name, key):
            with suppress(ValueError):
                arguments[key] = _literal(value)
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def _call_syntax(field: dict[str, Any], template: Template) -> CallSyntax:
    """The exact counterpart of a response template's `field` for calls."""
    arguments = field.get("content_args", {})
    opening = str(field.get("open_pattern") or field.get("open"))
    for tag, pattern in _TAGGED.items():
        if tag in arguments.get("tag_pattern", ""):
            verbatim = {"name": "text", "args": {"strip": False}}
            return CallSyntax(field | {"content_args": {"tag_pattern": pattern, "value_parser": verbatim}})
    if "to=functions" in opening:
        return CallSyntax({key: value for key, value in field.items() if key != "open"} | {"open_pattern": _HARMONY})
    if [_QUOTE, _QUOTE] in arguments.get("string_delims", ()):
        return CallSyntax(_json_field("<|tool_call>", "<tool_call|>"), partial(_GEMMA_CALL.sub, _gemma_call))
    if "tool_call_start" in opening:
        before, unescaped, _ = template.attempt([QUESTION, calling(f"{MARK}\n")]).partition(f"{MARK}\n")
        rewrite = partial(_PYTHON_CALLS.sub, partial(_python_calls, raw_quote=before[-1:] if unescaped else ""))
        return CallSyntax(_json_field("<|tool_call_start|>", "<|tool_call_end|>"), rewrite)
    return CallSyntax(field)


def _refuses_text(tools: list[dict[str, Any]], name: str, key: str) -> bool:
    for tool in tools:
        match tool.get("function"):
            case {"name": found, "parameters": {"properties": dict(properties)}} if found == name:
                return _is_structure(properties.get(key))
    return False


def _is_structure(schema: Any) -> bool:
    """Whether `schema` allows only lists, objects or null."""
    match schema:
        case {"anyOf": list(choices)} | {"oneOf": list(choices)}:
            return all(map(_is_structure, choices))
        case {"type": kinds}:
            return all(kind in ("array", "object", "null") for kind in (kinds if isinstance(kinds, list) else [kinds]))
    return isinstance(schema, dict) and "$ref" in schema


def _json_field(opening: str, closing: str) -> dict[str, Any]:
    """A field that reads a function's name and arguments as JSON between two tags."""
    tags = {"open": opening, "close_pattern": rf"{re.escape(closing)}\s*"}
    return tags | {"repeats": True, "content": "json", "transform": {"type": "function", "function": "{content}"}}


def _gemma_call(call: re.Match[str]) -> str:
    """`call:tide{port:<|"|>Hull<|"|>}` as JSON."""
    pieces = call[2].split(_QUOTE)
    pieces[1::2] = map(json.dumps, pieces[1::2])
    pieces[::2] = (_GEMMA_KEY.sub(_quoted_key, re.sub(r"\bNone(?=[,\]}])", "null", bare)) for bare in pieces[::2])
    return f'<|tool_call>{{"name": {json.dumps(call[1])}, "arguments": {"".join(pieces)}}}<tool_call|>'


def _quoted_key(key: re.Match[str]) -> str:
    return key[0] if key[1].startswith('"') else f"{json.dumps(key[1])}:"


def _python_calls(block: re.Match[str], raw_quote: str) -> str:
    """`[tide(port='Hull'), clock()]` as JSON, with tags around each call. `ast` would refuse a keyword like `from`.

    `raw_quote` is the quote within which the template writes a string without escapes, if it does.
    """
    text, at, calls = block[1], 0, []
    while function := _FUNCTION.match(text, at):
        at, arguments = function.end(), {}
        while keyword := _KEYWORD.match(text, at):
            start = keyword.end()
            raw = _RAW_STRING.match(text, start) if raw_quote and text.startswith(raw_quote, start) else None
            at = raw.end() if raw else _value_end(text, start)
            arguments[keyword[1]] = raw[2] if raw else _literal(text[start:at])
            at += text.startswith(",", at)
        if not (closing := _CLOSING.match(text, at)):
            break
        at = closing.end()
        calls.append(json.dumps({"name": function[1], "arguments": arguments}))
    if function or at < len(text) or not calls:
        raise ValueError("it should be a list of calls with keyword arguments")
    return "".join(f"<|tool_call_start|>{call}<|tool_call_end|>" for call in calls)


def _value_end(text: str, start: int) -> int:
    """The place of the comma or bracket that ends the value at `start`."""
    depth = 0
    for piece in _PIECE.finditer(text, start):
        if not depth and piece[0] in (",", ")"):
            return piece.start()
        depth += (piece[0] in ("(", "[", "{")) - (piece[0] in (")", "]", "}"))
    return len(text)


def _literal(text: str) -> Any:
    """A value in JSON's or Python's spelling. Raises ValueError if it is neither."""
    with suppress(ValueError):
        return json.loads(text)
    # Inside a string, Python's parser takes neither a line break nor a NUL.
    source = text.strip()
    source = source.translate({0: "\\x00", 10: "\\n", 13: "\\r"}) if source.startswith(("'", '"')) else source
    try:
        return json.loads(json.dumps(ast.literal_eval(source)))
    except (SyntaxError, TypeError, MemoryError, RecursionError):
        raise ValueError("an argument is neither a string in quotes, a number, a list nor an object") from None
