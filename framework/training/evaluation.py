"""Evaluation. Each row counts once, and means are taken over the whole set, not over its batches."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from framework import interrupt
from framework.data.dataset import Dataset
from framework.data.example import Example
from framework.online.generation import Sampling
from framework.online.metrics import pass_at_k, rollout_metrics
from framework.online.rewards import TrainerState
from framework.online.rollouts import RolloutGroup, RolloutSampler, first_seed
from framework.packing.order import in_file_order
from framework.training.feed import Annotator
from framework.training.tally import Sums


class Judge(Protocol):
    def metrics(self, batches: Iterator[Sequence[Example]], step: int) -> dict[str, float]: ...


@dataclass(frozen=True)
class Evaluation:
    sets: Mapping[str, Dataset]
    batch_size: int
    judge: Judge

    def run(self, step: int) -> dict[str, float]:
        """Collective. Names are `eval/<metric>`, or `eval/<set>/<metric>` for named sets."""
        return {
            f"eval/{name}/{metric}" if name else f"eval/{metric}": value
            for name, dataset in self.sets.items()
            for metric, value in self.judge.metrics(batches_of(dataset, self.batch_size), step).items()
        }


def batches_of(dataset: Dataset, batch_size: int) -> Iterator[list[Example]]:
    order = in_file_order(dataset, batch_size)
    return map(order.batch, range(order.batches_per_epoch))


@dataclass(frozen=True)
class LossJudge:
    annotator: Annotator

    def metrics(self, batches: Iterator[Sequence[Example]], step: int) -> dict[str, float]:
        annotator, mesh, sums = self.annotator, self.annotator.passes.mesh, Sums()
        for examples in batches:
            interrupt.agree(mesh.world)
            tally = annotator.passes.measure(annotator.policy, annotator.batch(annotator.with_reference(examples)))
            sums.add(tally.reduce(mesh))
        return sums.means()


@dataclass(frozen=True)
class RewardJudge:
    sampler: RolloutSampler
    sampling: Sampling
    samples: int
    pass_reward: float
    seed: int
    steps: int
    steps_per_epoch: int

    def metrics(self, batches: Iterator[Sequence[Example]], step: int) -> dict[str, float]:
        """A row has the same seeds in every evaluation, so that a change in the figures is the model's."""
        state = TrainerState(step, self.steps, step / self.steps_per_epoch)
        groups: list[RolloutGroup] = []
        for examples in batches:
            seeds = [first_seed(self.seed, 1, len(groups) + place) for place in range(len(examples))]
            groups += self.sampler.sample(examples, seeds, self.samples, self.sampling, state)[0]
        return rollout_metrics(groups) | pass_at_k(groups, self.pass_reward)
