"""Puts the parts of a task together on one rank: its trainer, its loader and its evaluation."""

import itertools
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache

from framework.config.model import PeftConfig
from framework.data.dataset import Dataset
from framework.data.order import RowOrder
from framework.online.checks import Alarms
from framework.online.rewards.function import reward_specs
from framework.online.rollouts import Solved, sampler_goes_by_solved
from framework.online.worker import sampling_of
from framework.parallel.mesh import Mesh
from framework.planning.layouts import keeping_layers, watching_memory
from framework.planning.shape import ModelShape
from framework.planning.speed import training_flops
from framework.planning.workload import PackSize
from framework.system.process import resume_full_collections
from framework.system.terminal import Display
from framework.tasks.evaluation import Evaluation, LossEvaluator, RewardEvaluator, batches_of
from framework.tasks.loader import ExampleBuilder, Loader, RolloutLoader, RoundMaker, RowLoader
from framework.training.advantages import RewardShaper
from framework.training.job import Job
from framework.training.loss_check import checked_loss
from framework.training.objective import Objective
from framework.training.trainer import Trainer


@dataclass(frozen=True)
class Session:
    """One rank's parts of a run, ready for the first step."""

    job: Job
    trainer: Trainer
    objective: Objective
    loader: Loader
    evaluation: Evaluation
    steps: int


@contextmanager
def open_trainer(
    job: Job, mesh: Mesh, display: Display, trains: bool, already_trained: Collection[str] = ()
) -> Iterator[Trainer]:
    """The job's trainer, with what the plan of its memory adds: a warning, and the attention to keep. Collective."""
    config, planned = job.config, trains and mesh.device.type == "cuda"
    with (
        watching_memory(job, mesh, display.note) if planned else nullcontext(),
        Trainer(
            job, mesh, display.note, trains, already_trained, keeping_layers(job, mesh) if trains else ()
        ) as trainer,
    ):
        what = "generate" if config.task.name == "generate" else config.algo.loss or config.algo.name
        rows = "streamed" if job.splits.streamed else len(job.splits.train)
        display.note(f"{what} on {config.model.path}: {rows} rows\n{trainer.summary()}")
        with suppress(Exception):  # a family that the estimate does not understand may still train
            adapter = trainer.policy.adapter is not None
            shape = ModelShape.of(job.source, PeftConfig(), freeze=() if adapter else config.model.freeze)
            trainer.count_flops = lambda packs: training_flops(shape, [PackSize.of(*pack) for pack in packs], adapter)
        resume_full_collections()
        yield trainer


@contextmanager
def open_session(
    job: Job,
    mesh: Mesh,
    display: Display,
    steps: int | None = None,
    sets: Mapping[str, Dataset] | None = None,
    already_trained: Collection[str] = (),
) -> Iterator[Session]:
    """Loads all the models that the run needs, and builds its parts. Collective.

    `steps` and `sets` are by default the run's own steps and evaluation sets. The reference is scored ahead for just
    those. `already_trained` is as for `load_policy`.
    """
    config, order = job.config, job.order(display.note)
    steps, sets = job.steps(order) if steps is None else steps, job.splits.eval if sets is None else sets
    rows = config.eval.batch_size or config.train.batch_size
    objective = checked_loss(job.objective) if config.task.name == "train" else job.objective
    with open_trainer(job, mesh, display, steps > 0, already_trained) as trainer:
        if objective.teacher:
            _ = trainer.teachers
        if objective.reference and not job.reference_is_live:
            batches = itertools.chain(map(order.batch, range(steps)), *(batches_of(own, rows) for own in sets.values()))
            count = steps + sum(-(-len(dataset) // rows) for dataset in sets.values())
            trainer.score_reference_ahead(display.track(batches, count, "scoring the reference"), objective)
        elif objective.reference and (steps or not (objective.online and objective.rewards)):
            _ = trainer.reference
        if not objective.online:
            evaluation = Evaluation(sets, rows, LossEvaluator(trainer, objective))
            yield Session(job, trainer, objective, RowLoader(order), evaluation, steps)
            return
        loader, evaluator = _on_rollouts(job, trainer, objective, order, display, steps)
        with closing(loader):
            yield Session(job, trainer, objective, loader, Evaluation(sets, rows, evaluator), steps)


def _on_rollouts(
    job: Job, trainer: Trainer, objective: Objective, order: RowOrder, display: Display, steps: int
) -> tuple[RolloutLoader, RewardEvaluator]:
    """The loader and the evaluator of a run that samples. They start the trainer's rollout worker."""
    config, sampling, solved = job.config, sampling_of(job.config, job.vocabulary), Solved.of(job.config)
    own = {name: getattr(config.eval, name) for name in ("max_new_tokens", "temperature", "top_p")}
    weights = {spec.name: spec.weight for spec in reward_specs(config.reward)}
    builder = ExampleBuilder(trainer, objective, RewardShaper(objective, weights, config.rollout_tokens))
    evaluator = RewardEvaluator(
        worker=trainer.worker,
        sampling=replace(sampling, **{name: value for name, value in own.items() if value is not None}),
        samples=config.eval.num_generations or config.algo.num_generations,
        solved=solved,
        note=cache(display.note),  # once, and not at each evaluation
        seed=config.train.seed,
        steps=steps,
        steps_per_epoch=order.batches_per_epoch * config.algo.num_iterations,
        builder=None if objective.rewards else builder,
    )
    # The generated task cuts rambling samples off on purpose, and has no setting for the user to mend.
    alarms = Alarms(display.note if config.data.path else lambda warning: None, config.env.episodes)
    maker = RoundMaker(order, trainer.worker, builder, config.algo, sampling, config.train.seed, alarms)
    if sampler_goes_by_solved(config):
        maker = replace(maker, observed=solved.score)
    return RolloutLoader(maker, steps, whole_passes=config.train.steps is None and steps == job.steps(order)), evaluator
