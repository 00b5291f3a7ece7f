"""All that the loop carries from one step to the next, apart from the tensors."""

from dataclasses import dataclass, field
from typing import Any

from framework.checkpoint.position import Position


@dataclass(frozen=True)
class Progress:
    step: int = 0  # the last one taken
    recorded: bool = False  # whether it has been evaluated and logged; a signal can come in between
    metrics: dict[str, float] = field(default_factory=dict)
    skipped: int = 0
    skipped_in_a_row: int = 0
    position: Position = field(default_factory=lambda: Position(0))

    def plain(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "position"}

    def logged_steps(self) -> dict[str, int]:
        """The last step that belongs in each log."""
        recorded = self.step if self.recorded else self.step - 1
        return {"metrics.jsonl": recorded, "eval.jsonl": recorded, "rollouts.jsonl": self.step}
