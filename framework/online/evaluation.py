"""Evaluation on rollouts: samples for each held-out prompt, and their rewards."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from framework.data.example import Continuation, Example
from framework.online.episodes.record import Episode
from framework.online.examples import ExampleBuilder
from framework.online.generation import Sampling
from framework.online.groups import Rollout, RolloutGroup
from framework.online.lines import group_lines
from framework.online.metrics import logged_means, pass_at_k, rollout_metrics
from framework.online.rewards import TrainerState
from framework.online.rollouts import RolloutCollector, pooled
from framework.online.solved import Solved, Undecided
from framework.step.tally import Sums
from framework.system.seeds import first_seed
from framework.system.terminal import printable


@dataclass(frozen=True)
class RewardEvaluator:
    """Evaluates a policy by the rewards of its samples."""

    collector: RolloutCollector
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
            sampled, logged = self.collector.sample(examples, seeds, self.samples, self.sampling, state)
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
        self.collector.release()
        annotator, examples = builder.annotator, [e for own in builder.build(groups, rescore=False) for e in own]
        return annotator.passes.measure(annotator.policy, annotator.batch(examples)).reduce(annotator.passes.mesh)


def _for_metrics(group: RolloutGroup) -> RolloutGroup:
    """A group with its scores and counts, and with no tokens or text, which a large set would fill memory with."""
    none = np.zeros(0, np.int32)

    def light(episode: Episode) -> Episode:
        # A broadcast mask keeps its length, and takes no room.
        branches = tuple(Continuation(none, np.broadcast_to(True, b.trained.sum())) for b in episode.branches)
        return Episode(0, branches, none, none, episode.calls, episode.ending, counts=episode.counts)

    rollouts = tuple(Rollout(light(r.episode), "", replace(r.score, extras={})) for r in group.rollouts)
    return RolloutGroup(Example(group.example.row, none), rollouts, group.by_agent)
