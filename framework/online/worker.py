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
from itertools import chain, product, starmap
from typing import Any, TypeVar

import numpy as np

from framework.config import Config, registry
from framework.config.plays import Play, Plays
from framework.data.example import Example, Ids, Logps
from framework.data.tokenize.vocabulary import Vocabulary
from framework.errors import Stopped
from framework.model.routers import replays
from framework.model.runner import ModelRunner
from framework.online.checks import Alarms, LogpCheck, start_generator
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
    sample_lines,
    sampler_goes_by_solved,
    with_env_rewards,
)
from framework.parallel.mesh import RankGroup, on_all, stop_if_signalled
from framework.system import signals
from framework.system.process import in_background

T = TypeVar("T")
Shares = list[list[tuple[int, int]]]  # for each rank, the example and the number of each of its samples
Scored = tuple[list[Rollout], Logged]

# A rank whose episodes run on meets the others this often, so that no collective times out and a signal is heard.
_MEETING_SECONDS = 1.0
_PROBE_TOKENS = 16


class Timings:
    """Seconds spent in each phase, for the `time/` metrics."""

    def __init__(self, *phases: str) -> None:
        self.seconds = dict.fromkeys(phases, 0.0)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[name] += time.perf_counter() - started

    def take(self) -> dict[str, float]:
        """The metrics since the last call, which start again from zero."""
        taken, self.seconds = self.seconds, dict.fromkeys(self.seconds, 0.0)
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
    count: int
    state: TrainerState
    players: Mapping[Example, Player]
    shares: Shares
    driver: Driver
    background: Future[list[SampleRequest] | None] | None = None  # gives the first round that needs all ranks
    scored: Scored | None = None  # this rank's share
    result: tuple[list[RolloutGroup], Logged] | None = None
    done_at: float | None = None  # time.perf_counter() when this rank's last reward came

    def grouped(self, results: Sequence[Sequence[T]]) -> list[tuple[T, ...]]:
        """Turns a list of results for each rank into a tuple for each example."""
        found = dict(zip(chain(*self.shares), chain(*results), strict=True))
        return [tuple(found[i, n] for n in range(self.count)) for i in range(len(self.examples))]


@dataclass
class RolloutWorker:
    """Runs and rewards episodes on all ranks, and keeps the generator's weights up to date."""

    generator: Generator
    plays: Plays
    players: Players
    world: RankGroup
    check: LogpCheck | None
    routing: bool  # whether samples come with the experts that their tokens chose

    def __post_init__(self) -> None:
        self._host, self._alarms = self.players.host, Alarms(self.players.host.note)
        self._weights_of_step: int | None = None
        self._goes_by_solved = sampler_goes_by_solved(self.plays.run.config)
        self.solved = cache(lambda play: Solved.of(play.config))
        self.overlaps = _overlaps(self.generator)  # whether a batch can run beside the trainer
        self.timings = Timings("weight_sync", "generation", "rewards", "scoring")

    def sample(
        self,
        examples: Sequence[Example],
        seeds: Sequence[int],
        count: int,
        sampling: Sampling,
        state: TrainerState,
        play: Play | None = None,
    ) -> tuple[list[RolloutGroup], Logged]:
        return self.finish(self.start(examples, seeds, count, sampling, state, play))

    def start(
        self,
        examples: Sequence[Example],
        seeds: Sequence[int],
        count: int,
        sampling: Sampling,
        state: TrainerState,
        play: Play | None = None,
    ) -> Pending:
        """Begins `count` rollouts for each example, with the policy's present weights. Collective.

        Without a `play`, each example has that of its source. The work goes on in the background if the back end
        `overlaps`, unless the batch's log-probs are to be compared with the policy's before that moves.
        """
        players = {example: self.players.of(play or self.plays.of_source(example.source)) for example in examples}
        stale = self._weights_of_step != state.global_step
        self._tell("update" if stale else "wake")
        self._weights_of_step = state.global_step
        check = self.check if stale and self.check is not None and self.check.is_due() else None
        whole = getattr(self.generator, "whole_groups", False)
        shares = _shares([len(example.prompt) for example in examples], count, self.world.size, whole)
        starts = [(examples[i], seeds[i] + n) for i, n in shares[self.world.index]]
        played = {example: (player.agent, player.limits) for example, player in players.items()}
        driver = Driver(self._host, self.generator, starts, replace(sampling, routing=self.routing), played)
        pending = Pending(examples, count, state, players, shares, driver)
        if self.overlaps and check is None:
            pending.background = in_background(lambda: self._beside_the_trainer(pending))
        else:
            self.finish(pending, check)
        return pending

    def finish(self, pending: Pending, check: LogpCheck | None = None) -> tuple[list[RolloutGroup], Logged]:
        """Each example's rollouts, and the values that reward functions logged. Collective."""
        if pending.result is None:
            self._play(pending.driver, pending.background)
            if check is not None:
                self._compare(check, pending)
            with self.timings.phase("rewards"):
                rollouts, logs = zip(*on_all(self.world, lambda: self._score(pending)), strict=True)
            groups = [
                RolloutGroup(example, own, pending.players[example].agent is not None)
                for example, own in zip(pending.examples, pending.grouped(rollouts), strict=True)
            ]
            self._alarms.observe_failures(groups)
            pending.result = with_env_rewards(groups), pooled(logs)
        return pending.result

    def rewards_of(self, given: Sequence[tuple[Example, Ids]], state: TrainerState) -> list[SampleReward]:
        """The rewards of single turns that were not drawn here, each after its example's prompt. Collective."""
        players = {row: self.players.of(self.plays.of_source(row.source)) for row, _ in given}
        world, mine = self.world, starmap(_answered, given[self.world.index :: self.world.size])
        found = on_all(world, lambda: [rollout.score for rollout in _scored(list(mine), players, state)[0]])
        return [found[place % world.size][place // world.size] for place in range(len(given))]

    def lines(self, group: RolloutGroup, examples: Sequence[Example] | None = None) -> list[dict[str, Any]]:
        """A group's lines for a log. `examples`, built from the group, give the advantages."""
        return sample_lines(group, examples, self._host.vocabulary, self.plays.run.config.data.chat_template_kwargs)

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
        self._tell("release")

    def forget_weights(self) -> None:
        """Has the generator take the policy's weights again, whatever the step."""
        self._weights_of_step = None

    def _tell(self, method: str) -> None:
        """Calls one of the generator's methods for its weights and memory, if it has that."""
        if method == "update" or hasattr(self.generator, method):
            with self.timings.phase("weight_sync"):
                getattr(self.generator, method)()

    def _beside_the_trainer(self, pending: Pending) -> list[SampleRequest] | None:
        """Plays and scores this rank's episodes, as far as that needs neither other ranks nor the main thread."""
        driver = pending.driver
        requests = driver.next_round()
        bound = any(
            player.scorer.rewards.needs_main_thread(has_environments(own))
            for player, own in _by_player(driver.episodes, pending.players).items()
        )
        if requests == [] and not driver.abandoned and not bound:
            self._score(pending)
        return requests

    def _play(self, driver: Driver, background: Future[list[SampleRequest] | None] | None = None) -> None:
        """Generates in rounds until no rank has calls left."""
        requests: list[SampleRequest] | None = None

        def advance() -> tuple[int | None, int | None]:
            """How many requests this rank has for the next round, once that is known; and any signal."""
            nonlocal requests, background
            if hasattr(self.generator, "raise_fault"):
                self.generator.raise_fault()
            if background is None:
                requests = driver.next_round(_MEETING_SECONDS) if requests is None else requests
            elif wait([background], _MEETING_SECONDS).done:
                requests, background = background.result(), None
            return None if requests is None else len(requests), signals.requested()

        try:
            with self.timings.phase("generation"):
                while True:
                    counts, heard = zip(*on_all(self.world, advance), strict=True)
                    if number := next(filter(None, heard), None):
                        raise Stopped(number)
                    if set(counts) == {0}:
                        return
                    if requests is not None and None not in counts:
                        groups = self.generator.generate([request for request, _ in requests], driver.sampling)
                        stop_if_signalled(self.world)  # after a signal, a generator may have left its work unfinished
                        on_all(self.world, partial(driver.answer, requests, groups))
                        requests = None
        except BaseException as error:
            driver.abandon()
            if isinstance(error, Stopped):  # all ranks are here, and a checkpoint comes next
                self.release()
            raise

    def _score(self, pending: Pending) -> Scored:
        if pending.scored is None:
            pending.scored = _scored(pending.driver.episodes, pending.players, pending.state)
            pending.done_at = time.perf_counter()
        return pending.scored

    def _compare(self, check: LogpCheck, pending: Pending) -> None:
        """Checks the generator's log-probs on single turns: the batch's own if those can be compared, or short ones."""
        driver, rows = pending.driver, pending.examples
        plain = replace(driver.sampling, temperature=check.temperature, top_p=1.0, top_k=0, min_p=0.0, constraint=None)
        if plain != driver.sampling or any(player.agent is not None for player in pending.players.values()):
            opening = np.array(self._host.vocabulary.tokenizer.encode("Say something."), np.int32)
            rows = [row if len(row.prompt) else replace(row, prompt=opening) for row in rows]
            seats = zip(pending.shares[self.world.index], driver.episodes, strict=True)
            starts = [(rows[index], episode.seed) for (index, _), episode in seats]
            probe = replace(plain, max_new_tokens=min(plain.max_new_tokens, _PROBE_TOKENS), routing=False)
            played = dict.fromkeys(rows, (None, self.players.of(self.plays.bare).limits))
            self._play(driver := Driver(self._host, self.generator, starts, probe, played))
        turns = [episode.record().branches[0] for episode in driver.episodes]
        mine = [Sample(turn.ids[turn.trained], turn.streams.get("sampler_logp"), True) for turn in turns]
        self.release()
        with self.timings.phase("scoring"):
            check.run(rows, pending.grouped(self.world.gather_objects(mine)))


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


def _by_player(episodes: Sequence[LiveEpisode], players: Mapping[Example, Player]) -> dict[Player, list[LiveEpisode]]:
    found: dict[Player, list[LiveEpisode]] = {}
    for episode in episodes:
        found.setdefault(players[episode.example], []).append(episode)
    return found


def _scored(episodes: Sequence[LiveEpisode], players: Mapping[Example, Player], state: TrainerState) -> Scored:
    """The rollouts of this rank's episodes. `players` has the rows of all ranks."""
    found: dict[LiveEpisode, Rollout] = {}
    logs = []
    for player, own in _by_player(episodes, players).items():
        batch = [example for example, theirs in players.items() if theirs is player]
        rollouts, logged = player.scorer.score(own, player.agent is not None, state, batch)
        found.update(zip(own, rollouts, strict=True))
        logs.append(logged)
    return [found[episode] for episode in episodes], pooled(logs)


def _shares(prompt_lengths: Sequence[int], count: int, ranks: int, whole: bool) -> Shares:
    """Deals prompts to the ranks, longest first, back and forth. A group is split only if there are ranks to spare."""
    parts = 1 if whole else min(max(ranks // max(len(prompt_lengths), 1), 1), count)
    longest_first = sorted(range(len(prompt_lengths)), key=lambda index: -prompt_lengths[index])
    shares: Shares = [[] for _ in range(ranks)]
    for place, (index, part) in enumerate(product(longest_first, range(parts))):
        (lap, seat), numbers = divmod(place, ranks), range(part * count // parts, (part + 1) * count // parts)
        shares[ranks - 1 - seat if lap % 2 else seat] += [(index, number) for number in numbers]
    return list(map(sorted, shares))
