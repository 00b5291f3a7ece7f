"""Evaluation. Each row counts once, and means are taken over the whole set, not over its batches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol

from framework.data.dataset import Dataset
from framework.data.example import Example
from framework.data.order import in_file_order
from framework.distributed.agreement import stop_if_signalled
from framework.step.feed import BatchAnnotator
from framework.step.tally import Sums

Lines = Sequence[dict[str, Any]]


class Evaluator(Protocol):
    """What measures a model on one evaluation set: its loss offline, and its rewards online."""

    def metrics(
        self, batches: Iterator[Sequence[Example]], step: int, log: Callable[[Lines], None]
    ) -> dict[str, float]:
        """The set's metrics. `log` gets the lines of any rollouts, a batch at a time."""


@dataclass(frozen=True)
class Evaluation:
    """A run's evaluation sets, and how they are measured."""

    sets: Mapping[str, Dataset]
    batch_size: int
    evaluator: Evaluator

    def run(
        self, step: int, log: Callable[[Lines], None] = lambda lines: None, most: int | None = None
    ) -> dict[str, float]:
        """The metrics of all sets, as `eval/<metric>`, or `eval/<set>/<metric>` for named sets. Collective.

        `log` gets the lines of eval_rollouts.jsonl. `most` limits the batches of each set.
        """

        def measured(name: str, dataset: Dataset) -> dict[str, float]:
            where = {"step": step, **({"set": name} if name else {})}
            batches = islice(batches_of(dataset, self.batch_size), most)
            return self.evaluator.metrics(batches, step, lambda lines: log([where | line for line in lines]))

        return {
            f"eval/{name}/{metric}" if name else f"eval/{metric}": value
            for name, dataset in self.sets.items()
            for metric, value in measured(name, dataset).items()
        }


def batches_of(dataset: Dataset, batch_size: int) -> Iterator[list[Example]]:
    order = in_file_order(dataset, batch_size)
    return map(order.batch, range(order.batches_per_epoch))


@dataclass(frozen=True)
class LossEvaluator:
    """Evaluates a model by the objective's own loss and metrics."""

    annotator: BatchAnnotator

    def metrics(
        self, batches: Iterator[Sequence[Example]], step: int, log: Callable[[Lines], None]
    ) -> dict[str, float]:
        annotator, mesh, sums = self.annotator, self.annotator.passes.mesh, Sums()
        for examples in batches:
            stop_if_signalled(mesh.world)
            tally = annotator.passes.measure(annotator.policy, annotator.batch(annotator.with_reference(examples)))
            sums.add(tally.reduce(mesh))
        return sums.means()
