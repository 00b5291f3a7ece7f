"""What `algo.rollout_lag` gains, with the real client and a stand-in server that takes as long as the update."""

import random
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.ours import arguments
from benchmarks.stand_in import StandIn, serving
from benchmarks.trial import Setup, Work, spread, table
from framework import run
from framework.report.run_folder import RunFolder

_PROMPTS, _PROMPT_TOKENS, _NEW_TOKENS = 2, 64, 32


def report(setup: Setup) -> Iterator[str]:
    delay = statistics.median(step["time/update"] for step in _steps(setup, lag=0, delay=0))
    runs = {lag: _steps(setup, lag, delay) for lag in (0, 1)}
    seconds = {lag: statistics.median(step["step_seconds"] for step in steps) for lag, steps in runs.items()}
    rows = []
    for lag, steps in runs.items():
        update = statistics.median(step["time/update"] for step in steps)
        times = [
            spread([step[name] for step in steps], 2) for name in ("step_seconds", "time/update", "time/weight_sync")
        ]
        rows.append(
            [
                lag,
                f"{delay:.2f}",
                *times,
                f"{seconds[lag] / max(update, delay):.2f}",
                f"{seconds[0] / seconds[lag]:.2f}",
            ]
        )
    header = "Lag", "Server, s", "Step, s", "Update, s", "Weight sync, s", "Step / the longer of the two", "Speed-up"
    yield table(header, rows)


def _steps(setup: Setup, lag: int, delay: float) -> list[dict[str, Any]]:
    """The metrics of GRPO's steps with LoRA: not of the first, which fills the queue, nor of those that empty it."""
    draw = random.Random(0)
    batches = [
        [{"prompt_ids": draw.choices(range(8, 40), k=_PROMPT_TOKENS)} for _ in range(_PROMPTS)]
        for _ in range(1 + setup.steps + lag)
    ]
    with tempfile.TemporaryDirectory() as folder, serving(StandIn(setup.model, delay)) as url:
        # The stand-in's log-probs are not the policy's.
        server = "generation=vllm_server", f"generation.url='{url}'", "generation.max_logp_gap=1000"
        run(
            *arguments(setup, Work("grpo", batches, _NEW_TOKENS), Path(folder)),
            *server,
            "peft=lora",
            f"algo.rollout_lag={lag}",
        )
        return list(RunFolder(Path(folder, "run")).read("metrics.jsonl"))[1 : 1 + setup.steps]
