"""A model's reply as OpenAI's chat completion, whole or as a stream of events."""

import hashlib
import json
import time
from typing import Any

from framework.online.episodes.chat import Reply
from framework.online.episodes.endpoint_request import ChatRequest


def completion(request: ChatRequest, reply: Reply) -> dict[str, Any]:
    """The `chat.completion` object."""
    choice = {"index": 0, "message": _message(request, reply), "logprobs": None, "finish_reason": _finish(reply)}
    return _head("chat.completion", request, reply) | {"choices": [choice], "usage": _usage(reply)}


def event_stream(request: ChatRequest, reply: Reply) -> str:
    """The server-sent events of a finished reply: its text, each tool call, why it ended, and perhaps its usage."""
    head, message = _head("chat.completion.chunk", request, reply), _message(request, reply)
    calls = message.pop("tool_calls", ())
    deltas = [message, *({"tool_calls": [{"index": index, **call}]} for index, call in enumerate(calls))]
    choices: list[dict[str, Any]] = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
    choices.append({"index": 0, "delta": {}, "finish_reason": _finish(reply)})
    chunks = [head | {"choices": [choice]} for choice in choices]
    if request.stream_usage:
        chunks.append(head | {"choices": [], "usage": _usage(reply)})
    return "".join(f"data: {event}\n\n" for event in (*map(json.dumps, chunks), "[DONE]"))


def _head(kind: str, request: ChatRequest, reply: Reply) -> dict[str, Any]:
    # A harness may put the id into a later prompt, so it depends on content alone.
    digest = hashlib.sha256(reply.prompt.tobytes() + reply.sample.ids.tobytes()).hexdigest()
    return {"id": f"chatcmpl-{digest[:24]}", "object": kind, "created": int(time.time()), "model": request.model}


def _message(request: ChatRequest, reply: Reply) -> dict[str, Any]:
    content = reply.message.get("content") or ""
    for string in request.stop:  # the sample keeps its stop string, but OpenAI's content does not
        content = content.partition(string)[0]
    message: dict[str, Any] = {"role": "assistant", "content": content}
    if reasoning := reply.message.get("reasoning_content"):
        message["reasoning_content"] = reasoning
    if calls := reply.message.get("tool_calls"):
        message |= {"content": content or None, "tool_calls": list(map(_call, calls))}
    return message


def _call(call: dict[str, Any]) -> dict[str, Any]:
    name, arguments = call["function"]["name"], json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {"id": call["id"], "type": "function", "function": {"name": name, "arguments": arguments}}


def _finish(reply: Reply) -> str:
    if not reply.sample.finished:
        return "length"
    return "tool_calls" if reply.message.get("tool_calls") else "stop"


def _usage(reply: Reply) -> dict[str, int]:
    prompt, sampled = len(reply.prompt), len(reply.sample.ids)
    return {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled}
