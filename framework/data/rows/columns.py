"""The columns beside a prompt and its sides, and the names that other formats give to ours."""

import contextlib
import mimetypes
from typing import Any

from framework.data.read.raw_row import BadRow, quoted
from framework.data.rows.fields import Fields, as_structure, as_text
from framework.data.rows.messages import Message, read_messages
from framework.data.rows.spellings import COLUMNS, MAYBE_MEDIA_COLUMNS, MEDIA_COLUMNS
from framework.data.rows.tools import read_tools


def respell(fields: Fields) -> None:
    """Gives our roles to the columns that other formats have for them."""
    for role, names in COLUMNS.items():
        fields.borrow(role, names)
    # OpenAI's preference files keep the conversation and its tools under `input`.
    if fields.has("preferred_output") and not fields.renamed:
        with contextlib.suppress(BadRow):
            if isinstance(request := fields.structure("input"), dict) and "messages" in request:
                fields.spread("input", request)


def refuse_media(fields: Fields) -> None:
    """Refuses a row whose text is about a picture or a sound, which the model would never get."""
    for role in fields.among((*MEDIA_COLUMNS, *MAYBE_MEDIA_COLUMNS)):
        value = fields.peek(role)
        if value not in (None, "", [], "[]") and (role in MEDIA_COLUMNS or _is_media(value, role, fields)):
            raise BadRow(
                f"column {quoted(fields.name(role))} holds media, but only text can be trained on; "
                f"if the text stands without it, set data.columns.unused={fields.name(role)}"
            )


def _is_media(value: Any, role: str, fields: Fields) -> bool:
    if not isinstance(value, str):
        return isinstance(value, bytes | dict | list)
    kind = mimetypes.guess_type(value)[0] or ""
    marked = f"<{role.partition('_')[0]}>" in str(fields.values)
    return marked or kind.startswith(("image/", "audio/", "video/")) or value.startswith(("http://", "https://"))


def system_column(fields: Fields) -> str | None:
    """The row's system prompt, which Anthropic's format may give as parts."""
    if not fields.filled("system"):
        return None
    if isinstance(fields.peek("system"), list):
        system = {"role": "system", "content": fields.structure("system")}
        return str(read_messages(system, "system", fields.ignored_keys)[0]["content"])
    return fields.text("system")


def tools_column(fields: Fields) -> list[dict[str, Any]] | None:
    role = next(filter(fields.filled, ("tools", "functions")), None)
    return (read_tools(fields.structure(role) or []) or None) if role else None


def template_variables(fields: Fields) -> dict[str, Any]:
    """The row's own variables for the chat template. verl has a column for one of them."""
    kwargs = fields.structure("chat_template_kwargs") if fields.filled("chat_template_kwargs") else {}
    if not isinstance(kwargs, dict):
        raise BadRow(f"chat_template_kwargs should be a JSON object, not {quoted(kwargs)}")
    return {"enable_thinking": fields.flag("enable_thinking")} | kwargs if fields.filled("enable_thinking") else kwargs


def with_history(prompt: str, fields: Fields, required: bool) -> str | list[Message]:
    """`prompt` after the row's earlier turns. Unless `required`, a `history` that holds no turns is another column."""
    if not fields.filled("history") or not (required or _holds_turns(fields.peek("history"))):
        return prompt
    history = _history(fields.structure("history"), fields)
    return [*history, {"role": "user", "content": prompt}] if history else prompt


def _holds_turns(value: Any) -> bool:
    with contextlib.suppress(BadRow):
        match as_structure(value, "history"):
            case [[str(), str()] | {"role": _} | {"from": _, "value": _}, *_]:
                return True
    return False


def _history(value: Any, fields: Fields) -> list[Message]:
    """The messages of earlier [question, answer] pairs, or of a list of messages."""
    if isinstance(value, list) and all(isinstance(turn, list) and len(turn) == 2 for turn in value):
        value = [{"user": as_text(asked, "history"), "assistant": as_text(said, "history")} for asked, said in value]
    if not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        raise BadRow(f"history should be a list of [question, answer] pairs, not {quoted(value)}")
    return read_messages(value, "history", fields.ignored_keys) if value else []
