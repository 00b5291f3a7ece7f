"""A run's config.yaml as the next command's file, and other ways of saying where files are."""

import re
from pathlib import Path

import pytest

from framework.cli.compose import compose
from framework.errors import UserError
from framework.report.run_folder import RunFolder
from tests.commands import Command
from tests.runs import Run

TOKEN = "hf_" + "x7" * 17


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stored(*overrides):
    config = compose(overrides)
    RunFolder(config.run_dir).begin(config)
    return config, str(config.run_dir / "config.yaml")


def test_a_runs_config_gives_the_same_settings_again():
    setting = "run.dir='runs/lr=1'"
    config, file = stored("run.dir=a", setting)
    assert compose([file]) == config


@pytest.mark.parametrize(
    ("first", "other", "kept"),
    [("algo=dapo algo.num_generations=6", "algo=grpo", "algo.num_generations=6"), ("algo=grpo", "algo=sft", "")],
)
def test_a_runs_config_takes_any_other_option_with_the_changed_keys_that_it_has_too(first, other, kept):
    _, file = stored("run.dir=a", "data.path=a", *first.split())
    assert compose([file, other]) == compose(["run.dir=a", "data.path=a", other, *kept.split()])


def test_a_secret_is_not_stored_and_must_be_given_again(monkeypatch):
    key, value = "data.system_prompt", f"say {TOKEN}"
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    config, file = stored("run.dir=a", f"{key}='{value}'")
    assert not re.search(f"hunter2|{TOKEN}", Path(file).read_text())
    with pytest.raises(UserError, match=f"a part of {key} was redacted"):
        compose([file])
    assert compose([file, f"{key}='{value}'"]) == config


def test_letters_outside_ascii_need_no_quotes():
    assert compose(["data.path=données.jsonl"]).data.path == "données.jsonl"
    assert compose(["data.path=[数据/a.jsonl, b.jsonl]"]).data.path == ["数据/a.jsonl", "b.jsonl"]


def test_hydras_run_folder_is_used_unless_another_is_named_or_has_a_run():
    default = compose().run_dir
    assert compose(["hydra.run.dir=x"]).run_dir == Path("x")
    assert compose(["hydra.run.dir=x", "run.dir=y"]).run_dir == Path("y")
    assert compose(["hydra.run.dir=x/${now:%S}"]).run_dir == default
    stored()
    RunFolder(default).identifier()
    assert compose(["hydra.run.dir=x"]).run_dir == default


@pytest.mark.slow
def test_the_command_line_puts_its_output_in_hydras_folders(tmp_path, llama):
    run = [text for text in Run(llama, tmp_path / "run").arguments("task=inspect") if not text.startswith("run.dir")]
    Command(tmp_path, *run, "hydra.run.dir=x").succeeds()
    sweep = "-m", *run, "algo.beta=0.1,0.2", "hydra.sweep.dir=y"
    Command(tmp_path, *sweep).succeeds()
    assert Path("x/examples.jsonl").exists()
    assert len(list(Path("y").glob("dpo-*/examples.jsonl"))) == 2
    assert not Path("runs").exists()

    Path("y/report.html").write_text("mine")
    refused = Command(tmp_path, *sweep)
    assert refused.wait() == 2
    assert "would overwrite" in refused.output
    assert Path("y/report.html").read_text() == "mine"
