"""Ranks that really start from nothing. Each start costs seconds of imports, so each test covers much."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from framework.system.process import RankEnv
from tests.commands import Command, wait_until
from tests.runs import GRPO, Run

# Waits for as long as the file `hold` exists, once a step has been taken.
HELD = """
import pathlib, time

def reward(completion_ids, trainer_state, **_):
    while trainer_state.global_step and pathlib.Path(__file__).with_name("hold").exists():
        time.sleep(0.02)
    return [sum(ids) % 7 for ids in completion_ids]
"""


def held_run(llama, tmp_path, name):
    (tmp_path / "held.py").write_text(HELD)
    overrides = "sp=zigzag", "train.steps=3", f"reward.functions=['{tmp_path}/held.py:reward']"
    return Run(llama, tmp_path / name, (*GRPO, *overrides))


def rank_pids(run):
    logs = [(run.folder / f"logs/rank-{rank}.log").read_text() for rank in range(2)]
    return [int(re.findall(r"is process (\d+)", log)[-1]) for log in logs]


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@pytest.mark.slow
def test_own_ranks_share_no_folder_and_save_on_a_signal_to_the_launcher(llama, tmp_path):
    run = held_run(llama, tmp_path, "run")
    (tmp_path / "hold").touch()
    command = Command(tmp_path, *run.arguments())
    try:
        wait_until(lambda: run.lines() or not command.process.is_alive())
        second = Command(tmp_path, *run.arguments())
        assert second.wait() == 2
        assert "another run is using run.dir" in second.output
        assert run.status()["state"] == "running"
        os.kill(command.process.pid, signal.SIGTERM)
    finally:
        (tmp_path / "hold").unlink()
    assert command.wait() == 128 + signal.SIGTERM, command.output
    assert re.search(r"\nstopped by SIGTERM after step [12];[^\n]*\n$", command.output)
    assert "Traceback" not in command.output
    assert run.checkpoints() == [f"step-{run.status()['step']:06d}"]


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["rank", pytest.param("launcher", marks=pytest.mark.long)])
def test_no_rank_outlives_one_that_is_killed_or_its_launcher(llama, tmp_path, victim):
    run = held_run(llama, tmp_path, "run")
    (tmp_path / "hold").touch()
    command = Command(tmp_path, *run.arguments())
    try:
        wait_until(lambda: run.lines() or not command.process.is_alive())
        pids = rank_pids(run)
        os.kill(pids[1] if victim == "rank" else command.process.pid, signal.SIGKILL)
        wait_until(lambda: not any(map(is_alive, pids)), 20)
    finally:
        (tmp_path / "hold").unlink()
    if victim == "rank":
        assert command.wait() == 1
        assert "error: rank 1 was killed by SIGKILL" in command.output
        assert "Traceback" not in command.output
        assert run.status()["cause"].startswith("rank 1 was killed by SIGKILL")


@pytest.mark.long
@pytest.mark.slow
def test_two_torchrun_nodes_of_which_one_is_late_run_a_sweep_once(llama, tmp_path):
    from framework.tasks.rendezvous import LOOPBACK, hosted_store

    run = Run(llama, tmp_path / "runs", ("sp=zigzag", "train.steps=2"))
    with hosted_store(LOOPBACK) as port:
        pass
    nodes = []
    for node in range(2):
        place = f"--nnodes=2 --nproc-per-node=1 --node-rank={node} --master-addr={LOOPBACK} --master-port={port}"
        torchrun = [sys.executable, "-m", "torch.distributed.run", *place.split(), "--no-python"]
        late = ["sh", "-c", f'sleep {2 * node}; exec "$@"', "sh", sys.executable, "-m", "framework"]
        command = [*torchrun, *late, "-m", *run.arguments("algo=dpo,simpo")]
        with (tmp_path / f"{node}.log").open("w") as log:
            variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
            nodes.append(subprocess.Popen(command, cwd=tmp_path, env=variables, stdout=log, stderr=log))
    try:
        assert [node.wait(240) for node in nodes] == [0, 0], (tmp_path / "0.log").read_text()
    finally:
        for node in nodes:
            node.terminate()
    folders = sorted(path for path in run.folder.iterdir() if path.is_dir())
    assert [path.name.partition("-")[0] for path in folders] == ["dpo", "simpo"]
    for folder in folders:
        assert [line["step"] for line in Run(llama, folder).lines()] == [1, 2]
        assert "1 data-parallel x 2 sequence-parallel" in (folder / "logs/rank-1.log").read_text()
    assert len(list((tmp_path / "multirun").iterdir())) == 1
    assert "jobs finished" not in (tmp_path / "1.log").read_text()


def task_of_srun(rank):
    step = {"SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NUM_NODES": 2, "SLURM_STEP_ID": 0, "SLURM_LOCALID": 0}
    return step | {"SLURM_PROCID": rank}


@pytest.mark.slow
def test_the_tasks_of_srun_are_the_ranks_and_start_no_more(llama, tmp_path):
    run = Run(llama, tmp_path / "run", ("sp=zigzag", "train.steps=1", "launcher.address=127.0.0.1"))
    commands = [Command(tmp_path, *run.arguments(), environment=task_of_srun(rank)) for rank in (0, 1)]
    assert [command.succeeds().process.pid for command in commands] == rank_pids(run)
    assert not list(run.folder.glob(".rendezvous*"))
    assert json.loads((run.folder / "status.json").read_text())["state"] == "finished"

    wrong = Command(tmp_path, *run.arguments("launcher.nproc=2", "run.dir=other"), environment=task_of_srun(0))
    assert wrong.wait() == 2
    assert "srun has started 2 tasks on 2 nodes" in wrong.output


def test_a_process_with_no_peers_in_a_slurm_job_starts_its_own_ranks(monkeypatch):
    variables = {"SLURM_STEP_NUM_TASKS": "8", "SLURM_PROCID": "0", "SLURM_PTY_PORT": "1"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert RankEnv.find() is None
