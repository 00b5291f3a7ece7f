"""Evaluation. Each row counts once, and means are taken over the whole set, not over its batches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Protocol

import numpy as np

from framework.data.dataset import Dataset
from framework.data.example import Continuation, Example
from framework.data.order import in_file_order
from framework.online.episodes.episode import Episode
from framework.online.generation import Sampling
from framework.online.rewards import TrainerState
from framework.online.rewards.function import pooled
from framework.online.rollouts import (
    Rollout,
    RolloutGroup,
    Solved,
    Undecided,
    group_lines,
    logged_means,
    pass_at_k,
    rollout_metrics,
)
from framework.online.worker import RolloutWorker
from framework.parallel.mesh import stop_if_signalled
from framework.system.seeds import first_seed
from framework.system.terminal import printable
from framework.tasks.loader import ExampleBuilder
from framework.training.accumulator import Sums
from framework.training.objective import Objective
from framework.training.trainer import Trainer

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

    trainer: Trainer
    objective: Objective

    def metrics(
        self, batches: Iterator[Sequence[Example]], step: int, log: Callable[[Lines], None]
    ) -> dict[str, float]:
        sums = Sums()
        for examples in batches:
            stop_if_signalled(self.trainer.mesh.world)
            sums.add(self.trainer.sums(examples, self.objective))
        return sums.means()


@dataclass(frozen=True)
class RewardEvaluator:
    """Evaluates a policy by the rewards of its samples."""

    worker: RolloutWorker
    sampling: Sampling
    samples: int
    solved: Solved
    note: Callable[[str], None]
    seed: int
    steps: int
    steps_per_epoch: int
    builder: ExampleBuilder | None = None  # for a loss that needs no rewards, which is then measured too

    def metrics(
        self, batches: Iterator[Sequence[Example]], step: int, log: Callable[[Sequence[dict[str, Any]]], None]
    ) -> dict[str, float]:
        """Rewards, what they logged, lengths and pass@k. A row keeps its seeds, so a change is the model's."""
        state = TrainerState(step, self.steps, step / self.steps_per_epoch)
        groups: list[RolloutGroup] = []
        logs, sums = [], Sums()
        for examples in batches:
            seeds = [first_seed(self.seed, 1, len(groups) + place) for place in range(len(examples))]
            sampled, logged = self.worker.sample(examples, seeds, self.samples, self.sampling, state)
            log([line for group in sampled for line in group_lines(group)])
            groups += map(_for_metrics, sampled)
            logs.append(logged)
            if self.builder is not None:
                sums.add(self._measured(self.builder, sampled))
        metrics = logged_means(pooled(logs)) | rollout_metrics(groups)
        try:
            metrics |= pass_at_k(groups, self.solved)
        except Undecided as cause:
            self.note(printable(f"warning: pass@k is left out: {cause}"))
        return metrics if self.builder is None else sums.means() | metrics

    def _measured(self, builder: ExampleBuilder, groups: Sequence[RolloutGroup]) -> Sums:
        self.worker.release()
        examples = [e for own in builder.build(groups, rescore=False) for e in own]
        return builder.trainer.sums(examples, builder.objective)


def _for_metrics(group: RolloutGroup) -> RolloutGroup:
    """A group with its scores and counts, and with no tokens or text, which a large set would fill memory with."""
    none = np.zeros(0, np.int32)

    def light(episode: Episode) -> Episode:
        # A broadcast mask keeps its length, and takes no room.
        branches = tuple(Continuation(none, np.broadcast_to(True, b.trained.sum())) for b in episode.branches)
        return Episode(0, branches, none, none, episode.calls, episode.ending, counts=episode.counts)

    rollouts = tuple(Rollout(light(r.episode), "", replace(r.score, extras={})) for r in group.rollouts)
    return RolloutGroup(Example(group.example.row, none), rollouts, group.by_agent)
