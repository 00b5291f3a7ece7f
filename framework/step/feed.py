"""Supplies each step's batch. The loop sees no difference between rows read from a file and rollouts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from framework.data.example import Example
from framework.data.order import RowOrder
from framework.model.runner import ModelRunner
from framework.step.objective import Objective
from framework.step.passes import Batch, Passes
from framework.step.reference import Reference


@dataclass(frozen=True)
class StepInput:
    """What a feed gives for one step: the batch, and what is to be logged about making it."""

    batch: Batch
    metrics: dict[str, float] = field(default_factory=dict)
    rollouts: Sequence[dict[str, Any]] = ()  # lines for rollouts.jsonl, in the first step that trains on them


class Feed(Protocol):
    """The source of each step's batch."""

    def next(self, step: int) -> StepInput:
        """The input of a step. Collective, and called for one step after another, from 1."""

    def before_update(self, step: int) -> dict[str, float]:
        """Ends the step's work, and gives more metrics. Collective, and called just before the weights move.

        If it raises Stopped, the step is not taken, and the feed's state is still that after the step before.
        """

    def settle(self) -> None:
        """Finishes whatever is being made in the background. Collective, and called between steps."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint holds of a settled feed. Its `cursor` counts the batches of rows that steps have taken."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes up a state, of which a branch may keep only the `cursor`."""


@dataclass(frozen=True)
class BatchAnnotator:
    """Adds to examples what the objective asks for beyond the training pass."""

    objective: Objective
    policy: ModelRunner
    passes: Passes
    reference: Reference | None
    max_length: int

    def with_reference(self, examples: Sequence[Example]) -> Sequence[Example]:
        return examples if self.reference is None else self.reference.annotate(examples)

    def batch(self, examples: Sequence[Example]) -> Batch:
        """The examples with the step-wide statistic, if the loss has one, under the policy as it is now."""
        statistic = self.objective.statistic
        if statistic is None:
            return Batch(examples)
        probes = self.with_reference(statistic.probes(examples, self.max_length))
        return Batch(examples, self.passes.records.statistic(probes, self.passes.read(self.policy, probes)))

    def to_be_scored(self, examples: Sequence[Example]) -> Iterator[Sequence[Example]]:
        """All that the reference will be asked about for this batch."""
        yield examples
        if self.objective.statistic is not None:
            yield self.objective.statistic.probes(examples, self.max_length)


@dataclass
class OfflineFeed:
    """Supplies the data's own rows, in the sampler's order."""

    order: RowOrder
    annotator: BatchAnnotator
    cursor: int = 0

    def next(self, step: int) -> StepInput:
        return StepInput(self.annotator.batch(self.annotator.with_reference(self.order.batch(step - 1))))

    def before_update(self, step: int) -> dict[str, float]:
        self.cursor = step
        return {}

    def settle(self) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        return {"cursor": self.cursor}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.cursor = state["cursor"]
