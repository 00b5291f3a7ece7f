"""The rollout worker: it samples and rewards a batch of prompts on all ranks, and gives every rank all of the results.

A batch's episodes are shared among the ranks. Each rank's `Driver` runs its own until they all wait for the model, the
ranks generate that round together, and so on until all episodes have ended. Each rank then scores those that it ran.
Each row is played and scored as its source or its evaluation set says, and all share the rounds.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np

from framework.config import Config, registry
from framework.config.plays import Play, Plays
from framework.data.example import Example, Ids, Logps
from framework.data.tokenize.vocabulary import Vocabulary
from framework.errors import Stopped
from framework.model.routers import replays
from framework.model.runner import ModelRunner
from framework.online.checks import FailureAlarm, LogpCheck, start_generator
from framework.online.episodes.agents import Agent, AgentHost, AgentSpec
from framework.online.episodes.chat import ChatFormat
from framework.online.episodes.driver import Driver, SampleRequest
from framework.online.episodes.episode import Limits, LiveEpisode
from framework.online.generation import Constraint, Generator, Sample, Sampling, StopStrings
from framework.online.rewards import Rewards, SampleReward, TrainerState
from framework.online.rewards.function import Logged, pooled
from framework.online.rewards.runner import Judges
from framework.online.rollouts import (
    EpisodeScorer,
    Rollout,
    RolloutGroup,
    Solved,
    has_environments,
    rollout_metrics,
    sampler_goes_by_solved,
    with_env_rewards,
)
from framework.online.sample_lines import sample_lines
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


@dataclass(frozen=True, eq=False)  # a user's agent need not be hashable
class Player:
    """What plays and scores some rows."""

    agent: Agent | None  # None for single turns
    limits: Limits
    scorer: EpisodeScorer


class Players:
    """Starts the agent and the rewards of each play when they are first asked for. Equal settings share them."""

    def __init__(self, host: AgentHost, judges: Judges, world: RankGroup, longest: int) -> None:
        self.host, self._judges, self._world, self._longest = host, judges, world, longest
        self._agents: dict[str, Agent | None] = {}
        self._players: dict[str, Player] = {}
        self.of = cache(self._start)

    def _start(self, play: Play) -> Player:
        """Collective."""
        host, env, reward, limits = self.host, play.config.env, play.config.reward, Limits(self._longest)
        with play.named_in_errors():
            scorer = EpisodeScorer(Rewards(reward, self._judges), host.vocabulary)
            if (spec := AgentSpec.of(env)) is not None:
                limits = Limits(self._longest, play.config.rollout_tokens, env.timeout_seconds, env.concurrency)
                if repr(env) not in self._agents:
                    on_all(self._world, lambda: self._agents.update({repr(env): host.start(spec, env.timeout_seconds)}))
        player = Player(self._agents.get(repr(env)), limits, scorer)
        return self._players.setdefault(repr((reward, env, limits)), player)


@dataclass
class Pending:
    """A batch of rollouts that has been begun."""

    examples: Sequence[Example]
    seeds: Sequence[int]
    count: int
    state: TrainerState
    players: Mapping[Example, Player]
    shares: Shares
    driver: Driver
    check: LogpCheck | None = None  # if its log-probs are to be compared with the trainer's
    background: Future[list[SampleRequest] | None] | None = None  # gives the first round that needs all ranks
    scored: Scored | None = None  # this rank's share
    result: tuple[list[RolloutGroup], Logged] | None = None
    done_at: float | None = None  # time.perf_counter() when this rank's last reward came

    def abandon(self) -> None:
        self.driver.abandon()

    def by_player(self) -> dict[Player, list[LiveEpisode]]:
        """This rank's episodes."""
        found: dict[Player, list[LiveEpisode]] = {}
        for episode in self.driver.episodes:
            found.setdefault(self.players[episode.example], []).append(episode)
        return found


class RolloutWorker:
    """Runs and rewards episodes on all ranks, and keeps the generator's weights up to date."""

    def __init__(
        self,
        generator: Generator,
        plays: Plays,
        players: Players,
        world: RankGroup,
        check: LogpCheck | None = None,
        routing: bool = False,
    ) -> None:
        self.plays, self.players = plays, players
        self._generator, self._host, self._world = generator, players.host, world
        self._check, self._routing = check, routing
        self._weights_of_step: int | None = None
        self._failures = FailureAlarm(players.host.note)
        self.solved = cache(lambda play: Solved.of(play.config))
        self._goes_by_solved = sampler_goes_by_solved(plays.run.config)
        self.timings = Timings()

    @property
    def overlaps(self) -> bool:
        """Whether a batch can run beside the trainer."""
        return _overlaps(self._generator)

    def sample(
        self,
        examples: Sequence[Example],
        seeds: Sequence[int],
        count: int,
        sampling: Sampling,
        state: TrainerState,
        play: Play | None = None,
    ) -> tuple[list[RolloutGroup], Logged]:
        """`count` rollouts for each example, and the values that reward functions logged. Collective.

        Without a `play`, each example has that of its source.
        """
        return self.finish(self._begin(examples, seeds, count, sampling, state, play))

    def lines(self, group: RolloutGroup, examples: Sequence[Example] | None = None) -> list[dict[str, Any]]:
        """A group's lines for a log. `examples`, built from the group, give the advantages."""
        return sample_lines(group, examples, self._host.vocabulary, self.plays.run.config.data.chat_template_kwargs)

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
        groups = [
            RolloutGroup(example, own, pending.players[example].agent is not None)
            for example, own in zip(pending.examples, found, strict=True)
        ]
        self._failures.observe(groups)
        pending.result = with_env_rewards(groups), pooled([logged for _, logged in results])
        return pending.result

    def rewards_of(self, given: Sequence[tuple[Example, Ids]], state: TrainerState) -> list[SampleReward]:
        """The rewards of single turns that were not drawn here, each after its example's prompt. Collective."""
        scorers = [self.players.of(self.plays.of_source(example.source)).scorer for example, _ in given]
        world, examples = self._world, [example for example, _ in given]

        def score() -> dict[int, SampleReward]:
            found: dict[int, SampleReward] = {}
            for scorer in dict.fromkeys(scorers):
                places = [place for place in range(world.index, len(given), world.size) if scorers[place] is scorer]
                rollouts, _ = scorer.score([_answered(*given[place]) for place in places], False, state, examples)
                found |= {place: rollout.score for place, rollout in zip(places, rollouts, strict=True)}
            return found

        found = {place: own for theirs in on_all(world, score) for place, own in theirs.items()}
        return [found[place] for place in range(len(given))]

    def metrics(self, groups: Sequence[RolloutGroup]) -> dict[str, float]:
        """Those of all groups, and where they are of several sources, each one's as `sources/<name>/<metric>`."""
        metrics = rollout_metrics(groups)
        for place in sorted({group.example.source for group in groups if group.example.source is not None}):
            own, name = [group for group in groups if group.example.source == place], self.plays.of_source(place).name
            found = {"rows": len(own), **rollout_metrics(own)}
            metrics |= {f"sources/{name}/{metric}": value for metric, value in found.items()}
        return metrics

    def observed(self, group: RolloutGroup) -> list[float | None]:
        """What the sampler is told of each sample: its reward, or if it asks, the score that says if it is solved."""
        run = self.plays.run.config
        if not self._goes_by_solved:
            return [rollout.score.reward for rollout in group.rollouts]
        solved = self.solved(self.plays.of_source(group.example.source))
        scores = [solved.score(rollout.score) for rollout in group.rollouts]
        if solved.threshold == run.eval.pass_reward:
            return scores
        # The sampler knows only the run's threshold, so a score keeps its distance from its source's.
        return [None if score is None else score - solved.threshold + run.eval.pass_reward for score in scores]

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
        play: Play | None = None,
        probing: bool = False,
    ) -> Pending:
        players = {example: self.players.of(play or self.plays.of_source(example.source)) for example in examples}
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
        played = {example: (player.agent, player.limits) for example, player in players.items()}
        sampling = replace(sampling, routing=self._routing and not probing)
        driver = Driver(self._host, self._generator, starts, sampling, played)
        return Pending(examples, seeds, count, state, players, shares, driver, check)

    def _beside_the_trainer(self, pending: Pending) -> list[SampleRequest] | None:
        """Plays and scores this rank's episodes, as far as that needs neither other ranks nor the main thread."""
        driver = pending.driver
        requests = driver.next_round()
        bound = (p.scorer.rewards.needs_main_thread(has_environments(own)) for p, own in pending.by_player().items())
        if requests == [] and not driver.abandoned and not any(bound):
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
            found: dict[LiveEpisode, Rollout] = {}
            logs = []
            for player, own in pending.by_player().items():
                batch = [example for example in pending.examples if pending.players[example] is player]
                rollouts, logged = player.scorer.score(own, player.agent is not None, pending.state, batch)
                found.update(zip(own, rollouts, strict=True))
                logs.append(logged)
            pending.scored = [found[episode] for episode in pending.driver.episodes], pooled(logs)
            pending.done_at = time.perf_counter()
        return pending.scored

    def _compare(self, check: LogpCheck, pending: Pending) -> None:
        """Checks the generator's log-probs on single turns: the batch's own, if those can be compared."""
        by_agent = any(player.agent is not None for player in pending.players.values())
        if (probe := check.probe(pending.driver.sampling, by_agent)) is not None:
            opening = np.array(self._host.vocabulary.tokenizer.encode("Say something."), np.int32)
            rows = [row if len(row.prompt) else replace(row, prompt=opening) for row in pending.examples]
            pending = self._begin(rows, pending.seeds, pending.count, probe, pending.state, self.plays.bare, True)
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
        constraint=Constraint.of(generation.constraint),
    )


@contextmanager
def open_worker(
    config: Config,
    vocabulary: Vocabulary,
    policy: ModelRunner,
    longest: int,
    logprobs: Callable[[Sequence[Example]], list[list[Logps]]],
    note: Callable[[str], None],
    plays: Plays,
) -> Iterator[RolloutWorker]:
    """Starts the rewards, the agents and the generator, for sequences of up to `longest` tokens. Collective.

    `logprobs` gives the trainer's, with which the generator's are compared.
    """
    config, world = plays.for_generator, policy.mesh.world
    backend = registry.load("generation", config.generation.name, "generation")
    overlapping = config.algo.rollout_lag > 0 and _overlaps(backend)
    with (
        closing(AgentHost(vocabulary, config.data, note)) as host,
        closing(Judges(host.loop, overlapping)) as judges,
    ):
        players = Players(host, judges, world, longest)
        for play in plays.used:  # before the generator, which takes the memory that they leave
            players.of(play)
        with closing(start_generator(config, policy, longest, note)) as generator:
            gap = getattr(generator, "max_logp_gap", None)
            check = None if gap is None else LogpCheck(logprobs, config.generation.temperature, gap, policy)
            reported = getattr(generator, "reports_routing", False)
            routing = config.task.trains and replays(policy, config.algo.routing_replay, reported, note)
            yield RolloutWorker(generator, plays, players, world, check, routing)


def _answered(example: Example, ids: Ids) -> LiveEpisode:
    """An episode of one turn, in which the model said this."""
    episode = LiveEpisode(example, 0, Limits(len(example.prompt) + len(ids)))
    episode.answer(episode.call(episode.row_prompt, len(ids), None, None), Sample(ids, None, True))
    return episode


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
