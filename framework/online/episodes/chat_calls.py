"""Reads a tool call's arguments back as the chat template writes them.

The stock response templates strip a value's blanks, leave escapes in it, or know only one of a call's forms. So for
each such syntax, their field for calls is replaced, and what is not JSON is first rewritten as JSON.
"""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from framework.data.tokenize.template import MARK, QUESTION, Template, calling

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


def call_syntax(field: dict[str, Any], template: Template) -> CallSyntax:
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


def with_structures(call: dict[str, Any], tools: list[dict[str, Any]]) -> dict[str, Any]:
    """`call` with each list or object that was left as text, where the tool's schema does not take text.

    transformers reads neither Python's spelling of one, which some templates write, nor a `$ref` in a schema.
    """
    name, arguments = call["function"]["name"], dict(call["function"]["arguments"])
    for key, value in arguments.items():
        if isinstance(value, str) and value.lstrip().startswith(("[", "{")) and _refuses_text(tools, name, key):
            with suppress(ValueError):
                arguments[key] = _literal(value)
    return call | {"function": {"name": name, "arguments": arguments}}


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
            raw = (
                _RAW_STRING.match(text, keyword.end())
                if raw_quote and text.startswith(raw_quote, keyword.end())
                else None
            )
            at = raw.end() if raw else _value_end(text, keyword.end())
            arguments[keyword[1]] = raw[2] if raw else _literal(text[keyword.end() : at])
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
