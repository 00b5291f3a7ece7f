"""Batches of rollouts. A cycle generates the prompts of several steps together, and then passes over them."""

from collections.abc import Sequence
from dataclasses import dataclass

from framework.config.algo import AlgoConfig
from framework.data.order import RowOrder
from framework.online.alarms import Alarms
from framework.online.examples import ExampleBuilder
from framework.online.generation import Sampling
from framework.online.groups import RolloutGroup
from framework.online.lines import group_lines
from framework.online.metrics import is_tied, logged_means, rollout_metrics
from framework.online.rewards import TrainerState
from framework.online.rollouts import RolloutCollector
from framework.step.feed import BatchAnnotator, StepInput
from framework.step.passes import Batch
from framework.system.seeds import first_seed


@dataclass(frozen=True)
class Cycle:
    """The steps whose rollouts were generated together. They are trained on `algo.num_iterations` times."""

    first_step: int
    steps: Sequence[StepInput]  # one pass; their batches have no statistic yet


@dataclass
class OnlineFeed:
    """Supplies each step with rollouts, and generates a new cycle once the last is used up."""

    order: RowOrder
    annotator: BatchAnnotator
    collector: RolloutCollector
    algo: AlgoConfig
    sampling: Sampling
    seed: int
    steps: int
    whole_passes: bool  # the run's length came from epochs, so the last cycle is passed over as often as the others
    alarms: Alarms
    builder: ExampleBuilder
    # The feed's whole state.
    cursor: int = 0  # batches of prompts drawn so far
    cycle: Cycle | None = None

    def next(self, step: int) -> StepInput:
        self.collector.timings.take()  # discard the timings of an evaluation
        cycle = self.cycle
        if cycle is None or step - cycle.first_step >= len(cycle.steps) * self.algo.num_iterations:
            cycle = self.cycle = self._generate(step)
        iteration, index = divmod(step - cycle.first_step, len(cycle.steps))
        made = cycle.steps[index]
        self.collector.release()  # an evaluation inside a cycle leaves the generator awake
        if not iteration:
            signal = any(c.advantage and c.trained.any() for e in made.batch.examples for c in e.continuations)
            self.alarms.observe(step, signal, made.metrics["completions/clipped_ratio"], self.sampling.max_new_tokens)
        batch = self.annotator.batch(made.batch.examples)
        return StepInput(batch, made.metrics | self.collector.timings.take(), () if iteration else made.rollouts)

    def _generate(self, first_step: int) -> Cycle:
        """A new cycle: samples, rewards, log-probs and advantages for the steps from `first_step` on."""
        left = self.steps - first_step + 1
        count = min(self.algo.steps_per_generation, left // self.algo.num_iterations if self.whole_passes else left)
        state = TrainerState(first_step - 1, self.steps, self.cursor / self.order.batches_per_epoch)
        batches, logged = self._draw(count, state)
        # Metrics describe what was first drawn: after refilling, rewards would no longer be the policy's own.
        metrics = [logged | rollout_metrics(batch) for batch in batches]
        if self.algo.dynamic_sampling_rounds:
            batches, rounds = self._refill(batches, state)
            metrics = [values | {"dynamic_sampling/rounds": rounds} for values in metrics]

        groups = [group for batch in batches for group in batch]
        if first_step == 1:
            self.alarms.observe_first([rollout.score for group in groups for rollout in group.rollouts])
        self.collector.release()
        with self.collector.timings.phase("scoring"):
            of_group = iter(self.builder.build(groups, rescore=count * self.algo.num_iterations > 1))
        steps = []
        for index, batch in enumerate(batches):
            built = [(group, next(of_group)) for group in batch]
            lines = [{"step": first_step + index} | line for group, own in built for line in group_lines(group, own)]
            steps.append(StepInput(Batch([example for _, own in built for example in own]), metrics[index], lines))
        return Cycle(first_step, steps)

    def _draw(self, count: int, state: TrainerState) -> tuple[list[list[RolloutGroup]], dict[str, float]]:
        """The next `count` batches of prompts, with their samples."""
        numbers = range(self.cursor, self.cursor + count)
        self.cursor += count
        batches = [self.order.batch(number) for number in numbers]
        seeds = [
            first_seed(self.seed, 0, number, place)
            for number, batch in zip(numbers, batches, strict=True)
            for place in range(len(batch))
        ]
        prompts = [example for batch in batches for example in batch]
        groups, logged = self.collector.sample(prompts, seeds, self.algo.num_generations, self.sampling, state)
        shaped = iter(map(self.builder.punish_length, groups))
        return [[next(shaped) for _ in batch] for batch in batches], logged_means(logged)

    def _refill(self, batches: list[list[RolloutGroup]], state: TrainerState) -> tuple[list[list[RolloutGroup]], int]:
        """DAPO's dynamic sampling. Tied groups that no round could replace stay, with advantages of 0."""
        tied = [(batch, place) for batch in batches for place, group in enumerate(batch) if is_tied(group)]
        rounds = 0
        while tied and rounds < self.algo.dynamic_sampling_rounds:
            rounds += 1
            fresh = [group for batch in self._draw(len(batches), state)[0] for group in batch if not is_tied(group)]
            for (batch, place), group in zip(tied, fresh, strict=False):
                batch[place] = group
            tied = tied[len(fresh) :]
        return batches, rounds
