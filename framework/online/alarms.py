"""Warns of a run that goes on without learning, and stops one that no reward scores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from framework.errors import UserError
from framework.online.rewards import SampleReward
from framework.system.terminal import printable

_IDLE_STEPS = 8


@dataclass
class Alarms:
    """Counts steps with no signal or with cut-off samples. A warning is repeated each time that its count doubles."""

    warn: Callable[[str], None]
    episodes: bool = False  # whether an agent plays them, so that any of its limits may cut one off
    idle: int = 0  # steps in a row
    cut_off: int = 0  # steps in all

    def observe_first(self, scores: Sequence[SampleReward]) -> None:
        """Looks at the first step's rewards. Raises UserError if there are none, and warns of an idle function."""
        names = dict.fromkeys(name for score in scores for name in score.parts)
        idle = [f"`{name}`" for name in names if all(score.parts.get(name) is None for score in scores)]
        if not idle and all(score.reward is None for score in scores):
            raise UserError(
                f"nothing was scored, so nothing would be learnt: the agent returned no reward in any of the "
                f"{len(scores)} episodes of the first step; return a number from it, or set reward.functions"
            )
        found = f"{' and '.join(idle)} gave None for all {len(scores)} samples of the first step"
        remedy = "check that the rows hold the answers where it looks, such as in the `column` of its reward.params"
        if all(score.reward is None for score in scores):
            raise UserError(f"nothing was scored, so nothing would be learnt: {found}; {remedy}")
        if idle:
            self.warn(printable(f"warning: {found}; {remedy}"))

    def observe(self, step: int, has_signal: bool, clipped_ratio: float, max_new_tokens: int) -> None:
        self.idle = 0 if has_signal else self.idle + 1
        if self.idle >= _IDLE_STEPS and self.idle.bit_count() == 1:
            self.warn(
                f"warning: step {step}: no trained sample has had an advantage for {self.idle} steps in a row, so the "
                "rewards teach nothing; read rollouts.jsonl for a broken reward, or a task too hard or too easy"
            )
        if clipped_ratio > 0.5:
            self.cut_off += 1
            if self.cut_off.bit_count() == 1:
                found = (
                    "episodes were ended by a limit, which the metrics episodes/ending/* name"
                    if self.episodes
                    else f"samples were cut off at generation.max_new_tokens={max_new_tokens}"
                )
                self.warn(
                    f"warning: step {step}: {clipped_ratio:.0%} of the {found}; raise it, or check that the model ends "
                    "its turns"
                )
