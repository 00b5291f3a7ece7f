"""Keeps tokens and keys out of all that a run writes or sends to a tracker.

`redacted` is for what is only shown. `stored_settings` is for what is read back, and so leaves a user's texts alone.
"""

import fnmatch
import glob
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

_HIDDEN = "<redacted>"  # a user's own text may say this too
_LOST = "<redacted secret>"  # this is always ours
_EITHER = re.compile(f"{_HIDDEN}|{_LOST}")
_TEXT_GROUPS = ("data", "model", "peft", "reference", "run", "task")
_TEXT_KEY = re.compile(
    r"(?:.*_)?(?:prompt|template|text|pattern|regex|rubric|instruction|column|function|loss|name|stop)s?"
)
# eos_token and its like are settings, not secrets.
_NAME = (
    r"(?:api[_-]?key|secret(?:_access)?(?:_key)?|password|passwd|authorization|credentials?"
    r"|(?:hf|hub|api|auth|access|bearer|github|session)[_-]?token)"
)
_SECRET_KEY = re.compile(rf"(?:.*[_.-])?{_NAME}|token", re.IGNORECASE)
_SECRET_VARIABLE = re.compile(r"(?:\w+_)?(?:KEY|TOKEN|SECRET|PASSWORD)")
_IN_TEXT = (
    re.compile(r"(://)[^/\s@]+(?=@)"),
    re.compile(rf"((?:(?i:{_NAME})|\b[A-Z_]*(?:TOKEN|KEY)|[?&](?:token|key))=)(?:\"[^\"]*\"|'[^']*'|[^\s&;]+)"),
    re.compile(r"(\bBearer )\S{8,}"),
    re.compile(r"()\b(?:hf_[A-Za-z0-9]{30,}|sk-[\w-]{20,})"),
)


def redacted(value: Any) -> Any:
    """A copy of plain values, less what is named like a secret, looks like one, or is one of the environment's."""
    return _mapped(value, lambda text, keys: _HIDDEN if text and _is_secret(keys) else _scrubbed(text))


def masked(text: str) -> str:
    """The text less the values of the environment's secret variables, and otherwise as it is."""
    return _without_known(text, _HIDDEN)


def stored_settings(settings: Mapping[str, Any]) -> Any:
    """A config's values as a run stores them. A text or a path loses only the environment's own secrets."""

    def stored(text: str, keys: tuple[str, ...]) -> str:
        if text and _is_secret(keys):
            return _HIDDEN
        return _without_known(text, _LOST) if _is_text(keys) else _scrubbed(text)

    return _mapped(settings, stored)


def marked(settings: Mapping[str, Any], texts_too: bool) -> Any:
    """Stored settings, with their gaps made plain to `lost_keys`. The first release redacted `texts_too`."""
    return _mapped(
        settings, lambda text, keys: text.replace(_HIDDEN, _LOST) if texts_too or not _is_text(keys) else text
    )


def lost_keys(settings: Mapping[str, Any]) -> list[str]:
    """The dotted keys of the settings that redaction has made unfit for use."""
    lost = []

    def look(text: str, keys: tuple[str, ...]) -> str:
        if _LOST in text or (text == _HIDDEN and _is_secret(keys)):
            lost.append(".".join(keys))
        return text

    _mapped(settings, look)
    return list(dict.fromkeys(lost))


def may_equal(one: Any, other: Any) -> bool:
    """Whether two plain values are equal, but for what was redacted in either."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(may_equal(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(may_equal, one, other))
    if isinstance(one, str) and isinstance(other, str) and one != other:
        return _fits(one, other) or _fits(other, one)
    return bool(one == other)


def _fits(text: str, gappy: str) -> bool:
    parts = _EITHER.split(gappy)
    return len(parts) > 1 and fnmatch.fnmatchcase(text, "*".join(map(glob.escape, parts)))


def _mapped(value: Any, change: Callable[[str, tuple[str, ...]], str], keys: tuple[str, ...] = ()) -> Any:
    """A copy of plain values, in which `change` has had each string, with the keys that lead to it."""
    if isinstance(value, Mapping):
        return {name: _mapped(inner, change, (*keys, str(name))) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_mapped(inner, change, keys) for inner in value]
    return change(value, keys) if isinstance(value, str) else value


def _is_secret(keys: tuple[str, ...]) -> bool:
    return bool(keys and _SECRET_KEY.fullmatch(keys[-1]))


def _is_text(keys: tuple[str, ...]) -> bool:
    return keys[0] in _TEXT_GROUPS or bool(_TEXT_KEY.fullmatch(keys[-1]))


def _scrubbed(text: str) -> str:
    text = _without_known(text, _HIDDEN)
    for pattern in _IN_TEXT:
        text = pattern.sub(rf"\1{_HIDDEN}", text)
    return text


def _without_known(text: str, mark: str) -> str:
    for name in filter(_SECRET_VARIABLE.fullmatch, os.environ):
        if len(secret := os.environ[name]) >= 12:
            text = text.replace(secret, mark)
    return text
