"""The APIs that the endpoint speaks. Each translates its request to a `ModelRequest`, and a `Reply` to its answer.

In order: what becomes of the fields that none of them uses; what they share; OpenAI's chat completions and plain
completions; Anthropic's Messages; OpenAI's Responses.
"""

import hashlib
import json
import time
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from framework.data.read.raw_row import quoted
from framework.data.rows.messages import Message
from framework.data.rows.pictures import Marker
from framework.data.rows.requests import (
    CUSTOM_INPUT,
    flat_tools,
    from_messages,
    from_responses,
    full_name,
    read_request,
)
from framework.online.episodes.chat import CallOptions, Reply
from framework.online.generation import Sampling

Json = dict[str, Any]

# These concern a provider's billing, storage, speed or own tools, and never what is sampled.
_IMMATERIAL = (
    *("user", "safety_identifier", "metadata", "client_metadata", "store", "service_tier", "prediction", "include"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_control", "stream_options"),
    *("inference_geo", "speed", "diagnostics", "max_tool_calls", "return_token_ids"),
)
# The values with which a field asks for what happens anyway.
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(("n", "best_of", "repetition_penalty"), 1),
    **dict.fromkeys(("logprobs", "top_logprobs", "frequency_penalty", "presence_penalty", "echo", "background"), 0),
    "modalities": ["text"],
    "truncation": "disabled",
}
# A harness would not get the kind of answer that these ask for.
_REFUSED = {
    **dict.fromkeys(("n", "best_of"), "send a request for each choice"),
    **dict.fromkeys(("logprobs", "top_logprobs"), "`llm.generate` gives the sampled tokens' log-probs"),
    **dict.fromkeys(("functions", "function_call"), "give `tools` instead"),
    **dict.fromkeys(("audio", "modalities"), "the model writes only text"),
    **dict.fromkeys(("web_search_options", "moderation", "mcp_servers", "container"), "give a tool that does this"),
    **dict.fromkeys(("conversation", "prompt", "thread", "compaction", "suffix"), "send the whole prompt"),
    **dict.fromkeys(("echo", "background"), "leave it out"),
    **dict.fromkeys(
        ("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
        "give `response_format` a JSON schema",
    ),
}
_RUNS_OWN = ("temperature", "top_p", "top_k", "min_p")
# Why a field is overridden. Any other field is one that nothing here implements.
_OVERRIDDEN = {
    **{name: f"the run's generation.{name} (or eval's) holds for every call" for name in _RUNS_OWN},
    **dict.fromkeys(
        ("frequency_penalty", "presence_penalty", "repetition_penalty", "logit_bias"),
        "tokens must come from the policy's own distribution",
    ),
    **dict.fromkeys(
        ("reasoning_effort", "reasoning", "thinking", "effort", "verbosity", "chat_template_kwargs"),
        "set data.chat_template_kwargs instead",
    ),
    **dict.fromkeys(("truncation", "context_management"), "a prompt is read whole, or refused as too long"),
    "strict": "a tool's schema is enforced only where `tool_choice` forces a call, or beside a response format",
    "seed": "a call's seed comes from train.seed and its episode",
}


class Refusal(Exception):
    """An error that the endpoint answers with. `code` and `param` are those of OpenAI's error object."""

    def __init__(self, message: str, code: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.code, self.param, self.status = code, param, status


class ModelRequest(NamedTuple):
    """What a request in any dialect asks of the model: to answer `messages`, or to carry on with `text`."""

    options: CallOptions
    messages: list[Message]
    tools: list[Json] | None = None
    text: str | list[int] | None = None

    def reply_id(self, reply: Reply) -> str:
        """A harness may put an id into a later prompt, so it depends on content alone. Messages name the pictures."""
        said = json.dumps([message["content"] for message in self.messages]).encode()
        return hashlib.sha256(said + reply.prompt.tobytes() + reply.sample.ids.tobytes()).hexdigest()[:24]


class Dialect(BaseModel):
    """One request to an API. A subclass declares the fields that it uses, and pydantic keeps the others apart."""

    model_config = ConfigDict(extra="allow", strict=True)

    model: str = ""
    stream: bool = False

    @classmethod
    def read(cls, body: bytes) -> Self:
        """The request in `body`. Raises Refusal."""
        try:
            return cls.model_validate({name: value for name, value in json.loads(body).items() if value is not None})
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0]) if first["loc"] else None
            raise Refusal(f"`{name}` is not valid: {first['msg']}", "invalid_value", name) from None
        except (ValueError, RecursionError, AttributeError) as error:
            raise Refusal(f"the request is not a JSON object ({error}); send one", "invalid_json") from None

    def warnings(self, sampling: Sampling) -> Iterator[str]:
        """A warning for each field that is not obeyed. Raises Refusal at one that would spoil the answer."""
        neutral = _NEUTRAL | {name: getattr(sampling, name) for name in _RUNS_OWN}
        for name, value in sorted(self.unused().items()):
            if name in _IMMATERIAL or value in (None, {}, [], neutral.get(name)):
                continue
            if name in _REFUSED:
                raise Refusal(f"`{name}` is not supported; {_REFUSED[name]}", "unsupported_parameter", name)
            why = _OVERRIDDEN.get(name, "it knows no such setting")
            yield f"warning: the endpoint does not apply a request's {quoted(name)}: {why}"

    def unused(self) -> Json:
        tools = vars(self).get("tools", ())
        strict = any(isinstance(own, dict) and own.get("strict") for tool in tools for own in (tool, *tool.values()))
        return (self.model_extra or {}) | {"strict": strict or None}

    @abstractmethod
    def request(self, mark: Marker, memory: Json) -> ModelRequest:
        """What it asks of the model. `mark` reads a picture, and `memory` lasts as long as the episode."""

    @abstractmethod
    def answer(self, identity: str, reply: Reply, memory: Json) -> Json:
        """The whole answer, whose ids are made from `identity`."""

    @abstractmethod
    def events(self, answer: Json) -> Iterator[Json]:
        """The same answer as the events of a stream."""

    @staticmethod
    def error(refusal: Refusal, message: str) -> Json:
        """The body of an error, by default in OpenAI's shape."""
        kind = "invalid_request_error" if refusal.status < 500 else "server_error"
        return {"error": {"message": message, "type": kind, "param": refusal.param, "code": refusal.code}}


def _arguments_text(call: Json) -> str:
    return json.dumps(call["function"]["arguments"], ensure_ascii=False)


class _Completing(Dialect):
    """What OpenAI's chat completions and plain completions have in common."""

    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: str | list[str] = Field(default=[])
    response_format: Json | None = None
    stream_options: Json = Field(default={})

    def _options(self) -> CallOptions:
        return CallOptions(
            max_new_tokens=min(filter(None, (self.max_tokens, self.max_completion_tokens)), default=None),
            stop=tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop)),
            response_format=self.response_format,
        )

    def _completion(self, kind: str, identity: str, choice: Json, reply: Reply) -> Json:
        finish = "length" if not reply.sample.finished else "tool_calls" if "tool_calls" in reply.message else "stop"
        prompt, sampled = len(reply.prompt), len(reply.sample.ids)
        return {"id": identity, "object": kind, "created": int(time.time()), "model": self.model} | {
            "choices": [{"index": 0, **choice, "logprobs": None, "finish_reason": finish}],
            "usage": {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled},
        }

    def _chunks(self, answer: Json, choices: list[Json]) -> Iterator[Json]:
        head = {key: value for key, value in answer.items() if key != "usage"}
        yield from (head | {"choices": [choice]} for choice in choices)
        if self.stream_options.get("include_usage"):
            yield answer | {"choices": []}


class ChatCompletions(_Completing):
    """`POST /chat/completions`."""

    messages: list[Json] = Field(min_length=1)
    tools: list[Json] = Field(default=[])
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True

    def request(self, mark: Marker, memory: Json) -> ModelRequest:
        if any(tool.get("type", "function") != "function" for tool in self.tools):
            raise Refusal("`tools` may hold only functions; give each the type `function`", "invalid_value", "tools")
        # A harness may send an empty reply back with null for its content.
        given = [m if m.get("content") is not None or m.get("refusal") else m | {"content": ""} for m in self.messages]
        choice = CallOptions(tool_choice=self.tool_choice, parallel_tool_calls=self.parallel_tool_calls)
        return ModelRequest(self._options() | choice, *read_request({"messages": given, "tools": self.tools}, mark))

    def answer(self, identity: str, reply: Reply, memory: Json) -> Json:
        message: Json = reply.message | {"content": reply.words}
        if calls := message.get("tool_calls"):
            calls = [call | {"function": call["function"] | {"arguments": _arguments_text(call)}} for call in calls]
            message |= {"content": reply.words or None, "tool_calls": calls}
        return self._completion("chat.completion", f"chatcmpl-{identity}", {"message": message}, reply)

    def events(self, answer: Json) -> Iterator[Json]:
        (choice,) = answer["choices"]
        message = dict(choice["message"])
        calls = [{"tool_calls": [{"index": index, **call}]} for index, call in enumerate(message.pop("tool_calls", ()))]
        choices = [{"index": 0, "delta": delta, "finish_reason": None} for delta in (message, *calls)]
        choices.append({"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]})
        return self._chunks(answer | {"object": "chat.completion.chunk"}, choices)


class Completions(_Completing):
    """`POST /completions`. A choice also has its `token_ids`, as vLLM's may."""

    prompt: str | list[int] | list[str] | list[list[int]]

    def request(self, mark: Marker, memory: Json) -> ModelRequest:
        match self.prompt:
            case [str() | list() as prompt] | (str() | [int(), *_] as prompt) if prompt:
                return ModelRequest(self._options(), [], text=prompt)  # type: ignore[arg-type]
        raise Refusal("`prompt` should be one text or one list of token ids, and not empty", "invalid_value", "prompt")

    def answer(self, identity: str, reply: Reply, memory: Json) -> Json:
        choice = {"text": reply.words, "token_ids": reply.sample.ids.tolist()}
        return self._completion("text_completion", f"cmpl-{identity}", choice, reply)

    def events(self, answer: Json) -> Iterator[Json]:
        return self._chunks(answer, answer["choices"])


# A block of Claude Code's that Anthropic's server takes out. It differs between requests, so each would be a branch.
_BILLING = "x-anthropic-billing-header:"
_ERRORS = {400: "invalid_request_error", 401: "authentication_error", 404: "not_found_error", 500: "api_error"}


class Messages(Dialect):
    """Anthropic's `POST /messages`."""

    messages: list[Json] = Field(min_length=1)
    system: str | list[Json] = ""
    tools: list[Json] = Field(default=[])
    tool_choice: Json = Field(default={"type": "auto"})
    max_tokens: PositiveInt | None = None
    stop_sequences: list[str] = Field(default=[])
    output_config: Json = Field(default={})
    output_format: Json | None = None  # what the beta called `output_config.format`

    def unused(self) -> Json:
        return super().unused() | {name: value for name, value in self.output_config.items() if name != "format"}

    def request(self, mark: Marker, memory: Json) -> ModelRequest:
        choices = {"any": "required", "tool": {"type": "function", "name": self.tool_choice.get("name")}}
        options = CallOptions(
            max_new_tokens=self.max_tokens,
            stop=tuple(self.stop_sequences),
            tool_choice=choices.get(kind := str(self.tool_choice.get("type")), kind),
            parallel_tool_calls=not self.tool_choice.get("disable_parallel_tool_use"),
            response_format=self.output_config.get("format") or self.output_format,
        )
        if isinstance(system := self.system, list):
            system = [block for block in system if not str(block.get("text")).startswith(_BILLING)]
        fields = {"system": system, "messages": self.messages, "tools": self.tools}
        return ModelRequest(options, *read_request(from_messages(fields), mark))

    def answer(self, identity: str, reply: Reply, memory: Json) -> Json:
        thought = reply.message.get("reasoning_content")
        calls = [
            {"type": "tool_use", "id": call["id"], "name": function["name"], "input": function["arguments"]}
            for call in reply.message.get("tool_calls", ())
            for function in [call["function"]]
        ]
        # Clients drop a thought that has no signature. Nothing checks it.
        content = [{"type": "thinking", "thinking": thought, "signature": identity}] if thought else []
        content += [{"type": "text", "text": reply.words}] if reply.words or not calls else []
        reason = "tool_use" if calls else "stop_sequence" if reply.stop else "end_turn"
        return {"id": f"msg_{identity}", "type": "message", "role": "assistant", "model": self.model} | {
            "content": content + calls,
            "stop_reason": reason if reply.sample.finished else "max_tokens",
            "stop_sequence": reply.stop if reason == "stop_sequence" else None,
            "usage": {"input_tokens": len(reply.prompt), "output_tokens": len(reply.sample.ids)},
        }

    def events(self, answer: Json) -> Iterator[Json]:
        ending, usage = {key: answer[key] for key in ("stop_reason", "stop_sequence")}, answer["usage"]
        begun: Json = answer | dict.fromkeys(ending) | {"content": [], "usage": usage | {"output_tokens": 0}}
        yield {"type": "message_start", "message": begun}
        for index, block in enumerate(answer["content"]):
            if block["type"] == "tool_use":
                empty: Json = {"input": {}}
                deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
            else:
                empty = {key: "" for key in block if key != "type"}
                deltas = [{"type": f"{key}_delta", key: block[key]} for key in empty]
            yield {"type": "content_block_start", "index": index, "content_block": block | empty}
            yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
            yield {"type": "content_block_stop", "index": index}
        yield {"type": "message_delta", "delta": ending, "usage": usage}
        yield {"type": "message_stop"}

    @staticmethod
    def error(refusal: Refusal, message: str) -> Json:
        return {"type": "error", "error": {"type": _ERRORS[refusal.status], "message": message}}


# For each type of item: the key that holds what is streamed, the name of its events, and that of its parts' events.
_STREAMED = {
    "reasoning": ("summary", "reasoning_summary_text", "reasoning_summary_part"),
    "message": ("content", "output_text", "content_part"),
    "function_call": ("arguments", "function_call_arguments", None),
    "custom_tool_call": ("input", "custom_tool_call_input", None),
}


class Responses(Dialect):
    """`POST /responses`. An episode's memory has each response and item by its id, as a list of items in JSON."""

    input: str | list[Json] = Field(default=[])
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    tools: list[Json] = Field(default=[])
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: PositiveInt | None = None
    text: dict[str, Json | str | None] = Field(default={})

    def unused(self) -> Json:
        return super().unused() | {name: value for name, value in self.text.items() if name != "format"}

    def request(self, mark: Marker, memory: Json) -> ModelRequest:
        options = CallOptions(
            max_new_tokens=self.max_output_tokens,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=self.text.get("format"),
        )
        fields = {"instructions": self.instructions, "input": self._items(memory), "tools": self.tools}
        return ModelRequest(options, *read_request(from_responses(fields), mark))

    def _items(self, memory: Json) -> list[Json]:
        """The whole conversation. As at OpenAI, an earlier response's instructions are no part of it."""

        def stored(identity: Any) -> list[Json]:
            if str(identity) not in memory:
                message = f"this episode has stored nothing with the id {identity}; send the items themselves"
                raise Refusal(message, "previous_response_not_found", "previous_response_id")
            return list(map(json.loads, memory[identity]))

        items = stored(self.previous_response_id) if self.previous_response_id else []
        for item in [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input:
            refers = item.get("type") == "item_reference" or item.keys() == {"id"}
            items += stored(item.get("id")) if refers else [item]
        return items

    def answer(self, identity: str, reply: Reply, memory: Json) -> Json:
        status = "completed" if reply.sample.finished else "incomplete"
        output = [item | {"status": status} for item in self._output(identity, reply)]
        if self.store:
            # One copy of each item, though a harness may send all of them again with each request.
            copies = memory.setdefault("", {})
            texts = [copies.setdefault(text, text) for text in map(json.dumps, [*self._items(memory), *output])]
            memory |= {item["id"]: [text] for item, text in zip(output, texts[-len(output) :], strict=True)}
            memory[f"resp_{identity}"] = texts
        prompt, sampled = len(reply.prompt), len(reply.sample.ids)
        usage = {"input_tokens": prompt, "output_tokens": sampled, "total_tokens": prompt + sampled}
        details = {"input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0}}
        echoed = {"model", "instructions", "previous_response_id", "tools", "tool_choice", "parallel_tool_calls"}
        return self.model_dump(include=echoed) | {
            "id": f"resp_{identity}",
            "object": "response",
            "created_at": int(time.time()),
            "status": status,
            "error": None,
            "incomplete_details": None if reply.sample.finished else {"reason": "max_output_tokens"},
            "output": output,
            "usage": usage | details | {"output_tokens_details": {"reasoning_tokens": 0}},
        }

    def _output(self, identity: str, reply: Reply) -> Iterator[Json]:
        calls = reply.message.get("tool_calls", ())
        if thought := reply.message.get("reasoning_content"):  # some clients read its content, and others its summary
            content, summary = ([{"type": kind, "text": thought}] for kind in ("reasoning_text", "summary_text"))
            yield {"type": "reasoning", "id": f"rs_{identity}", "content": content, "summary": summary}
        if reply.words or not calls:
            part = {"type": "output_text", "text": reply.words, "annotations": [], "logprobs": []}
            yield {"type": "message", "id": f"msg_{identity}", "role": "assistant", "content": [part]}
        tools = {full_name(tool): tool for tool in flat_tools(self.tools)}
        for number, call in enumerate(calls):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            tool = tools.get(name, {"name": name})
            item = {"id": f"fc_{identity}{number}", "call_id": call["id"]}
            item |= {key: tool[key] for key in ("name", "namespace") if key in tool}
            if tool.get("type") == "custom" and len(arguments) == 1 and isinstance(arguments.get(CUSTOM_INPUT), str):
                yield item | {"type": "custom_tool_call", "input": arguments[CUSTOM_INPUT]}
            else:
                yield item | {"type": "function_call", "arguments": _arguments_text(call)}

    def events(self, answer: Json) -> Iterator[Json]:
        begun: Json = answer | {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
        events: list[tuple[str, Json]] = [(kind, {"response": begun}) for kind in ("created", "in_progress")]
        for index, item in enumerate(answer["output"]):
            events += [(kind, fields | {"output_index": index}) for kind, fields in _item_events(item)]
        for number, (kind, fields) in enumerate([*events, (answer["status"], {"response": answer})]):
            yield {"type": f"response.{kind}", "sequence_number": number, **fields}


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    (key, name, of_parts), place = _STREAMED[item["type"]], {"item_id": item["id"]}
    yield "output_item.added", {"item": item | {key: [] if of_parts else "", "status": "in_progress"}}
    if of_parts:
        (part,) = item[key]
        place |= {f"{key}_index": 0, "logprobs": []}
        yield f"{of_parts}.added", place | {"part": part | {"text": ""}}
        yield f"{name}.delta", place | {"delta": part["text"]}
        yield f"{name}.done", place | {"text": part["text"]}
        yield f"{of_parts}.done", place | {"part": part}
    else:
        yield f"{name}.delta", place | {"delta": item[key]}
        yield f"{name}.done", place | {key: item[key], "name": item["name"]}
    yield "output_item.done", {"item": item}
