"""The rollout worker: it samples and rewards a batch of prompts on all ranks, and gives every rank all of the results.

A batch's episodes are shared among the ranks. Each rank's `Driver` runs its own until they all wait for the model, the
ranks generate that round together, and so on until all episodes have ended. Each rank then scores those that it ran.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from framework.config import Config, registry
from framework.data.example import Example, Logps
from framework.data.tokenize.vocabulary import Vocabulary
from framework.errors import Stopped
from framework.model.routers import replays
from framework.model.runner import ModelRunner
from framework.online.checks import FailureAlarm, LogpCheck, start_generator
from framework.online.episodes.agents import AgentHost, AgentSpec
from framework.online.episodes.chat import ChatFormat
from framework.online.episodes.driver import Driver, SampleRequest
from framework.online.episodes.episode import Limits
from framework.online.generation import Generator, Sample, Sampling, StopStrings
from framework.online.rewards import Rewards, TrainerState
from framework.online.rewards.function import Logged, pooled
from framework.online.rollouts import EpisodeScorer, Rollout, RolloutGroup, with_env_rewards
from framework.parallel.mesh import RankGroup, on_all, stop_if_signalled
from framework.system import signals
from framework.system.process import in_background

T = TypeVar("T")
Shares = list[list[tuple[int, range]]]  # for each rank, (example, sample numbers)
Scored = tuple[list[Rollout], Logged]

# A rank whose episodes run on meets the others this often, so that no collective times out and a signal is heard.
_MEETING_SECONDS = 1.0
_PHASES = ("weight_sync", "generation", "rewards", "scoring")


class Timings:
    """Seconds spent in each phase, for the `time/` metrics."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(_PHASES, 0.0)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[name] += time.perf_counter() - started

    def take(self) -> dict[str, float]:
        """The metrics since the last call, which start again from zero."""
        taken, self.seconds = self.seconds, dict.fromkeys(_PHASES, 0.0)
        return {f"time/{name}": seconds for name, seconds in taken.items()}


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
    background: Future[list[SampleRequest] | None] | None = None  # gives the first round that needs all ranks
    scored: Scored | None = None  # this rank's share
    result: tuple[list[RolloutGroup], Logged] | None = None
    done_at: float | None = None  # time.perf_counter() when this rank's last reward came

    def abandon(self) -> None:
        self.driver.abandon()


class RolloutWorker:
    """Runs and rewards episodes on all ranks, and keeps the generator's weights up to date."""

    def __init__(
        self,
        generator: Generator,
        host: AgentHost,
        scorer: EpisodeScorer,
        limits: Limits,
        world: RankGroup,
        check: LogpCheck | None = None,
        routing: bool = False,
    ) -> None:
        self._generator, self._host, self._scorer, self._limits, self._world = generator, host, scorer, limits, world
        self._check, self._routing = check, routing
        self._weights_of_step: int | None = None
        self._failures = FailureAlarm(host.note)
        self.timings = Timings()

    @property
    def overlaps(self) -> bool:
        """Whether a batch can run beside the trainer."""
        return _overlaps(self._generator)

    def sample(
        self, examples: Sequence[Example], seeds: Sequence[int], count: int, sampling: Sampling, state: TrainerState
    ) -> tuple[list[RolloutGroup], Logged]:
        """`count` rollouts for each example, and the values that reward functions logged. Collective."""
        return self.finish(self._begin(examples, seeds, count, sampling, state))

    def start(
        self, examples: Sequence[Example], seeds: Sequence[int], count: int, sampling: Sampling, state: TrainerState
    ) -> Pending:
        """Begins `sample` with the policy's present weights. Collective.

        The work goes on in the background if the back end `overlaps`, and is done at once otherwise. So is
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
            self._play(pending)
        if pending.check is not None:
            self._compare(pending.check, pending)
        with self.timings.phase("rewards"):
            results = on_all(self._world, lambda: self._score(pending))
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

    def forget_weights(self) -> None:
        """Has the generator take the policy's weights again, whatever the step."""
        self._weights_of_step = None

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
        elif hasattr(self._generator, "wake"):
            with self.timings.phase("weight_sync"):
                self._generator.wake()
        whole = getattr(self._generator, "whole_groups", False)
        shares = _shares([len(example.prompt) for example in examples], count, self._world.size, whole)
        starts = [(examples[i], seeds[i] + n) for i, numbers in shares[self._world.index] for n in numbers]
        agent = None if one_turn else self._host.agent
        limits = Limits(self._limits.context) if agent is None else self._limits
        sampling = replace(sampling, routing=self._routing and not one_turn)
        driver = Driver(self._host, agent, self._generator, starts, sampling, limits)
        return Pending(examples, seeds, count, state, shares, driver, check)

    def _beside_the_trainer(self, pending: Pending) -> list[SampleRequest] | None:
        """Plays and scores this rank's episodes, as far as that needs neither other ranks nor the main thread."""
        driver = pending.driver
        requests = driver.next_round()
        if requests == [] and not driver.abandoned and not self._scorer.needs_main_thread(driver.episodes):
            self._score(pending)
        return requests

    def _play(self, pending: Pending) -> None:
        """Generates in rounds until no rank has calls left."""
        driver = pending.driver
        requests: list[SampleRequest] | None = None

        def advance() -> tuple[int | None, int | None]:
            """How many requests this rank has for the next round, once that is known; and any signal."""
            nonlocal requests
            if hasattr(self._generator, "raise_fault"):
                self._generator.raise_fault()
            if pending.background is None:
                requests = driver.next_round(_MEETING_SECONDS) if requests is None else requests
            elif wait([pending.background], _MEETING_SECONDS).done:
                requests, pending.background = pending.background.result(), None
            return None if requests is None else len(requests), signals.requested()

        try:
            while True:
                counts, heard = zip(*on_all(self._world, advance), strict=True)
                if number := next(filter(None, heard), None):
                    raise Stopped(number)
                if set(counts) == {0}:
                    return
                if requests is not None and None not in counts:
                    groups = self._generator.generate([request for request, _ in requests], driver.sampling)
                    stop_if_signalled(self._world)  # after a signal, a generator may have left its work unfinished
                    on_all(self._world, partial(driver.answer, requests, groups))
                    requests = None
        except BaseException as error:
            driver.abandon()
            if isinstance(error, Stopped):  # all ranks are here, and a checkpoint comes next
                self.release()
            raise

    def _score(self, pending: Pending) -> Scored:
        if pending.scored is None:
            by_agent = self._host.agent is not None
            pending.scored = self._scorer.score(pending.driver.episodes, by_agent, pending.state, pending.examples)
            pending.done_at = time.perf_counter()
        return pending.scored

    def _compare(self, check: LogpCheck, pending: Pending) -> None:
        """Checks the generator's log-probs on single turns: the batch's own, if those can be compared."""
        if (probe := check.probe(pending.driver.sampling, self._host.agent is not None)) is not None:
            pending = self._begin(pending.examples, pending.seeds, pending.count, probe, pending.state, one_turn=True)
            with self.timings.phase("generation"):
                self._play(pending)
        turns = [episode.record().branches[0] for episode in pending.driver.episodes]
        mine = [Sample(turn.ids[turn.trained], turn.streams.get("sampler_logp"), True) for turn in turns]
        self.release()
        with self.timings.phase("scoring"):
            samples = _regrouped(pending.shares, self._world.gather_objects(mine), len(pending.examples), pending.count)
            check.run(pending.examples, samples)


def sampling_of(config: Config, vocabulary: Vocabulary) -> Sampling:
    """How a run draws its samples."""
    generation = config.generation
    # Some models end a turn that calls a tool by opening the next.
    chats = config.env.episodes and vocabulary.tokenizer.chat_template
    stop_ids = ChatFormat(vocabulary, config.data).stop_ids if chats else vocabulary.stop_ids
    return Sampling(
        max_new_tokens=generation.max_new_tokens,
        temperature=generation.temperature,
        top_p=generation.top_p,
        stop_ids=stop_ids,
        top_k=generation.top_k or 0,
        min_p=generation.min_p or 0.0,
        stop=StopStrings(generation.stop_strings, vocabulary.tokenizer.decode) if generation.stop_strings else None,
        banned_ids=vocabulary.pictures.reserved_ids if vocabulary.pictures else (),
    )


@contextmanager
def open_worker(
    config: Config,
    vocabulary: Vocabulary,
    policy: ModelRunner,
    longest: int,
    logprobs: Callable[[Sequence[Example]], list[list[Logps]]],
    note: Callable[[str], None],
) -> Iterator[RolloutWorker]:
    """Starts the rewards, the agent and the generator, for sequences of up to `longest` tokens. Collective.

    `logprobs` gives the trainer's, with which the generator's are compared.
    """
    env, backend = config.env, registry.load("generation", config.generation.name, "generation")
    overlapping = config.algo.rollout_lag > 0 and _overlaps(backend)
    with (
        closing(AgentHost(vocabulary, config.data, note)) as host,
        closing(Rewards(config.reward, host.loop, apart=overlapping)) as rewards,
    ):
        if (spec := AgentSpec.of(env)) is not None:
            on_all(policy.mesh.world, lambda: host.start(spec, env.timeout_seconds))
        with closing(start_generator(config, policy, longest, note)) as generator:
            gap = getattr(generator, "max_logp_gap", None)
            check = None if gap is None else LogpCheck(logprobs, config.generation.temperature, gap, policy)
            limits = Limits(longest, config.rollout_tokens, env.timeout_seconds, env.concurrency)
            reported = getattr(generator, "reports_routing", False)
            routing = config.task.trains and replays(policy, config.algo.routing_replay, reported, note)
            scorer = EpisodeScorer(rewards, vocabulary)
            yield RolloutWorker(generator, host, scorer, limits, policy.mesh.world, check, routing)


def _overlaps(backend: object) -> bool:
    """Whether a back end serves calls singly, and on other devices than the trainer's."""
    return hasattr(backend, "submit") and not hasattr(backend, "wake")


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
