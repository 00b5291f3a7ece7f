"""Supplies each step's batch: the data's own rows, or rollouts. The loop sees no difference between them.

Rollouts come from a queue of generation rounds, each sampled `algo.rollout_lag` rounds before it is trained on.

With a lag of 1 and a step in each round, where w(n) are the weights after n steps:

    step        1          2      3      4
    trains on   a          b      c      d
    samples     a, b       c      d
    from        w(0)       w(1)   w(2)

A round's sampling begins before the first passes of an earlier one, and ends before that one's last update. So with a
step in each round, the weights never move under a batch in flight: a signal just drops it, and a resumed run samples it
again. In a longer round they do move, and a save or an evaluation first waits for the batch.
"""

import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import chain, compress, islice
from typing import Any, TypeVar

import numpy as np

from framework.config.training import AlgoConfig
from framework.data.example import Continuation, Example
from framework.data.order import RowOrder
from framework.errors import UserError
from framework.loss import Groups
from framework.online.checks import Alarms
from framework.online.episodes.episode import Episode
from framework.online.generation import Sampling
from framework.online.rewards import TrainerState
from framework.online.rewards.function import RowId
from framework.online.rollouts import RolloutGroup, logged_means
from framework.online.worker import Pending, RolloutWorker, Timings
from framework.system import signals
from framework.system.seeds import first_seed
from framework.training.advantages import RewardShaper, with_advantages
from framework.training.extra_samples import ExtraSamples, extra_metrics, without_padding
from framework.training.objective import Objective
from framework.training.trainer import Trainer

T = TypeVar("T")
View = tuple[Groups, list[bool]]  # as an advantage function gets them, and which of their samples are trained on


@dataclass(frozen=True)
class Batch:
    """A step's examples, and what is to be logged about making them."""

    examples: Sequence[Example]
    metrics: dict[str, float] = field(default_factory=dict)
    rollouts: Sequence[dict[str, Any]] = ()  # lines for rollouts.jsonl, in the first step that trains on them


class Loader:
    """Supplies each step with the data's own rows, in the sampler's order."""

    def __init__(self, order: RowOrder) -> None:
        self._order = order
        self._cursor = 0  # the batches of rows that steps have taken

    def next(self, step: int, objective: Objective) -> Batch:
        """The batch of a step, whose objective may have other options than the last one's.

        Collective, and called for one step after another, from 1.
        """
        return Batch(self._order.batch(step - 1))

    def before_update(self, step: int) -> dict[str, float]:
        """Ends the step's work, and gives more metrics. Collective, and called just before the weights move.

        If it raises Stopped, the step is not taken, and the loader's state is still that after the step before.
        """
        self._advance(step)
        return {}

    def settle(self) -> None:
        """Finishes whatever is being made in the background. Collective, and called between steps."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint holds of a settled loader."""
        return {"cursor": self._cursor} | ({"sampler": own} if (own := self._order.state_dict()) else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes up a state, of which a branch may keep only the `cursor`."""
        self._cursor = state.get("cursor", 0)
        if "sampler" in state:
            self._order.load_state_dict(state["sampler"])

    def _advance(self, cursor: int) -> None:
        self._cursor = cursor
        self._order.advance(cursor)


@dataclass(frozen=True)
class ExampleBuilder:
    """Builds the examples of some groups. Each trainable rollout is one entry, however many branches it has."""

    trainer: Trainer
    objective: Objective
    shaper: RewardShaper

    def build(self, groups: Sequence[RolloutGroup]) -> tuple[list[list[Example]], View | None]:
        """The examples of each group, which have yet to be `scored`. Collective.

        Advantages that need log-probs or values wait for that, and the groups' view is then given too.
        """
        objective, parts = self.objective, [group.by_role() for group in groups]
        of_group = [[e for part in own if part.trainable for e in self._unscored(part)] for own in parts]
        examples: Sequence[Example] = list(chain(*of_group))
        if objective.teacher:
            examples = self.trainer.teachers.prompts.added(examples, objective, list(chain(*parts)))
        view = self.shaper.view(groups), [r.score.failure is None for part in chain(*parts) for r in part.rollouts]
        if objective.sample_kl or objective.value_columns:
            return _split(examples, map(len, of_group)), view
        return _split(with_advantages(objective, *view, examples), map(len, of_group)), None

    def scored(self, examples: Sequence[Example], view: View | None, rescore: bool = False) -> Sequence[Example]:
        """The examples with the reference's log-probs, and with the advantages of any `view`. Collective.

        With `rescore` the weights will move first, so old log-probs are kept. Otherwise the training pass gives them.
        """
        objective, scorer = self.objective, self.trainer.scorer
        examples = scorer.with_reference(examples, objective)
        if rescore or objective.sample_kl or objective.value_columns:
            examples = scorer.with_old(examples, objective)
        return examples if view is None else with_advantages(objective, *view, examples)

    def _unscored(self, group: RolloutGroup) -> list[Example]:
        whole = self.objective.groups
        examples = [group.as_one_example(self._trained)] if whole else group.examples(self._trained)
        if not all(np.isfinite(c.streams.get("sampler_logp", 0)).all() for e in examples for c in e.continuations):
            row = RowId(group.example.row, group.example.source_name)
            raise UserError(
                f"the generator gave a log-prob that is not finite for {row}. If the policy has overflowed, lower "
                "optim.lr or use a wider dtype; otherwise check how the back end computes them, and its dtype"
            )
        return examples

    def _trained(self, episode: Episode) -> tuple[Continuation, ...]:
        if not (episode.truncated and self.objective.algo.mask_truncated_completions):
            return episode.branches
        return tuple(branch.untrained() for branch in episode.branches)


StepGroups = list[list[RolloutGroup]]
RowRewards = list[list[float | None]]  # of each sample of each row of a batch


@dataclass(frozen=True)
class Round:
    """The steps whose rollouts were generated together. They are trained on `algo.num_iterations` times."""

    first_step: int
    batches: Sequence[Batch]  # one pass
    policy_step: int = 0  # the steps that the sampling weights had taken
    next_batch: int = 0  # the number of the first batch of prompts after its own and its refills
    groups: View | None = None  # for advantages that wait until it is scored

    def to_dict(self) -> dict[str, Any]:
        """The round as a checkpoint holds it. The names of its fields and of a batch's are part of the format."""
        return vars(self) | {"batches": [vars(batch) for batch in self.batches]}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Round":
        return cls(**{**stored, "batches": [Batch(**batch) for batch in stored["batches"]]})


@dataclass(frozen=True)
class RoundInFlight:
    """Batches of prompts whose sampling has begun."""

    numbers: range  # of the batches
    sizes: Sequence[int]
    pending: Pending
    unshaped: dict[Example, RolloutGroup] = field(default_factory=dict)  # its groups and its refills', once rewarded


@dataclass(frozen=True)
class RoundMaker:
    """Turns prompts into rounds: samples, rewards, refills, log-probs and advantages. Every method is collective."""

    order: RowOrder
    worker: RolloutWorker
    builder: ExampleBuilder
    algo: AlgoConfig
    sampling: Sampling
    seed: int
    alarms: Alarms
    extra: ExtraSamples | None = None

    def start(self, numbers: range, state: TrainerState) -> RoundInFlight:
        """Begins to sample for these batches of prompts, from the weights of `state.global_step`."""
        batches = [self.order.batch(number) for number in numbers]
        seeds = [
            first_seed(self.seed, 0, number, place)
            for number, batch in zip(numbers, batches, strict=True)
            for place in range(len(batch))
        ]
        prompts = [example for batch in batches for example in batch]
        pending = self.worker.start(prompts, seeds, self.algo.num_generations, self.sampling, state)
        return RoundInFlight(numbers, [len(batch) for batch in batches], pending)

    def finish(self, flight: RoundInFlight, first_step: int) -> Round:
        """The round for the steps from `first_step` on. It has yet to be `scored`."""
        batches, logged = self._collect(flight)
        # Metrics describe what was first drawn: after refilling, rewards would no longer be the policy's own.
        metrics = [logged | self.worker.metrics(batch) for batch in batches]
        rewards = self._rewards(flight, batches)
        rounds = self._refill(batches, flight, rewards)
        if self.algo.dynamic_sampling_rounds:
            metrics = [values | {"dynamic_sampling/rounds": rounds} for values in metrics]

        groups = [group for batch in batches for group in batch]
        if first_step == 1:
            self.alarms.observe_first(groups, self.builder.objective.rewards)
        self.worker.release()
        if self.algo.rollout_lag:
            _require_logps(groups)
        if self.extra is not None:  # no signal cuts the round short from here on, so its state moves with the round
            unshaped = [flight.unshaped[group.example] for group in groups]
            groups = list(self.builder.shaper.shaped(self.extra.added_to(unshaped, flight.pending.state)))
            batches = _split(groups, flight.sizes)
            drawn = self.algo.num_generations
            metrics = [values | extra_metrics(batch, drawn) for values, batch in zip(metrics, batches, strict=True)]
        with self.worker.timings.phase("scoring"):
            examples, waiting = self.builder.build(groups)

        steps, policy_step = [], flight.pending.state.global_step
        for index, built in enumerate(_split(zip(groups, examples, strict=True), flight.sizes)):
            when = {"step": first_step + index, "policy_step": policy_step}
            lines = [when | line for group, own in built for line in self.worker.lines(without_padding(group), own)]
            steps.append(Batch([example for _, own in built for example in own], metrics[index], lines))
        # Last, so that a round which a signal cuts short leaves no mark on the sampler.
        for number, own in rewards.items():
            self.order.observe(number, own)
        return Round(first_step, steps, policy_step, flight.numbers.stop + rounds * len(batches), waiting)

    def scored(self, current: Round) -> Round:
        """A round whose turn has come, with the reference's log-probs, and the present policy's as the old ones."""
        batches = current.batches
        with self.worker.timings.phase("scoring"):
            examples = [example for made in batches for example in made.examples]
            scored = self.builder.scored(examples, current.groups, len(batches) * self.algo.num_iterations > 1)
        of_step = _split(scored, (len(made.examples) for made in batches))
        return replace(current, batches=list(map(_with_scored, batches, of_step)), groups=None)

    def _collect(self, flight: RoundInFlight) -> tuple[StepGroups, dict[str, float]]:
        groups, logged = self.worker.finish(flight.pending)
        flight.unshaped.update({group.example: group for group in groups})
        return _split(self.builder.shaper.shaped(groups), flight.sizes), logged_means(logged)

    def _refill(self, batches: StepGroups, flight: RoundInFlight, rewards: dict[int, RowRewards]) -> int:
        """Replaces the groups that the filter does not keep, in place and from the same weights, as DAPO does.

        Those that no round could replace stay. Each new batch's rewards go into `rewards`. Gives the number of rounds.
        """
        if not self.algo.dynamic_sampling_rounds:
            return 0
        kept, rounds = self.builder.shaper.kept, 0
        wanting = [(batch, place) for batch in batches for place, keep in enumerate(kept(batch)) if not keep]
        while wanting and rounds < self.algo.dynamic_sampling_rounds:
            rounds += 1
            numbers = range(flight.numbers.stop, flight.numbers.stop + len(batches))
            flight = replace(self.start(numbers, flight.pending.state), unshaped=flight.unshaped)
            drawn, _ = self._collect(flight)
            rewards |= self._rewards(flight, drawn)
            fresh = [group for batch in drawn for group in compress(batch, kept(batch))]
            for (batch, place), group in zip(wanting, fresh, strict=False):
                batch[place] = group
            wanting = wanting[len(fresh) :]
        return rounds

    def _rewards(self, flight: RoundInFlight, batches: StepGroups) -> dict[int, RowRewards]:
        """What the sampler is to be told, by the number of each batch."""
        return {n: list(map(self.worker.observed, own)) for n, own in zip(flight.numbers, batches, strict=True)}


def _with_scored(batch: Batch, examples: Sequence[Example]) -> Batch:
    """The batch with these examples, and with the advantages that were not known when its lines were made."""
    found = (entry[0].advantage for example in examples for entry in example.entries)
    lines = [line | {"advantage": next(found)} if line["advantage"] is None else line for line in batch.rollouts]
    return Batch(examples, batch.metrics, lines)


def _split(values: Iterable[T], sizes: Iterable[int]) -> list[list[T]]:
    left = iter(values)
    return [list(islice(left, size)) for size in sizes]


def _require_logps(groups: Sequence[RolloutGroup]) -> None:
    branches = (branch for group in groups for rollout in group.rollouts for branch in rollout.episode.branches)
    if any("sampler_logp" not in branch.streams and branch.trained.any() for branch in branches):
        raise UserError(
            "algo.rollout_lag weighs each token by how likely the older weights made it, but the generation back end "
            "gave samples without log-probs; use one that gives them, or set algo.rollout_lag=0"
        )


class RolloutLoader(Loader):
    """Supplies each step with rollouts. What it gives depends on the step's number, and never on timing."""

    def __init__(self, maker: RoundMaker, steps: int, whole_passes: bool) -> None:
        """With `whole_passes`, the last round is passed over as often as the others, since `steps` counts epochs."""
        super().__init__(maker.order)
        self.maker, self._steps, self._whole_passes = maker, steps, whole_passes
        self._algo, self._worker = maker.algo, maker.worker
        self._round: Round | None = None  # between its first update and its last
        self._waiting: list[Round] = []
        # With the first step that it is for, and the maker as it was then: a save may finish it sooner.
        self._flight: tuple[RoundInFlight, int, RoundMaker] | None = None
        self._waits = Timings("trainer_wait", "generator_wait")  # of each for the other
        self._idle_since: float | None = None  # of the generator

    def next(self, step: int, objective: Objective) -> Batch:
        builder = self.maker.builder
        builder = replace(builder, objective=objective, shaper=replace(builder.shaper, objective=objective))
        self.maker = replace(self.maker, builder=builder)
        self._worker.timings.take()  # discard the timings of an evaluation
        if self._round is None:
            self._fill(step)
            self._waiting[0] = self.maker.scored(self._waiting[0])
        if self._flight is None:
            self._worker.release()  # an evaluation inside a round leaves the generator awake
        current = self._round or self._waiting[0]
        iteration, index = divmod(step - current.first_step, len(current.batches))
        made = current.batches[index]
        if not iteration:
            signal = any(c.has_advantage and c.trained.any() for e in made.examples for c in e.continuations)
            signal |= not self.maker.builder.objective.rewards
            limit = self.maker.sampling.max_new_tokens
            self.maker.alarms.observe(step, signal, made.metrics["completions/clipped_ratio"], limit)
        return replace(made, rollouts=()) if iteration else made

    def before_update(self, step: int) -> dict[str, float]:
        current = self._round or self._waiting[0]
        last = step + 1 == self._after(current)
        if last:
            self.settle()
        if self._round is None:
            self._advance(self._waiting.pop(0).next_batch)
        # A step's lines are logged once, and then need not be kept.
        steps = [
            replace(made, rollouts=()) if at <= step else made
            for at, made in enumerate(current.batches, current.first_step)
        ]
        self._round = None if last else replace(current, batches=steps)
        lag = {"policy_lag": step - 1 - current.policy_step, **self._waits.take()}
        return self._worker.timings.take() | (lag if self._algo.rollout_lag else {})

    def settle(self) -> None:
        if self._flight is None:
            return
        (flight, first_step, maker), self._flight = self._flight, None
        # Once the policy has moved, a batch that a signal cut short could not be sampled again.
        with nullcontext() if self._round is None else signals.postponed(), self._waits.phase("trainer_wait"):
            self._waiting.append(maker.finish(flight, first_step))
        refilled = self._waiting[-1].next_batch != flight.numbers.stop
        self._idle_since = time.perf_counter() if refilled else flight.pending.done_at

    def state_dict(self) -> dict[str, Any]:
        assert self._flight is None
        state = super().state_dict() | {"whole_passes": self._whole_passes}
        more = {
            "round": self._round and self._round.to_dict(),
            "waiting": [waiting.to_dict() for waiting in self._waiting],
            "extra_samples": self.maker.extra and self.maker.extra.state_dict(),
        }
        return state | {key: value for key, value in more.items() if value}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._whole_passes = state.get("whole_passes", False)
        self._round = Round.from_dict(state["round"]) if state.get("round") else None
        self._waiting = list(map(Round.from_dict, state.get("waiting", ())))
        if "extra_samples" in state and self.maker.extra is not None:
            self.maker.extra.load_state_dict(state["extra_samples"])

    def close(self) -> None:
        if self._flight is not None:
            self._flight[0].pending.driver.abandon()

    def _fill(self, step: int) -> None:
        """Samples from the present weights until there is a round for `step`, and `rollout_lag` more if the run has."""
        algo = self._algo
        while len(self._waiting) <= algo.rollout_lag:
            last = self._waiting[-1] if self._waiting else None
            first_step, cursor = (step, self._cursor) if last is None else (self._after(last), last.next_batch)
            if (left := self._steps - first_step + 1) <= 0:
                return
            count = min(algo.steps_per_generation, left // algo.num_iterations if self._whole_passes else left)
            state = TrainerState(step - 1, self._steps, cursor / self._order.batches_per_epoch)
            if self._idle_since is not None:
                self._waits.seconds["generator_wait"] += time.perf_counter() - self._idle_since
            with self._waits.phase("trainer_wait"):
                self._flight = self.maker.start(range(cursor, cursor + count), state), first_step, self.maker
            if self._worker.overlaps and len(self._waiting) == algo.rollout_lag > 0:
                return
            self.settle()

    def _after(self, current: Round) -> int:
        """The first step after a round's last."""
        return current.first_step + len(current.batches) * self._algo.num_iterations
