"""Scores samples with all of a run's reward functions.

- `function`: finding a reward function, the arguments of one call, and the checks on its result.
- `runner`: one function, run within its time limits, and retried.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from framework.config.training import RewardConfig
from framework.online.rewards.function import Logged, RewardInputs, RewardValue, pooled, reward_specs
from framework.online.rewards.runner import Judges

__all__ = ["TrainerState", "completion_text"]


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' class of this name that reward functions read."""

    global_step: int  # steps done
    max_steps: int
    epoch: float


@dataclass(frozen=True)
class SampleReward:
    """The reward of one sample, with each function's part."""

    reward: float | None  # the weighted sum of the parts; None if no function scored it, or one failed
    parts: dict[str, float | None]
    extras: dict[str, Any] = field(default_factory=dict)  # from `log_extra`
    timed_out: dict[str, bool] = field(default_factory=dict)  # for the functions that have a limit for each sample
    # What a judge, a server or the agent's code did wrong. Such a sample has no parts either, and is not trained on.
    failure: str | None = None

    def withheld(self, failure: str | None = None) -> "SampleReward":
        """No reward, for a sample that lacks a part of it: the sum of the rest could rank it anywhere in its group."""
        return replace(self, reward=None, parts=dict.fromkeys(self.parts), failure=failure)


def completion_text(completion: Any) -> str:
    """The text of a completion, which a reward gets as text for a plain prompt and as messages for a conversation.

    Of an episode it is the model's last turn, so that what a tool said is never taken for the answer.
    """
    if isinstance(completion, str):
        return completion
    own = [message for message in completion if message.get("role", "assistant") == "assistant"]
    return "".join(message.get("content") or "" for message in (own if len(own) == len(completion) else own[-1:]))


class Rewards:
    """The reward functions of a run, a source or a set, and their weighted sum."""

    def __init__(self, config: RewardConfig, judges: Judges) -> None:
        self._specs = reward_specs(config)
        self._functions = [judges.runner(spec, config) for spec in self._specs]
        self.unscored = self._total([RewardValue(None)] * len(self._specs))

    def needs_main_thread(self, has_environments: bool) -> bool:
        return any(function.needs_main_thread(has_environments) for function in self._functions)

    def score(self, samples: RewardInputs) -> tuple[list[SampleReward], Logged]:
        """The reward of each sample, and the values passed to `log_metric`."""
        if not samples.rows or not self._functions:
            return [self.unscored] * len(samples.rows), {}
        started = [function.start(samples) for function in self._functions]
        results = [finish() for finish in started]
        scores = [self._total(values) for values in zip(*(result.samples for result in results), strict=True)]
        return scores, pooled([result.logged for result in results])

    def _total(self, values: Sequence[RewardValue]) -> SampleReward:
        """One sample's reward, from each function's value for it."""
        pairs = list(zip(self._specs, values, strict=True))
        given = [spec.weight * own.value for spec, own in pairs if own.value is not None]
        total = SampleReward(
            reward=math.fsum(given) if given else None,
            parts={spec.name: own.value for spec, own in pairs},
            extras={name: value for own in values for name, value in own.extras.items()},
            timed_out={spec.name: own.timed_out for spec, own in pairs if spec.sample_timeout_seconds},
        )
        failures = [own.failure for own in values if own.failure is not None]
        return total.withheld(failures[0]) if failures else total
