"""Checks the settings that name a metric: that the run measures it, and that it is known which way is better."""

from collections.abc import Collection, Iterable

from framework.config import Config
from framework.config.run import usual_sign
from framework.distributed.agreement import on_first
from framework.errors import UserError, agreed
from framework.report.run_folder import RunFolder
from framework.training.callbacks import Callbacks
from framework.training.loop_state import LoopState
from framework.training.session import Session


def check_mode(config: Config, metric: str | None, mode: str, key: str) -> None:
    """Raises UserError if a new run would have to guess which way is better. Errors call the mode `key`."""
    if metric is not None and mode == "auto" and not usual_sign(metric) and not RunFolder(config.run_dir).begun:
        raise UserError(f"the name {metric} does not say whether lower or higher is better; set {key} to min or max")


class UnseenMetrics:
    """The metrics that settings name, and that the run has yet to give. Every method is collective.

    An evaluation's are known before the first step, and a step's after it. Where a callback may add its own, they have
    until the run's end.
    """

    def __init__(self, session: Session, callbacks: Callbacks, folder: RunFolder) -> None:
        self._session, self._patient, self._world = session, callbacks.may_log, session.policy.mesh.world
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
                self._session.feed.settle()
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
