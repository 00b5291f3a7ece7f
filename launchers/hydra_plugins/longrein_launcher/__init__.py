"""Longrein's launcher for Hydra, which takes launchers only from the namespace package `hydra_plugins`.

Every Hydra program in the environment imports this module as it starts, so the work is in `framework_launchers.sweep`,
which is imported only for a sweep of Longrein's. The folder above must have no `__init__.py`, or it would hide the
plugins of other packages.
"""

from collections.abc import Sequence
from typing import Any

from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher


class LongreinLauncher(Launcher):
    """Hands the sweeper's jobs to the `Sweeps` callback, which is what selects this launcher."""

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        from framework_launchers.sweep import Sweeps

        self._sweep = next(each for each in hydra_context.callbacks.callbacks if isinstance(each, Sweeps))
        self._sweep.setup(hydra_context)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        return self._sweep.launch(job_overrides)
