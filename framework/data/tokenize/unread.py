"""What in a row would not reach the model. Keys of messages are named in the summary; all else makes a bad row."""

import itertools

from framework.data.read.raw_row import BadRow, quoted
from framework.data.rows.fields import Fields
from framework.data.rows.messages import MESSAGE_KEYS
from framework.data.rows.shapes import Row
from framework.data.tokenize.answers import REASONING_LEFT_OUT
from framework.data.tokenize.template import Template
from framework.data.tokenize.turns import EARLIER_REASONING_LEFT_OUT, TOOLS_LEFT_OUT

_RESULT_KEYS = MESSAGE_KEYS | {"name", "tool_call_id"}  # many templates match results to calls by order alone


def chat_columns(row: Row, fields: Fields) -> list[str]:
    """The columns beside a plain prompt that only a conversation has a place for."""
    given = filter(fields.filled, fields.among(("system", "tools"))) if row.form == "plain" and row.prompt else ()
    return [str(fields.name(role)) for role in given if fields.name(role) not in fields.read]


def refuse_losses(row: Row, fields: Fields, notes: set[str], template: Template) -> None:
    """Raises BadRow if the row's tokens lack a part of it. `notes` are those that making the tokens gave."""
    if columns := chat_columns(row, fields):
        raise BadRow(
            f"plain text has no place for column {quoted(columns[0])}; use a chat template with data.chat=true, or "
            f"set the column aside with data.columns.unused={columns[0]}"
        )
    if TOOLS_LEFT_OUT in notes:
        raise BadRow(
            "the chat template has no place for the row's tools; set data.chat_template to one that has, such as "
            f"trl:qwen2_5, or set them aside with data.columns.unused={fields.name('tools') or 'functions'}"
        )
    if template.thinking_is_off(row.template_kwargs):
        return
    if REASONING_LEFT_OUT in notes:
        raise BadRow(
            "the chat template leaves out the row's reasoning; set data.chat_template_kwargs.enable_thinking to true "
            "if the template needs that, or to false to train without the reasoning, or set data.chat_template"
        )
    if EARLIER_REASONING_LEFT_OUT in notes:
        raise BadRow(
            "the chat template drops the reasoning of a side's earlier turns; move those turns into the prompt, or set "
            "data.chat_template to one that keeps it, such as trl:qwen3_training"
        )


def unused_keys(row: Row, fields: Fields, template: Template) -> tuple[str, ...]:
    """The keys of messages that neither we nor the template read."""
    if row.form != "chat":
        return ()
    keys = set(fields.ignored_keys)
    for message in itertools.chain(row.prompt, *row.sides):
        for key in message.keys() - (_RESULT_KEYS if message["role"] == "tool" else MESSAGE_KEYS):
            if message[key] not in ("", [], {}) and not template.reads(message["role"], key):
                keys.add(key)
    return tuple(sorted(keys))
