"""A run changes only what a run wrote."""

import json
import shlex
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch

from framework.cli.compose import compose
from framework.config.run import CheckpointConfig
from framework.errors import UserError
from framework.report.rank_log import Failure
from framework.report.run_folder import RunFolder
from framework.tasks.rank import checked_job
from framework.tasks.train import earlier_result
from tests.runs import Run

RELEASED = Path(__file__).with_name("format-1") / "stopped/sft-f369dcb4b4"
SAVING = CheckpointConfig(export_every=1, best_metric="loss")


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def test_a_folder_with_a_users_config_and_evaluation_rows_is_refused_and_left_as_it_was(ranks, llama, tmp_path):
    run, mine = Run(llama, tmp_path / "run"), {"config.yaml": "algo: dpo\n", "eval.jsonl": '{"prompt": "a"}\n'}
    put(run.folder, mine)
    with pytest.raises(UserError, match=r"would overwrite .*config\.yaml, .*eval\.jsonl; choose another run\.dir"):
        run.train(ranks(1))
    with pytest.raises(UserError, match=r"would overwrite .*eval\.jsonl"):
        checked_job(run.config("task=eval"), 1, quiet=True)
    assert contents(run.folder) == mine


def test_each_name_that_training_writes_is_refused_if_it_is_a_users(tmp_path):
    put(tmp_path, {".id": "0123", ".lock": ""})  # as a failed start leaves it
    put(tmp_path, {"status.json": '{"state": "mine"}', "metrics.jsonl": '{"step": 1, "loss": 2.0}\n'})
    put(tmp_path, {"best/model.safetensors": "mine", "checkpoints/step-000001/model.pt": "mine"})
    with pytest.raises(UserError, match=r"overwrite .*/status\.json, .*/metrics\.jsonl, .*/best, .*/step-000001;"):
        RunFolder(tmp_path).check_own(SAVING)


def test_a_copy_of_a_runs_config_and_a_link_to_a_users_file_are_the_users(tmp_path):
    copied, run = tmp_path / "copied", shutil.copytree(RELEASED, tmp_path / "run")
    put(copied, {"config.yaml": (RELEASED / "config.yaml").read_text(), "rows.jsonl": '{"prompt": "a"}\n'})
    (run / "rollouts.jsonl").symlink_to(copied / "rows.jsonl")
    for folder, name in ((copied, "config.yaml"), (run, "rollouts.jsonl")):
        with pytest.raises(UserError, match=f"wrote: {folder / name};"):
            RunFolder(folder).check_own(SAVING)


@pytest.mark.slow
def test_what_a_user_has_added_to_a_run_outlasts_its_resume(ranks, llama, tmp_path):
    latest_is_best = "checkpoint.best_metric=step", "checkpoint.best_mode=max"
    run = Run(llama, tmp_path / "run", ("checkpoint.every=1", "checkpoint.keep=1", *latest_is_best))
    run.stop(ranks(1), 2)
    names = "notes.md", "logs/slurm-1.out", "best/README.md", "final/README.md", "checkpoints/step-1/a", "config.yaml"
    mine = dict.fromkeys(names, "algo: dpo\n")
    (tmp_path / "larger disk").mkdir()
    (run.folder / "final").symlink_to(tmp_path / "larger disk")
    put(run.folder, mine | {"checkpoints/step-000002/notes": "mine"})
    run.train(ranks(1))
    assert {name: (run.folder / name).read_text() for name in mine} == mine
    assert contents(run.folder / "checkpoints/kept-step-000002") == {"notes": "mine"}
    assert json.loads((run.folder / "best/selection.json").read_text())["step"] == 6
    assert (tmp_path / "larger disk/model.safetensors").exists()
    assert "batch_size: 4" in (run.folder / "report.html").read_text()
    assert earlier_result(run.config()) == run.lines()[-1]


def test_an_evaluation_adds_only_its_line_to_a_users_folder(ranks, llama, tmp_path):
    run, mine = Run(llama, tmp_path / "run", ("task=eval",)), {"metrics.jsonl": "mine\n", "rollouts.jsonl": "mine\n"}
    put(run.folder, mine)
    run.train(ranks(1))
    run.train(ranks(1))
    assert len(run.lines("eval.jsonl")) == 2
    assert {name: text for name, text in contents(run.folder).items() if name != "eval.jsonl"} == mine


def test_a_tasks_file_replaces_its_earlier_self_but_no_users_file(tmp_path):
    name = "examples.jsonl"

    def write(text):
        with RunFolder(tmp_path).replacing(name) as file:
            file.write(text)

    put(tmp_path, {"examples.jsonl": '{"row": 0, "sequences": []}\n'})  # as the first release left it
    write("first")
    write("second")
    assert (tmp_path / name).read_text() == "second"
    put(tmp_path, {name: "mine"})
    with pytest.raises(UserError, match="would overwrite"):
        write("third")
    assert (tmp_path / name).read_text() == "mine"


LINES = [b'{"step": %d, "loss": 0.5}' % step for step in (1, 2, 3, 4)]


def test_a_damaged_log_keeps_every_whole_line(tmp_path):
    damaged = LINES[0] + b"\r\n" + b"\0" * 99 + b"\n".join([*LINES[1:], b""])
    folder = RunFolder(shutil.copytree(RELEASED, tmp_path / "run"))
    (folder.path / "metrics.jsonl").write_bytes(damaged)
    folder.check_own(SAVING)
    assert sorted(line["step"] for line in folder.read("metrics.jsonl")) == [1, 2, 3, 4]
    folder.begin(compose(), {"metrics.jsonl": 3, "eval.jsonl": 3})
    assert (folder.path / "metrics.jsonl").read_bytes() == b"\n".join([*LINES[:3], b""])


def test_a_folder_whose_name_is_not_utf_8_is_refused_before_training(tmp_path):
    with pytest.raises(UserError, match="is not UTF-8"):
        RunFolder(tmp_path / "caf\udce9").check_own(SAVING)


def delete(folder, _rank):
    shutil.rmtree(folder, ignore_errors=True)  # a phase may come again


@pytest.mark.parametrize("moment", [("updating", 0), ("saving a checkpoint", 1)])
def test_a_folder_that_is_deleted_under_a_run_is_named_as_the_cause(ranks, llama, tmp_path, moment):
    run = Run(llama, tmp_path / "run", ("train.steps=1",))
    with pytest.raises(UserError, match=f"^{run.folder} was deleted or moved while the run was using it"):
        run.train(ranks(1), at={moment: partial(delete, run.folder)})
    assert not run.folder.exists()


def test_following_the_advice_on_memory_keeps_the_folder():
    config = compose(["data.path=a", "run.dir='runs/lr=1 b'"])
    with pytest.raises(RuntimeError) as raised:
        torch.empty(2**50, dtype=torch.uint8)
    advice, _, going_on = Failure.of(raised.value, config, 0).text.partition(", add ")
    assert "settings that help: a lower train.micro_tokens, sp=zigzag" in advice
    assert "Traceback" not in advice
    (setting,) = shlex.split(going_on.partition(";")[0])
    assert compose(["data.path=a", "zero=stage3", setting]).run_dir == config.run_dir
