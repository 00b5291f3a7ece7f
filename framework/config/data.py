"""The `data` group."""

import datetime
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from annotated_types import Ge, Le

from framework.config.section import Role
from framework.errors import UserError
from framework.system.bounds import BelowOne, PositiveInt, Tokens


@dataclass(frozen=True, kw_only=True)
class SourceConfig:
    """One of several sources, where it needs settings of its own. What it leaves out comes from `data`."""

    path: str
    subset: str | None = None
    split: str | None = None
    revision: str | None = None
    columns: dict[str, str] | None = None
    encoding: str | None = None
    sample_by: Literal["line", "document"] | None = None
    max_rows: PositiveInt | None = None


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """Where the rows come from, and how they become tokens."""

    path: str | list[str | SourceConfig] | None = None
    subset: str | None = None
    split: str | None = None
    revision: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    encoding: str | None = None
    sample_by: Literal["line", "document"] = "line"
    max_rows: PositiveInt | None = None
    streaming: Literal["auto"] | bool = "auto"
    shuffle_buffer_size: PositiveInt = 10_000

    eval_path: Annotated[str | dict[str, str | SourceConfig] | None, Role.LAYOUT] = None
    eval_split: Annotated[str | None, Role.LAYOUT] = None
    eval_share: BelowOne = 0.0

    chat: Literal["auto", "by_shape"] | bool = "auto"
    system_prompt: str | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    date: str = "2026-01-01"
    special_tokens: list[str] = field(default_factory=list)
    eos_token: str | None = None

    processor_kwargs: dict[str, Any] = field(default_factory=dict)
    max_pixels: Annotated[PositiveInt, Role.LAYOUT] = 64_000_000
    fetch_pictures: Annotated[bool, Role.LAYOUT] = False

    max_length: Tokens | None = None
    overlong: Literal["drop", "truncate", "split", "error"] = "drop"
    skip_bad_rows: bool = False
    max_dropped: Annotated[float, Ge(0), Le(1)] = 0.1
    workers: Annotated[Annotated[PositiveInt, Le(1024)] | None, Role.LAYOUT] = None

    def __post_init__(self) -> None:
        if self.path in ("", []):
            raise UserError("data.path is empty; give a file, folder, glob or hub id")
        if self.system_prompt is not None and self.chat is False:
            raise UserError("data.system_prompt needs the chat template, but data.chat=false; remove one of them")
        if "" in (self.eos_token, *self.special_tokens):
            raise UserError("data.special_tokens and data.eos_token cannot hold an empty token; remove it")
        try:
            datetime.date.fromisoformat(self.date)
        except ValueError:
            raise UserError(f"data.date={self.date!r} is not a date; write it as 2026-01-31") from None
