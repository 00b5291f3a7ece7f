"""Calls reward functions as TRL does, and checks what they return."""

import math
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from framework import registry
from framework.config.online import RewardConfig
from framework.data.example import Example, Ids
from framework.errors import UserError, first_line


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' class of this name that reward functions read."""

    global_step: int  # steps done
    max_steps: int
    epoch: float


@dataclass(frozen=True)
class Score:
    """Of one sample."""

    reward: float | None  # the weighted sum of the parts; None if no function scored it
    parts: dict[str, float | None]
    extras: dict[str, Any] = field(default_factory=dict)  # from `log_extra`


def completion_text(completion: Any) -> str:
    """A reward function gets text for a plain prompt, and a list of messages for a conversation."""
    return completion if isinstance(completion, str) else "".join(m.get("content") or "" for m in completion)


class Rewards:
    def __init__(self, config: RewardConfig) -> None:
        if not config.functions:
            raise UserError(
                "reward.functions is empty, and this algorithm learns from rewards; set reward.functions=[name] to "
                f"one of {', '.join(registry.installed('rewards'))}, or to file.py:name"
            )
        self._functions: dict[str, Callable[..., Any]] = {}
        for spec in config.functions:
            name = base = spec.rpartition(":")[2]
            while name in self._functions:
                name = f"{base}_{len(self._functions)}"
            self._functions[name] = registry.load("rewards", spec, "reward.functions")
        self._weights = dict(zip(self._functions, config.weights or [1.0] * len(self._functions), strict=True))

    def score(
        self, examples: Sequence[Example], ids: Sequence[Ids], texts: Sequence[str], state: TrainerState
    ) -> tuple[list[Score], dict[str, list[float]]]:
        """A score for each sample, given with its example; and the values passed to `log_metric`."""
        logged: dict[str, list[float]] = defaultdict(list)
        extras: dict[str, Sequence[Any]] = {}
        if not examples:
            return [], logged
        prompts = [example.columns.get("prompt") for example in examples]
        names = dict.fromkeys(name for example in examples for name in example.columns if name != "prompt")
        arguments = {name: [example.columns.get(name) for example in examples] for name in names} | {
            "prompts": prompts,
            "completions": [
                [{"role": "assistant", "content": text}] if isinstance(prompt, list) else text
                for prompt, text in zip(prompts, texts, strict=True)
            ],
            "completion_ids": [tokens.tolist() for tokens in ids],
            "trainer_state": state,
            "log_metric": lambda name, value: logged[name].append(float(value)),
            "log_extra": extras.__setitem__,
        }
        rows = [example.row for example in examples]
        parts = {name: _call(name, function, arguments, rows) for name, function in self._functions.items()}
        scores = []
        for index in range(len(examples)):
            mine = {name: values[index] for name, values in parts.items()}
            given = [self._weights[name] * value for name, value in mine.items() if value is not None]
            extra = {name: values[index] for name, values in extras.items() if index < len(values)}
            scores.append(Score(math.fsum(given) if given else None, mine, extra))
        return scores, dict(logged)


def _call(name: str, function: Callable[..., Any], arguments: dict[str, Any], rows: list[int]) -> list[float | None]:
    where = f"rows {', '.join(map(str, dict.fromkeys(rows)))}"
    try:
        values = list(function(**arguments))
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise UserError(
            f"the reward `{name}` failed on {where}: {first_line(error)} ({frame.filename}, line {frame.lineno})"
        ) from error
    if len(values) != len(rows):
        raise UserError(f"the reward `{name}` gave {len(values)} values for {len(rows)} samples of {where}")
    return [_checked(name, value, row) for value, row in zip(values, rows, strict=True)]


def _checked(name: str, value: Any, row: int) -> float | None:
    if value is None:
        return None
    if isinstance(value, str) or not hasattr(value, "__float__") or not math.isfinite(value):
        raise UserError(f"the reward `{name}` gave {value!r} for row {row}; return a finite number, or None to skip it")
    return float(value)
