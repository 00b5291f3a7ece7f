"""On the two nodes that run.sh starts. They have no network, and no accounting."""

import json
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.commands import Command, wait_until
from tests.runs import GRPO, Run, assert_identical

TWO_NODES = "launcher=slurm", "launcher.nodes=2", "launcher.nproc=1"
SBATCH = Path(__file__).parents[2] / "launchers/train.sbatch"

# From the third step on, each attempt waits for a signal or for the file `go`.
HELD = """
import os, pathlib, time
from framework import UserError
from framework.system import signals

def reward(completion_ids, trainer_state, **_):
    here = pathlib.Path(__file__).parent
    while trainer_state.global_step >= 2 and not signals.requested() and not (here / "go").exists():
        (here / f"waiting-{os.environ.get('SLURM_RESTART_COUNT', 0)}-{os.environ['RANK']}").touch()
        time.sleep(0.05)
    if (here / "fail").exists() and os.environ["RANK"] == "1":
        raise UserError("on the second node")  # any other error would only leave its samples unscored
    return [sum(ids) % 7 for ids in completion_ids]
"""


def slurm(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout.strip()


def queue():
    return slurm("squeue", "--noheader", "--format=%i").split()


@pytest.fixture(autouse=True)
def _empty_queue():
    yield
    slurm("scancel", "--partition=main")
    wait_until(lambda: not queue())


def held_run(llama, tmp_path, name, *more):
    (tmp_path / "held.py").write_text(HELD)
    overrides = "sp=zigzag", "train.steps=5", f"reward.functions=['{tmp_path}/held.py:reward']", *more
    return Run(llama, tmp_path / name, (*GRPO, *overrides))


def signal_when_waiting(tmp_path, attempt):
    wait_until(lambda: len(list(tmp_path.glob(f"waiting-{attempt}-*"))) == 2 or not queue())
    (job,) = queue()
    slurm("scancel", "--signal=USR2", job)
    return job


def hurry(job):
    """A requeued job is held back for a while. A node refuses one that starts within a second of its last end."""
    wait_until(lambda: "JobState=PENDING" in slurm("scontrol", "show", "job", job), 90)
    slurm("scontrol", "update", f"jobid={job}", "starttime=now+3")


def test_mistakes_are_caught_before_anything_is_queued(llama, tmp_path):
    run = Run(llama, tmp_path / "run", TWO_NODES)
    mistakes = {
        "data.path=missing.jsonl": "missing.jsonl",
        "sp=ring sp.degree=4": "sp.degree=4 does not divide 2 ranks",
        "launcher.partition=nowhere": "SLURM has refused the job",
    }
    for overrides, message in mistakes.items():
        command = Command(tmp_path, *run.arguments(*overrides.split()))
        assert command.wait() == 2, command.output
        assert message in command.output
        assert "Traceback" not in command.output
        assert not queue()


def test_a_sweep_of_two_jobs_runs_each_with_sp_across_both_nodes(llama, tmp_path):
    run = Run(llama, tmp_path / "runs", (*TWO_NODES, "train.steps=2"))
    setup = "launcher.setup=['echo ${SLURM_JOB_NODELIST} >> nodes']", "launcher.time=0:20:00", "launcher.memory=2G"
    command = Command(tmp_path, "-m", *run.arguments("sp=zigzag,ulysses", *setup)).succeeds()
    assert "2 of 2 jobs finished" in command.output
    assert (tmp_path / "nodes").read_text().split() == ["node[1-2]"] * 2
    jobs = [Run(llama, path.parent) for path in run.folder.glob("*/final")]
    assert len(jobs) == 2
    for job in jobs:
        assert "1 data-parallel x 2 sequence-parallel" in (job.folder / "logs/rank-1.log").read_text()
        assert job.lines()[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert jobs[0].lines()[1]["loss"] == pytest.approx(jobs[1].lines()[1]["loss"], rel=1e-4)
    assert (run.folder / "report.html").exists()


def test_a_signal_saves_and_requeues_and_the_job_ends_as_an_unbroken_one(ranks, llama, tmp_path):
    run, unbroken = held_run(llama, tmp_path, "run", *TWO_NODES), held_run(llama, tmp_path, "unbroken")
    command = Command(tmp_path, *run.arguments())
    wait_until(lambda: queue() or not command.process.is_alive())
    job = signal_when_waiting(tmp_path, 0)
    wait_until(lambda: run.status()["state"] == "stopped")
    (saved,) = run.checkpoints()
    (run.folder / "checkpoints/.step-000004.partial").mkdir()
    (tmp_path / "go").touch()
    hurry(job)
    command.succeeds()

    (log,) = tmp_path.glob("multirun/*/slurm/*/*_0_log.out")
    assert f"requeueing job {job} (1 of at most 10 times)" in log.read_text()
    assert f"resuming after step {int(saved.removeprefix('step-'))}," in log.read_text()
    unbroken.train(ranks(2))
    assert_identical(run, unbroken)


def test_under_the_plain_submitit_launcher_a_failure_on_the_second_node_fails_the_job(llama, tmp_path):
    run = held_run(llama, tmp_path, "run")
    (tmp_path / "fail").touch()
    command = Command(tmp_path, "-m", *run.arguments(), "hydra/launcher=submitit_slurm", "hydra.launcher.nodes=2")
    code = command.wait()
    assert code != 0
    assert "on the second node" in command.output
    job = re.search(r"as job (\d+)", command.output)[1]
    assert "JobState=FAILED" in slurm("scontrol", "show", "job", job)
    assert "on the second node" in run.status()["cause"]


def test_the_sbatch_script_makes_two_nodes_of_two_tasks_four_ranks_and_requeues_no_more_than_allowed(llama, tmp_path):
    run = held_run(llama, tmp_path, "run", "sp.degree=2", "launcher.max_requeues=0")
    job = slurm("sbatch", "--parsable", "--nodes=2", "--ntasks-per-node=2", SBATCH, *run.arguments(), cwd=tmp_path)
    wait_until(lambda: list(tmp_path.glob("waiting-*")) or not queue())
    for rank, node in enumerate(["node1", "node1", "node2", "node2"]):
        pid = re.search(r"is process (\d+)", (run.folder / f"logs/rank-{rank}.log").read_text())[1]
        variables = Path(f"/proc/{pid}/environ").read_text().split("\0")
        assert {f"SLURM_PROCID={rank}", f"SLURMD_NODENAME={node}", f"SLURM_TASK_PID={pid}"} <= set(variables)
    slurm("scancel", "--signal=USR2", job)
    wait_until(lambda: not queue())

    logs = [(run.folder / f"logs/rank-{rank}.log").read_text() for rank in range(4)]
    assert all("2 data-parallel x 2 sequence-parallel" in log for log in logs)
    assert len({re.search(r"stopped by SIGUSR2 after step (\d+)", log)[1] for log in logs}) == 1
    assert "it has reached launcher.max_requeues=0" in (tmp_path / f"longrein-{job}.log").read_text()


def test_a_cancelled_job_saves_and_is_not_requeued(llama, tmp_path):
    run = held_run(llama, tmp_path, "run", "sp=none")
    job = slurm("sbatch", "--parsable", SBATCH, *run.arguments(), cwd=tmp_path)
    wait_until(lambda: list(tmp_path.glob("waiting-*")) or not queue())
    slurm("scancel", job)
    wait_until(lambda: not queue(), 60)
    assert "JobState=CANCELLED" in slurm("scontrol", "show", "job", job)
    assert run.status()["cause"].startswith("stopped by SIGTERM")
    assert len(run.checkpoints()) == 1


SCRIPT = """
import json, pathlib, sys
import framework
from framework.testing import tiny_rows

losses = []
for layout in sys.argv[3:]:
    with framework.Trainer(f"model.path={sys.argv[1]}", "model.dtype=float32", "optim=sgd", *layout.split()) as trainer:
        for _ in range(2):
            losses.append(trainer.forward_backward(tiny_rows("completions"), loss="sft")["loss"])
            trainer.optim_step(lr=0.5)
        rank = trainer.rank
pathlib.Path(f"{sys.argv[2]}-{rank}.json").write_text(json.dumps(losses))
"""


def test_a_script_that_opens_two_trainers_in_a_row_has_under_srun_the_losses_of_one_process(llama, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    script = sys.executable, "script.py", llama
    srun = "srun", "--nodes=2", "--ntasks=2", "--kill-on-bad-exit=1"
    for command in ((*script, "alone", "sp=none"), (*srun, *script, "task", "sp=zigzag", "sp=none zero=stage3")):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
    before, after = json.loads((tmp_path / "alone-0.json").read_text())
    assert after < before
    for rank in range(2):
        assert json.loads((tmp_path / f"task-{rank}.json").read_text()) == pytest.approx([before, after] * 2, rel=1e-4)
    assert not list(tmp_path.glob(".rendezvous*"))
