"""What each release left on disk, taken up by today's code. See `stored_runs.py`."""

import json
from pathlib import Path

import pytest
import torch

from framework.cli import run as run_task
from framework.cli.compose import compose
from framework.data.cache import preparation
from framework.training.job import load_job
from tests.parity import rows_for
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


def test_the_same_command_resumes_a_released_run_and_ends_as_the_unbroken_one(ranks, stored, capsys):
    count, step, words, run, unbroken = stored
    before, folders = run.lines(), sorted(Path("runs").iterdir())
    ranks(count).run(on_rank, compose(words), {})

    assert sorted(Path("runs").iterdir()) == folders
    assert f"resuming after step {step}," in (run.folder / "logs/rank-0.log").read_text()
    assert run.lines()[:step] == before
    assert unbroken.weights(".")
    # Another processor rounds in its own way. A step moves each weight by about 3e-3.
    torch.testing.assert_close(run.weights(), unbroken.weights("."), rtol=0, atol=1e-6)
    # Its settings are now stored in today's format, under the old name.
    assert run_task(compose(words))["step"] == unbroken.lines()[-1]["step"]
    assert "is finished" in capsys.readouterr().err
    assert sorted(Path("runs").iterdir()) == folders
    for log, key in (("metrics.jsonl", "loss"), ("eval.jsonl", "eval/loss"), ("rollouts.jsonl", "advantage")):
        assert [x[key] for x in run.lines(log)] == pytest.approx([x[key] for x in unbroken.lines(log)], abs=1e-5)


def test_the_same_command_exports_a_released_run(stored):
    _, step, words, run, unbroken = stored
    run_task(compose(["task=export", *words]))
    assert run.weights(f"exports/step-{step:06d}").keys() == unbroken.weights(".").keys()


DIGESTS = {  # by db095f4
    "sft": "fedda31d25ec423ebfbb16d1a7c6a46b6945d11856de2cc5581f22fcbec2a9b3",
    "dpo": "94318bcb3a2b852b9c88af0be9f0829ea4c27b97233311ca37af3d9f44cc0f0e",
    "kto": "7a571498fd17505665d3e73a85ce174b1b644f31600dcbd62b6e406019de0b70",
    "grpo": "09c9aebc02a7edb0de23a4bfb4dfa685a4dcc1206681204388f5ae95feb0e289",
}


@pytest.mark.parametrize("algo", DIGESTS)
def test_the_same_rows_have_the_digest_that_a_released_checkpoint_holds(llama, tmp_path, monkeypatch, algo):
    """Two sources, with some rows held out, in other chunks than that release's."""
    monkeypatch.setattr(preparation, "CHUNK_ROWS", 170)
    turns = [("user", "is {} odd?"), ("assistant", "maybe."), ("user", "well?")]
    rows = [
        {
            "prompt": [{"role": role, "content": text.format(n)} for role, text in turns],
            "chosen": "yes" * (1 + n % 5),
            "rejected": "no",
            "answer": [n % 2, None, "é"],
        }
        for n in range(600)
    ]
    sources = {tmp_path / "text.jsonl": rows, tmp_path / "ids.jsonl": rows_for(algo)}
    for file, its_rows in sources.items():
        file.write_text("".join(json.dumps(row) + "\n" for row in its_rows))
    paths = ",".join(f"'{file}'" for file in sources)
    settings = f"data.path=[{paths}]", "data.eval_share=0.1", "generation.max_new_tokens=5"
    job = load_job(compose([f"algo={algo}", f"model.path='{llama}'", *settings]), quiet=True)
    assert job.splits.train.fingerprint == DIGESTS[algo]
