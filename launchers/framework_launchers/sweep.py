"""Runs the jobs of a sweep, between Hydra's sweeper and the Hydra launcher that the user has chosen.

It checks jobs before they are queued, gives each a folder, keeps a failure from ending the rest, and writes the report.
"""

import copy
import hashlib
import math
import os
import re
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf, flag_override

from framework import cli
from framework.checkpoint.folders import is_foreign, refuse_foreign
from framework.cli.compose import chosen_folder, hydra_errors, inherited_overrides, typed
from framework.cli.stored_runs import RunFinder, unless_begun
from framework.config import Config
from framework.errors import Stopped, UserError
from framework.report.rank_log import Failure
from framework.system import signals
from framework.system.disk import writing
from framework.system.libraries import quiet_libraries
from framework.system.process import RankEnv, is_first, spare_full_collections
from framework.system.signals import exit_now
from framework.system.terminal import say
from framework.tasks import task_module

_LAUNCHER = "hydra_plugins.longrein_launcher.LongreinLauncher"
_REPORT_SECONDS = 60
_SUBMITIT_REQUEUE = 144  # the exit code on which submitit's local executor starts a job again


@dataclass
class Trial:
    """One job of a sweep. It has no `config` if its overrides did not compose."""

    overrides: Sequence[str]
    config: Config | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # its hydra.launcher
    metrics: Mapping[str, float] = field(default_factory=dict)  # their last values
    failure: Failure | None = None

    @property
    def value(self) -> float:
        """The last value of `run.metric`, which the sweeper is given; NaN if the job failed or has none."""
        name = self.config.run.metric if self.config else ""
        return self.metrics.get(name, self.metrics.get(f"eval/{name}", math.nan))

    @property
    def summary(self) -> str:
        """The last values of the measure by which the sweep's report compares jobs, in training and held out."""
        from framework.report.metrics_log import MetricNames

        if self.failure or self.config is None:
            return "failed"
        names = MetricNames.of(self.config.to_dict())
        measure = names.measure(self.metrics)
        found = [name for name in self.metrics if names.split(name)[0] == measure]
        found.sort(key=lambda name: name != measure)
        return "  ".join(f"{name} {self.metrics[name]:.4g}" for name in found) or "done"


class Sweeps(Callback):
    """The Hydra callback that holds a command's jobs, and puts Longrein's launcher in front of the chosen one.

    `conf/config.yaml` lists it. A callback does this because `hydra/launcher=` must stay the user's to choose.
    """

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        self._home = chosen_folder(config.hydra, "sweep")  # where the user wants the jobs that have no run.dir
        self._scratch = tempfile.TemporaryDirectory(prefix="longrein-")
        self._runner, self._trials, sweeper = JobRunner(), list[Trial](), config.hydra.sweeper
        with flag_override(config.hydra, ["readonly", "struct"], False):
            if config.hydra.sweep.dir == "multirun":  # no clock in the name: each rank, and each rerun, finds the same
                digest = hashlib.sha256("\n".join(sorted(config.hydra.overrides.task)).encode()).hexdigest()
                config.hydra.sweep.dir = f"multirun/sweep-{digest[:10]}"
                config.hydra.overrides.hydra.append(f"hydra.sweep.dir={config.hydra.sweep.dir}")
            self._config, self._folder = copy.deepcopy(config), Path(config.hydra.sweep.dir)  # with the chosen launcher
            del config.hydra["launcher"]
            config.hydra.launcher = {"_target_": _LAUNCHER}
            # A sweeper saves the whole command as multirun.yaml, keys and all, so it gets a folder that nobody keeps.
            OmegaConf.resolve(sweeper)
            config.hydra.sweep.dir = self._scratch.name
        self._in_one_batch = sweeper._target_.endswith("BasicSweeper") and sweeper.max_batch_size is None
        self._reports, self._reported = [self._folder], time.monotonic()

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **_: Any) -> None:
        job_return.cfg = job_return.hydra_cfg = job_return.overrides = None  # a queued job's result is a file

    def __getstate__(self) -> dict[str, Any]:
        return {}  # callbacks are sent along with each job

    def setup(self, hydra_context: Any) -> None:
        """Builds the chosen launcher, with a `JobRunner` as its task function."""
        self._loader = hydra_context.config_loader
        self._launcher = Plugins.instance().instantiate_launcher(hydra_context, self._runner, self._config)

    def launch(self, job_overrides: Sequence[Sequence[str]]) -> list[JobReturn]:
        """Runs a batch of jobs to their ends. Hydra is told that each completed, or it would stop the sweep."""
        Path(self._scratch.name, "multirun.yaml").unlink(missing_ok=True)
        quiet_libraries()
        batch = {n: self._composed(overrides, n) for n, overrides in enumerate(job_overrides, len(self._trials))}
        self._trials += batch.values()
        if self._is_sweep:
            self._give_folders(batch)
            reports = (folder / "report.html" for folder in self._reports)
            refuse_foreign(filter(is_foreign, reports), "run.dir or hydra.sweep.dir")
        elif (config := batch[0].config) is not None and config.run.dir is None:
            home = self._home and RunFinder().folder(config, self._home)
            batch[0].config = RunFinder().placed(config, chosen_folder(self._config.hydra, "run") or home)
        configs = {number: trial.config for number, trial in batch.items() if trial.config is not None}
        self._runner.configs = configs
        if self._is_sweep and self._in_one_batch and configs:
            from framework.tasks.unread_keys import refuse_unread  # slow, since it imports torch

            refuse_unread(list(configs.values()))
        for number in batch.keys() - configs.keys():
            self._settle(number, batch[number].failure)

        target = self._config.hydra.launcher._target_
        if target.endswith("BasicLauncher"):
            for number, config in configs.items():
                self._hand_over({number: config})
        elif RankEnv.find() is not None:  # the ranks exist, so nothing may start more
            for number in configs:
                self._settle(number, self._runner.here(number))
        elif "submitit" in target:
            self._queue(configs)
        elif configs:
            self._hand_over(configs)
        self._report()
        return [
            JobReturn(list(trial.overrides), status=JobStatus.COMPLETED, _return_value=trial.value)
            for trial in batch.values()
        ]

    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        """Prints a summary, and exits with an error's code if any job has failed."""
        with cli.exits(), self._scratch, writing(self._folder):  # Hydra would only warn of an error, and exit with 0
            if not is_first():
                return
            self._folder.mkdir(parents=True, exist_ok=True)
            for file in filter(Path.is_file, Path(self._scratch.name).iterdir()):  # the sweeper's own results
                shutil.copy(file, self._folder)
        failures = [trial.failure for trial in self._trials if trial.failure]
        if self._is_sweep:
            say(f"{len(self._trials) - len(failures)} of {len(self._trials)} jobs finished")
            for number, (label, trial) in enumerate(self._labelled()):
                say(f"  job {number}: {label}: {trial.summary}")
            say(f"report: {self._reports[-1] / 'report.html'}")
        if failures:
            sys.exit(min(failure.code for failure in failures))

    @property
    def _is_sweep(self) -> bool:
        """Whether there may be several jobs. `launcher=slurm` brings a single run here too."""
        return len(self._trials) > 1 or not self._in_one_batch

    def _composed(self, overrides: Sequence[str], number: int) -> Trial:
        try:
            with hydra_errors():
                taken = inherited_overrides(overrides)  # if the sweep is over run.resume_from, or over a group
                composed = self._loader.load_sweep_config(self._config, [*taken, *overrides])
                composed.hydra.job.id, composed.hydra.job.num = str(number), number
                HydraConfig.instance().set_config(composed)
                settings: Any = OmegaConf.to_container(composed.hydra.launcher, resolve=True)
                return Trial(overrides, typed(composed), settings)
        except UserError as error:
            return Trial(overrides, failure=Failure(str(error), mistake=True))

    def _give_folders(self, batch: Mapping[int, Trial]) -> None:
        """Gives each job its own `run.dir`. One that several have, or may yet have, becomes their parent folder."""
        uses = Counter(trial.config.run.dir for trial in batch.values() if trial.config is not None)
        finder, taken = RunFinder(), dict[Path, Config]()
        for number, trial in batch.items():
            if (config := trial.config) is None:
                continue
            folder, suffix = finder.folder(config) if config.run.dir is None else config.run_dir, ""
            if config.run.dir is not None and (uses[config.run.dir] > 1 or not self._in_one_batch):
                if len(uses) == 1:
                    self._reports = [self._folder, folder]
                folder = finder.folder(config, folder)
            if taken.setdefault(folder, config) != config:  # they differ only in keys that name no folder
                folder = folder.with_name(folder.name + (suffix := f"-{number}"))
            if config.run.dir is None and self._home is not None:
                folder = unless_begun(folder, Path(f"{finder.folder(config, self._home)}{suffix}"))
            name = config.run.sweep or self._folder.name
            trial.config = replace(config, run=replace(config.run, dir=str(folder), sweep=name))

    def _hand_over(self, configs: Mapping[int, Config]) -> None:
        """Runs jobs through the chosen launcher, which numbers those of one call consecutively."""
        self._runner.configs = dict(enumerate(configs.values(), min(configs)))
        returns = self._launcher.launch([self._trials[number].overrides for number in configs], min(configs))
        for number, returned in zip(configs, returns, strict=True):
            self._settle(number, returned.return_value)

    def _queue(self, configs: Mapping[int, Config]) -> None:
        """Checks jobs here, queues those with equal launcher settings as one array, and waits for them all."""
        from framework_launchers import slurm

        arrays: dict[str, dict[int, Sequence[str]]] = {}
        for number, config in configs.items():
            trial = self._trials[number]
            try:
                if _is_ready_to_queue(trial, config):
                    arrays.setdefault(repr(trial.settings), {})[number] = trial.overrides
                else:
                    self._settle(number, self._runner.here(number))
            except Exception as error:
                self._settle(number, Failure.of(error, config, 0))

        jobs: dict[int, Any] = {}
        self._runner.queued = True
        for members in arrays.values():
            try:
                jobs |= slurm.submit(self._launcher, self._trials[min(members)].settings, members)
            except UserError as error:
                for number in members:
                    self._settle(number, Failure(str(error), mistake=True))
        for number, job in jobs.items():
            say(f"queued {configs[number].run_dir} as job {job.job_id}; its logs go to {job.paths.folder}")
        for number, outcome in slurm.outcomes(jobs):
            self._settle(number, outcome)
            if not isinstance(outcome, Failure):
                say(f"finished {configs[number].run_dir}")

    def _settle(self, number: int, outcome: Any) -> None:
        """Records a job's metrics, or records and shows its Failure."""
        if isinstance(outcome, Failure):
            self._trials[number].failure = outcome
            _tell(f"error: {f'job {number}: ' * self._is_sweep}{outcome.text}")
        elif isinstance(outcome, Mapping):
            self._trials[number].metrics = outcome
        if time.monotonic() - self._reported > _REPORT_SECONDS:  # so that a sweep that is cut short has a report
            self._report()

    def _report(self) -> None:
        self._reported = time.monotonic()
        if self._is_sweep and is_first():
            from framework.report.html.pages import Run, comparison_page, write_report

            runs = [Run.of_job(label, trial.config, trial.failure) for label, trial in self._labelled()]
            for folder in self._reports:
                write_report(folder, comparison_page(self._folder.name, runs))

    def _labelled(self) -> Iterator[tuple[str, Trial]]:
        """Each job, under the overrides that not all jobs have."""
        from framework.report.model_card import shared_override

        common = set.intersection(*(set(trial.overrides) for trial in self._trials))
        for trial in self._trials:
            settings = (trial.config or Config()).to_dict()
            label = " ".join(shared_override(text, settings) for text in trial.overrides if text not in common)
            yield re.sub(r"\\(\W)", r"\1", label), trial  # without Hydra's escapes


@dataclass
class JobRunner:
    """The task function that Hydra's launcher calls. It runs each job's config as it was when it was checked."""

    configs: dict[int, Config] = field(default_factory=dict)
    queued: bool = False

    def __call__(self, _composed: DictConfig) -> Any:
        number = HydraConfig.get().job.num
        return self._as_task(self.configs[number]) if self.queued else self.here(number)

    def here(self, number: int) -> Any:
        """Runs a job from this process, and gives its metrics or its Failure."""
        config = self.configs[number]
        if config.run.sweep is not None:
            _tell(f"job {number}: {config.run_dir}")
        try:
            return cli.run(config) or {}
        except Exception as error:
            return Failure.of(error, config, 0)

    def _as_task(self, config: Config) -> Any:
        """Runs a queued job. A failure ends the process, since submitit would take an exception for a result."""
        spare_full_collections()
        with cli.exits(exit_now), signals.handled([signal.SIGTERM], signal.SIG_DFL):
            try:
                return cli.run(config) or {}
            except Stopped as stop:
                if stop.signal == signal.SIGUSR2 and os.environ.get("SUBMITIT_EXECUTOR") == "local":
                    say(str(stop))
                    exit_now(_SUBMITIT_REQUEUE)
                raise
            except Exception as error:
                raise Failure.of(error, config, getattr(RankEnv.find(), "rank", 0)).error() from error


def _is_ready_to_queue(trial: Trial, config: Config) -> bool:
    """Whether a job is to be queued: not if its work is done, or belongs on the login node.

    Raises for all that can be known to be wrong. Under `launcher=slurm` it completes `trial.settings`.
    """
    from framework.tasks.rank import checked_job
    from framework_launchers import slurm, torchrun

    task = task_module(config)
    if config.launcher.name == "slurm":
        if hasattr(task, "run"):
            return False
        trial.settings = slurm.submitit_settings(config, trial.settings)
    elif hasattr(task, "run"):
        return True
    if hasattr(task, "earlier_result") and task.earlier_result(config) is not None:
        return False
    tasks = trial.settings["nodes"] * trial.settings["tasks_per_node"]
    if tasks > 1 or config.launcher.name == "slurm":
        checked_job(config, tasks)
    else:  # a lone task starts its own ranks, perhaps on GPUs that were asked for in some other way
        checked_job(config, torchrun.rank_count(config, trial.settings["gpus_per_node"] or 0))
    return True


def _tell(text: str) -> None:
    """Prints a line once, however many ranks run the sweep."""
    if is_first():
        say(text)
