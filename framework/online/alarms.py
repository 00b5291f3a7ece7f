"""Warns of a run that goes on without learning, and stops one that no reward scores or whose samples mostly fail."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from framework.errors import UserError, agreed
from framework.online.groups import RolloutGroup
from framework.online.rewards import SampleReward
from framework.online.rewards.call import RowId
from framework.system.terminal import printable

_IDLE_STEPS = 8


@dataclass
class FailureAlarm:
    """Counts batches in which samples failed. Its warning is repeated each time that the count doubles."""

    warn: Callable[[str], None]
    batches: int = 0

    def observe(self, groups: Sequence[RolloutGroup]) -> None:
        """Raises UserError if most of a batch's samples failed. Every rank calls it with the same groups."""
        samples = [(group.example, rollout.score.failure) for group in groups for rollout in group.rollouts]
        if not (failed := [(example, failure) for example, failure in samples if failure is not None]):
            return
        example, failure = failed[0]
        found = f"{len(failed)} of {len(samples)} samples failed"
        cause = f"first on {RowId(example.row, example.source_name)}: {failure}"
        if 2 * len(failed) > len(samples):
            raise agreed(UserError(f"{found}, which is too many to go on; {cause}"))
        self.batches += 1
        if self.batches.bit_count() == 1:
            self.warn(f"warning: {found}, and are neither scored nor trained on; {cause}")


def require_calls(groups: Sequence[RolloutGroup]) -> None:
    """Raises UserError if no episode of the first step called the model."""
    episodes = [rollout.episode for group in groups for rollout in group.rollouts]
    if not any(episode.calls for episode in episodes):
        remedy = "have the agent call `llm`, or give its client `llm.base_url`"
        if any(episode.ending == "context" for episode in episodes):
            remedy = "their first prompts do not fit, so raise data.max_length"
        raise UserError(
            f"the model answered in none of the {len(episodes)} episodes of the first step, so nothing would be "
            f"learnt; {remedy}"
        )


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
