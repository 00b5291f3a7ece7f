"""Settings and variables that are extreme, of the wrong type or half set end in one message."""

import random
import re
from contextlib import suppress
from types import SimpleNamespace

import pytest

from framework.cli.compose import compose
from framework.config import Config
from framework.errors import UserError
from framework.system.terminal import Display
from framework.tasks.preflight import check_size
from framework.training.job import load_job
from framework_launchers import slurm, torchrun
from tests.commands import Command
from tests.runs import GRPO, Run


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optim.betas=[0.9]", "optim.betas=[0.9] is not allowed: it has too few values"),
        ("run.resume_from=" + "a" * 300, "cannot be a path (File name too long)"),
    ],
    ids=lambda text: ascii(text)[:30],
)
def test_a_value_that_cannot_work_is_refused_by_its_key(override, message):
    with pytest.raises(UserError, match=re.escape(message)):
        compose(["launcher=slurm", override])


def test_a_line_break_in_a_launchers_key_never_reaches_the_batch_script():
    config = compose(["launcher=slurm", "launcher.gpus_per_node=0", "launcher.sbatch.qos='a\nb'"])
    given = {"_target_": "SlurmLauncher", "submitit_folder": "logs", "setup": ["c\nd"]}
    settings = slurm.submitit_settings(config, given | {"additional_parameters": {}, "cpus_per_task": None})
    with pytest.raises(UserError, match=re.escape(r"'qos=a\nb' holds a line break")):
        slurm.submit(None, settings, {})


def test_an_override_on_which_hydra_itself_fails_is_one_message():
    override = "+=1"
    with pytest.raises(UserError, match=r"the overrides cannot be applied .*; write GROUP=OPTION"):
        compose([override])


WRONG = [-1, 0, 0.5, 1e308, 10**400, float("nan"), True, None, "", "a\0", [], [0.9], [None], [[]], {}, {1: {2: 3}}]


def test_any_value_of_any_key_gives_a_config_with_a_folder_or_a_message():
    sections = [
        {group: section}
        for group, defaults in Config().to_dict().items()
        for section in [*WRONG, *(defaults | {key: value} for key in defaults for value in WRONG)]
    ]
    taken = 0
    for section in random.Random(0).sample(sections, 1500):
        with suppress(UserError):
            taken += bool(Config.from_dict(section).run_dir)
    assert 0 < taken < 1000


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.steps=10000001"], "scored ahead for 10,000,001 steps, more than the limit of 10,000,000; lower train"),
        (["train.epochs=1e9", "algo=sft"], "2,000,000,000 steps, more than the limit of 1,000,000,000; lower train.ep"),
        (
            [*GRPO, "algo.num_generations=65536", "algo.steps_per_generation=100", "train.steps=100"],
            "65,536 samples for each of 400 prompts",
        ),
    ],
)
def test_settings_that_are_too_large_together_are_refused(llama, tmp_path, overrides, message):
    job = load_job(Run(llama, tmp_path / "run").config(*overrides), quiet=True)
    with pytest.raises(UserError, match=re.escape(message)):
        check_size(job)


def test_a_degree_does_not_start_thousands_of_processes():
    with pytest.raises(UserError, match="4096 ranks on a node are more than the limit of 256"):
        torchrun.rank_count(compose(["sp=ring", "sp.degree=4096"]), gpus=0)


PAIR = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1}


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"RANK": 0, "WORLD_SIZE": 1}, "RANK and WORLD_SIZE are set, but not LOCAL_RANK;"),
        (PAIR | {"RANK": "first"}, "RANK is 'first'; set it to a whole number from 0 to 1"),
    ],
)
def test_rank_variables_that_are_half_set_or_no_numbers_are_one_message(llama, tmp_path, variables, message):
    command = Command(tmp_path, *Run(llama, tmp_path / "run").arguments(), environment=variables)
    assert command.wait(90) == 2
    (line,) = command.output.splitlines()
    assert message in line


def test_an_escape_in_run_dir_is_shown_as_text(llama, tmp_path):
    run = Run(llama, tmp_path / "a\x1b[2Jb", ("algo=sft", "train.steps=1"))
    output = Command(tmp_path, *run.arguments()).succeeds().output
    assert r"a\x1b[2Jb/final" in output
    assert "\x1b" not in output + (run.folder / "logs/rank-0.log").read_text()


def test_the_time_that_is_left_does_not_count_an_evaluation_before_the_first_step(capsys, monkeypatch):
    clock = [1.0]
    monkeypatch.setattr("framework.system.terminal.time", SimpleNamespace(monotonic=lambda: clock[0]))
    with Display(True).steps(10) as show:
        for step, clock[0] in ((1, 603.0), (2, 607.0)):
            show({"step": step, "tokens": 8, "step_seconds": 2})
    assert re.findall(r"(\S+) left", capsys.readouterr().err) == ["0:00:18", "0:00:24"]
