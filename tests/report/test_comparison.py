"""The page of several runs, and `task=report`."""

import subprocess
import sys
from pathlib import Path

import pytest

import framework
from framework.errors import UserError
from framework.report.html.pages import Run, by_seed, columns, comparison_page, figures, mean_curves, write_run_report
from framework.report.metrics_log import MetricNames
from framework.report.rank_log import Failure
from tests.report.test_pages import MARKUP, Page, written

STORED = Path(__file__).parents[1] / "checkpoint"  # runs of earlier releases, stopped, and some with no settings


def test_only_runs_that_differ_in_nothing_but_their_seed_are_averaged(tmp_path):
    settings = ["train.seed=0", "train.seed=1 run.notes=again checkpoint.every=3", "train.seed=2 optim.lr=0.5"]
    settings += ["train.seed=0", *(f"train.seed={n} reward.params.judge.model=private{n}" for n in (3, 4))]
    runs = [Run.read(written(tmp_path / str(n), [1.0], *own.split())[1].path) for n, own in enumerate(settings)]
    assert ["".join(run.label for run in group) for group in by_seed(runs)] == ["01", "2", "3", "4", "5"]


def test_a_mean_curve_has_the_steps_of_all_seeds_and_their_range():
    seeds = [{"x": [(1, 1), (2, 8)], "x/ci_low": [(1, -9)]}, {"x": [(1, 2)], "y": [(1, 0)]}, {"x": [(1, 6), (2, 0)]}]
    assert mean_curves(seeds) == {"x": [(1, 3)], "x/ci_low": [(1, 1)], "x/ci_high": [(1, 6)]}


def test_the_task_compares_folders_and_replaces_only_its_own_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, last in enumerate((1.0, 2.0, 3.0, 90.0)):
        _, folder = written(tmp_path / f"runs/seeds/{seed}", [9.0, last], f"train.seed={seed}")
    (folder.path / "status.json").write_text('{"state": "running"}')
    own = "optim.lr=0.5", f"data.system_prompt='{MARKUP}'", "reward.params.judge.word=UNGUESSED"
    write_run_report(written(tmp_path / "runs/[other]", [9.0, 0.25], *own)[1], str)

    for runs in ("null", "['runs/seeds/*','runs/[other]',runs/seeds/0]"):
        framework.run("task=report", f"task.runs={runs}")
        page = Page(tmp_path)
        assert all(text in page.text for text in ("5 runs", "3 of 4", "2 ± 1", "optim.lr=0.5", MARKUP))
        assert (page.best, page.tags.count("polygon")) == (["0.25", "best"], 1)
        assert "UNGUESSED" not in page.text
        assert "script" not in page.tags
    for other in ("runs/[other]/report.html", "runs/[other]/config.yaml", "runs"):
        with pytest.raises(UserError, match="was not written by task=report"):
            framework.run("task=report", f"task.output='{other}'")
    with pytest.raises(UserError, match="no run in rnus"):
        framework.run("task=report", "task.runs=[runs,rnus]")


@pytest.mark.slow
def test_runs_of_earlier_releases_are_reported_without_torch(tmp_path):
    code = f"""if True:
        import sys, framework
        framework.run("task=report", "task.runs='{STORED}/format-*'")
        framework.run("task=report", "task.runs='{STORED}/format-1/stopped/grpo-*'", "task.output=one/report.html")
        assert not {{"torch", "transformers"}} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert all(path.parent.name in Page(tmp_path).text for path in STORED.glob("format-*/*/*/metrics.jsonl"))
    assert "Samples in training" in Page(tmp_path / "one").text


def test_a_sweep_has_its_jobs_curves_and_why_any_failed(tmp_path):
    jobs = [Run.of_job("", written(tmp_path / str(n), [2.0, 0.125 * n], f"optim.lr={n}")[0], None) for n in (1, 3)]
    jobs.append(Run.of_job(f"label{MARKUP}", None, Failure(f"cause{MARKUP}")))
    (tmp_path / "report.html").write_text(comparison_page("sweep", jobs))
    page = Page(tmp_path)
    assert (page.charts, page.constants, page.tags.count("g")) == (["loss"], ["step_seconds"], 2)
    assert page.best == ["0.125", "best"]
    assert all(text in page.text for text in ("0.375", "optim.lr=3", f"label{MARKUP}", f"cause{MARKUP}"))
    assert "script" not in page.tags


def test_online_runs_are_judged_by_rewards_speed_and_memory_and_not_by_their_loss():
    def job(reward, seconds):
        last = {"loss": -reward, "reward": reward, "eval/reward": reward, "eval/pass@1": 0.1, "eval/pass@2": 0.2}
        last |= {
            "eval/pass@16": 0.9,
            "unshared_tokens": 60,
            "step_seconds": seconds,
            "peak_memory_bytes": seconds * 2**30,
        }
        return [figures({name: [(1, value)] for name, value in last.items()}, MetricNames.of({}))]

    table = columns([job(0.5, 2), job(0.7, 3), job(0.9, 1)], finished=[True, True, False])
    assert [(column.name, column.values[0], column.best) for column in table] == [
        ("eval/reward", 0.5, {1}),
        ("reward", 0.5, {1}),
        ("eval/pass@1", 0.1, set()),
        ("eval/pass@16", 0.9, set()),
        ("tokens/s", 30, {0}),
        ("peak GiB", 2, {0}),
    ]
