"""The `data` group."""

from dataclasses import dataclass, field

from framework.bounds import PositiveInt


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    path: str | None = None
    eval_path: str | dict[str, str] | None = None
    max_length: PositiveInt | None = None
    columns: dict[str, str] = field(default_factory=dict)
