"""Cycles of rollouts: the prompts of several steps are generated together, and then passed over."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from operator import attrgetter

from framework.config.algo import AlgoConfig
from framework.data.order import RowOrder
from framework.errors import UserError
from framework.online.alarms import Alarms, require_calls
from framework.online.examples import ExampleBuilder
from framework.online.generation import Sampling
from framework.online.groups import RolloutGroup
from framework.online.lines import group_lines
from framework.online.metrics import logged_means, rollout_metrics
from framework.online.rewards import SampleReward, TrainerState
from framework.online.rollouts import Pending, RolloutCollector
from framework.step.feed import StepInput
from framework.step.passes import Batch, with_logps
from framework.system.seeds import first_seed

Batches = list[list[RolloutGroup]]
RowRewards = list[list[float | None]]  # of each sample of each row of a batch


@dataclass(frozen=True)
class Cycle:
    """The steps whose rollouts were generated together. They are trained on `algo.num_iterations` times."""

    first_step: int
    steps: Sequence[StepInput]  # one pass; their batches have no statistic yet
    policy_step: int = 0  # the steps that the sampling weights had taken
    next_batch: int = 0  # the number of the first batch of prompts after its own and its refills


@dataclass(frozen=True)
class Draw:
    """Batches of prompts whose sampling has begun."""

    numbers: range  # of the batches
    sizes: Sequence[int]
    pending: Pending


@dataclass(frozen=True)
class CycleMaker:
    """Turns prompts into cycles: samples, rewards, refills, log-probs and advantages. Every method is collective."""

    order: RowOrder
    collector: RolloutCollector
    builder: ExampleBuilder
    algo: AlgoConfig
    sampling: Sampling
    seed: int
    alarms: Alarms
    observed: Callable[[SampleReward], float | None] = attrgetter("reward")  # what the sampler is told of a sample

    def start(self, numbers: range, state: TrainerState) -> Draw:
        """Begins to sample for these batches of prompts, from the weights of `state.global_step`."""
        batches = [self.order.batch(number) for number in numbers]
        seeds = [
            first_seed(self.seed, 0, number, place)
            for number, batch in zip(numbers, batches, strict=True)
            for place in range(len(batch))
        ]
        prompts = [example for batch in batches for example in batch]
        pending = self.collector.start(prompts, seeds, self.algo.num_generations, self.sampling, state)
        return Draw(numbers, [len(batch) for batch in batches], pending)

    def finish(self, draw: Draw, first_step: int) -> Cycle:
        """The cycle for the steps from `first_step` on. Under a lag, it has yet to be `scored`."""
        batches, logged = self._collect(draw)
        # Metrics describe what was first drawn: after refilling, rewards would no longer be the policy's own.
        metrics = [logged | rollout_metrics(batch) for batch in batches]
        rewards = dict(zip(draw.numbers, map(self._rewards, batches), strict=True))
        rounds = self._refill(batches, draw, rewards)
        if self.algo.dynamic_sampling_rounds:
            metrics = [values | {"dynamic_sampling/rounds": rounds} for values in metrics]

        groups = [group for batch in batches for group in batch]
        if first_step == 1:
            require_calls(groups)
        if first_step == 1 and self.builder.annotator.objective.rewards:
            self.alarms.observe_first([rollout.score for group in groups for rollout in group.rollouts])
        self.collector.release()
        builder, rescore = self.builder, len(batches) * self.algo.num_iterations > 1
        if self.algo.rollout_lag:
            _require_logps(groups)
            builder, rescore = replace(builder, annotator=replace(builder.annotator, reference=None)), False
        with self.collector.timings.phase("scoring"):
            of_group = iter(builder.build(groups, rescore))

        steps, policy_step = [], draw.pending.state.global_step
        for index, batch in enumerate(batches):
            built = [(group, next(of_group)) for group in batch]
            when = {"step": first_step + index, "policy_step": policy_step}
            lines = [when | line for group, own in built for line in group_lines(group, own)]
            steps.append(StepInput(Batch([example for _, own in built for example in own]), metrics[index], lines))
        # Last, so that a cycle which a signal cuts short leaves no mark on the sampler.
        for number, own in rewards.items():
            self.order.observe(number, own)
        return Cycle(first_step, steps, policy_step, draw.numbers.stop + rounds * len(batches))

    def scored(self, cycle: Cycle) -> Cycle:
        """A cycle that has waited, with the reference's log-probs, and with the present policy's as the old ones."""
        annotator = self.builder.annotator
        with self.collector.timings.phase("scoring"):
            examples = annotator.with_reference([example for made in cycle.steps for example in made.batch.examples])
            if len(cycle.steps) * self.algo.num_iterations > 1:  # or else the training pass gives them
                examples = with_logps(examples, "old_logp", annotator.passes.score(annotator.policy, examples))
        done = iter(examples)
        steps = [replace(made, batch=Batch([next(done) for _ in made.batch.examples])) for made in cycle.steps]
        return replace(cycle, steps=steps)

    def _collect(self, draw: Draw) -> tuple[Batches, dict[str, float]]:
        groups, logged = self.collector.finish(draw.pending)
        shaped = iter(self.builder.shaper.shaped(groups))
        return [[next(shaped) for _ in range(size)] for size in draw.sizes], logged_means(logged)

    def _refill(self, batches: Batches, draw: Draw, rewards: dict[int, RowRewards]) -> int:
        """Replaces the groups that the filter does not keep, in place and from the same weights, as DAPO does.

        Those that no round could replace stay. Each new batch's rewards go into `rewards`. Gives the number of rounds.
        """
        if not self.algo.dynamic_sampling_rounds:
            return 0
        kept, rounds = self.builder.shaper.kept, 0
        wanting = [(batch, place) for batch in batches for place, keep in enumerate(kept(batch)) if not keep]
        while wanting and rounds < self.algo.dynamic_sampling_rounds:
            rounds += 1
            draw = self.start(range(draw.numbers.stop, draw.numbers.stop + len(batches)), draw.pending.state)
            drawn, _ = self._collect(draw)
            rewards |= zip(draw.numbers, map(self._rewards, drawn), strict=True)
            fresh = [group for batch in drawn for group in compress(batch, kept(batch))]
            for (batch, place), group in zip(wanting, fresh, strict=False):
                batch[place] = group
            wanting = wanting[len(fresh) :]
        return rounds

    def _rewards(self, batch: Sequence[RolloutGroup]) -> RowRewards:
        return [[self.observed(rollout.score) for rollout in group.rollouts] for group in batch]


def _require_logps(groups: Sequence[RolloutGroup]) -> None:
    branches = (branch for group in groups for rollout in group.rollouts for branch in rollout.episode.branches)
    if any(branch.sampler_logp is None and branch.trained.any() for branch in branches):
        raise UserError(
            "algo.rollout_lag weighs each token by how likely the older weights made it, but the generation back end "
            "gave samples without log-probs; use one that gives them, or set algo.rollout_lag=0"
        )
