"""All that the loop carries from one step to the next, apart from the tensors and the feed's state."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class LoopState:
    """How far a run has come."""

    step: int = 0  # the last one taken
    recorded: bool = False  # whether it has been evaluated and logged; a signal can come in between
    metrics: dict[str, float] = field(default_factory=dict)
    skipped: int = 0
    skipped_in_a_row: int = 0
    stopped_for: str | None = None  # the reason of a callback that has made this step the last

    @classmethod
    def from_manifest(cls, stored: Mapping[str, Any]) -> "LoopState":
        return cls(
            stored["step"],
            stored["recorded"],
            stored["metrics"],
            stored["skipped"],
            stored["skipped_in_a_row"],
            stored.get("stopped_for"),
        )

    def for_manifest(self) -> dict[str, Any]:
        """The keys are part of the checkpoint format."""
        return {
            "step": self.step,
            "recorded": self.recorded,
            "metrics": self.metrics,
            "skipped": self.skipped,
            "skipped_in_a_row": self.skipped_in_a_row,
            **({"stopped_for": self.stopped_for} if self.stopped_for else {}),
        }

    def is_last(self, steps: int) -> bool:
        """Whether a run of this many steps ends here."""
        return self.step >= steps or self.stopped_for is not None

    def logged_steps(self) -> dict[str, int]:
        """The last step that belongs in each log."""
        recorded = self.step if self.recorded else self.step - 1
        return dict.fromkeys(("metrics.jsonl", "eval.jsonl", "eval_rollouts.jsonl"), recorded) | {
            "rollouts.jsonl": self.step
        }
