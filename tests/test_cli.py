import os
import signal
import subprocess
import sys
import time
from functools import partial

import pytest
import yaml

from framework.cli.compose import compose
from framework.errors import UserError
from tests.commands import Command, torchrun_like
from tests.runs import Run


def cold(tmp_path, *arguments):
    """The exit code, the output and the modules that were imported."""
    command = [sys.executable, "-X", "importtime", "-m", "framework", *arguments]
    done = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    lines = done.stdout.splitlines()
    modules = {line.rpartition("|")[2].strip() for line in lines if line.startswith("import time:")}
    return done.returncode, [line for line in lines if not line.startswith("import time:")], modules


def test_help_shows_the_groups_and_three_examples_without_importing_torch(tmp_path):
    code, lines, modules = cold(tmp_path, "--help")
    assert code == 0
    assert "hydra" in modules
    assert "torch" not in modules
    assert sum(line.startswith("  python -m framework ") for line in lines) == 3
    assert ["zero", "stage1,", "stage0,", "stage2,", "stage3"] in [line.split() for line in lines]


def test_a_mistake_in_the_config_is_one_line_and_exit_code_2_without_importing_torch(tmp_path):
    arguments, message = "-m algo=dpo,sft optim.rl=1", "optim.rl is not a known key"
    code, lines, modules = cold(tmp_path, *arguments.split())
    assert (code, len(lines)) == (2, 1), lines
    assert lines[0].startswith(f"error: {message}")
    assert "torch" not in modules


def test_a_users_text_is_not_interpolated():
    text = r"both \${a} and ${b c}"
    config = compose([f"data.system_prompt='{text}'", f"launcher.setup=['{text}']", "launcher=slurm"])
    assert config.data.system_prompt == text
    assert config.launcher.setup == [text]


def test_the_default_folder_tells_experiments_and_layouts_apart_but_not_ways_of_running():
    plain = compose().run_dir
    same = "task=export", "task=prepare", "logger=wandb", "checkpoint.every=5", "launcher=slurm launcher.time=5"
    assert {compose(overrides.split()).run_dir for overrides in same} == {plain}
    others = "sp=ring", "sp=zigzag", "optim.lr=0.1", "task=eval", "run.resume_from=a", "launcher.nproc=2"
    assert len({plain, *(compose([override]).run_dir for override in others)}) == 1 + len(others)


def test_a_time_limit_is_read_as_sbatch_reads_it():
    limit, minutes = "1-2:30", 1590
    assert compose(["launcher=slurm", f"launcher.time={limit}"]).launcher.minutes == minutes
    with pytest.raises(UserError, match=r"launcher\.time"):
        compose(["launcher=slurm", f"launcher.time={limit}h"])


def signal_self(number, _rank):
    os.kill(os.getpid(), number)


@pytest.mark.slow
def test_each_signal_saves_and_stops_and_the_same_command_resumes_and_then_says_that_it_is_finished(tmp_path, llama):
    run = Run(llama, tmp_path / "run", ("train.steps=4",))
    for step, number in enumerate((signal.SIGTERM, signal.SIGUSR2, signal.SIGINT), 1):
        command = Command(tmp_path, *run.arguments(), at={("updating", step - 1): partial(signal_self, number)})
        assert command.wait() == 128 + number
        assert command.output.splitlines()[-1].startswith(f"stopped by {number.name} after step {step};")
        assert run.checkpoints()[-1] == f"step-{step:06d}"
    Command(tmp_path, *run.arguments()).succeeds()
    assert [line["step"] for line in run.lines()] == [1, 2, 3, 4]
    assert yaml.safe_load((run.folder / "config.yaml").read_text())["optim"]["lr"] == 0.003

    written = {path: path.stat().st_mtime_ns for path in run.folder.rglob("*")}
    assert "is finished" in Command(tmp_path, *run.arguments()).succeeds().output
    changed = Command(tmp_path, *run.arguments("algo.beta=0.2"))
    assert changed.wait() == 2
    assert f"algo.beta: was 0.1, is 0.2\nchoose a new run.dir, and add run.resume_from={run.folder}" in changed.output
    assert {path: path.stat().st_mtime_ns for path in run.folder.rglob("*")} == written


def joined(tmp_path, run, *more, at):
    with torchrun_like(2) as places:
        commands = [Command(tmp_path, *run.arguments(*more), environment=place, at=at) for place in places]
        return [command.wait(90) for command in commands], [command.output for command in commands]


def busy_or_dividing_by_zero(rank):
    """Rank 0 is in no collective, so only being told can end it before the test's patience does."""
    if rank == 0:
        time.sleep(600)
    return 1 / 0


@pytest.mark.slow
def test_a_failure_on_one_rank_ends_all_and_is_told_once(tmp_path, llama):
    run = Run(llama, tmp_path / "run")
    codes, outputs = joined(tmp_path, run, at={("updating", 2): busy_or_dividing_by_zero})
    assert codes == [1, 1]
    assert "error" not in outputs[0]
    assert outputs[1].count("error: ") == 1
    assert "error: rank 1 failed:\nTraceback" in outputs[1]
    status = run.status()
    assert [status[key] for key in ("state", "step", "phase", "rank")] == ["failed", 2, "updating", 1]
    assert status["host"]
    assert "ZeroDivisionError" in status["cause"]
    assert "busy_or_dividing_by_zero" in (run.folder / "logs/rank-1.log").read_text()


def stuck_on_rank_1(rank):
    if rank == 1:
        time.sleep(600)


@pytest.mark.slow
def test_a_stuck_collective_times_out_and_each_rank_leaves_its_stack(tmp_path, llama):
    run = Run(llama, tmp_path / "run", ("algo=sft",))
    codes, outputs = joined(tmp_path, run, "run.timeout_seconds=6", at={("updating", 1): stuck_on_rank_1})
    assert codes == [1, 1]
    assert "rank 0 waited 6 seconds for another rank" in outputs[0]
    logs = [(run.folder / f"logs/rank-{rank}.log").read_text() for rank in range(2)]
    assert "in _take_step" in logs[0]
    assert "in stuck_on_rank_1" in logs[1]


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("framework zero=", {"zero=stage0", "zero=stage1", "zero=stage2", "zero=stage3"}),
        ("framework -m mine.yaml 'data.path=[a, b]' algo.simpo", {"algo.simpo_gamma="}),
    ],
)
def test_the_tab_key_offers_public_options_and_the_keys_of_those_chosen(tmp_path, line, offered):
    (tmp_path / "mine.yaml").write_text("algo: simpo")
    output = Command(tmp_path, "-sc", "query=bash", environment={"COMP_LINE": line}).succeeds().output
    assert set(output.split()) == offered
