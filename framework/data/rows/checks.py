"""Refuses a row that fits a shape, but would teach something that its file does not say."""

import itertools
from collections.abc import Sequence

from framework.data.read.raw_row import BadRow, quoted
from framework.data.rows.columns import system_column
from framework.data.rows.fields import Fields
from framework.data.rows.messages import Message, is_trained
from framework.data.rows.spellings import CUT_OFF, QUESTIONS


def check_instruction(fields: Fields) -> None:
    """Refuses an `input` beside a gap where its instruction should be."""
    roles = fields.among(("instruction", "prompt", *QUESTIONS))
    if roles and "input" not in fields.renamed and fields.name("input") in fields.read:
        given = fields.filled if fields.origin == "table" else fields.has  # a table's gap is an empty cell
        if not any(map(given, roles)):
            raise fields.missing(roles[0])


def check_context(fields: Fields, prompt: str | list[Message]) -> None:
    """Refuses a question beside the passage or the choices that it asks about, which the model would never get."""
    for role in fields.among(("context", "input", "choices", "options")):
        value, name = fields.peek(role), fields.name(role)
        if name in fields.read or not value:
            continue
        asked = prompt if isinstance(prompt, str) else "".join(str(message["content"]) for message in prompt)
        if not all(str(part).strip() in asked for part in (value if isinstance(value, list) else [value])):
            joined = role in ("context", "input") and isinstance(value, str)
            question = next(filter(None, map(fields.name, (*QUESTIONS, "input"))))
            remedy = f"set data.columns.instruction={question} to join them" if joined else "write it into the question"
            raise BadRow(
                f"column {quoted(name)} would not be shown with the question; {remedy}, or set "
                f"data.columns.unused={name} if the question stands without it"
            )


def check_system(fields: Fields, prompt: Sequence[Message]) -> None:
    """Refuses a column's system prompt that a system message has displaced."""
    if (system := system_column(fields)) and system.strip() not in prompt[0]["content"]:
        raise BadRow(
            f"the row has two system prompts, in its first message and in column {quoted(fields.name('system'))}; "
            f"keep one, or set data.columns.unused={fields.name('system')}"
        )


def check_asked(prompt: Sequence[Message], sides: Sequence[Sequence[Message]]) -> None:
    """Refuses answers to nothing but empty messages."""
    asked = [str(message["content"]) for message in itertools.chain(prompt, *sides) if message["role"] != "assistant"]
    if asked and not any(map(str.strip, asked)):
        raise BadRow("the prompt is empty")


def check_finished(side: Sequence[Message]) -> None:
    """Refuses to teach a reply that its API cut off, since the template would end it with a stop token."""
    for message in filter(is_trained, side):
        if key := next((key for key, reasons in CUT_OFF.items() if message.get(key) in reasons), None):
            raise BadRow(f"an answer has {key}={quoted(message[key])}, so it was cut off; remove it, or set weight=0")
