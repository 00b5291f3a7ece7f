"""Conversations and tools in any of their usual formats, to the one that chat templates read.

An item of a conversation is first unwrapped into flat messages, since it may be a whole exchange, an API's reply or
LangChain's envelope. Each flat message is then put into standard form, by the tables of spellings below.
"""

import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from framework.data.read.raw_row import BadRow, folded, quoted
from framework.data.rows.fields import as_flag, as_structure, as_text
from framework.data.rows.pictures import Marker, with_marks

# Speakers whose message is only a piece of an assistant's turn.
_CALLERS = ("function_call", "tool_call")
_THINKER = "reasoning"

_SPEAKERS = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai", _THINKER, *_CALLERS),
    "tool": (
        *("tool", "observation", "function", "function_response", "function_call_output"),
        *("tool_response", "tool_result", "ipython"),
    ),
}
_ROLES = {speaker: role for role, speakers in _SPEAKERS.items() for speaker in speakers}
_OF_PARTS = ("system", "user", "assistant", "human", "ai")  # whose lists are parts; another's may be calls, or data

# A message's keys.
_CONTENT = ("content", "value", "refusal")
_REASONING = ("reasoning_content", "thinking", "reasoning")
_CALLS = ("tool_calls", "function_call")
_ANSWER_WEIGHTS = ("weight", "loss", "loss_scale")  # their formats read them on an assistant's message only
_WEIGHTS = (*_ANSWER_WEIGHTS, "train", "training", "trainable", "loss_mask", "loss_weight")
# How an API says that a reply ran out of tokens, or was stopped by a filter.
CUT_OFF = {
    "finish_reason": ("length", "content_filter", "MAX_TOKENS"),
    "stop_reason": ("max_tokens", "model_context_window_exceeded"),
    "stopReason": ("max_tokens",),
    "status": ("incomplete",),
}
_REFUSED = {
    "train_detail": "a message is trained whole or not at all; use train instead",
    "invalid_tool_calls": "a call that did not parse cannot be written; mend it, and move it to tool_calls",
    **dict.fromkeys(("image", "images", "video", "videos"), "a picture belongs among the parts of its content"),
    **dict.fromkeys(("audio", "audios"), "sound cannot be trained on"),
}

# The types of the parts of a message's content.
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("thinking", "reasoning", "reasoning_text", "summary_text")
_REDACTED = "redacted_thinking"
_CALL_PARTS = ("tool_use", *_CALLERS)
_MEDIA_PARTS = ("image", "image_url", "input_image", "audio", "input_audio", "video", "video_url", "input_file")

# A tool call's keys.
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_ABOUT_A_CALL = ("name", "id", "call_id", "type", "index", "function", "status", "cache_control")

_TYPES = ("OBJECT", "ARRAY", "STRING", "INTEGER", "NUMBER", "BOOLEAN", "NULL")  # Gemini's names of JSON's
_IN_ADDITIONAL_KWARGS = (*_CALLS, *_REASONING, "refusal", "audio")

# `role` and `content`; an assistant's may have `reasoning_content`, `tool_calls`, and `train: False`.
# Any other key is passed on to the template.
Message = dict[str, Any]
MESSAGE_KEYS = frozenset(("role", "content", "reasoning_content", "tool_calls", "train", *_WEIGHTS))

_MAX_MESSAGES = 2000
THINK, END_THINK = "<think>", "</think>"  # how data spells a thought inside a message's text

_UNDERSTOOD = frozenset(("role", "from", *_CONTENT, *_CALLS, *_REASONING, *_WEIGHTS))
# Rewards get a prompt's messages, and so a checkpoint's digest covers which keys stay on them, and in what order.
_REMOVED = _UNDERSTOOD - {"loss_scale", "loss_weight"}


def read_messages(value: Any, column: str, ignored: set[str], mark: Marker | None = None) -> list[Message]:
    """The messages that a column holds, in standard form. `ignored` gets the keys that mean nothing where they are.

    `mark` reads each picture, and gives the text that stands for it. Without that, a picture is refused.
    """
    values = [value] if isinstance(value, dict) else value
    if not isinstance(values, list) or not values:
        raise BadRow(f"{column} should be a list of messages, not {quoted(values)}")
    _check_count(values, column)
    messages: list[Message] = []
    previous = None
    for number, item in enumerate(values, 1):
        place = f"message {number} of {column}"
        for flat in _flat_messages(item, place):
            speaker, message = _message(flat, place, ignored, mark)
            same_turn = messages and messages[-1]["role"] == message["role"] == "assistant"
            if same_turn and (speaker in _CALLERS or previous == _THINKER):
                message = _joined(messages.pop(), message, place)
            messages.append(message)
            previous = speaker
    _check_count(messages, column)
    return messages


def read_tools(value: Any) -> list[dict[str, Any]]:
    """Tool schemas, each wrapped as OpenAI's format has it."""
    tools = (as_structure(tool, "a tool") for tool in (value if isinstance(value, list) else [value]))
    return [schema for tool in tools for schema in _schemas(tool)]


def function_tool(tool: Mapping[str, Any], parameters: Any) -> dict[str, Any]:
    """A tool in chat completions' spelling, without the keys that only steer a provider's server."""
    if not isinstance(tool.get("name"), str):
        raise BadRow(f"a tool should have a name, but is {quoted(tool)}")
    function = {"name": tool["name"], "description": tool.get("description"), "parameters": parameters}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def hosted(tool: Mapping[str, Any]) -> BadRow:
    """The error for a tool that a provider runs itself."""
    name = quoted(tool.get("type") or tool)
    return BadRow(f"the tool {name} is its provider's own, with no schema to show; remove it, or give it as a function")


def with_results_in_order(messages: list[Message]) -> list[Message]:
    """`messages` with each turn's results in the order of its calls, which is all that most templates match them by."""
    ordered: list[Message] = []
    calls: list[dict[str, Any]] = []
    earlier: set[str] = set()  # the ids of the calls before those
    for role, run in itertools.groupby(messages, lambda message: message["role"]):
        turn = list(run)
        if role == "assistant":
            earlier.update(str(call["id"]) for call in calls if "id" in call)
            calls = [call for message in turn for call in message.get("tool_calls") or ()]
        elif role == "tool" and (places := _places(turn, calls, earlier)):
            if sorted(places) != list(range(len(turn))):
                raise BadRow(
                    f"the tool results {quoted([result['content'] for result in turn])} do not match the calls before "
                    "them; give one result for each call, before the assistant's next turn"
                )
            turn = [turn[places.index(place)] for place in range(len(turn))]
            earlier.update(str(call["id"]) for call in calls[: len(turn)] if "id" in call)
            calls = calls[len(turn) :]
        ordered += turn
    return ordered


def is_trained(message: Message) -> bool:
    return bool(message["role"] == "assistant" and message.get("train", True))


def cut_off_by(message: Message) -> str | None:
    """The key with which a reply's API says that it was cut off, if it was."""
    return next((key for key, reasons in CUT_OFF.items() if message.get(key) in reasons), None)


def holds_replies(choices: Any) -> bool:
    """Whether a value is the `choices` of a chat completion."""
    match choices:
        case [{"message": dict()}, *_]:
            return True
    return False


def inline_thought(text: str) -> tuple[str, str]:
    """The reasoning before the first `</think>` of `text`, and the words after it."""
    reasoning, _, content = text.partition(END_THINK)
    return reasoning.replace(THINK, "", 1).strip("\n"), content.lstrip("\n")


def starts_with_thought(text: str) -> bool:
    """Whether `text` holds a thought, and does not just mention the tags. Its prompt may have opened the thought."""
    reasoning, found, _ = text.partition(END_THINK)
    opened = reasoning.lstrip().startswith(THINK)
    return bool(found) and (opened or (THINK not in reasoning and reasoning.endswith("\n")))


def common_start(*texts: str) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071 (these are not paths)


def _check_count(messages: list[Any], column: str) -> None:
    if len(messages) > _MAX_MESSAGES:
        raise BadRow(f"{column} has {len(messages):,} messages, more than the limit of {_MAX_MESSAGES:,}")


def _places(results: list[Message], calls: list[dict[str, Any]], earlier: set[str]) -> list[int] | None:
    """The place of each result's call, or -1 for another's; None if neither ids nor names tell the calls apart."""
    ids = [call.get("id") for call in calls], [result.get("tool_call_id", result.get("call_id")) for result in results]
    names = [call["function"]["name"] for call in calls], [result.get("name") for result in results]
    for (asked, answered), others in ((ids, earlier), (names, set())):
        places = {str(key): place for place, key in enumerate(asked) if key is not None}
        distinct = len(places) == len(calls) > 0 and None not in answered
        if distinct and any(str(key) in places or str(key) in others for key in answered):
            return [places.get(str(key), -1) for key in answered]
    return None


def _flat_messages(item: Any, place: str) -> Iterator[dict[str, Any]]:
    """The messages in one item of a conversation, with no null among their values."""
    if isinstance(item, str) and item.lstrip().startswith("{"):
        item = as_structure(item, place)
    if isinstance(item, list) and len(item) == 2 and isinstance(item[0], str) and item[0] in _ROLES:
        item = {"role": item[0], "content": item[1]}
    if not isinstance(item, dict):
        raise BadRow(f"{place} should have a role and content, but is {quoted(item)}")
    message = {key: value for key, value in item.items() if value is not None}
    if "parts" in message and "content" not in message:  # Gemini's, whose speaker is the user unless it is named
        message = {"role": "user", "content": _typed_parts(message.pop("parts"))} | message
    names = set(map(folded, message))
    if "role" in names or "from" in names:
        yield from _with_results_apart(_lifted(message))
    elif holds_replies(message.get("choices")):
        choice, *more = message["choices"]
        if more:
            raise BadRow(f"{place} has {1 + len(more)} choices; give each a row of its own")
        ending = {key: choice[key] for key, reasons in CUT_OFF.items() if choice.get(key) in reasons}
        yield from _flat_messages({"role": "assistant"} | choice["message"] | ending, place)
    elif "type" in message:
        yield from _with_results_apart(_lifted(_typed(message)))
    elif speakers := _speakers(message):
        others = {key: value for key, value in message.items() if key not in speakers}
        for key in speakers:
            yield (others if key == speakers[-1] else {}) | {"role": key, "content": message[key]}
    else:
        raise BadRow(f"{place} has no role; its keys are {quoted(list(item))}")


def _speakers(exchange: dict[str, Any]) -> list[str]:
    """The keys that speak, in their order, if the item is a whole exchange such as {"human": ..., "assistant": ...}.

    A log has such keys too, for the name of its `model` or its `user`.
    """
    speakers = {folded(key): key for key in exchange if folded(key) in _ROLES}
    others = set(map(folded, exchange)) - speakers.keys()
    if others.intersection((*_CONTENT, "text", "message")):
        return []
    if "model" in speakers:
        if any(_ROLES[name] == "assistant" for name in speakers.keys() - {"model", _THINKER, *_CALLERS}):
            del speakers["model"]
        elif others.difference(_WEIGHTS):
            return []
    order = ("system", "developer", "user", "tool", _THINKER, "assistant", *_CALLERS)
    return [
        speakers[name]
        for name in sorted(speakers, key=lambda name: order.index(name if name in order else _ROLES[name]))
    ]


def _typed(message: dict[str, Any]) -> dict[str, Any]:
    """A message that `type` describes: LangChain's, or an item of OpenAI's Responses."""
    kind = message.pop("type")
    inner = message.get("kwargs" if kind == "constructor" else "data")
    if isinstance(inner, dict):
        classes = message.get("id") if kind == "constructor" else None  # LangChain's JavaScript gives only the class
        classes = classes if isinstance(classes, list) and classes else [kind]
        message = {key: value for key, value in inner.items() if value is not None}
        kind = re.sub("Message(Chunk)?$", "", str(message.pop("type", classes[-1])))
    if kind in _CALLERS and "name" in message:
        return {"role": kind, "content": message}
    if kind == "function_call_output":
        message = {{"output": "content", "call_id": "tool_call_id"}.get(key, key): message[key] for key in message}
    if kind == _THINKER and not message.get("content"):
        message["content"] = message.pop("summary", [])
    return {"role": kind} | message


def _typed_parts(parts: Any) -> list[Any]:
    """A message's parts in Anthropic's spelling, less those that only steer a provider's server.

    Gemini's and Bedrock's have no `type`: a key says what each is.
    """
    return [part for part in map(_typed_part, parts if isinstance(parts, list) else [parts]) if part != {}]


def _typed_part(part: Any) -> Any:
    match keyed := _keyed(part):
        case {"type": _}:
            return part
        case {"text": text, "thought": True} | {"reasoningcontent": {"reasoningText": {"text": text}}}:
            return {"type": "thinking", "thinking": text}
        case {"reasoningcontent": _}:
            return {"type": "redacted_thinking"}
        case {"functioncall": dict(call)} | {"tooluse": dict(call)}:
            identity, arguments = call.get("id") or call.get("toolUseId"), call.get("args") or call.get("input")
            return {"type": "tool_use", "id": identity, "name": call.get("name"), "input": arguments}
        case {"functionresponse": dict(call)}:
            content = call.get("response")
            content = _typed_parts([{"json": content or {}}, *call["parts"]]) if call.get("parts") else content
            return {"type": "tool_result", "tool_use_id": call.get("id"), "name": call.get("name"), "content": content}
        case {"toolresult": dict(call)}:
            content, failed = _typed_parts(call.get("content") or []), call.get("status") == "error"
            return {"type": "tool_result", "tool_use_id": call.get("toolUseId"), "content": content, "is_error": failed}
        case {"inlinedata": dict(media)} | {"filedata": dict(media)}:
            media = _keyed(media)
            return _media(media.get("mimetype", "image"), media.get("data"), media.get("fileuri"))
        case {"image": {"source": dict(source)}}:
            return _media("image", source.get("bytes"), _keyed(source.get("s3Location")).get("uri"))
        case {"json": value}:
            return {"type": "text", "text": json.dumps(value, ensure_ascii=False, default=str)}
        case {"text": _} | {"value": _}:
            return {"type": "text"} | part
    kinds = [key for key in keyed if key not in ("cachepoint", "thought", "thoughtsignature")]
    return {"type": kinds[0]} if kinds else {} if keyed else part


def _media(mime_type: Any, content: Any, place: Any) -> dict[str, Any]:
    """A picture, from its bytes, their base64 in either alphabet, or its place. Other media are refused by type."""
    if isinstance(content, str):
        content = "data:;base64," + content.replace("-", "+").replace("_", "/")
    return {"type": "image" if str(mime_type).startswith("image") else mime_type, "source": content or place or "none"}


def _keyed(value: Any) -> dict[str, Any]:
    """An object under keys that are the same in `camelCase` and in `snake_case`."""
    given = value.items() if isinstance(value, dict) else ()
    return {key.replace("_", "").lower(): own for key, own in given if own is not None}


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
    rest, parts = [], _typed_parts(parts) if message.get("role") in _OF_PARTS else parts
    for part in parts:
        if isinstance(part, dict) and part.get("type") == "tool_result":
            kept = (key for key in part if key != "type" and part[key] is not None and part[key] is not False)
            result = {"tool_call_id" if key == "tool_use_id" else key: part[key] for key in kept}
            yield {"role": "tool"} | result | {"content": result.get("content") or ""}
        else:
            rest.append(part)
    if rest or not parts:
        yield message | {"content": rest}


def _message(flat: dict[str, Any], place: str, ignored: set[str], mark: Marker | None) -> tuple[str, Message]:
    """The speaker as the file spells it, and the message in standard form."""
    given = {folded(key): item for key, item in flat.items()}
    speaker = folded(str(given.get("role", given.get("from"))))
    role = _ROLES.get(speaker)
    if role is None:
        raise BadRow(f"{place} has the role {quoted(speaker)}; use system, user, assistant or tool")
    if role == "assistant" and given.get("channel") == "analysis":
        speaker = _THINKER
    if refused := next((key for key in given if key in _REFUSED and given[key]), None):
        raise BadRow(f"{place} has {refused}, but {_REFUSED[refused]}")
    if mark and isinstance(given.get("content"), list):
        given["content"] = with_marks(given["content"], mark, role == "tool")
    if role == "assistant" and isinstance(parts := given.get("content"), list):
        # A thought that its provider has encrypted is no text, and the answer stands without it.
        given["content"] = [part for part in parts if not (isinstance(part, dict) and part.get("type") == _REDACTED)]
        ignored.update([_REDACTED] * (given["content"] != parts))

    message: Message = {"role": role, "content": ""}
    message |= {key: item for key, item in flat.items() if folded(key) not in _REMOVED}
    said = _said(speaker, given, place)
    if role == "assistant":
        message |= _assistant_keys(given, said, place)
    else:
        _check_not_assistants(given | said, place, ignored)
    if "content" in said:
        message["content"] = said["content"]
    elif not ("tool_calls" in message or "reasoning_content" in message):
        raise BadRow(f"{place} has no content")
    return speaker, message


def _said(speaker: str, given: dict[str, Any], place: str) -> Message:
    """The text, the reasoning and the calls that a message's content holds."""
    content = _spelt(given, _CONTENT, place)
    if content is None:
        return {}
    if speaker in _CALLERS and not any(map(given.get, _CALLS)):
        if isinstance(content, str) and content.lstrip().startswith(THINK):
            reasoning, content = inline_thought(content)
            return {"reasoning_content": reasoning, "tool_calls": _read_calls(content, place)}
        return {"tool_calls": content and _read_calls(content, place)}
    if _ROLES[speaker] == "tool" and not isinstance(content, str) and not _is_parts(content):
        return {"content": content}  # a result as JSON, which the template may want to write out itself
    said = _joined_parts(content, place) if isinstance(content, list) else {"content": as_text(content, place)}
    if speaker == _THINKER:
        return said | {"content": "", "reasoning_content": said.get("reasoning_content", "") + said["content"]}
    return said


def _assistant_keys(given: dict[str, Any], said: Message, place: str) -> Message:
    """What only an assistant's message has: reasoning, tool calls, and whether it is trained."""
    keys: Message = {}
    thoughts = {key: given.get(key) or None for key in _REASONING} | {"a thought": said.get("reasoning_content")}
    reasoning = _spelt(thoughts, thoughts, place)
    if any(map(given.get, _REASONING)):
        keys["reasoning_content"] = as_text(reasoning, f"the reasoning in {place}")
    # LangChain lists a call twice: among the parts, and in `tool_calls`.
    calls = _read_calls(next(filter(None, map(given.get, _CALLS)), None), place)
    ids = [call["id"] for call in calls if "id" in call]
    if calls := calls + [own for own in said.get("tool_calls") or () if own not in calls and own.get("id") not in ids]:
        keys["tool_calls"] = calls
    for key in _WEIGHTS:
        if key in given:
            flag = as_flag(given[key])
            if flag is None:
                raise BadRow(f"{place} has {key}={quoted(given[key])}; a message is trained (1) or not (0)")
            if not flag:
                keys["train"] = False
    return keys | {"reasoning_content": reasoning} if said.get("reasoning_content") else keys


def _check_not_assistants(given: dict[str, Any], place: str, ignored: set[str]) -> None:
    """Refuses, on another speaker's message, what would have us train it or lose a call."""
    for key in given.keys() & _UNDERSTOOD:
        if key in _CALLS and given[key] and _read_calls(given[key], place):
            raise BadRow(f"{place} has a tool call, but is not the assistant's; change its role")
        if key in _WEIGHTS and as_flag(given[key]) is not False:
            if key not in _ANSWER_WEIGHTS:
                raise BadRow(f"{place} has {key}={quoted(given[key])}, but only the assistant is trained; set it to 0")
            ignored.add(key)
        if key in _REASONING and given[key]:
            ignored.add(key)


def _joined(first: Message, second: Message, place: str) -> Message:
    """One turn, from two messages that each hold a piece of it."""
    if is_trained(first) != is_trained(second):
        raise BadRow(f"{place} and the one before are one turn, but only one is trained; give both the same weight")
    pieces = ("content", "reasoning_content", "tool_calls")
    return first | second | {key: first[key] + second[key] for key in pieces if key in first and key in second}


def _is_parts(content: Any) -> bool:
    """Whether a tool's result is a list of parts, and not data of its own."""
    if not (isinstance(content, list) and content and all(isinstance(part, dict) for part in content)):
        return False
    # Data may well say that something is an image, but then it does not hold one.
    media = (part.keys() & {part["type"], "source"} for part in content if part.get("type") in _MEDIA_PARTS)
    texts = (part.get("type") in _TEXT_PARTS and part.keys() & {"text", "value"} for part in content)
    return any(media) or all(texts)


def _joined_parts(parts: list[Any], place: str) -> Message:
    """The content, the reasoning and the calls of a message that is given as a list of parts."""
    joined: Message = {"content": ""}
    for part in parts:
        part = part if isinstance(part, dict) else {"text": part}
        kind = part.get("type") or "text"
        if weight := next((key for key in _WEIGHTS if part.get(key) is not None and not as_flag(part[key])), None):
            raise BadRow(f"{place} has a part with {weight}, but a message is trained whole or not at all")
        if kind in _CALL_PARTS:
            joined.setdefault("tool_calls", []).extend(_read_calls(part.get("value") or part, place))
        elif kind in (*_TEXT_PARTS, *_REASONING_PARTS):
            key = "content" if kind in _TEXT_PARTS else "reasoning_content"
            text = next((part[name] for name in (kind, "text", "value") if part.get(name) is not None), None)
            joined[key] = joined.get(key, "") + as_text(text, f"a part in {place}")
        else:
            raise BadRow(f"{place} has a part of type {quoted(kind)}; the model cannot be given that here")
    return joined


def _read_calls(value: Any, place: str) -> list[dict[str, Any]]:
    """The calls of a message, which may hold one or a list, as objects or as JSON text."""
    calls = as_structure(value, f"the tool call in {place}") or []
    return [_call(call, f"the tool call in {place}") for call in (calls if isinstance(calls, list) else [calls])]


def _call(value: Any, place: str) -> dict[str, Any]:
    call = as_structure(value, place)
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f"{place} should have a name and arguments, but is {quoted(call)}")
    given = call | function
    # OpenAI's format holds the arguments as JSON text, which a template would encode a second time.
    spellings = {key: as_structure(given[key] or {}, f"{key} of {place}") for key in _ARGUMENTS if key in given}
    if not spellings and (others := [key for key in given if key not in _ABOUT_A_CALL and given[key]]):
        raise BadRow(f"{place} has no arguments, but has {quoted(others)}; put them under arguments")
    arguments = _spelt(spellings, _ARGUMENTS, place) if spellings else {}
    if not isinstance(arguments, dict):
        raise BadRow(f"the arguments of {place} should be a JSON object, not {quoted(arguments)}")
    identity = call.get("call_id") or call.get("id")
    named = {} if identity is None else {"id": identity}
    return {**named, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _schemas(tool: Any) -> list[dict[str, Any]]:
    """The schemas in one entry of `tools`. Gemini's and Bedrock's entries may hold several, or none."""
    if not isinstance(tool, dict):
        raise BadRow(f"a tool should be a JSON schema, not {quoted(tool)}")
    match _keyed(tool):
        case {"name": _} | {"function": _}:
            pass
        case {"tools": list(tools)}:
            return [schema for inner in tools for schema in _schemas(inner)]
        case {"functiondeclarations": list(functions)}:
            keyed = map(_keyed, functions)
            return [_declared(own, own.get("parametersjsonschema") or own.get("parameters")) for own in keyed]
        case {"toolspec": dict(spec)}:
            return [_declared(spec, _keyed(spec.get("inputSchema")).get("json"))]
        case {"cachepoint": _} | {"functioncallingconfig": _}:
            return []
        case {"googlesearch": _} | {"codeexecution": _} | {"urlcontext": _} | {"retrieval": _} | {"systemtool": _}:
            raise hosted(tool)
    if "input_schema" in tool and "parameters" not in tool:
        kept = (key for key in tool if key not in ("type", "cache_control"))
        tool = {"parameters" if key == "input_schema" else key: tool[key] for key in kept}
    return [{"type": "function", "function": tool} if "name" in tool else tool]


def _declared(tool: dict[str, Any], parameters: Any) -> dict[str, Any]:
    def lowered(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return list(map(lowered, schema)) if isinstance(schema, list) else schema
        return {key: own.lower() if key == "type" and own in _TYPES else lowered(own) for key, own in schema.items()}

    return function_tool(tool, lowered(parameters or None))


def _spelt(given: Mapping[str, Any], spellings: Iterable[str], place: str) -> Any:
    """The value under any of `spellings`, or None. An empty one gives way, and two that differ make a bad row."""
    keys = [key for key in spellings if given.get(key) is not None]
    if len(keys) > 1:
        keys = [key for key in keys if given[key] not in ("", [], {}, False)] or keys[:1]
        if other := next((key for key in keys if given[key] != given[keys[0]]), None):
            raise BadRow(f"{place} has both {keys[0]} and {other}, and they differ; keep one")
    return given[keys[0]] if keys else None
