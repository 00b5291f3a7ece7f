"""A request to OpenAI's Responses or Anthropic's Messages, as a row with `messages` and `tools`.

The endpoint and the readers of traces share these translations, so a conversation has the same tokens wherever it comes
from. Each gives chat completions' spelling, which `read_request` then puts into standard form. All raise BadRow.
"""

import itertools
from collections.abc import Mapping
from typing import Any

from framework.data.read.raw_row import BadRow, quoted
from framework.data.rows.messages import (
    Message,
    function_tool,
    hosted,
    read_messages,
    read_tools,
    with_results_in_order,
)
from framework.data.rows.pictures import Marker

Chat = dict[str, Any]  # `messages` and `tools`

# A custom tool of Responses takes free text, and a chat template knows only functions. The text is this argument.
CUSTOM_INPUT = "input"
_CUSTOM = {"type": "object", "properties": {CUSTOM_INPUT: {"type": "string"}}, "required": [CUSTOM_INPUT]}


def read_request(chat: Chat, mark: Marker | None = None) -> tuple[list[Message], list[dict[str, Any]] | None]:
    """The messages and tools of a translated request, in standard form. `mark` reads each picture."""
    messages = read_messages(chat["messages"], "the request", set(), mark)
    return with_results_in_order(messages), read_tools(chat["tools"]) or None


def from_responses(request: Mapping[str, Any]) -> Chat:
    """Translates `instructions`, `input` and `tools`. A reply's `output` may follow the items of `input`."""
    messages = [*system_messages(request.get("instructions"))]
    items = request.get("input") or []
    pieces = [{"role": "user", "content": items}] if isinstance(items, str) else map(_item, objects(items, "input"))
    for role, run in itertools.groupby(pieces, lambda piece: piece["role"]):
        turn = list(run)
        messages += [one_turn(turn)] if role == "assistant" else turn
    return {"messages": messages, "tools": list(map(_responses_tool, flat_tools(request.get("tools"))))}


def flat_tools(tools: Any) -> list[dict[str, Any]]:
    """Responses' tools, with each namespace's own in its place. Those name it, and begin with its description."""
    flat = []
    for tool in objects(tools, "tools"):
        if tool.get("type") != "namespace":
            flat.append(tool)
            continue
        for own in objects(tool.get("tools"), "a namespace's tools"):
            description = "\n\n".join(str(each["description"]) for each in (tool, own) if each.get("description"))
            flat.append(own | {"namespace": tool.get("name"), "description": description or None})
    return flat


def full_name(named: Mapping[str, Any]) -> Any:
    """What the model calls a tool of Responses, or a call of one. A chat template knows no namespaces."""
    return f"{named['namespace']}.{named['name']}" if named.get("namespace") and "name" in named else named.get("name")


def from_messages(request: Mapping[str, Any]) -> Chat:
    """Translates `system`, `messages` and `tools`. As that API does, it takes consecutive answers for one turn."""
    messages = [*system_messages(request.get("system"))]
    for role, run in itertools.groupby(objects(request.get("messages"), "messages"), lambda own: own.get("role")):
        turn = [{"role": role, "content": own.get("content"), "stop_reason": own.get("stop_reason")} for own in run]
        messages += [one_turn(turn)] if role == "assistant" else turn
    tools = objects(request.get("tools"), "tools")
    for tool in (tool for tool in tools if "input_schema" not in tool):
        raise hosted(tool)
    return {"messages": messages, "tools": [function_tool(tool, tool["input_schema"]) for tool in tools]}


def objects(value: Any, name: str) -> list[dict[str, Any]]:
    """`value`, which must be a list of objects or null, with no null among their values."""
    if not isinstance(value := [] if value is None else value, list) or not all(isinstance(x, dict) for x in value):
        raise BadRow(f"{name} should be a list of objects, not {quoted(value)}")
    return [{key: own for key, own in item.items() if own is not None} for item in value]


def parts_of(content: Any) -> list[Any]:
    """A message's content as a list of parts."""
    return content if isinstance(content, list) else [{"type": "text", "text": content or ""}]


def system_messages(content: Any) -> list[Message]:
    return [{"role": "system", "content": content}] if content else []


def _item(item: dict[str, Any]) -> Message:
    """One item as a message. An assistant's is only a piece of its turn."""
    kind, status = item.get("type", "message"), {"status": "incomplete"} if item.get("status") == "incomplete" else {}
    if kind in ("function_call_output", "custom_tool_call_output"):
        return {"role": "tool", "content": item.get("output") or "", "tool_call_id": item.get("call_id")}
    if kind == "message" and item.get("role") != "assistant":
        return {"role": item.get("role"), "content": item.get("content")}
    if kind == "message":
        parts = item.get("content")
    elif kind == "reasoning":
        whole, summary = (objects(item.get(key), f"a reasoning item's {key}") for key in ("content", "summary"))
        text = ("" if whole else "\n\n").join(str(part.get("text", "")) for part in whole or summary)
        hidden = item.get("encrypted_content") and not text
        parts = [{"type": "redacted_thinking" if hidden else "reasoning", "text": text}]
    elif kind in ("function_call", "custom_tool_call"):
        arguments = item.get("arguments") if kind == "function_call" else {CUSTOM_INPUT: item.get("input", "")}
        parts = [{"type": "tool_call", "id": item.get("call_id"), "name": full_name(item), "arguments": arguments}]
    else:
        raise BadRow(f"an item of type {quoted(kind)} has no place in a chat template; give it as a function's call")
    return {"role": "assistant", "content": parts} | status


def one_turn(pieces: list[Message]) -> Message:
    """Consecutive pieces of one speaker's as one message, which is cut off if any of them was."""
    merged = {key: value for piece in pieces for key, value in piece.items()}
    return merged | {"content": [part for piece in pieces for part in parts_of(piece.get("content"))]}


def _responses_tool(tool: dict[str, Any]) -> dict[str, Any]:
    if (kind := tool.get("type", "function")) not in ("function", "custom"):
        raise hosted(tool)
    return function_tool(tool | {"name": full_name(tool)}, _CUSTOM if kind == "custom" else tool.get("parameters"))
