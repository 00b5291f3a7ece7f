"""A row's values by column name, whatever the case and spacing of the names, as the types that a shape needs."""

import ast
import contextlib
import json
import math
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from framework.data.read.files import without_padding
from framework.data.read.raw_row import BadRow, RawRow, folded, parse_json, quoted

_TRUE = ("true", "t", "yes", "y", "1", "1.0")
_FALSE = ("false", "f", "no", "n", "0", "0.0")


class Fields:
    """A raw row's columns, looked up by role.

    A role is one of our column names, such as `prompt`. It is played by the column that `data.columns` gives it, or
    else by the column of that name. `read` collects the columns that were taken, so that the others can be reported.
    """

    def __init__(self, raw: RawRow, renames: Mapping[str, str]) -> None:
        self.origin = raw.origin
        self.values = values_of(raw)
        self.read: set[str] = set()
        self.ignored_keys: set[str] = set()  # of messages
        self.mark: Callable[[Any], str] = lambda _: "picture"  # reads a picture, which finding the shape need not do
        self._names: dict[str, list[str]] = {}
        for name in self.values:
            self._names.setdefault(folded(name), []).append(name)
        self.renamed = {} if self.empty else dict(self._rename(*pair) for pair in renames.items())
        # A column that was given a role loses the one that its own name would give it.
        for name in self.renamed.values():
            self._names[folded(name)] = [other for other in self._names[folded(name)] if other != name]
        self._names.update({role: [name] for role, name in self.renamed.items()})

    @classmethod
    def of(cls, columns: Mapping[str, Any]) -> "Fields":
        """The fields of a row that is in memory, such as an example's columns."""
        return cls(RawRow("", "json", dict(columns), 0, 0), {})

    @property
    def empty(self) -> bool:
        return all(value is None or (isinstance(value, str) and not value.strip()) for value in self.values.values())

    def name(self, role: str) -> str | None:
        """The column that plays `role`, as the file spells it."""
        names = self._names.get(role)
        if names and len(names) > 1:
            names = [name for name in names if self.values[name] is not None] or names[:1]
            if len(names) > 1:
                raise BadRow(f"columns {quoted(names)} could each be {role}; choose with data.columns.{role}=NAME")
        return names[0] if names else None

    def peek(self, role: str) -> Any:
        """The value for `role`, or None. Its column does not count as read."""
        name = self.name(role)
        value = None if name is None else self.values[name]
        return None if isinstance(value, float) and math.isnan(value) else value  # pandas writes NaN for a gap

    def has(self, role: str) -> bool:
        return self.peek(role) is not None

    def filled(self, role: str) -> bool:
        """Whether `role` has a value other than empty text or an empty list."""
        return self.peek(role) not in (None, "", [])

    def hide(self, role: str) -> None:
        """Leaves `role` with no column."""
        self._names.pop(role, None)

    def among(self, roles: Iterable[str]) -> list[str]:
        """Those of `roles` that have a column."""
        return [role for role in roles if self._names.get(role)]

    def borrow(self, role: str, others: Iterable[str]) -> None:
        """Gives `role`, if it has no value, the column of the first of `others` that has one."""
        if (found := self.among(others)) and not self.has(role):
            for other in filter(self.has, found[::-1]):
                self._names[role] = self._names[other]

    def spread(self, role: str, inner: dict[str, Any]) -> None:
        """Replaces the column of `role` by the columns inside it."""
        outer = self.name(role)
        self.hide(role)
        self.values = {name: value for name, value in self.values.items() if name != outer} | inner
        self._names.update({folded(name): [name] for name in inner})

    def take(self, role: str) -> Any:
        """The value for `role`, which the row must have. Its column counts as read."""
        value = self.peek(role)
        if value is None:
            raise self.missing(role)
        self.read.add(self.name(role) or role)
        return value

    def missing(self, role: str) -> BadRow:
        """The error for a row that has no value for `role`."""
        if self.name(role) is not None:
            return BadRow(f"column {quoted(self.name(role))} has no value")
        return BadRow(f"the row has no {role!r} column, only {self.listing}; name yours with data.columns.{role}=NAME")

    @property
    def listing(self) -> str:
        return ", ".join(map(quoted, list(self.values)[:20]))

    def text(self, role: str) -> str:
        return as_text(self.take(role), role)

    def structure(self, role: str) -> Any:
        value = self.take(role)
        return as_structure(without_padding(value) if self.origin == "arrow" else value, role)

    def text_or_structure(self, role: str) -> Any:
        value = self.take(role)
        # A table has no way to hold messages but as text. Anywhere else, text that looks like them is still text.
        spelt = self.origin == "table" and re.match(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""", value)
        return self.structure(role) if spelt or isinstance(value, list | dict) else as_text(value, role)

    def flag(self, role: str) -> bool:
        flag = as_flag(value := self.take(role))
        if flag is None:
            raise BadRow(f"{role} is {quoted(value)}; it should be true or false, yes or no, or 1 or 0")
        return flag

    def number(self, name: str) -> float:
        value = self.take(folded(name))
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if math.isfinite(number := float(value)):
                return number
        raise BadRow(
            f"the loss reads column {name!r}, which should be a finite number such as 0.5, not {quoted(value)}"
        )

    def choice(self, name: str, allowed: Sequence[str]) -> str:
        value = self.text(folded(name)).strip()
        if value not in allowed:
            raise BadRow(f"column {name!r} is {quoted(value)}; it should be one of {', '.join(allowed)}")
        return value

    def _rename(self, ours: str, theirs: str) -> tuple[str, str]:
        """The role and the column that one entry of `data.columns` joins."""
        if theirs in self.values:
            return folded(ours), theirs
        if name := self.name(folded(theirs)):
            return folded(ours), name
        hint = f"data.columns.{theirs}={ours}" if self.name(folded(ours)) else f"data.columns.{ours}=NAME"
        raise BadRow(
            f"data.columns.{ours}={theirs} names a column that the row lacks; it has {self.listing}. "
            f"Our name comes first and yours second, as in {hint}"
        )


def as_flag(value: Any) -> bool | None:
    """The truth value that `value` spells, or None if it spells neither."""
    word = str(value).strip().lower()
    return True if word in _TRUE else False if word in _FALSE else None


def as_text(value: Any, name: str) -> str:
    """`value` as text. It may be a number, but nothing else."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise BadRow(f"{name} should be text, not {quoted(value)}")
    return str(value)


def as_structure(value: Any, name: str) -> Any:
    """A list or an object, which may have been saved as text: as JSON, or as pandas prints it."""
    if not isinstance(value, str):
        return value
    with contextlib.suppress(ValueError):
        parsed = parse_json(value)
        return as_structure(parsed, name) if isinstance(parsed, str) else parsed
    with (
        contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        return parse_json(json.dumps(ast.literal_eval(value.strip())))
    raise BadRow(f"{name} should be a JSON list or object, not {quoted(value)}")


def values_of(raw: RawRow) -> dict[str, Any]:
    """A raw row's columns, under the names that its file gives them."""
    if isinstance(raw.value, BadRow):
        raise raw.value
    if isinstance(raw.value, dict):
        return raw.value
    try:
        value = parse_json(raw.value)
    except ValueError as error:
        cause = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}" if hasattr(error, "pos") else error  # type: ignore[attr-defined]
        raise BadRow(f"this is not valid JSON ({cause}): {quoted(raw.value)}") from None
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        return {"messages": value}
    if not isinstance(value, dict | None):
        raise BadRow(f"a row should be a JSON object with named columns, not {quoted(value)}")
    return value or {}
