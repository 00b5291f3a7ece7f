"""The feed of rollouts: a queue of cycles, each sampled `algo.rollout_lag` cycles before it is trained on.

With a lag of 1 and a step in each cycle, where w(n) are the weights after n steps:

    step        1          2      3      4
    trains on   a          b      c      d
    samples     a, b       c      d
    from        w(0)       w(1)   w(2)

A cycle's sampling begins before the first passes of an earlier one, and ends before that one's last update. So with a
step in each cycle, the weights never move under a batch in flight: a signal just drops it, and a resumed run samples it
again. In a longer cycle they do move, and a save or an evaluation first waits for the batch.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from framework.online.cycles import Cycle, CycleMaker, Draw
from framework.online.rewards import TrainerState
from framework.step.feed import StepInput
from framework.system import signals


class OnlineFeed:
    """Supplies each step with rollouts. What it gives depends on the step's number, and never on timing."""

    def __init__(self, maker: CycleMaker, steps: int, whole_passes: bool) -> None:
        """With `whole_passes`, the last cycle is passed over as often as the others, since `steps` counts epochs."""
        self.maker, self._steps, self._whole_passes = maker, steps, whole_passes
        self._algo, self._collector = maker.algo, maker.collector
        self._cursor = 0  # batches of prompts that went into the cycles which have begun
        self._cycle: Cycle | None = None  # between its first update and its last
        self._waiting: list[Cycle] = []
        self._flight: tuple[Draw, int] | None = None  # with the first step that it is for
        self._waits = _Waits()

    def next(self, step: int) -> StepInput:
        self._collector.timings.take()  # discard the timings of an evaluation
        if self._cycle is None:
            self._fill(step)
            if self._algo.rollout_lag:
                self._waiting[0] = self.maker.scored(self._waiting[0])
        if self._flight is None:
            self._collector.release()  # an evaluation inside a cycle leaves the generator awake
        cycle = self._cycle or self._waiting[0]
        iteration, index = divmod(step - cycle.first_step, len(cycle.steps))
        made = cycle.steps[index]
        if not iteration:
            signal = any(c.has_advantage and c.trained.any() for e in made.batch.examples for c in e.continuations)
            signal |= not self.maker.builder.annotator.objective.rewards
            limit = self.maker.sampling.max_new_tokens
            self.maker.alarms.observe(step, signal, made.metrics["completions/clipped_ratio"], limit)
        batch = self.maker.builder.annotator.batch(made.batch.examples)
        return StepInput(batch, made.metrics, () if iteration else made.rollouts)

    def before_update(self, step: int) -> dict[str, float]:
        cycle = self._cycle or self._waiting[0]
        last = step + 1 == self._after(cycle)
        if last:
            self.settle()
        if self._cycle is None:
            self._cursor = self._waiting.pop(0).next_batch
        # A step's lines are logged once, and then need not be kept.
        steps = [
            replace(made, rollouts=()) if at <= step else made for at, made in enumerate(cycle.steps, cycle.first_step)
        ]
        self._cycle = None if last else replace(cycle, steps=steps)
        lag = {"policy_lag": step - 1 - cycle.policy_step, **self._waits.take()}
        return self._collector.timings.take() | (lag if self._algo.rollout_lag else {})

    def settle(self) -> None:
        if self._flight is None:
            return
        (draw, first_step), self._flight = self._flight, None
        # Once the policy has moved, a batch that a signal cut short could not be sampled again.
        with nullcontext() if self._cycle is None else signals.postponed(), self._waits.of_trainer():
            self._waiting.append(self.maker.finish(draw, first_step))
        self._waits.generator_done(draw.pending.done_at if self._waiting[-1].next_batch == draw.numbers.stop else None)

    def state_dict(self) -> dict[str, Any]:
        assert self._flight is None
        state = {"cursor": self._cursor, "whole_passes": self._whole_passes, "cycle": self._cycle}
        more = {"waiting": list(self._waiting), "sampler": self.maker.order.state_dict()}
        return state | {key: value for key, value in more.items() if value}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._cursor, self._whole_passes = state["cursor"], state.get("whole_passes", False)
        self._cycle, self._waiting = state.get("cycle"), list(state.get("waiting", ()))
        if "sampler" in state:
            self.maker.order.load_state_dict(state["sampler"])

    def close(self) -> None:
        if self._flight is not None:
            self._flight[0].pending.abandon()

    def _fill(self, step: int) -> None:
        """Samples from the present weights until there is a cycle for `step`, and `rollout_lag` more if the run has."""
        algo = self._algo
        while len(self._waiting) <= algo.rollout_lag:
            last = self._waiting[-1] if self._waiting else None
            first_step, cursor = (step, self._cursor) if last is None else (self._after(last), last.next_batch)
            if (left := self._steps - first_step + 1) <= 0:
                return
            count = min(algo.steps_per_generation, left // algo.num_iterations if self._whole_passes else left)
            state = TrainerState(step - 1, self._steps, cursor / self.maker.order.batches_per_epoch)
            self._waits.generator_begins()
            with self._waits.of_trainer():
                self._flight = self.maker.start(range(cursor, cursor + count), state), first_step
            if self._collector.overlaps and len(self._waiting) == algo.rollout_lag > 0:
                return
            self.settle()

    def _after(self, cycle: Cycle) -> int:
        """The first step after a cycle's last."""
        return cycle.first_step + len(cycle.steps) * self._algo.num_iterations


class _Waits:
    """How long the trainer and the generator have each waited for the other."""

    def __init__(self) -> None:
        self._trainer = self._generator = 0.0
        self._idle_since: float | None = None

    @contextmanager
    def of_trainer(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._trainer += time.perf_counter() - started

    def generator_done(self, at: float | None) -> None:
        """The generator's work ended then, or else just now."""
        self._idle_since = at or time.perf_counter()

    def generator_begins(self) -> None:
        if self._idle_since is not None:
            self._generator += time.perf_counter() - self._idle_since

    def take(self) -> dict[str, float]:
        """The metrics since the last call."""
        taken = {"time/trainer_wait": self._trainer, "time/generator_wait": self._generator}
        self._trainer = self._generator = 0.0
        return taken
