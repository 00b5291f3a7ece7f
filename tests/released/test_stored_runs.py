"""What each release left on disk, taken up by today's code. See `stored_runs.py`."""

from pathlib import Path

import pytest
import torch

from framework.cli import run as run_task
from framework.cli.compose import compose
from tests.released.stored_runs import RUNS, command, copy_of
from tests.runs import Run, on_rank


@pytest.fixture(params=RUNS, ids=lambda key: "format-{}-{}".format(*key))
def stored(request, tmp_path, monkeypatch):
    """One stored run, in a copy of its record: (ranks, its last step, its command, the run, the unbroken run)."""
    version, algo = request.param
    monkeypatch.chdir(copy_of(version, tmp_path / "copy"))
    Path("stopped").rename("runs")
    (folder,) = Path("runs").glob(f"{algo}-*")
    count, step, _ = RUNS[version, algo]
    return count, step, command(version, algo), Run(Path("model"), folder), Run(Path("model"), Path("expected", algo))


def test_the_same_command_resumes_a_released_run_and_ends_as_the_unbroken_one(ranks, stored):
    count, step, words, run, unbroken = stored
    before, folders = run.lines(), sorted(Path("runs").iterdir())
    ranks(count).run(on_rank, compose(words), {})

    assert sorted(Path("runs").iterdir()) == folders
    assert f"resuming after step {step}," in (run.folder / "logs/rank-0.log").read_text()
    assert run.lines()[:step] == before
    assert unbroken.weights(".")
    # Another processor rounds in its own way. A step moves each weight by about 3e-3.
    torch.testing.assert_close(run.weights(), unbroken.weights("."), rtol=0, atol=1e-6)
    for log, key in (("metrics.jsonl", "loss"), ("eval.jsonl", "eval/loss"), ("rollouts.jsonl", "advantage")):
        assert [x[key] for x in run.lines(log)] == pytest.approx([x[key] for x in unbroken.lines(log)], abs=1e-5)


def test_the_same_command_exports_a_released_run(stored):
    _, step, words, run, unbroken = stored
    run_task(compose(["task=export", *words]))
    assert run.weights(f"exports/step-{step:06d}").keys() == unbroken.weights(".").keys()
