"""A command finds the run that it began by that run's stored settings, whatever the folder's name."""

import shutil
from pathlib import Path
from unittest import mock

import pytest
import yaml

from framework.checkpoint.identity import Identity
from framework.cli import run as run_task
from framework.cli.compose import compose
from framework.cli.stored_runs import RunFinder
from framework.errors import UserError
from framework.report.run_folder import RunFolder
from framework.system.redaction import redacted
from tests.commands import Command
from tests.released.stored_runs import FIXTURES, command, copy_of
from tests.runs import ONLINE, on_rank

# The keys of each release, from a run that it stored.
KEYS = {
    version: yaml.safe_load(next(FIXTURES.glob(f"format-{version}/stopped/sft-*/config.yaml")).read_text())
    for version in (1, 2)
}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def begun(version, words, folder, then=""):
    """A folder as a release left it for a command. `then` spells out the defaults that it had."""
    then = f"reward.fallback=0 eval.pass_reward=1 run.inherit=false run.dir=unused {then}"
    config = compose([*words.split(), *then.split()])
    settings = {
        group: {k: v for k, v in values.items() if k in KEYS[version][group] or config.is_plugin_option(f"{group}.{k}")}
        for group, values in config.to_dict().items()
        if group in KEYS[version]
    }
    for source in settings["data"]["path"] if isinstance(settings["data"]["path"], list) else ():
        if isinstance(source, dict):
            del source["sample_by"]
    Path(folder).mkdir(parents=True)
    Path(folder, "config.yaml").write_text(yaml.safe_dump(redacted(settings)))
    Path(folder, ".id").write_text("a")
    return Path(folder)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("words", "others"),
    [
        ("algo=dpo", "algo.beta=0.2 algo.loss_type=hinge sp=ring launcher.nproc=2 task=eval model.freeze=[a]"),
        ("algo=dpo data.path=[a,{path:b,subset:c}]", "data.path=[a,{path:b,subset:c,sample_by:document}]"),
        ("algo=dpo sampler.name=a.py:b +sampler.c=1", "sampler.c=2 ~sampler.c +sampler.d=1"),
        ("algo=dpo task=eval data.eval_path=a", "task=train task=verify"),
        ("algo=dpo data.path=a reward.params.j.api_key=hunter2", "reward.params.j.model=a reward.fallback=1"),
    ],
)
def test_only_the_same_command_finds_a_released_run_however_it_is_operated(version, words, others):
    folder = begun(version, words, "runs/dpo-0123456789")
    shutil.copytree(folder, "runs/dpo-backup")
    for more in ("", "checkpoint.every=5 logger=wandb"):
        assert compose([*words.split(), *more.split()]).run_dir == folder
    for other in others.split():
        assert not compose([*words.split(), other]).run_dir.exists(), other


def test_a_default_that_has_changed_loses_no_run():
    words = "algo=grpo sampler=unsolved"
    zero, null = (
        begun(2, words, "runs/grpo-0000000001"),
        begun(2, words, "runs/grpo-0000000000", "reward.fallback=null"),
    )
    for more, folder in (
        ("", zero),
        ("reward.fallback=0 sampler.solved_reward=1", zero),
        ("reward.fallback=null", null),
    ):
        assert compose([*words.split(), *more.split()]).run_dir == folder
    stored = Identity(RunFolder(zero).config())
    assert Identity.of_config(compose(words.split())).changes_from(stored) == {}
    assert Identity.of_config(compose([*words.split(), "sampler.solved_reward=2"])).changes_from(stored)


def test_runs_that_differ_only_in_what_was_redacted_are_not_guessed_between():
    for number in range(2):
        begun(1, f"data.system_prompt='KEY={number}'", f"runs/dpo-000000000{number}")
    with pytest.raises(UserError, match="dpo-0000000000 and dpo-0000000001 in runs differ from this command only"):
        compose(["data.system_prompt='KEY=1'"])


@pytest.mark.parametrize(
    ("more", "folder"), [("", "runs/sft-0123456789"), ("run.dir=b", "b"), ("hydra.run.dir=b", "b")]
)
def test_a_released_branch_keeps_the_settings_of_its_command_at_each_attempt(more, folder):
    words = f"run.resume_from=first algo=sft data.path=rows.jsonl {more}"
    shutil.copytree(next(FIXTURES.glob("format-2/stopped/simpo-*")), "first")
    assert compose(words.split()).peft.name == "lora"
    begun(2, words, folder)
    for _ in range(2):
        config = compose(words.split())
        assert (config.run_dir, config.peft.name) == (Path(folder), "none")
        RunFolder(config.run_dir).begin(config)


@pytest.mark.parametrize(
    ("word", "parent"), [("run.dir=all", "all"), ("hydra.sweep.dir=all", "all"), ("sp=none", "runs")]
)
def test_a_sweep_finds_its_released_jobs(tmp_path, monkeypatch, word, parent):
    monkeypatch.chdir(copy_of(2, tmp_path / "copy"))
    released = shutil.copytree(next(Path("stopped").glob("kto-*")), Path(parent, "kto-0123456789"))
    Command(Path.cwd(), "-m", *command(2, "kto"), "task=inspect", "train.seed=0,1", word).succeeds()
    folders = {file.parent for file in Path(parent).glob("*/examples.jsonl")}
    assert released in folders
    assert len(folders) == 2


def test_a_sweep_of_released_branches_keeps_the_settings_of_its_command(tmp_path, monkeypatch):
    monkeypatch.chdir(copy_of(2, tmp_path / "copy"))
    shutil.copytree(next(Path("stopped").glob("simpo-*")), "first")
    words = "run.resume_from=first algo=kto model.path=model data.path=pairs.jsonl"
    folders = {begun(2, f"{words} train.seed={seed}", f"all/kto-000000000{seed}") for seed in range(2)}
    Command(Path.cwd(), "-m", *words.split(), "task=inspect", "train.seed=0,1", "run.dir=all").succeeds()
    assert {file.parent for file in Path("all").glob("*/examples.jsonl")} == folders


def test_samples_are_found_by_what_they_depend_on(ranks, tmp_path, monkeypatch):
    monkeypatch.chdir(copy_of(2, tmp_path / "copy"))
    words = ["task=generate", "algo=grpo", "model.path=model", "data.path=prompts.jsonl", "train.batch_size=3", *ONLINE]
    ranks(1).run(on_rank, config := compose(words), {})
    folder = config.run_dir.rename("runs/generate-0123456789")
    assert compose([*words, "task.keep=best"]).run_dir == folder
    assert compose([*words, "algo.num_generations=2"]).run_dir != folder


def test_a_finished_run_of_which_only_the_config_and_the_model_are_left_says_so(capsys, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    folder = begun(1, "algo=sft data.path=gone.jsonl", "runs/sft-0123456789")
    shutil.copytree(FIXTURES / "format-1/model", folder / "final")
    run_task(compose(["algo=sft", "data.path=gone.jsonl"]))
    assert f"the run in {folder} is finished" in capsys.readouterr().err


def test_a_sweeps_jobs_read_each_stored_run_once_and_no_other_algorithms():
    for algo in ("dpo", "kto"):
        begun(2, f"algo={algo}", f"runs/{algo}-0123456789")
    finder, configs = RunFinder(), [compose([f"train.seed={seed}"]) for seed in (1, 2, 3)]
    with mock.patch.object(RunFolder, "identity", autospec=True, side_effect=RunFolder.identity) as read:
        assert [finder.folder(config) for config in configs] == [config.run_dir for config in configs]
    assert [call.args[0].path.name for call in read.mock_calls if call.args[0].path.exists()] == ["dpo-0123456789"]
