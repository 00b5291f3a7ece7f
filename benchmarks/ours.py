"""A trial of Longrein, run as the command line would, with its defaults."""

import json
import os
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks import trial
from benchmarks.trial import LR, SAMPLES, Setup, Trial, Work, sequence_tokens
from framework import run
from framework.report.run_folder import RunFolder
from framework.system.terminal import Display


def arguments(setup: Setup, work: Work, folder: Path) -> list[str]:
    """Writes the work's rows into the folder, and gives the overrides that train on them."""
    data = folder / "rows.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for batch in work.batches for row in batch))
    online = [
        f"algo.num_generations={SAMPLES}",
        f"generation.max_new_tokens={work.new_tokens}",
        f"reward.functions=['{trial.__file__}:reward']",
    ]
    return [
        f"algo={work.algo}",
        f"model.path='{setup.model}'",
        f"model.dtype={setup.dtype}",
        f"data.path='{data}'",
        f"run.dir='{folder}/run'",
        f"train.batch_size={len(work.batches[0])}",
        f"optim.lr={LR}",
        "sampler=sequential",
        "schedule=constant",
        "checkpoint.at_end=false",
        *(online if work.new_tokens else ()),
    ]


def train(setup: Setup, work: Work, *overrides: str) -> Trial:
    """On one rank, the time that a step's reference log-probs took before the first step is added to that step."""
    scoring: list[float] = []

    def timed(_display: Display, batches: Iterable[Any], *_: Any) -> Iterator[Any]:
        for batch in batches:
            began = time.perf_counter()
            yield batch
            scoring.append(time.perf_counter() - began)

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Display, "track", timed):
        os.environ["LONGREIN_CACHE"] = folder  # or a second trial would find the reference scored
        run(*arguments(setup, work, Path(folder)), *overrides)
        logs = RunFolder(Path(folder, "run"))
        steps = list(logs.read("metrics.jsonl"))
        tokens = [sequence_tokens(batch) for batch in work.batches]
        for line in logs.read("rollouts.jsonl"):
            tokens[line["step"] - 1] += len(line["prompt_ids"]) + len(line["completion_ids"])
    seconds = [step["step_seconds"] + ahead for step, ahead in zip(steps, scoring or [0] * len(steps), strict=True)]
    return Trial(seconds[1:], tokens[1:], steps[-1]["peak_memory_bytes"])
