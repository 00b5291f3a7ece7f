"""Evaluation. Each row counts once, and means are taken over the whole set, not over its batches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from statistics import fmean
from typing import Any

from framework.config.plays import Play
from framework.data.dataset import Dataset
from framework.data.example import Example
from framework.data.order import in_file_order
from framework.online.rewards import TrainerState
from framework.online.rewards.function import pooled
from framework.online.rollouts import RolloutGroup, Undecided, logged_means, pass_at_k
from framework.online.worker import sampling_of
from framework.parallel.mesh import stop_if_signalled
from framework.report.intervals import interval, mean_over
from framework.report.metrics_log import ACCURACIES
from framework.system.seeds import first_seed
from framework.system.terminal import printable
from framework.tasks.loader import ExampleBuilder
from framework.training.accumulator import Sums
from framework.training.objective import Objective
from framework.training.trainer import Trainer

Lines = Sequence[dict[str, Any]]
# A set's metrics, under what they are of: "loss", "samples" or "rewards". A mean is over the sets that have that part.
Measured = dict[str, dict[str, float]]


@dataclass(frozen=True)
class Evaluation:
    """A run's evaluation sets, and how each is measured."""

    sets: Mapping[str, Dataset]
    batch_size: int
    evaluators: Mapping[str, "LossEvaluator | RewardEvaluator"]

    def run(
        self, step: int, log: Callable[[Lines], None] = lambda lines: None, most: int | None = None
    ) -> dict[str, float]:
        """The mean over the sets as `eval/<metric>`, and each named set's as `eval/<set>/<metric>`. Collective.

        `log` gets the lines of eval_rollouts.jsonl. `most` limits the batches of each set.
        """

        def measured(name: str) -> Measured:
            where = {"step": step, **({"set": name} if name else {})}
            batches = islice(batches_of(self.sets[name], self.batch_size), most)
            return self.evaluators[name].measure(batches, step, lambda lines: log([where | line for line in lines]))

        found = {name: measured(name) for name in self.sets}
        kinds = dict.fromkeys(kind for own in found.values() for kind in own)
        found.setdefault("", {kind: mean_over([own[kind] for own in found.values() if kind in own]) for kind in kinds})
        return {
            f"eval/{name}/{metric}" if name else f"eval/{metric}": value
            for name, own in found.items()
            for part in own.values()
            for metric, value in part.items()
        }


def batches_of(dataset: Dataset, batch_size: int) -> Iterator[list[Example]]:
    order = in_file_order(dataset, batch_size)
    return map(order.batch, range(order.batches_per_epoch))


@dataclass(frozen=True)
class LossEvaluator:
    """Evaluates a model by the objective's own loss and metrics."""

    trainer: Trainer
    objective: Objective

    def measure(self, batches: Iterator[Sequence[Example]], step: int, log: Callable[[Lines], None]) -> Measured:
        sums, rows = Sums(), 0
        for examples in batches:
            stop_if_signalled(self.trainer.mesh.world)
            sums.add(self.trainer.sums(examples, self.objective))
            rows += len(examples)
        metrics = sums.means()
        for name in ACCURACIES:  # where each row is right or wrong, the count of the right ones says all
            right, count = sums.pairs.get(name, (0.0, 0.0))
            if count == rows and 0 <= right <= count and float(right).is_integer():
                metrics |= interval(name, [[row < right] for row in range(rows)])
        return {"loss": metrics}


@dataclass(frozen=True)
class RewardEvaluator:
    """Evaluates a policy by the rewards of its samples."""

    trainer: Trainer
    play: Play | None  # None for rows of the training sources, which have their own
    note: Callable[[str], None]
    steps: int
    steps_per_epoch: int
    builder: ExampleBuilder | None = None  # for a loss that needs no rewards, which is then measured too

    def measure(self, batches: Iterator[Sequence[Example]], step: int, log: Callable[[Lines], None]) -> Measured:
        """Rewards, what they logged, lengths and pass@k. A row keeps its seeds, so a change is the model's."""
        worker, state = self.trainer.worker, TrainerState(step, self.steps, step / self.steps_per_epoch)
        config = worker.plays.widest if self.play is None else self.play.config
        own = {name: getattr(config.eval, name) for name in ("max_new_tokens", "temperature", "top_p")}
        sampling = sampling_of(config, self.trainer.spec.vocabulary)
        sampling = replace(sampling, **{name: value for name, value in own.items() if value is not None})
        count = config.eval.num_generations or config.algo.num_generations
        groups: list[RolloutGroup] = []
        logs, sums = [], Sums()
        for examples in batches:
            seeds = [first_seed(config.train.seed, 1, len(groups) + place) for place in range(len(examples))]
            sampled, logged = worker.sample(examples, seeds, count, sampling, state, self.play)
            log([line for group in sampled for line in worker.lines(group)])
            groups += map(_for_metrics, sampled)
            logs.append(logged)
            if self.builder is not None:
                worker.release()
                built, view = self.builder.build(sampled)
                sums.add(self.trainer.sums(self.builder.scored(list(chain(*built)), view), self.builder.objective))
        if not worker.plays.sources:  # or else the next step samples, and then releases it
            worker.release()
        metrics = logged_means(pooled(logs)) | worker.metrics(groups)
        rewards = {name: metrics.pop(name) for name in list(metrics) if name.startswith("reward")}
        found = {"samples": metrics} if self.builder is None else {"loss": sums.means(), "samples": metrics}
        if any(play.is_scored for play in ([self.play] if self.play else worker.plays.sources)):
            found["rewards"] = rewards | _reward_intervals(groups) | self._passes(groups)
        return found

    def _passes(self, groups: Sequence[RolloutGroup]) -> dict[str, float]:
        """pass@k with its interval. Each row goes by its own play's rule."""
        worker, rows, metrics = self.trainer.worker, [], dict[str, float]()
        try:
            for group in groups:
                with (play := self.play or worker.plays.of_source(group.example.source)).named_in_errors():
                    rows.append(pass_at_k(group, worker.solved(play)))
        except Undecided as cause:
            self.note(printable(f"warning: pass@k is left out: {cause}"))
            return {}
        for name in dict.fromkeys(name for row in rows for name in row):
            metrics[name] = fmean(row[name] for row in rows if name in row)
            metrics |= interval(name, [[row.get(name)] for row in rows])
        return metrics


def _reward_intervals(groups: Sequence[RolloutGroup]) -> dict[str, float]:
    """Those of the mean reward, and of each function's."""
    rows = [[rollout.score for rollout in group.rollouts] for group in groups]
    found = interval("reward", [[score.reward for score in row] for row in rows])
    for name in dict.fromkeys(name for row in rows for score in row for name in score.parts):
        found |= interval(f"rewards/{name}/mean", [[score.parts.get(name) for score in row] for row in rows])
    return found


def _for_metrics(group: RolloutGroup) -> RolloutGroup:
    """A group with its scores and counts, and with no tokens or text, which a large set would fill memory with."""
    row = Example(group.example.row, group.example.prompt[:0].copy(), source=group.example.source)
    return replace(group, example=row, rollouts=tuple(rollout.light() for rollout in group.rollouts))
