"""The script behind `make test-gpu`, with no GPU."""

import json
import platform
from pathlib import Path

import pytest

from tests.gpu.__main__ import parts
from tests.gpu.report import ROOT, Part, write_report

_TESTS = """
import os, platform, time, pytest
pytestmark = pytest.mark.gpu

def test_measures(record_property): record_property("rate", 3.5)
def test_fails(): raise OSError(f"{os.environ['SOME_TOKEN']} {__file__} {pytest.__file__} on {platform.node()}")
def test_crashes(): os._exit(7)
def test_hangs(): time.sleep(600)
"""


def test_the_parts_hold_every_gpu_test_and_end_within_ten_minutes():
    marked = {file for file in ROOT.glob("tests/**/test_*.py") if "mark.gpu" in file.read_text()} - {Path(__file__)}
    assert {ROOT / name for part in parts() for name in part.arguments} == marked
    assert sum(part.seconds for part in parts()) < 600


@pytest.mark.slow
def test_a_report_survives_failures_and_names_no_secret_or_path(tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "a-secret-of-some-length")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "test_it.py").write_text(_TESTS)
    chosen = [
        Part("crash", 60, [f"--rootdir={tmp_path}", str(tmp_path)], needed=True),
        Part("later", 60, [str(tmp_path)]),
    ]
    assert not write_report(chosen, tmp_path / "report.json")
    text = (tmp_path / "report.json").read_text()
    crash, later = json.loads(text)["parts"].values()
    assert (crash["outcome"], later["outcome"]) == ("ended with exit code 7", "not run")
    measures, fails, crashes = crash["tests"].values()
    assert [test["outcome"] for test in (measures, fails, crashes)] == ["passed", "failed", "did not end"]
    assert measures["rate"] == 3.5
    assert "OSError: <redacted> <path> pytest/__init__.py on <host>" in fails["message"]
    assert not any(private in text for private in (str(tmp_path), str(ROOT), "a-secret", f" {platform.node()}"))

    assert not write_report([Part("hang", 2, [str(tmp_path), "-k", "hangs"])], tmp_path / "report.json")
    assert json.loads((tmp_path / "report.json").read_text())["parts"]["hang"]["outcome"] == "out of time"


@pytest.mark.slow
@pytest.mark.long
def test_a_rehearsal_on_the_pretended_device_fills_the_report(tmp_path):
    """All parts in one process, with one case of each test."""
    files = [name for part in parts() for name in part.arguments if name.startswith("tests/gpu")]
    one_each = "chosen and 64", "resumed and stage1", "verify and mistral", "plans and lora"
    cases = " or ".join(("can_use", "product", "trl", *one_each))
    passed = write_report([Part("all", 500, [*files, "-k", cases])], tmp_path / "report.json", rehearse=True)
    report = json.loads((tmp_path / "report.json").read_text())
    assert passed, report
    figures = {name: value for test in report["parts"]["all"]["tests"].values() for name, value in test.items()}
    assert (report["rehearsal"], figures["gpu"], figures["kernel"]) == (True, "Pretended H100", "torch")
    assert {"torch", "deepspeed", "trl"} <= report["versions"].keys()
    assert {"difference", "differences", "plan", "measured", "speed_over_trl"} <= figures.keys()
    assert figures["longrein"]["mfu"] > 0
