"""Shares a batch's episodes and their rewards among all ranks, and gives every rank all of the results."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from typing import TypeVar

from framework.data.example import Example
from framework.distributed.agreement import on_all, stop_if_signalled
from framework.distributed.mesh import RankGroup
from framework.errors import Stopped
from framework.online.alarms import FailureAlarm
from framework.online.episodes.driver import Driver
from framework.online.episodes.host import AgentHost
from framework.online.episodes.live import Limits
from framework.online.episodes.requests import Asked
from framework.online.generation import Generator, Sample, Sampling
from framework.online.groups import Rollout, RolloutGroup
from framework.online.logp_check import LogpCheck
from framework.online.rewards import Logged, TrainerState
from framework.online.scoring import EpisodeScorer, with_env_rewards
from framework.online.timings import Timings
from framework.system import signals
from framework.system.threads import in_background

T = TypeVar("T")
Shares = list[list[tuple[int, range]]]  # for each rank, (example, sample numbers)
Scored = tuple[list[Rollout], Logged]

# A rank whose episodes run on meets the others this often, so that no collective times out and a signal is heard.
_MEETING_SECONDS = 1.0
_PROBE_TOKENS = 16


@dataclass
class Pending:
    """A batch of rollouts that has been begun."""

    examples: Sequence[Example]
    seeds: Sequence[int]
    count: int
    state: TrainerState
    shares: Shares
    driver: Driver
    check: LogpCheck | None = None  # if its log-probs are to be compared with the trainer's
    # The work beside the trainer. It gives the rollouts, or else the first round that needs all ranks.
    background: Future[Scored | list[Asked] | None] | None = None
    result: tuple[list[RolloutGroup], Logged] | None = None
    done_at: float | None = None  # time.perf_counter() when this rank's last reward came

    def abandon(self) -> None:
        self.driver.abandon()


class RolloutCollector:
    """Runs and rewards episodes on all ranks, and keeps the generator's weights up to date."""

    def __init__(
        self,
        generator: Generator,
        host: AgentHost,
        scorer: EpisodeScorer,
        limits: Limits,
        world: RankGroup,
        check: LogpCheck | None = None,
    ) -> None:
        self._generator, self._host, self._scorer, self._limits, self._world = generator, host, scorer, limits, world
        self._check = check
        self._weights_of_step: int | None = None
        self._failures = FailureAlarm(host.note)
        self.timings = Timings()

    @property
    def overlaps(self) -> bool:
        """Whether a batch can run beside the trainer."""
        return hasattr(self._generator, "submit")

    def sample(
        self, examples: Sequence[Example], seeds: Sequence[int], count: int, sampling: Sampling, state: TrainerState
    ) -> tuple[list[RolloutGroup], Logged]:
        """`count` rollouts for each example, and the values that reward functions logged. Collective."""
        return self.finish(self._begin(examples, seeds, count, sampling, state))

    def start(
        self, examples: Sequence[Example], seeds: Sequence[int], count: int, sampling: Sampling, state: TrainerState
    ) -> Pending:
        """Begins `sample` with the policy's present weights. Collective.

        The work goes on in the background if the back end serves calls singly, and is done at once otherwise. So is
        a batch whose log-probs are compared with the policy's before that moves.
        """
        pending = self._begin(examples, seeds, count, sampling, state)
        if self.overlaps and pending.check is None:
            pending.background = in_background(lambda: self._beside_the_trainer(pending))
        else:
            self.finish(pending)
        return pending

    def finish(self, pending: Pending) -> tuple[list[RolloutGroup], Logged]:
        """What `sample` would have given. Collective."""
        if pending.result is not None:
            return pending.result
        with self.timings.phase("generation"):
            scored = self._play(pending)
        if pending.check is not None:
            self._compare(pending.check, pending)
        with self.timings.phase("rewards"):
            results = on_all(self._world, lambda: scored or self._score(pending))
        found = _regrouped(pending.shares, [rollouts for rollouts, _ in results], len(pending.examples), pending.count)
        by_agent = self._host.agent is not None
        groups = [RolloutGroup(*pair, by_agent) for pair in zip(pending.examples, found, strict=True)]
        self._failures.observe(groups)
        pending.result = with_env_rewards(groups), pooled([logged for _, logged in results])
        return pending.result

    def release(self) -> None:
        """Lets the generator free its memory for the trainer. Collective."""
        if hasattr(self._generator, "release"):
            with self.timings.phase("weight_sync"):
                self._generator.release()

    def _begin(
        self,
        examples: Sequence[Example],
        seeds: Sequence[int],
        count: int,
        sampling: Sampling,
        state: TrainerState,
        one_turn: bool = False,
    ) -> Pending:
        check = None
        if self._weights_of_step != state.global_step:
            with self.timings.phase("weight_sync"):
                self._generator.update()
            self._weights_of_step = state.global_step
            check = self._check if self._check is not None and self._check.is_due() else None
        whole = getattr(self._generator, "whole_groups", False)
        shares = _shares([len(example.prompt) for example in examples], count, self._world.size, whole)
        starts = [(examples[i], seeds[i] + n) for i, numbers in shares[self._world.index] for n in numbers]
        agent = None if one_turn else self._host.agent
        limits = Limits(self._limits.context) if agent is None else self._limits
        driver = Driver(self._host, agent, self._generator, starts, sampling, limits)
        return Pending(examples, seeds, count, state, shares, driver, check)

    def _beside_the_trainer(self, pending: Pending) -> Scored | list[Asked] | None:
        asked = pending.driver.next_round()
        if asked == [] and not pending.driver.abandoned and not self._scorer.needs_main_thread(pending.driver.episodes):
            return self._score(pending)
        return asked

    def _play(self, pending: Pending) -> Scored | None:
        """Generates in rounds until no rank has calls left. Gives the rollouts, if they have been scored meanwhile."""
        driver, background = pending.driver, pending.background
        asked: list[Asked] | None = None
        scored: Scored | None = None

        def advance() -> tuple[int | None, int | None]:
            """How many requests this rank has for the next round, once that is known; and any signal."""
            nonlocal asked, scored, background
            if background is not None:
                if wait([background], _MEETING_SECONDS).done:
                    outcome, background = background.result(), None
                    asked, scored = ([], outcome) if isinstance(outcome, tuple) else (outcome, None)
            elif asked is None:
                asked = driver.next_round(_MEETING_SECONDS)
            return None if asked is None else len(asked), signals.requested()

        try:
            while set(counts := self._meet(advance)) != {0}:
                if asked is not None and None not in counts:
                    self._generate(driver, asked)
                    asked = None
        except BaseException:
            driver.abandon()
            raise
        return scored

    def _meet(self, advance: Callable[[], tuple[int | None, int | None]]) -> list[int | None]:
        outcomes = on_all(self._world, advance)
        for _, number in outcomes:
            if number is not None:
                raise Stopped(number)
        return [count for count, _ in outcomes]

    def _generate(self, driver: Driver, asked: Sequence[Asked]) -> None:
        groups = self._generator.generate([request for request, _ in asked], driver.sampling)
        stop_if_signalled(self._world)  # after a signal, a generator may have left its work unfinished
        on_all(self._world, lambda: driver.answer(asked, groups))

    def _score(self, pending: Pending) -> Scored:
        by_agent = self._host.agent is not None
        scored = self._scorer.score(pending.driver.episodes, by_agent, pending.state, pending.examples)
        pending.done_at = time.perf_counter()
        return scored

    def _compare(self, check: LogpCheck, pending: Pending) -> None:
        """Checks the generator's log-probs on single turns: the batch's own, if those can be compared."""
        sampling = pending.driver.sampling
        probe = check.probe(sampling)
        if probe is not None or self._host.agent is not None:
            probe = probe or replace(sampling, max_new_tokens=min(sampling.max_new_tokens, _PROBE_TOKENS))
            pending = self._begin(pending.examples, pending.seeds, pending.count, probe, pending.state, one_turn=True)
            with self.timings.phase("generation"):
                self._play(pending)
        turns = [episode.record().branches[0] for episode in pending.driver.episodes]
        mine = [Sample(turn.ids, turn.sampler_logp, True) for turn in turns]
        self.release()
        with self.timings.phase("scoring"):
            samples = _regrouped(pending.shares, self._world.gather_objects(mine), len(pending.examples), pending.count)
            check.run(pending.examples, samples)


def pooled(parts: Sequence[Logged]) -> Logged:
    """All the values of each name."""
    whole: dict[str, list[float]] = defaultdict(list)
    for part in parts:
        for name, values in part.items():
            whole[name] += values
    return whole


def _regrouped(shares: Shares, results: Sequence[Sequence[T]], examples: int, count: int) -> list[tuple[T, ...]]:
    """Turns a list of results for each rank into a tuple for each example."""
    found: dict[tuple[int, int], T] = {}
    for share, theirs in zip(shares, results, strict=True):
        found.update(zip(((i, n) for i, numbers in share for n in numbers), theirs, strict=True))
    return [tuple(found[i, n] for n in range(count)) for i in range(examples)]


def _shares(prompt_lengths: Sequence[int], count: int, ranks: int, whole: bool) -> Shares:
    """Deals prompts to the ranks, longest first, back and forth.

    A group is split only where there are ranks to spare.
    """
    parts = 1 if whole else min(max(ranks // max(len(prompt_lengths), 1), 1), count)
    pieces = [
        (index, range(part * count // parts, (part + 1) * count // parts))
        for index in sorted(range(len(prompt_lengths)), key=lambda index: -prompt_lengths[index])
        for part in range(parts)
    ]
    shares: Shares = [[] for _ in range(ranks)]
    for place, piece in enumerate(pieces):
        lap, seat = divmod(place, ranks)
        shares[ranks - 1 - seat if lap % 2 else seat].append(piece)
    return [sorted(share, key=lambda piece: piece[0]) for share in shares]
