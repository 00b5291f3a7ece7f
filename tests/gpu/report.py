"""Runs pytest once for each part, so that a crash or a hang loses only that part, and gathers the outcomes.

It imports no torch, and so holds none of the GPU's memory.
"""

import getpass
import json
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path

from framework.system.redaction import redacted

ROOT = Path(__file__).parents[2]
_LIBRARIES = re.compile(
    r"longrein|torch|triton|transformers|deepspeed|peft|trl|accelerate|bitsandbytes|vllm|tilelang"
    r"|flash.*|fla.core|nvidia.nccl.*"
)
_PATH = re.compile(r"(?<![\w>/])(?:~|\.\.?)?/[^\s'\":,()]+")


@dataclass(frozen=True)
class Part:
    """Tests that share a process."""

    name: str
    seconds: float
    arguments: list  # pytest's
    needed: bool = False  # if it fails, the later parts are not run


def write_report(parts, output, rehearse=False):
    """Runs the parts, and says whether all passed. The file is rewritten after each, so an interrupt leaves one."""
    results = {part.name: {"outcome": "not run"} for part in parts}
    report = {"rehearsal": rehearse, "passed": False, "versions": _versions(), "parts": results}
    deadline = time.monotonic()
    for part in parts:
        _save(report, output)
        deadline += part.seconds
        results[part.name] = _run(part, deadline, rehearse)
        if part.needed and results[part.name]["outcome"] != "passed":
            break
    report["passed"] = all(result["outcome"] == "passed" for result in results.values())
    _save(report, output)
    return report["passed"]


def _run(part, deadline, rehearse):
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="longrein-gpu-") as folder:
        log = Path(folder, "outcomes.jsonl")
        log.touch()
        plugins = ["-p", "tests.gpu.outcomes", *["-p", "tests.gpu.rehearsal"] * rehearse]
        options = ["-m", "gpu", "-q", "--tb=short", f"--basetemp={folder}/tests", f"--outcomes={log}"]
        process = subprocess.Popen(
            [sys.executable, "-m", "pytest", *plugins, *options, *part.arguments],
            cwd=ROOT,
            env=os.environ | {"HF_HUB_OFFLINE": "1"},
            start_new_session=True,
        )
        try:
            code = process.wait(deadline - began)
            outcome = {0: "passed", 1: "failed"}.get(code, f"ended with exit code {code}")
        except subprocess.TimeoutExpired:
            outcome = "out of time"
        finally:
            with suppress(ProcessLookupError):  # its own children too, which would keep the GPU
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        tests = {entry.pop("test"): entry for entry in map(json.loads, log.read_text().splitlines())}
    return {"outcome": outcome, "seconds": round(time.monotonic() - began), "tests": tests}


def _versions():
    found = {one.name.lower(): one.version for one in distributions() if _LIBRARIES.fullmatch((one.name or "").lower())}
    return {"python": platform.python_version(), "system": platform.platform(), **dict(sorted(found.items()))}


def _save(report, output):
    output.write_text(json.dumps(_anonymous(redacted(report)), indent=1) + "\n")


def _anonymous(value, key=None):
    """The report with no path, user or host in its messages. Nothing else in it is free text."""
    if isinstance(value, dict):
        return {name: _anonymous(inner, name) for name, inner in value.items()}
    if key != "message":
        return value
    value = _PATH.sub(_inside_package, value)
    for mask, name in (("<host>", platform.node()), ("<user>", _user())):
        value = re.sub(rf"\b{re.escape(name)}\b", mask, value) if name else value
    return value


def _inside_package(path):
    _, found, rest = path[0].rpartition("-packages/")
    if found:  # first, since the environment may be inside the checkout
        return rest
    return path[0].removeprefix(f"{ROOT}/") if path[0].startswith(f"{ROOT}/") else "<path>"


def _user():
    with suppress(KeyError, OSError):  # a container's user may have no name
        return getpass.getuser()
