"""How OpenAI, Anthropic, LangChain, ms-swift, LlamaFactory and verl spell the parts of a row."""

from collections.abc import Iterable, Mapping
from typing import Any

from framework.data.read.raw_row import BadRow

# Speakers whose message is only a piece of an assistant's turn.
CALLERS = ("function_call", "tool_call")
THINKER = "reasoning"

_SPEAKERS = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai", THINKER, *CALLERS),
    "tool": (
        *("tool", "observation", "function", "function_response", "function_call_output"),
        *("tool_response", "tool_result", "ipython"),
    ),
}
ROLES = {speaker: role for role, speakers in _SPEAKERS.items() for speaker in speakers}

# A message's keys.
CONTENT = ("content", "value", "refusal")
REASONING = ("reasoning_content", "thinking", "reasoning")
CALLS = ("tool_calls", "function_call")
ANSWER_WEIGHTS = ("weight", "loss", "loss_scale")  # their formats read them on an assistant's message only
WEIGHTS = (*ANSWER_WEIGHTS, "train", "training", "trainable", "loss_mask", "loss_weight")
# How an API says that a reply ran out of tokens, or was stopped by a filter.
CUT_OFF = {"finish_reason": ("length", "content_filter"), "stop_reason": ("max_tokens",), "status": ("incomplete",)}
REFUSED = {
    "train_detail": "a message is trained whole or not at all; use train instead",
    "invalid_tool_calls": "a call that did not parse cannot be written; mend it, and move it to tool_calls",
    **dict.fromkeys(("image", "images", "audio", "audios", "video", "videos"), "only text can be trained on"),
}

# The types of the parts of a message's content.
TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
REASONING_PARTS = ("thinking", "reasoning", "reasoning_text", "summary_text")
CALL_PARTS = ("tool_use", *CALLERS)
MEDIA_PARTS = ("image", "image_url", "input_image", "audio", "input_audio", "video", "video_url", "input_file")

# A tool call's keys.
ARGUMENTS = ("arguments", "parameters", "args", "input")
ABOUT_A_CALL = ("name", "id", "call_id", "type", "index", "function", "status", "cache_control")

# A row's columns.
QUESTIONS = ("question", "problem", "query")
COLUMNS = {
    "chosen": ("preferred_output", "chosen_messages"),
    "rejected": ("non_preferred_output", "rejected_messages", "rejected_response"),
    "system": ("system_prompt",),
}
MEDIA_COLUMNS = ("images", "videos", "audios", "rejected_images", "rejected_videos", "rejected_audios", "pixel_values")
MAYBE_MEDIA_COLUMNS = ("image", "video", "audio", "image_url", "image_path")  # `image` may name a container


def spelt(given: Mapping[str, Any], spellings: Iterable[str], place: str) -> Any:
    """The value under any of `spellings`, or None. An empty one gives way, and two that differ make a bad row."""
    keys = [key for key in spellings if given.get(key) is not None]
    if len(keys) > 1:
        keys = [key for key in keys if given[key] not in ("", [], {}, False)] or keys[:1]
        if other := next((key for key in keys if given[key] != given[keys[0]]), None):
            raise BadRow(f"{place} has both {keys[0]} and {other}, and they differ; keep one")
    return given[keys[0]] if keys else None
