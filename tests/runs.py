"""Tiny runs on the shared ranks, which a test can stop, break and take up again."""

import json
import os
import signal
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file

from framework.cli.compose import compose
from framework.errors import Stopped
from framework.testing import tiny, tiny_rows

STEPS = 6  # six rows, four at a time, three times over
SMALL = (
    "train.epochs=3",
    "train.batch_size=4",
    "optim.lr=0.003",
    "optim.weight_decay=0.1",
    "schedule.warmup=1",
    "model.gradient_checkpointing=false",
    "zero.persistence_threshold=40",
    "zero.bucket_size=200",
)
ONLINE = "generation.max_new_tokens=5", f"reward.functions=['{tiny.__file__}:tiny_reward']"
OFFLINE_ALGOS = "sft", "dpo", "ipo", "cpo", "simpo", "orpo", "kto", "reward", "distill_offline"
GRPO = ("algo=grpo", "algo.num_generations=3", "algo.beta=0.1")


@dataclass(frozen=True)
class Run:
    model: Path
    folder: Path
    overrides: tuple = ()

    def arguments(self, *more):
        overrides = (*self.overrides, *more)
        kind = "prompts" if "algo=grpo" in overrides else "completions" if "algo=sft" in overrides else "pairs"
        data = self.folder.parent / f"{kind}.jsonl"
        if not data.exists():
            data.write_text("".join(json.dumps(row) + "\n" for row in tiny_rows(kind)))
        paths = f"model.path='{self.model}'", f"data.path='{data}'", f"run.dir='{self.folder}'"
        algos = dict(text.partition("=")[::2] for text in overrides).get("algo", "dpo").split(",")
        online = ONLINE * ("task=generate" in overrides or any(algo not in OFFLINE_ALGOS for algo in algos))
        return list({text.partition("=")[0]: text for text in (*SMALL, *online, *paths, *overrides)}.values())

    def config(self, *more):
        return compose(self.arguments(*more))

    def train(self, ranks, *more, at=None):
        """`at` maps (phase, the last whole step) to a function of the rank's number, called as that phase begins."""
        return ranks.run(on_rank, self.config(*more), at or {})

    def stop(self, ranks, step, *more):
        """The last rank alone gets a signal while `step` is under way."""
        results = self.train(ranks, *more, at={("updating", step - 1): signal_last_rank})
        assert all(f"after step {step};" in str(result) for result in results), results

    def lines(self, name="metrics.jsonl"):
        file = self.folder / name
        return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []

    def figures(self):
        measured = ("time/", "step_seconds", "peak_memory", "mfu")
        return [
            {name: value for name, value in line.items() if not name.startswith(measured) and "second" not in name}
            for line in self.lines()
        ]

    def weights(self, name="final"):
        return {k: v for file in (self.folder / name).glob("*.safetensors") for k, v in load_file(file).items()}

    def checkpoints(self):
        return sorted(path.name for path in (self.folder / "checkpoints").iterdir())

    def status(self):
        return json.loads((self.folder / "status.json").read_text())


def assert_identical(run, unbroken):
    assert [line["step"] for line in unbroken.lines()] == list(range(1, len(unbroken.lines()) + 1))
    assert run.figures() == unbroken.figures()
    for log in ("rollouts.jsonl", "eval.jsonl"):
        assert run.lines(log) == unbroken.lines(log)
    assert unbroken.weights()
    torch.testing.assert_close(run.weights(), unbroken.weights(), rtol=0, atol=0)


def signal_last_rank(rank):
    if rank == torch.distributed.get_world_size() - 1:
        os.kill(os.getpid(), signal.SIGUSR2)


@dataclass(frozen=True)
class At:
    """A callback that maps (phase, the last whole step) to a function of the rank's number."""

    functions: dict

    def on_phase(self, phase, step):
        if (phase, step) in self.functions:
            self.functions[phase, step](torch.distributed.get_rank())


def hooked(at):
    """Gives that callback to the jobs of a whole command. One in the config would make it another experiment."""
    from framework.training.job import load_job

    def loading(*arguments):
        return replace(load_job(*arguments), callbacks=(At(at),))

    return mock.patch("framework.tasks.rank.load_job", loading)


def on_rank(config, at):
    from framework.tasks.rank import checked_job, run_connected

    try:
        job = checked_job(config, torch.distributed.get_world_size(), quiet=True)
        return run_connected(replace(job, callbacks=(At(at),)), torch.device("cpu"))
    except Stopped as stop:
        return stop
