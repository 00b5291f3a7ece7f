"""A chat-completions request, read into a model call. Each of its fields is used, refused or overridden."""

import json
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from framework.data.read.raw_row import BadRow, quoted
from framework.data.rows.messages import Message, read_messages
from framework.data.rows.tools import read_tools
from framework.online.generation import Sampling

# These concern OpenAI's billing, storage or speed, and never what is sampled.
_IMMATERIAL = (
    *("user", "safety_identifier", "metadata", "store", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
# The values with which a field asks for what happens anyway.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "modalities": (["text"],),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "parallel_tool_calls": (True,),
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none"),  # under "none" the model is not shown the tools
}
# A harness would not get the kind of answer that these ask for.
_REFUSED = {
    "n": "send a request for each choice",
    **dict.fromkeys(("logprobs", "top_logprobs"), "`llm.generate` gives the sampled tokens' log-probs"),
    **dict.fromkeys(("functions", "function_call"), "give `tools` instead"),
    **dict.fromkeys(("audio", "modalities"), "only text can be trained on"),
    **dict.fromkeys(("web_search_options", "moderation"), "give the model a tool that does this"),
}
_RUNS_OWN = ("temperature", "top_p", "top_k", "min_p")
# Why a field is overridden. Any other field is one that nothing here implements.
_OVERRIDDEN = {
    **{name: f"the run's generation.{name} (or eval's) holds for every call" for name in _RUNS_OWN},
    **dict.fromkeys(
        ("frequency_penalty", "presence_penalty", "repetition_penalty", "logit_bias"),
        "tokens must come from the policy's own distribution",
    ),
    **dict.fromkeys(("tool_choice", "parallel_tool_calls", "response_format"), "sampling is never constrained"),
    **dict.fromkeys(("reasoning_effort", "chat_template_kwargs"), "set data.chat_template_kwargs instead"),
    "seed": "a call's seed comes from train.seed and its episode",
}


class Refusal(Exception):
    """An error that the endpoint answers with. `code` and `param` are those of OpenAI's error object."""

    def __init__(self, message: str, code: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.code, self.param, self.status = code, param, status


class _Used(BaseModel):
    """The fields that are used. Pydantic keeps the others in `model_extra`."""

    model_config = ConfigDict(extra="allow", strict=True)

    messages: list[dict[str, Any]] = Field(min_length=1)
    model: str = ""
    tools: list[dict[str, Any]] = []
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: str | list[str] = []
    stream: bool = False
    stream_options: dict[str, Any] = {}


@dataclass(frozen=True)
class ChatRequest:
    """What a request asks of the model, and how it wants to be answered."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None
    max_new_tokens: int | None
    stop: tuple[str, ...]
    model: str
    stream: bool
    stream_usage: bool
    overridden: dict[str, str]  # each field that is not obeyed, and the warning that says so


def read_request(body: bytes, sampling: Sampling) -> ChatRequest:
    """The request in `body`, for an episode that samples with `sampling`. Raises Refusal."""
    used = _validated(body)
    others = used.model_extra or {}
    neutral = _NEUTRAL | {name: (getattr(sampling, name),) for name in _RUNS_OWN}
    asked = {k: v for k, v in others.items() if k not in _IMMATERIAL and v not in neutral.get(k, ())}
    _refuse_unanswerable(asked, used.tools)
    try:
        # A harness may send an empty reply back with null for its content.
        messages = read_messages([_with_content(message) for message in used.messages], "messages", set())
        tools = read_tools(used.tools) if others.get("tool_choice") != "none" else []
    except BadRow as error:
        raise Refusal(str(error), "invalid_value", "messages") from None
    return ChatRequest(
        messages=messages,
        tools=tools or None,
        max_new_tokens=min(filter(None, (used.max_tokens, used.max_completion_tokens)), default=None),
        stop=tuple(filter(None, [used.stop] if isinstance(used.stop, str) else used.stop)),
        model=used.model,
        stream=used.stream,
        stream_usage=bool(used.stream_options.get("include_usage")),
        overridden={name: _warning(name, value) for name, value in asked.items()},
    )


def _validated(body: bytes) -> _Used:
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise Refusal(f"the request is not JSON ({error}); send a JSON object", "invalid_json") from None
    if not isinstance(fields, dict):
        raise Refusal(f"the request is {quoted(fields)}; send a JSON object with `messages`", "invalid_json")
    try:
        return _Used.model_validate({name: value for name, value in fields.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0]) if first["loc"] else None
        raise Refusal(f"`{name}` is not valid: {first['msg']}", "invalid_value", name) from None


def _refuse_unanswerable(asked: dict[str, Any], tools: list[dict[str, Any]]) -> None:
    remedies = {name: _REFUSED[name] for name in asked if name in _REFUSED}
    if asked.get("response_format") not in (None, {"type": "json_object"}):
        remedies["response_format"] = "sampling is never constrained, so describe the format in the prompt"
    if any(tool.get("type", "function") != "function" for tool in tools):
        raise Refusal("`tools` may hold only functions; give each the type `function`", "unsupported_value", "tools")
    for name, remedy in remedies.items():
        raise Refusal(f"{name}={quoted(asked[name])} is not supported; {remedy}", "unsupported_parameter", name)


def _with_content(message: dict[str, Any]) -> dict[str, Any]:
    return message | {"content": ""} if message.get("content") is None and not message.get("refusal") else message


def _warning(name: str, value: Any) -> str:
    if name not in _OVERRIDDEN:  # its value is left out, since it could be a secret
        return f"warning: the endpoint does not apply a request's {quoted(name)}: it knows no such setting"
    return f"warning: the endpoint does not apply a request's {name}={quoted(value)}: {_OVERRIDDEN[name]}"
