"""The files of a run. Only rank 0 writes them."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from framework.config import Config
from framework.errors import UserError

_LOGS = ("metrics.jsonl", "rollouts.jsonl", "eval.jsonl")


@dataclass(frozen=True)
class RunFolder:
    path: Path
    writes: bool = True

    @property
    def final(self) -> Path:
        return self.path / "final"

    def begin(self, config: Config) -> None:
        if not self.writes:
            return
        values = config.to_dict()
        values["run"]["dir"] = str(self.path)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            (self.path / "config.yaml").write_text(yaml.safe_dump(values, sort_keys=False, allow_unicode=True), "utf-8")
        except OSError as error:
            raise UserError(f"run.dir={self.path} cannot be written ({error.strerror}); choose another") from error
        for name in _LOGS:
            (self.path / name).unlink(missing_ok=True)

    def append(self, name: str, lines: Iterable[Mapping[str, Any]]) -> None:
        if self.writes and (text := "".join(_json_line(line) for line in lines)):
            with (self.path / name).open("a", encoding="utf-8") as file:
                file.write(text)


def _json_line(line: Mapping[str, Any]) -> str:
    """JSON has no NaN, so a value that is not finite is written as null."""
    finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in line.items()}
    return json.dumps(finite, default=str) + "\n"
