"""Puts together the parts that only training on rollouts has."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from framework.display import Display
from framework.job import Job
from framework.online.generation import Sampling
from framework.online.rewards import Rewards
from framework.online.rollouts import RolloutSampler
from framework.packing.order import Order
from framework.training.evaluation import RewardJudge
from framework.training.feed import Annotator
from framework.training.online_feed import OnlineFeed


@contextmanager
def open_online(
    job: Job, order: Order, annotator: Annotator, display: Display, steps: int
) -> Iterator[tuple[OnlineFeed, RewardJudge]]:
    policy = annotator.policy
    generator = job.plugin("generation", "generation", 2)(policy, job.longest_sequence)
    sampler = RolloutSampler(generator, Rewards(job.config.reward), job.vocabulary, policy.mesh)
    config, generation, evaluation = job.config, job.config.generation, job.config.eval
    sampling = Sampling(generation.max_new_tokens, generation.temperature, generation.top_p, job.vocabulary.stop_ids)
    own = {name: getattr(evaluation, name) for name in ("max_new_tokens", "temperature", "top_p")}
    judge = RewardJudge(
        sampler=sampler,
        sampling=replace(sampling, **{name: value for name, value in own.items() if value is not None}),
        samples=evaluation.num_generations or config.algo.num_generations,
        pass_reward=evaluation.pass_reward,
        seed=config.train.seed,
        steps=steps,
        steps_per_epoch=order.batches_per_epoch * config.algo.num_iterations,
    )
    whole_passes = config.train.steps is None and steps == job.steps(order)
    feed = OnlineFeed(order, annotator, sampler, config.algo, sampling, config.train.seed, steps, whole_passes)
    with closing(sampler):
        yield feed, judge
