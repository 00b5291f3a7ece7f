"""The training loop, the same for every algorithm."""

import math
import resource
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

import torch

from framework.checkpoint.folders import step_name
from framework.config import Config
from framework.data.example import Example
from framework.errors import RankError, Stopped, UserError, agreed, is_agreed
from framework.parallel.mesh import Mesh, on_first, stop_if_signalled
from framework.planning.speed import peak_flops
from framework.report.metrics_log import MetricsLog
from framework.report.rank_log import RankLog
from framework.report.run_folder import RunFolder
from framework.system.disk import writing
from framework.system.seeds import seed_globals
from framework.tasks.checkpointer import Checkpointer, LoopState
from framework.tasks.session import Session
from framework.training.accumulator import LOOP_KEYS
from framework.training.callbacks import Answer, Callbacks, Progress
from framework.training.objective import Objective
from framework.training.optimizer import lr_factor
from framework.training.trainer import Trainer

# The metrics that are summed over a step's losses.
_TOKENS = ("tokens", "unshared_tokens", "trained_tokens")
_COSTS = (*_TOKENS, "images", "flops", "sp_bytes_sent", "time/forward_backward", "time/waiting")


class UnseenMetrics:
    """The metrics that settings name, and that the run has yet to give. Every method is collective.

    An evaluation's are known before the first step, and a step's after it. Where a callback may add its own, they have
    until the run's end.
    """

    def __init__(self, session: Session, callbacks: Callbacks, folder: RunFolder) -> None:
        self._session, self._patient, self._world = session, callbacks.may_log, session.trainer.mesh.world
        self._wanted = session.job.config.chosen_metrics | callbacks.watched
        self._seen: dict[str, None] = {}
        self._see(on_first(self._world, folder.last_metrics))

    def try_evaluation(self, step: int) -> None:
        """Looks for the `eval/` metrics in an evaluation that is not logged."""
        if not self._patient:
            self._evaluate(step, self._of_evaluations())
            self._refuse(self._of_evaluations())

    def check(self, state: LoopState) -> None:
        """Takes note of a recorded step, and raises UserError for a metric that should have come by now."""
        if not self._wanted:
            return
        self._see(self._world.gather_objects(list(state.metrics))[0])
        if self._patient and not state.is_last(self._session.steps):
            return
        if state.step:
            self._evaluate(state.step, self._wanted.keys() & {"run.metric"})
        self._refuse(self._wanted if state.step else self._of_evaluations())

    def _evaluate(self, step: int, keys: Collection[str]) -> None:
        """Evaluates until these are seen: one batch of each set, and then all, since a metric may need certain rows."""
        for most in (1, None):
            if self._wanted.keys() & keys and self._session.evaluation.sets:
                self._session.loader.settle()
                self._see(self._world.gather_objects(list(self._session.evaluation.run(step, most=most)))[0])

    def _of_evaluations(self) -> list[str]:
        return [key for key, name in self._wanted.items() if name.startswith("eval/")]

    def _see(self, names: Iterable[str]) -> None:
        self._seen |= dict.fromkeys(names)
        self._wanted = {
            key: name
            for key, name in self._wanted.items()
            # A sweeper is given the evaluation's value of a metric that steps do not have.
            if name not in self._seen and not (key == "run.metric" and f"eval/{name}" in self._seen)
        }

    def _refuse(self, keys: Iterable[str]) -> None:
        for key in keys:
            known = ", ".join(self._seen)
            raise agreed(
                UserError(f"{key} is {self._wanted[key]}, which this run does not measure; use one of {known}")
            )


@dataclass
class Loop:
    """Alternates between taking a step and recording it, until the run ends or a signal comes."""

    session: Session
    checkpointer: Checkpointer
    metrics_log: MetricsLog
    rank_log: RankLog
    callbacks: Callbacks
    refresh_report: Callable[[], None]
    _objective: Objective = field(init=False)  # the session's, with the options that callbacks have set

    def run(self, state: LoopState) -> LoopState:
        """Goes on from `state` to the last step, and exports the final model. Collective.

        `state` changes only once a phase is whole, so it can be saved wherever all ranks stop or fail together.
        """
        unseen = UnseenMetrics(self.session, self.callbacks, self.metrics_log.folder)
        self._objective = self.session.objective.with_options(state.options)
        try:
            if state.step or not self.session.job.config.eval.at_start:
                unseen.try_evaluation(state.step)
            while True:
                if not state.recorded:
                    state = self._record(state)
                    unseen.check(state)
                saved = self.checkpointer.save_if_due(state)
                if state.is_last(self.session.steps):
                    self.checkpointer.export_final(state)
                    return state
                if saved:
                    self.refresh_report()
                stop_if_signalled(self.session.trainer.mesh.world)
                with profiling(self.session.job.config, self.session.trainer.mesh, state.step + 1):
                    state = self._take_step(state)
                state = self._count_skipped(state)
                state = state.after(self._ask("after_step", state, state.metrics))
        except Stopped as stop:
            self.checkpointer.save(state)
            raise Stopped(stop.signal, f" after step {state.step}; the same command resumes from there") from None
        except (UserError, RankError) as error:
            if is_agreed(error) and state.step:
                error.args = (f"{error}\n{self._save_after_failure(state)}",)
            raise

    def _save_after_failure(self, state: LoopState) -> str:
        """Saves the last whole step, and says how that went. Collective."""
        with suppress(UserError, RankError):  # a batch in flight may fail as the last did; a resume samples it again
            self.session.loader.settle()
        try:
            self.checkpointer.save(state)
        except (UserError, RankError):
            return f"Step {state.step} could not be saved; the same command resumes from the last checkpoint"
        return f"Step {state.step} is saved; the same command resumes from there"

    def _take_step(self, before: LoopState) -> LoopState:
        session, step = self.session, before.step + 1
        config, trainer, loader = session.job.config, session.trainer, session.loader
        seed_globals(config.train.seed, 2, step, trainer.rank)
        started = time.perf_counter()

        self.rank_log.enter("generating" if session.objective.online else "reading a batch", before.step)
        batch = loader.next(step, self._objective)
        self.rank_log.enter("updating", before.step)
        passed = self._forward_backward(batch.examples, before)
        loaded = batch.metrics | loader.before_update(step)
        stepping = time.perf_counter()
        update = trainer.optim_step(before.lr, scale=lr_factor(config.schedule, step, session.steps))
        ended = time.perf_counter()

        self.metrics_log.rollouts(batch.rollouts)
        costs = _costs(trainer, passed.pop("time/forward_backward") + ended - stepping, passed.get("flops"))
        metrics = {"step": step, "loss": passed["loss"], **update, "step_seconds": ended - started} | passed | costs
        metrics |= {name: value for name, value in loaded.items() if name not in LOOP_KEYS}
        return replace(before, step=step, recorded=False, metrics=metrics)

    def _forward_backward(self, rows: Sequence[Example], before: LoopState) -> dict[str, float]:
        """Adds up the gradients of the algorithm's loss and of `algo.also`, whose metrics come under their names."""
        trainer, algo = self.session.trainer, self._objective.algo
        metrics = trainer.forward_backward(rows, self._objective, weight := before.weights.get(algo.name, 1.0))
        metrics["loss"] *= weight
        for name, (further, order) in self.session.further.items():
            weight = before.weights.get(name, algo.also[name].weight)
            own = trainer.forward_backward(order.batch(before.step), further, weight)
            metrics["loss"] += weight * own["loss"]
            metrics |= {cost: metrics.get(cost, 0) + own.pop(cost) for cost in _COSTS if cost in own}
            metrics |= {f"{name}/{metric}": value for metric, value in own.items()}
        return metrics

    def _count_skipped(self, state: LoopState) -> LoopState:
        skip = not math.isfinite(state.metrics["grad_norm"])
        skipped, in_a_row = state.skipped + skip, (state.skipped_in_a_row + 1) * skip
        metrics = state.metrics | {"skipped_steps": skipped}
        if in_a_row >= self.session.job.config.run.max_skipped_steps:
            self.metrics_log.step(state.step, metrics, {})
            raise RankError(
                f"the loss or its gradient was not finite in {in_a_row} steps in a row, up to step {state.step}, "
                "and none of them was applied; lower optim.lr, check the loss and the rewards, or raise "
                "run.max_skipped_steps"
            )
        return replace(state, metrics=metrics, skipped=skipped, skipped_in_a_row=in_a_row)

    def _ask(self, hook: str, state: LoopState, metrics: Mapping[str, float]) -> Answer:
        trainer, plain = self.session.trainer, self.session.objective
        progress = Progress(trainer.step, self.session.steps, trainer.rank, metrics, trainer, plain, state.options)
        if (answer := self.callbacks.call(hook, progress)).options:
            self._objective = plain.with_options(state.options | answer.options)
        return answer

    def _record(self, state: LoopState) -> LoopState:
        """Evaluates if that is due, logs the step, and exports if that is due."""
        session, step, results = self.session, state.step, {}
        config = session.job.config
        due = state.is_last(session.steps) or step % (config.eval.every or session.steps) == 0
        if session.evaluation.sets and (due if step else config.eval.at_start):
            # An evaluation can run out of memory or time, which must not cost the training.
            self.checkpointer.save_if_due(state)
            if state.is_last(session.steps):
                self.checkpointer.export_final(state)
            self.rank_log.enter("evaluating", step)
            session.loader.settle()  # an online evaluation replaces the generator's weights
            seed_globals(config.train.seed, 3, step, session.trainer.mesh.rank)
            results = session.evaluation.run(step, self.metrics_log.eval_rollouts)
            answer = self._ask("after_evaluation", state, state.metrics | results)
            results, state = results | answer.metrics, state.after(replace(answer, metrics={}))
        self.metrics_log.step(step, state.metrics, results)
        metrics = state.metrics | results
        self.checkpointer.export_if_due(step, metrics)
        return replace(state, recorded=True, metrics=metrics)


def _costs(trainer: Trainer, seconds: float, flops: float | None) -> dict[str, float]:
    """An update's time and use of the devices, and the most memory that a rank has held. Collective."""
    device, world = trainer.mesh.device, trainer.mesh.world
    costs = {"peak_memory_bytes": max(world.gather_objects(peak_memory(device))), "time/update": seconds}
    peak = peak_flops(device, trainer.policy.dtype)
    return costs if peak is None or flops is None else costs | {"mfu": flops / (seconds * peak * world.size)}


def peak_memory(device: torch.device) -> int:
    """The most bytes that this rank has held: tensors on a GPU, or the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@contextmanager
def profiling(config: Config, mesh: Mesh, step: int) -> Iterator[None]:
    """Writes this rank's trace of the step to profile/, if `run.profile` names it."""
    if step not in config.run.profile:
        yield
        return
    with torch.profiler.profile(record_shapes=True) as profiler:
        yield
    file = config.run_dir / "profile" / f"{step_name(step)}-rank-{mesh.rank}.json.gz"
    with writing(file):
        file.parent.mkdir(exist_ok=True)
        profiler.export_chrome_trace(str(file))
