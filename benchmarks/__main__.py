"""Runs Longrein and the installed TRL in turn, and measures sequence parallelism. Tables go to standard output."""

import argparse
import os
import platform
import shutil
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from itertools import chain
from pathlib import Path

from benchmarks.trial import Setup
from framework.config.model import ModelConfig
from framework.errors import UserError
from framework.system.libraries import quiet_libraries

_WORKS = ("dpo", "grpo-long", "grpo-short", "sft")
_PICTURES = ("dpo-pictures", "grpo-pictures")
_PARTS = (*_WORKS, *_PICTURES, "sharing", "sp", "memory", "planning", "overlap", "savings")
_AGAINST_BASELINE = ("episodes", "stories", "unshared")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=(*_PARTS, *_AGAINST_BASELINE))
    parser.add_argument("--data", type=Path, help="a folder of the data sets, or one file; without it, generated rows")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--model", default=ModelConfig().path)
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    parser.add_argument("--runs", type=int, default=3, help="whole runs of each comparison with TRL")
    parser.add_argument("--baseline-python", help="an interpreter that has an earlier release of Longrein installed")
    parser.add_argument("--checkpointing", nargs="+", choices=("on", "off"), default=("on", "off"))
    parser.add_argument("--micro-batch", type=int, help="TRL's; without it, each size is tried")
    given = parser.parse_args()
    parts = [part for part in _PARTS if given.data or part not in _PICTURES]
    given.only = given.only or (*parts, *(_AGAINST_BASELINE if given.baseline_python else ()))
    if set(given.only) & set(_AGAINST_BASELINE) and not shutil.which(given.baseline_python or ""):
        parser.error(f"{', '.join(_AGAINST_BASELINE)} need --baseline-python to name an interpreter")
    if set(given.only) & {"episodes", "stories", *_PICTURES} and given.data is None:
        parser.error("episodes, stories and pictures need --data")
    if min(given.steps, given.runs) < 1:
        parser.error("--steps and --runs must be 1 or more")
    if given.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    quiet_libraries()
    import torch

    from benchmarks import overlap, pictures, planning, savings, scaling, throughput, tries

    if given.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch finds no GPU")
    setup = Setup(given.model, given.device, given.dtype, given.steps, given.data, given.baseline_python)
    setup = replace(setup, checkpointing=[one == "on" for one in given.checkpointing], micro_batch=given.micro_batch)
    hardware = torch.cuda.get_device_name() if setup.device == "cuda" else platform.machine()
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "deepspeed", "trl"))
    print(f"{setup.model}, {setup.dtype}, {hardware}, {torch.get_num_threads()} threads; {versions}", flush=True)

    works = [name for name in _WORKS if name in given.only]
    others = {"sp": scaling.step_time, "memory": scaling.memory, "planning": planning.report, "overlap": overlap.report}
    others |= {"savings": savings.report, "sharing": throughput.sharing}
    others |= {name: partial(pictures.report, algos=name.split("-")[:1], runs=given.runs) for name in _PICTURES}
    others |= {"episodes": tries.episodes, "stories": tries.stories, "unshared": tries.unshared}
    summaries = [throughput.report(setup, works, given.runs)] * bool(works) + [
        others[n](setup) for n in others if n in given.only
    ]
    try:
        for table in chain(*summaries):
            print(f"\n{table}", flush=True)
    except UserError as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
