"""Puts the parts of a run together on one rank."""

import itertools
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from framework.data.dataset import Dataset
from framework.data.order import RowOrder
from framework.distributed.mesh import Mesh
from framework.engine.deepspeed import Engine, serve_frozen, start_deepspeed
from framework.engine.optimizer_check import check_optimizer
from framework.job import Job
from framework.model.routers import balancing_weight
from framework.model.runner import ModelRunner
from framework.model.selfcheck import check_against_stock, check_balancing_loss
from framework.online.setup import open_online
from framework.packing.budget import pack_budget
from framework.packing.dealer import Dealer
from framework.parallel.kernels import DEFAULT_KERNEL
from framework.parallel.variant import Variant
from framework.planning.advice import keeping_layers, watching_memory
from framework.step.feed import BatchAnnotator, Feed, OfflineFeed
from framework.step.passes import Passes
from framework.step.records import RecordBuilder
from framework.system.display import Display
from framework.system.garbage_collection import resume_full_collections
from framework.training.evaluation import Evaluation, Evaluator, LossEvaluator, batches_of
from framework.training.kernel_choice import choose_kernel
from framework.training.loss_check import check_batch, check_loss
from framework.training.meter import Meter
from framework.training.models import load_policy, load_reference, load_teachers


@dataclass(frozen=True)
class Session:
    """One rank's parts of a run, ready for the first step."""

    job: Job
    policy: ModelRunner
    engine: Engine | None  # None if there are no steps to take
    passes: Passes
    feed: Feed
    evaluation: Evaluation
    steps: int
    meter: Meter | None  # as the engine


@contextmanager
def open_session(
    job: Job,
    mesh: Mesh,
    display: Display,
    steps: int | None = None,
    sets: Mapping[str, Dataset] | None = None,
    already_trained: Collection[str] = (),
) -> Iterator[Session]:
    """Loads the models and builds the parts. Collective.

    `steps` and `sets` are by default the run's own steps and evaluation sets. The reference is scored ahead for just
    those. `already_trained` is as for `load_policy`.
    """
    config, order = job.config, job.order()
    steps, sets = job.steps(order) if steps is None else steps, job.splits.eval if sets is None else sets
    eval_batch = config.eval.batch_size or config.train.batch_size
    start_deepspeed()
    with ExitStack() as closing:
        if steps and mesh.device.type == "cuda":
            closing.enter_context(watching_memory(job, mesh, display.note))
        kernel = choose_kernel(job, mesh, display.note)
        if steps:
            check_optimizer(config.optim, mesh.device)
        policy, engine = load_policy(job, mesh, already_trained, keeping_layers(job, mesh) if steps else ()), None
        policy.kernel = kernel
        if steps:
            engine = Engine(policy, config.zero, config.optim)
            closing.callback(engine.close)
        else:
            serve_frozen(policy, config.zero)
        if config.model.startup_check:
            check_against_stock(policy)
        passes = build_passes(job, mesh, kernel)
        if config.model.startup_check and passes.balancing:
            check_balancing_loss(policy)
        if job.objective.teacher:
            passes = replace(passes, teachers=load_teachers(job, policy))
        display.note(_summary(job, policy, passes, engine.partition.stage if engine else config.zero.stage))

        annotator = BatchAnnotator(job.objective, policy, passes, None, job.max_length)
        if job.objective.reference and (steps or not (job.objective.online and job.objective.rewards)):
            annotator = _with_reference(job, annotator, display, order, steps, sets, eval_batch)

        feed: Feed = OfflineFeed(order, annotator)
        evaluator: Evaluator = LossEvaluator(annotator)
        if job.objective.online:
            feed, evaluator = closing.enter_context(open_online(job, order, annotator, display, steps))

        resume_full_collections()
        yield Session(
            job,
            policy,
            engine,
            passes,
            feed,
            Evaluation(sets, eval_batch, evaluator),
            steps,
            Meter(policy) if steps else None,
        )


def build_passes(job: Job, mesh: Mesh, kernel: str = DEFAULT_KERNEL) -> Passes:
    config = job.config
    dealer = Dealer(
        collator=job.plugin("collator", "collators", 1)(mesh.sp.size),
        budget=pack_budget(config, job.splits.train.longest, job.objective.online, mesh.sp.size, mesh.device.type),
        groups=mesh.dp_size,
        pairs_per_token=6 * job.source.text_config.hidden_size,
    )
    records = RecordBuilder(job.objective, config.algo, config.rollout_tokens)
    checked = config.task.name != "train" or check_loss(records)
    return Passes(
        mesh=mesh,
        variant=Variant(
            config.sp.name,
            config.sp.heads_k_stride,
            config.sp.backend,
            kernel,
            dealer.pairs_per_token,
            dealer.budget // mesh.sp.size,
        ),
        dealer=dealer,
        records=records,
        temperature=config.generation.temperature if job.objective.online else 1.0,
        balancing=balancing_weight(job.source.text_config),
        check=None if checked else partial(check_batch, records),
    )


def _with_reference(
    job: Job,
    annotator: BatchAnnotator,
    display: Display,
    order: RowOrder,
    steps: int,
    sets: Mapping[str, Dataset],
    rows: int,
) -> BatchAnnotator:
    batches = itertools.chain(map(order.batch, range(steps)), *(batches_of(data, rows) for data in sets.values()))
    count = steps + sum(-(-len(dataset) // rows) for dataset in sets.values())
    tracked = display.track(batches, count, "scoring the reference")
    wanted = (part for batch in tracked for part in annotator.to_be_scored(batch))
    reference = load_reference(job, annotator.policy, annotator.passes, wanted)
    return replace(annotator, reference=reference)


def _summary(job: Job, policy: ModelRunner, passes: Passes, stage: int) -> str:
    config, mesh = job.config, policy.mesh
    dtype = str(policy.dtype).removeprefix("torch.")
    what = "generate" if config.task.name == "generate" else config.algo.loss or config.algo.name
    return (
        f"{what} on {config.model.path}: {len(job.splits.train)} rows\n"
        f"ranks: {mesh.world.size} on {mesh.device.type}, as {mesh.dp_size} data-parallel x {mesh.sp.size} "
        f"sequence-parallel (sp={config.sp.name}); ZeRO stage {stage}; "
        f"packs of {passes.dealer.budget} tokens\n"
        f"dtypes: weights and compute {dtype}; master weights, gradient sums and optimizer state float32"
    )
