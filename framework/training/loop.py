"""The training loop, the same for every algorithm."""

import math
import resource
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from framework.distributed.agreement import stop_if_signalled
from framework.engine.schedule import lr_factor
from framework.errors import RankError, Stopped, UserError, is_agreed
from framework.report.metrics_log import MetricsLog
from framework.report.rank_log import RankLog
from framework.step.tally import LOOP_KEYS
from framework.step.totals import Totals
from framework.system.seeds import seed_globals
from framework.training.callbacks import Callbacks
from framework.training.checkpointer import Checkpointer
from framework.training.chosen_metrics import UnseenMetrics
from framework.training.loop_state import LoopState
from framework.training.meter import profiling
from framework.training.session import Session


@dataclass(frozen=True)
class Loop:
    """Alternates between taking a step and recording it, until the run ends or a signal comes."""

    session: Session
    checkpointer: Checkpointer
    metrics_log: MetricsLog
    rank_log: RankLog
    callbacks: Callbacks
    refresh_report: Callable[[], None]

    def run(self, state: LoopState) -> LoopState:
        """Goes on from `state` to the last step, and exports the final model. Collective.

        `state` changes only once a phase is whole, so it can be saved wherever all ranks stop or fail together.
        """
        unseen = UnseenMetrics(self.session, self.callbacks, self.metrics_log.folder)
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
                stop_if_signalled(self.session.policy.mesh.world)
                with profiling(self.session.job.config, self.session.policy.mesh, state.step + 1):
                    state = self._take_step(state)
                state = self._count_skipped(state)
                state = self._after_step(state)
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
            self.session.feed.settle()
        try:
            self.checkpointer.save(state)
        except (UserError, RankError):
            return f"Step {state.step} could not be saved; the same command resumes from the last checkpoint"
        return f"Step {state.step} is saved; the same command resumes from there"

    def _take_step(self, before: LoopState) -> LoopState:
        session, step = self.session, before.step + 1
        config, objective, mesh, engine = session.job.config, session.job.objective, session.policy.mesh, session.engine
        assert engine is not None
        assert session.meter is not None
        schedule = lr_factor(config.schedule, step, session.steps)
        seed_globals(config.train.seed, 2, step, mesh.rank)

        started = time.perf_counter()
        self.rank_log.enter("generating" if objective.online else "reading a batch", before.step)
        fed = session.feed.next(step)
        fed_at = time.perf_counter()
        self.rank_log.enter("updating", before.step)
        with session.meter.passing():
            tally = session.passes.train(session.policy, fed.batch, engine.backward)
        passed_at = time.perf_counter()
        fed_metrics = fed.metrics | session.feed.before_update(step)
        waited = time.perf_counter() - passed_at
        grad_norm = engine.step(config.optim.lr, schedule)
        sums = tally.reduce(mesh, peak_memory(mesh.device), session.meter.own(tally))
        ended = time.perf_counter()

        self.metrics_log.rollouts(fed.rollouts)
        totals, means = Totals(fed.batch.examples, objective.paired), sums.means()
        metrics = {
            "step": step,
            "loss": means.pop("loss"),
            "grad_norm": grad_norm,
            "lr": config.optim.lr * schedule,
            "step_seconds": ended - started,
            "tokens": sums.tokens,
            "unshared_tokens": tally.unshared_tokens,
            "trained_tokens": int(totals.of(("tokens", "prompt_tokens") if objective.prompt else "tokens")),
            "peak_memory_bytes": sums.peak_memory,
            **session.meter.metrics(sums.costs, ended - fed_at - waited),
            **means,
            **{name: value for name, value in fed_metrics.items() if name not in LOOP_KEYS},
            "time/update": ended - fed_at - waited,
        }
        return replace(before, step=step, recorded=False, metrics=metrics)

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

    def _after_step(self, state: LoopState) -> LoopState:
        added, reason = self.callbacks.call("after_step", state.step, self.session.steps, state.metrics)
        return replace(state, metrics=state.metrics | added, stopped_for=reason)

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
            session.feed.settle()  # an online evaluation replaces the generator's weights
            seed_globals(config.train.seed, 3, step, session.policy.mesh.rank)
            results = session.evaluation.run(step, self.metrics_log.eval_rollouts)
            added, reason = self.callbacks.call("after_evaluation", step, session.steps, state.metrics | results)
            results, state = results | added, replace(state, stopped_for=state.stopped_for or reason)
        self.metrics_log.step(step, state.metrics, results)
        metrics = state.metrics | results
        self.checkpointer.export_if_due(step, metrics)
        return replace(state, recorded=True, metrics=metrics)


def peak_memory(device: torch.device) -> int:
    """The most bytes that this rank has held: tensors on a GPU, or the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
