"""The items of a conversation as flat messages, each with one speaker, whatever a format wraps them in."""

from collections.abc import Iterator
from typing import Any

from framework.data.read.raw_row import BadRow, folded, quoted
from framework.data.rows.fields import as_structure
from framework.data.rows.spellings import CALLERS, CALLS, CONTENT, CUT_OFF, REASONING, ROLES, THINKER, WEIGHTS

_IN_ADDITIONAL_KWARGS = (*CALLS, *REASONING, "refusal", "audio")


def flat_messages(item: Any, place: str) -> Iterator[dict[str, Any]]:
    """The messages in one item of a conversation, with no null among their values."""
    if isinstance(item, str) and item.lstrip().startswith("{"):
        item = as_structure(item, place)
    if isinstance(item, list) and len(item) == 2 and isinstance(item[0], str) and item[0] in ROLES:
        item = {"role": item[0], "content": item[1]}
    if not isinstance(item, dict):
        raise BadRow(f"{place} should have a role and content, but is {quoted(item)}")
    message = {key: value for key, value in item.items() if value is not None}
    names = set(map(folded, message))
    if "role" in names or "from" in names:
        yield from _with_results_apart(_lifted(message))
    elif holds_replies(message.get("choices")):
        choice, *more = message["choices"]
        if more:
            raise BadRow(f"{place} has {1 + len(more)} choices; give each a row of its own")
        ending = {key: choice[key] for key, reasons in CUT_OFF.items() if choice.get(key) in reasons}
        yield from flat_messages({"role": "assistant"} | choice["message"] | ending, place)
    elif "type" in message:
        yield from _with_results_apart(_lifted(_typed(message)))
    elif speakers := _speakers(message):
        others = {key: value for key, value in message.items() if key not in speakers}
        for key in speakers:
            yield (others if key == speakers[-1] else {}) | {"role": key, "content": message[key]}
    else:
        raise BadRow(f"{place} has no role; its keys are {quoted(list(item))}")


def holds_replies(choices: Any) -> bool:
    """Whether a value is the `choices` of a chat completion."""
    match choices:
        case [{"message": dict()}, *_]:
            return True
    return False


def _speakers(exchange: dict[str, Any]) -> list[str]:
    """The keys that speak, in their order, if the item is a whole exchange such as {"human": ..., "assistant": ...}.

    A log has such keys too, for the name of its `model` or its `user`.
    """
    speakers = {folded(key): key for key in exchange if folded(key) in ROLES}
    others = set(map(folded, exchange)) - speakers.keys()
    if others.intersection((*CONTENT, "text", "message")):
        return []
    if "model" in speakers:
        if any(ROLES[name] == "assistant" for name in speakers.keys() - {"model", THINKER, *CALLERS}):
            del speakers["model"]
        elif others.difference(WEIGHTS):
            return []
    order = ("system", "developer", "user", "tool", THINKER, "assistant", *CALLERS)
    return [
        speakers[name]
        for name in sorted(speakers, key=lambda name: order.index(name if name in order else ROLES[name]))
    ]


def _typed(message: dict[str, Any]) -> dict[str, Any]:
    """A message that `type` describes: LangChain's, or an item of OpenAI's Responses."""
    kind = message.pop("type")
    inner = message.get("kwargs" if kind == "constructor" else "data")
    if isinstance(inner, dict):
        message = {key: value for key, value in inner.items() if value is not None}
        kind = message.pop("type", kind)
    if kind in CALLERS and "name" in message:
        return {"role": kind, "content": message}
    if kind == "function_call_output":
        message = {{"output": "content", "call_id": "tool_call_id"}.get(key, key): message[key] for key in message}
    if kind == THINKER and not message.get("content"):
        message["content"] = message.pop("summary", [])
    return {"role": kind} | message


def _lifted(message: dict[str, Any]) -> dict[str, Any]:
    """`message` with what LangChain keeps under `additional_kwargs`, unless it has that itself."""
    extra = message.get("additional_kwargs")
    if not isinstance(extra, dict):
        return message
    return message | {key: extra[key] for key in _IN_ADDITIONAL_KWARGS if extra.get(key) and not message.get(key)}


def _with_results_apart(message: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A message of the tool's for each of Anthropic's `tool_result` parts, and then the rest of `message`."""
    parts = message.get("content")
    if not isinstance(parts, list):
        yield message
        return
    rest = []
    for part in parts:
        if isinstance(part, dict) and part.get("type") == "tool_result":
            kept = (key for key in part if key != "type" and part[key] is not None and part[key] is not False)
            result = {"tool_call_id" if key == "tool_use_id" else key: part[key] for key in kept}
            yield {"role": "tool"} | result | {"content": result.get("content") or ""}
        else:
            rest.append(part)
    if rest or not parts:
        yield message | {"content": rest}
