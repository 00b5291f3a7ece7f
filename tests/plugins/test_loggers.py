import json
import shutil
import socket
from collections import defaultdict
from types import SimpleNamespace
from unittest import mock

import pytest

from framework.errors import UserError
from framework.report.tracking import TrackedRun
from framework.tasks.rank import checked_job
from tests.runs import GRPO, Run

KEY, TOKEN = "0123456789abcdef" * 2 + "01234567", "hf_" + "x7" * 17


@pytest.fixture(autouse=True)
def _private_wandb(tmp_path, monkeypatch):
    """Offline; and a client that tried to connect would reach only a port of ours at which nothing listens."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        variables = {"MODE": "offline", "ERROR_REPORTING": "false", "API_KEY": KEY, "INIT_TIMEOUT": "2"}
        variables["BASE_URL"] = f"http://127.0.0.1:{closed.getsockname()[1]}"
        variables |= {f"{kind}_DIR": str(tmp_path / kind) for kind in ("CACHE", "CONFIG", "DATA", "ARTIFACT")}
        for name, value in variables.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        yield


@pytest.fixture
def fresh():
    """wandb reads the environment once in a process."""
    from framework.testing import Ranks

    with Ranks(1) as ranks:
        yield ranks


def records(run):
    """What the client has stored for syncing: a list for each attempt."""
    from wandb.proto.wandb_internal_pb2 import Record

    attempts = []
    for file in sorted(run.folder.glob("wandb/offline-run-*/*.wandb")):
        content, at, pending, found = file.read_bytes(), 7, b"", []
        while at + 7 <= len(content):  # LevelDB's log format: blocks of 32 KiB, and a header of 7 bytes for each part
            if (room := -at % 32768) < 7:
                at += room
            size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
            pending, at = pending + content[at + 7 : at + 7 + size], at + 7 + size
            if kind in (1, 4):
                found.append(Record.FromString(pending))
                pending = b""
        attempts.append(found)
    return attempts


def history(attempts):
    rows = (record.history.item for attempt in attempts for record in attempt if record.HasField("history"))
    return [{item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row} for row in rows]


@pytest.mark.slow
def test_wandb_gets_config_metrics_and_rollouts_in_one_run_across_a_resume(fresh, llama, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    secrets = f"++launcher.setup=['export WANDB_API_KEY={KEY}','login {TOKEN}']"
    settings = "logger=wandb", "logger.rollouts_every=2", "run.sweep=wide", "train.steps=3", secrets
    run = Run(llama, tmp_path / "run", (*GRPO, *settings))
    run.stop(fresh, 2)
    fresh.close()
    run.train(fresh)

    attempts = records(run)
    first, second = (next(record.run for record in attempt if record.HasField("run")) for attempt in attempts)
    assert first.run_id == second.run_id
    assert (first.run_group, first.project, first.display_name) == ("wide", "longrein", "run")
    assert {item.key: json.loads(item.value_json) for item in first.config.update}["algo"]["beta"] == 0.1
    assert [(row["_step"], row["reward"]) for row in history(attempts)] == [
        (x["step"], x["reward"]) for x in run.lines()
    ]

    (file,) = run.folder.glob(f"wandb/offline-run-*/files/{history(attempts)[0]['rollouts.path']}")
    table = json.loads(file.read_text())
    shown = [row[table["columns"].index("completion")] for row in table["data"]]
    assert shown == [line["completion"] for line in run.lines("rollouts.jsonl") if line["step"] == 1]
    for path in filter(lambda path: path.is_file(), run.folder.rglob("*")):
        assert KEY.encode() not in path.read_bytes(), path
        assert TOKEN.encode() not in path.read_bytes(), path


@pytest.mark.slow
def test_wandb_loses_the_steps_that_a_crash_lost(fresh, llama, tmp_path):
    run = Run(llama, tmp_path / "run", ("logger=wandb", "train.steps=4", "checkpoint.every=2"))
    run.stop(fresh, 3)
    fresh.close()
    shutil.rmtree(run.folder / "checkpoints/step-000003")
    run.train(fresh)
    attempts = records(run)
    first, second = (next(record.run for record in attempt if record.HasField("run")) for attempt in attempts)
    assert (second.run_id, second.branch_point.run, second.branch_point.value) == (first.run_id, first.run_id, 2)
    assert [row["_step"] for row in history(attempts[1:])] == [3, 4]


def test_where_wandb_may_not_rewind_a_new_run_gets_the_steps_that_were_kept(tmp_path):
    import wandb

    from framework_plugins.loggers.wandb import Wandb

    sent = defaultdict(list)

    def init(id=None, resume_from=None, **_):
        if resume_from:
            raise wandb.errors.CommError("rewinding is not enabled")
        return SimpleNamespace(id=id, log=lambda values, step, commit: sent[id].append((step, values["loss"])))

    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "loss": 1.0}\n')
    with mock.patch.object(wandb, "init", init):
        for first_step, losses in ((0, [0.0, 1.0, 9.0]), (2, [2.0]), (3, [3.0])):
            tracker = Wandb(TrackedRun(tmp_path, "first", None, {}, first_step, str))
            for step, loss in enumerate(losses, first_step):
                tracker.log(step, {"loss": loss}, ())
    assert list(sent.values()) == [[(0, 0.0), (1, 1.0), (2, 9.0)], [(1, 1.0), (2, 2.0), (3, 3.0)]]


def test_a_project_or_tag_that_wandb_refuses_is_refused_before_training(llama, tmp_path):
    setting = f"logger.tags=[{'a' * 65}]"
    with pytest.raises(UserError, match=f"wandb refuses {setting.partition('=')[0]} "):
        checked_job(Run(llama, tmp_path / "run").config("logger=wandb", setting), 1, quiet=True)


@pytest.mark.slow
def test_when_wandb_is_down_the_run_is_logged_offline(fresh, llama, tmp_path):
    run = Run(llama, tmp_path / "run", ("logger=wandb", "logger.mode=online", "train.steps=2"))
    run.train(fresh)
    assert [row["loss"] for row in history(records(run))] == [line["loss"] for line in run.lines()]


@pytest.mark.slow
def test_tensorboard_shows_each_step_once_after_steps_were_lost(ranks, llama, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = Run(llama, tmp_path / "run", ("logger=tensorboard", "train.steps=4", "checkpoint.every=2"))
    run.stop(ranks(1), 3)
    shutil.rmtree(run.folder / "checkpoints/step-000003")
    run.train(ranks(1))
    events = EventAccumulator(str(run.folder / "tensorboard")).Reload().Scalars("loss")
    assert [event.step for event in events] == [1, 2, 3, 4]
    assert [event.value for event in events] == pytest.approx([line["loss"] for line in run.lines()])


FLAKY = """
import time

class Flaky:
    def __init__(self, run):
        self.folder = run.folder

    def log(self, step, metrics, rollouts):
        while not (self.folder / "final").exists():
            time.sleep(0.05)
        raise ConnectionError("no route")

    def close(self, failed):
        pass
"""


def test_a_tracker_that_hangs_and_then_fails_does_not_stop_training(ranks, llama, tmp_path):
    (tmp_path / "flaky.py").write_text(FLAKY)
    run = Run(llama, tmp_path / "run", (f"logger.name='{tmp_path}/flaky.py:Flaky'", "train.steps=2"))
    run.train(ranks(1))
    assert run.status()["state"] == "finished"
    assert (run.folder / "logs/rank-0.log").read_text().count("the tracker failed (ConnectionError: no route)") == 1
