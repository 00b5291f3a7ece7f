import json
import math
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper

from framework.cli.compose import compose
from framework_launchers.sweep import Trial
from tests.commands import Command
from tests.runs import Run

BROKEN = """
import torch.distributed as dist
from framework.loss import Pairs, Terms

def loss(pairs: Pairs):
    if dist.is_initialized() and dist.get_rank() == dist.get_world_size() - 1:
        raise ZeroDivisionError("on the last rank")
    return Terms(loss=-pairs.chosen.mean_logp)
"""


def note_what_the_sweeper_gets(file):
    (sweeper,) = (found for found in Plugins.instance().discover(Sweeper) if found.__name__ == "BasicSweeper")
    sweep = sweeper.sweep

    def noting(self, arguments):
        batches = sweep(self, arguments)
        Path(file).write_text(json.dumps([job.return_value for batch in batches for job in batch]))

    sweeper.sweep = noting


@pytest.mark.slow
def test_each_job_has_its_folder_and_returns_its_metric_and_a_failure_loses_no_other(llama, tmp_path):
    run = Run(llama, tmp_path / "runs", ("train.steps=2", "run.metric=rewards/margins"))
    arguments = "-m", *run.arguments("algo.beta=-1,0.5"), "hydra.sweeper.max_batch_size=1"
    before = partial(note_what_the_sweeper_gets, tmp_path / "values.json")
    command = Command(tmp_path, *arguments, before=before)
    assert command.wait() == 2, command.output
    assert command.output.count("error: ") == 1
    assert "error: job 0: algo.beta=-1" in command.output
    assert "1 of 2 jobs finished" in command.output

    failed, *values = json.loads((tmp_path / "values.json").read_text())
    (job,) = (Run(llama, path.parent) for path in run.folder.glob("*/final"))
    assert math.isnan(failed)
    assert values == [job.lines()[-1]["rewards/margins"]]
    assert job.status()["pid"] != command.process.pid
    page = (run.folder / "report.html").read_text()
    assert page.count("<table>") == 1
    assert all(f"algo.beta={beta}" in page for beta in (-1, 0.5))

    again = Command(tmp_path, *arguments, before=before)
    assert again.wait() == 2
    assert again.output.count("is finished") == 1
    assert json.loads((tmp_path / "values.json").read_text())[1:] == values


@pytest.mark.long
@pytest.mark.slow
def test_under_submitit_a_failure_on_the_last_task_fails_its_job_alone(llama, tmp_path):
    (tmp_path / "broken.py").write_text(BROKEN)
    run = Run(llama, tmp_path / "runs", ("train.steps=1", "sp=zigzag", "algo=simpo"))
    local = "hydra/launcher=submitit_local", "hydra.launcher.tasks_per_node=2"
    command = Command(tmp_path, "-m", *run.arguments("algo.loss=simpo,broken.py:loss,missing.py:loss"), *local)
    assert command.wait() == 1, command.output
    assert command.output.count("queued ") == 2
    assert command.output.index("missing.py") < command.output.index("queued ")
    assert "error: job 1: rank 1 failed:" in command.output
    assert "ZeroDivisionError: on the last rank" in command.output
    states = [Run(llama, path.parent).status()["state"] for path in run.folder.glob("*/status.json")]
    assert sorted(states) == ["failed", "finished"]


# Recorded from db095f4.
@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("algo=dpo,simpo algo.params.x=1 +model.config_overrides.y=2", "467f7cf305"),
        ("generation=vllm generation.engine_args={x:1} algo.beta=1,2", "f378f7488d"),
    ],
)
def test_a_released_sweep_finds_the_same_folder(tmp_path, command, name):
    sweep = Command(tmp_path, "-m", *command.split(), "train.batch_size=0")  # so that no job trains
    assert sweep.wait() == 2, sweep.output
    assert [path.name for path in tmp_path.glob("multirun/*")] == [f"sweep-{name}"]


def test_another_hydra_program_finds_the_launcher_and_imports_nothing_else_of_ours(tmp_path):
    script = (
        "import sys; from hydra.core.plugins import Plugins\n"
        "print(*(plugin.__name__ for plugin in Plugins.instance().discover()))\n"
        "print(*(name for name in sys.modules if name.startswith(('framework', 'torch'))))"
    )
    plugins, imported = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).splitlines()
    assert {"LongreinLauncher", "SlurmLauncher"} <= set(plugins.split())
    assert imported == ""


def test_the_keys_of_the_launcher_become_those_of_submitit(monkeypatch):
    from framework_launchers import slurm

    monkeypatch.setattr(slurm, "ask", lambda *_: "cpu (null)\nmain* gpu:h100:8\n")
    keys = "nodes=2 nproc=8 account=lab time=6 memory=64G sbatch.qos=high sbatch.nice=0 sbatch.requeue=false"
    config = compose(["launcher=slurm", *(f"launcher.{key}" for key in keys.split())])
    given = {"additional_parameters": {}, "cpus_per_task": None, "gpus_per_node": None, "comment": "mine"}
    settings = slurm.submitit_settings(config, given)
    assert (settings["nodes"], settings["tasks_per_node"], settings["gpus_per_node"]) == (2, 8, 8)
    assert (settings["account"], settings["comment"]) == ("lab", "mine")
    assert settings["additional_parameters"] == {"mem": "64G", "qos": "high", "nice": 0}
    assert settings["signal_delay_s"] < 60 * settings["timeout_min"] / 2


def test_the_summary_gives_a_jobs_measure_and_not_a_policy_gradients_loss():
    last = {"eval/reward": 0.25, "eval/pass@1": 0.125, "loss": 1e-7, "reward": 0.5}
    assert Trial([], compose(["algo=grpo"]), metrics=last).summary == "reward 0.5  eval/reward 0.25"


def test_a_failed_job_is_no_success_where_the_sweeps_folder_cannot_be_written(tmp_path):
    (tmp_path / "multirun").touch()
    command = Command(tmp_path, "-m", "train.batch_size=0")
    assert command.wait() == 2, command.output
    assert "cannot be written" in command.output
