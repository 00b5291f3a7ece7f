"""Evaluation on rollouts: samples for each held-out prompt, and their rewards."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from framework.data.example import Example
from framework.online.generation import Sampling
from framework.online.groups import RolloutGroup
from framework.online.metrics import logged_means, pass_at_k, rollout_metrics
from framework.online.rewards import TrainerState
from framework.online.rollouts import RolloutCollector, pooled
from framework.system.seeds import first_seed


@dataclass(frozen=True)
class RewardEvaluator:
    """Evaluates a policy by the rewards of its samples."""

    collector: RolloutCollector
    sampling: Sampling
    samples: int
    pass_reward: float
    pass_function: str | None
    seed: int
    steps: int
    steps_per_epoch: int

    def metrics(self, batches: Iterator[Sequence[Example]], step: int) -> dict[str, float]:
        """Rewards, what they logged, lengths and pass@k. A row keeps its seeds, so a change is the model's."""
        state = TrainerState(step, self.steps, step / self.steps_per_epoch)
        groups: list[RolloutGroup] = []
        logs = []
        for examples in batches:
            seeds = [first_seed(self.seed, 1, len(groups) + place) for place in range(len(examples))]
            sampled, logged = self.collector.sample(examples, seeds, self.samples, self.sampling, state)
            groups += sampled
            logs.append(logged)
        passes = pass_at_k(groups, self.pass_reward, self.pass_function)
        return logged_means(pooled(logs)) | rollout_metrics(groups) | passes
