"""A branch starts from its run's settings, and the generated task is used only where it is asked for."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from framework.cli.compose import compose
from framework.errors import UserError
from framework.report.run_folder import RunFolder
from framework.tasks.rank import checked_job
from tests.commands import Command
from tests.runs import Run

FIRST = (
    "algo=grpo algo.num_generations=3 algo.scale_rewards=none model.path=mine data.path=rows.jsonl train.steps=9 "
    "peft=lora peft.r=2 sp=zigzag sp.degree=2 logger=tensorboard checkpoint.every=2 reward.functions=[math,length] "
    r"reward.params.math.column='\${gold}' data.system_prompt='${a}'"
)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(command, folder="first"):
    """As much of a checkpoint as holds its settings."""
    checkpoint = Path(folder, "checkpoints/step-000002")
    checkpoint.mkdir(parents=True)
    settings = compose([*command.split(), f"run.dir={folder}", "launcher.nproc=2"]).to_dict()
    (checkpoint / "checkpoint.json").write_text(json.dumps({"config": settings, "vocabulary": {}}))


def less(*keys):
    return [word for word in FIRST.split() if not word.startswith(keys)]


def test_a_branch_is_its_runs_command_and_then_its_own():
    origin = "first/checkpoints/step-000002"
    saved(FIRST)
    own = [f"run.resume_from={origin}", "optim.lr=1e-4", "peft.dropout=0.1", "reward.params.length.target=3"]
    assert compose(own) == compose([*FIRST.split(), *own])


def test_a_branch_leaves_behind_what_its_own_settings_replace():
    saved(FIRST)
    own = ["run.resume_from=first", "algo=dapo", "reward.functions=[length]"]
    assert compose(own) == compose([*less("algo=", "reward"), *own])


def test_a_branch_with_other_rewards_keeps_the_options_of_those_that_a_set_has():
    sets = "data.eval_path.a=a.jsonl eval.sets.a.rewards=[math] algo.also.sft.path=demos.jsonl"
    saved(f"{FIRST} {sets}")
    own = ["run.resume_from=first", "reward.functions=[length]", "algo.also.sft.weight=0.5"]
    assert compose(own) == compose([*less("reward.functions"), *sets.split(), *own])


def test_a_file_may_name_the_run_and_its_keys_win_over_the_runs():
    saved(FIRST)
    Path("a.yaml").write_text("algo: dapo\nrun: {resume_from: first}\npeft: {r: 4}\n")
    assert compose(["a.yaml"]) == compose([*less("algo="), "algo=dapo", "peft.r=4", "run.resume_from=first"])


@pytest.mark.slow
def test_a_stopped_sft_run_goes_on_as_sft_on_its_own_rows_in_each_job_of_a_sweep(ranks, llama, tmp_path):
    first = Run(llama, tmp_path / "first", ("algo=sft", "train.steps=2"))
    first.stop(ranks(1), 1)
    Command(tmp_path, "-m", "run.resume_from=first", "optim.lr=1e-4", "hydra/launcher=basic").succeeds()
    (folder,) = Path("runs").iterdir()
    branch, expected = compose([str(folder / "config.yaml")]), first.config("optim.lr=1e-4")
    assert replace(branch, run=expected.run) == expected
    assert [line["step"] for line in Run(llama, folder).lines()] == [1, 2]


@pytest.mark.parametrize("own", ["model.path=mine", "run.resume_from=first data.path=null"])
def test_the_generated_task_is_refused_for_a_users_model_environment_or_run(own):
    saved("algo=sft data.path=rows.jsonl")
    with pytest.raises(UserError, match=r"is set, but data\.path is not; .* or add run\.demo=true"):
        checked_job(compose(own.split()), 1, quiet=True)


def test_the_generated_task_serves_a_users_model_that_asks_for_it_or_has_begun_on_it(llama):
    own = [f"model.path='{llama}'", "algo=sft"]
    asking = compose([*own, "run.demo=true"])
    assert len(checked_job(asking, 1, quiet=True).splits.train) == 80
    RunFolder(asking.run_dir).begin(asking)
    RunFolder(asking.run_dir).identifier()
    assert len(checked_job(compose(own), 1, quiet=True).splits.train) == 80
    saved(" ".join(own))
    assert compose(["run.resume_from=first"]).run.demo


def test_the_generated_task_serves_a_model_that_was_trained_on_it_and_no_other_runs(llama):
    model = "exports/step-000002"
    for folder, data in (("sums", "null"), ("mine", "rows.jsonl")):
        saved(f"algo=sft data.path={data}", folder)
        shutil.copytree(llama, Path(folder, model))
    assert len(checked_job(compose(["algo=sft", f"model.path=sums/{model}"]), 1, quiet=True).splits.train) == 80
    with pytest.raises(UserError, match=r"model\.path=mine/.* is set, but data\.path is not"):
        checked_job(compose(["algo=sft", f"model.path=mine/{model}"]), 1, quiet=True)
