"""Puts together the parts that only training on rollouts has."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache, partial

from framework import registry
from framework.data.order import RowOrder
from framework.distributed.agreement import on_all
from framework.job import Job
from framework.online.alarms import Alarms
from framework.online.checks import configured_generator
from framework.online.cycles import CycleMaker
from framework.online.episodes.agents import AgentSpec
from framework.online.episodes.chat import ChatFormat
from framework.online.episodes.host import AgentHost
from framework.online.episodes.live import Limits
from framework.online.evaluation import RewardEvaluator
from framework.online.examples import ExampleBuilder
from framework.online.feed import OnlineFeed
from framework.online.generation import Sampling
from framework.online.logp_check import LogpCheck
from framework.online.rewards import Rewards
from framework.online.rewards.spec import reward_specs
from framework.online.rollouts import RolloutCollector
from framework.online.scoring import EpisodeScorer
from framework.online.shaping import RewardShaper
from framework.online.solved import Solved, sampler_goes_by_solved
from framework.online.stop_strings import StopStrings
from framework.step.feed import BatchAnnotator
from framework.system.display import Display


@contextmanager
def open_online(
    job: Job, order: RowOrder, annotator: BatchAnnotator, display: Display, steps: int
) -> Iterator[tuple[OnlineFeed, RewardEvaluator]]:
    """Starts the rewards and the generator, and gives the feed and the evaluator that use them."""
    config, evaluation, sampling = job.config, job.config.eval, sampling_of(job)
    own = {name: getattr(evaluation, name) for name in ("max_new_tokens", "temperature", "top_p")}
    whole_passes = config.train.steps is None and steps == job.steps(order)
    solved = Solved.of(config)
    weights = {spec.name: spec.weight for spec in reward_specs(config.reward)}
    builder = ExampleBuilder(annotator, config.algo, RewardShaper(job.objective, weights, config.rollout_tokens))
    with open_collector(job, annotator, display) as collector:
        evaluator = RewardEvaluator(
            collector=collector,
            sampling=replace(sampling, **{name: value for name, value in own.items() if value is not None}),
            samples=evaluation.num_generations or config.algo.num_generations,
            solved=solved,
            note=cache(display.note),  # once, and not at each evaluation
            seed=config.train.seed,
            steps=steps,
            steps_per_epoch=order.batches_per_epoch * config.algo.num_iterations,
            builder=None if job.objective.rewards else builder,
        )
        # The generated task cuts rambling samples off on purpose, and has no setting for the user to mend.
        alarms = Alarms(display.note if config.data.path else lambda warning: None, config.env.episodes)
        maker = CycleMaker(order, collector, builder, config.algo, sampling, config.train.seed, alarms)
        if sampler_goes_by_solved(config):
            maker = replace(maker, observed=solved.score)
        with closing(OnlineFeed(maker, steps, whole_passes)) as feed:
            yield feed, evaluator


def sampling_of(job: Job) -> Sampling:
    generation, vocabulary = job.config.generation, job.vocabulary
    # Some models end a turn that calls a tool by opening the next.
    chats = job.config.env.episodes and vocabulary.tokenizer.chat_template
    stop_ids = ChatFormat(vocabulary, job.config.data).stop_ids if chats else vocabulary.stop_ids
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
def open_collector(job: Job, annotator: BatchAnnotator, display: Display) -> Iterator[RolloutCollector]:
    """Starts the rewards, the agent and the generator. Collective."""
    config, env, policy, passes = job.config, job.config.env, annotator.policy, annotator.passes
    backend = registry.load("generation", config.generation.name, "generation")
    overlapping = config.algo.rollout_lag > 0 and hasattr(backend, "submit")
    with (
        closing(Rewards(config.reward, apart=overlapping)) as rewards,
        closing(AgentHost(job.vocabulary, config.data, display.note)) as host,
    ):
        if (spec := AgentSpec.of(env)) is not None:
            on_all(policy.mesh.world, lambda: host.start(spec, env.timeout_seconds))
        with closing(configured_generator(config)(policy, job.longest_sequence)) as generator:
            gap = getattr(generator, "max_logp_gap", None)
            check = None if gap is None else LogpCheck(partial(passes.score, policy), passes.temperature, gap, policy)
            limits = Limits(job.longest_sequence, config.rollout_tokens, env.timeout_seconds, env.concurrency)
            scorer = EpisodeScorer(rewards, job.vocabulary)
            yield RolloutCollector(generator, host, scorer, limits, policy.mesh.world, check)
