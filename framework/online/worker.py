"""Shares a batch's episodes and their rewards among all ranks, and gives every rank all of the results."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
import torch

from framework.config import Config, registry
from framework.data.example import Continuation, Example, Logps
from framework.data.tokenize.vocabulary import Vocabulary
from framework.errors import Stopped, UserError, agreed
from framework.model.runner import ModelRunner
from framework.online.checks import configured_generator
from framework.online.episodes.agents import AgentSpec
from framework.online.episodes.chat import ChatFormat
from framework.online.episodes.driver import Asked, Driver
from framework.online.episodes.episode import Limits
from framework.online.episodes.host import AgentHost
from framework.online.generation import Generator, Sample, Sampling, StopStrings
from framework.online.rewards import Logged, Rewards, SampleReward, TrainerState
from framework.online.rewards.call import RowId
from framework.online.rollouts import EpisodeScorer, Rollout, RolloutGroup, with_env_rewards
from framework.parallel.mesh import RankGroup, on_all, stop_if_signalled
from framework.system import signals
from framework.system.process import in_background
from framework.system.terminal import printable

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


# Over fewer tokens, one unlucky rounding could decide a group's mean.
_ENOUGH_TOKENS = 64
_PROBE_TOKENS = 16


def allowed_gap(policy: ModelRunner, exact_engines: bool) -> float:
    """The default `max_logp_gap`: a mean difference in log-probs that rounding cannot explain."""
    quantized = getattr(policy.model, "is_loaded_in_4bit", False)
    return 0.01 if exact_engines and policy.dtype == torch.float32 and not quantized else 0.2


@dataclass
class LogpCheck:
    """The comparison of a generator's log-probs with the trainer's, on the first weights that it is given.

    A new adapter is zero, and so shows nothing of how adapters arrive. Under LoRA the comparison is therefore made once
    more, on the first weights that differ from those.
    """

    score: Callable[[Sequence[Example]], list[list[Logps]]]  # collective; the trainer's log-probs
    temperature: float  # at which it scores
    limit: float
    policy: ModelRunner | None = None
    _compared: list[list[float]] = field(default_factory=list, init=False)  # the adapter's norms at each comparison

    def is_due(self) -> bool:
        """Whether to compare on the weights that the generator has just been given. Collective."""
        policy = self.policy
        if len(self._compared) == (1 if policy is None or policy.adapter is None else 2):
            return False
        norms = [] if policy is None or policy.adapter is None else _trained_norms(policy)
        if norms in self._compared:
            return False
        self._compared.append(norms)
        return True

    def probe(self, sampling: Sampling) -> Sampling | None:
        """Settings for extra samples that can be compared, or None if those of `sampling` can be."""
        plain = replace(sampling, temperature=self.temperature, top_p=1.0, top_k=0, min_p=0.0)
        if plain == sampling:
            return None
        return replace(plain, max_new_tokens=min(sampling.max_new_tokens, _PROBE_TOKENS))

    def run(self, examples: Sequence[Example], groups: Sequence[Sequence[Sample]]) -> None:
        """Raises UserError if the mean gap passes the limit. Collective.

        A single group's gap counts too, since it may have come from the one wrong engine among many.
        """
        if any(sample.logps is None for group in groups for sample in group):
            return  # a subclass of a built-in back end may inherit the limit, and give no log-probs
        sampled = [
            replace(example, continuations=tuple(Continuation(s.ids, np.ones(len(s.ids), bool)) for s in group))
            for example, group in zip(examples, groups, strict=True)
        ]
        gaps = [
            np.abs(np.concatenate(logps) - np.concatenate([np.asarray(sample.logps, float) for sample in group]))
            for logps, group in zip(self.score(sampled), groups, strict=True)
        ]
        gap = np.max([np.concatenate(gaps).mean(), *(own.mean() for own in gaps if len(own) >= _ENOUGH_TOKENS)])
        if not gap <= self.limit:
            raise UserError(
                f"the generator's log-probs differ from the trainer's by {gap:.3g} a token, and rounding explains at "
                f"most {self.limit:g}, so it is not running the policy. An engine of its own may hold another "
                "model than model.path, or be unable to reload some of this family's weights: try generation=local. A "
                "model may also round too much in bfloat16: try model.dtype=float32. See docs/generation.md, or raise "
                "generation.max_logp_gap if you expect this, as after quantizing"
            )


def _trained_norms(policy: ModelRunner) -> list[float]:
    """The norm of each rank's share of each trained parameter. Collective."""
    shares = (getattr(part, "ds_tensor", part).detach() for part in policy.module.trained_parameters().values())
    norms = torch.stack([share.float().norm() for share in shares]).tolist()
    return [norm for theirs in policy.mesh.world.gather_objects(norms) for norm in theirs]


_IDLE_STEPS = 8


@dataclass
class FailureAlarm:
    """Counts batches in which samples failed. Its warning is repeated each time that the count doubles."""

    warn: Callable[[str], None]
    batches: int = 0

    def observe(self, groups: Sequence[RolloutGroup]) -> None:
        """Raises UserError if most of a batch's samples failed. Every rank calls it with the same groups."""
        samples = [(group.example, rollout.score.failure) for group in groups for rollout in group.rollouts]
        if not (failed := [(example, failure) for example, failure in samples if failure is not None]):
            return
        example, failure = failed[0]
        found = f"{len(failed)} of {len(samples)} samples failed"
        cause = f"first on {RowId(example.row, example.source_name)}: {failure}"
        if 2 * len(failed) > len(samples):
            raise agreed(UserError(f"{found}, which is too many to go on; {cause}"))
        self.batches += 1
        if self.batches.bit_count() == 1:
            self.warn(f"warning: {found}, and are neither scored nor trained on; {cause}")


def require_calls(groups: Sequence[RolloutGroup]) -> None:
    """Raises UserError if no episode of the first step called the model."""
    episodes = [rollout.episode for group in groups for rollout in group.rollouts]
    if not any(episode.calls for episode in episodes):
        remedy = "have the agent call `llm`, or give its client `llm.base_url`"
        if any(episode.ending == "context" for episode in episodes):
            remedy = "their first prompts do not fit, so raise data.max_length"
        raise UserError(
            f"the model answered in none of the {len(episodes)} episodes of the first step, so nothing would be "
            f"learnt; {remedy}"
        )


@dataclass
class Alarms:
    """Counts steps with no signal or with cut-off samples. A warning is repeated each time that its count doubles."""

    warn: Callable[[str], None]
    episodes: bool = False  # whether an agent plays them, so that any of its limits may cut one off
    idle: int = 0  # steps in a row
    cut_off: int = 0  # steps in all

    def observe_first(self, scores: Sequence[SampleReward]) -> None:
        """Looks at the first step's rewards. Raises UserError if there are none, and warns of an idle function."""
        names = dict.fromkeys(name for score in scores for name in score.parts)
        idle = [f"`{name}`" for name in names if all(score.parts.get(name) is None for score in scores)]
        if not idle and all(score.reward is None for score in scores):
            raise UserError(
                f"nothing was scored, so nothing would be learnt: the agent returned no reward in any of the "
                f"{len(scores)} episodes of the first step; return a number from it, or set reward.functions"
            )
        found = f"{' and '.join(idle)} gave None for all {len(scores)} samples of the first step"
        remedy = "check that the rows hold the answers where it looks, such as in the `column` of its reward.params"
        if all(score.reward is None for score in scores):
            raise UserError(f"nothing was scored, so nothing would be learnt: {found}; {remedy}")
        if idle:
            self.warn(printable(f"warning: {found}; {remedy}"))

    def observe(self, step: int, has_signal: bool, clipped_ratio: float, max_new_tokens: int) -> None:
        self.idle = 0 if has_signal else self.idle + 1
        if self.idle >= _IDLE_STEPS and self.idle.bit_count() == 1:
            self.warn(
                f"warning: step {step}: no trained sample has had an advantage for {self.idle} steps in a row, so the "
                "rewards teach nothing; read rollouts.jsonl for a broken reward, or a task too hard or too easy"
            )
        if clipped_ratio > 0.5:
            self.cut_off += 1
            if self.cut_off.bit_count() == 1:
                found = (
                    "episodes were ended by a limit, which the metrics episodes/ending/* name"
                    if self.episodes
                    else f"samples were cut off at generation.max_new_tokens={max_new_tokens}"
                )
                self.warn(
                    f"warning: step {step}: {clipped_ratio:.0%} of the {found}; raise it, or check that the model ends "
                    "its turns"
                )


T = TypeVar("T")
Shares = list[list[tuple[int, range]]]  # for each rank, (example, sample numbers)
Scored = tuple[list[Rollout], Logged]

# A rank whose episodes run on meets the others this often, so that no collective times out and a signal is heard.
_MEETING_SECONDS = 1.0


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
        mine = [Sample(turn.ids, turn.streams.get("sampler_logp"), True) for turn in turns]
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
    overlapping = config.algo.rollout_lag > 0 and hasattr(backend, "submit")
    with (
        closing(Rewards(config.reward, apart=overlapping)) as rewards,
        closing(AgentHost(vocabulary, config.data, note)) as host,
    ):
        if (spec := AgentSpec.of(env)) is not None:
            on_all(policy.mesh.world, lambda: host.start(spec, env.timeout_seconds))
        with closing(configured_generator(config)(policy, longest)) as generator:
            gap = getattr(generator, "max_logp_gap", None)
            check = None if gap is None else LogpCheck(logprobs, config.generation.temperature, gap, policy)
            limits = Limits(longest, config.rollout_tokens, env.timeout_seconds, env.concurrency)
            yield RolloutWorker(generator, host, EpisodeScorer(rewards, vocabulary), limits, policy.mesh.world, check)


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
