"""`algo.rollout_lag` through the real client of `generation=vllm_server`, with a stand-in server on loopback."""

import asyncio
import threading
import zlib
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from benchmarks.stand_in import StandIn, serving
from framework_plugins.generation.vllm.client import Server
from tests.online import lagged
from tests.runs import GRPO, Run, assert_identical, signal_last_rank

WEIGHT = "model.layers.0.mlp.up_proj.weight"
LAGGED = (
    *GRPO,
    "algo.rollout_lag=1",
    "train.steps=4",
    "schedule.warmup=0",
    f"reward.functions=['{lagged.__file__}:varied']",
    "train.batch_size=2",
    "generation=vllm_server",
    "generation.max_logp_gap=99",
)
EPISODES = "env=agent", f"env.function='{lagged.__file__}:agent'", "env.max_tokens=20"


def digest(folder):
    (tensor,) = (found[WEIGHT] for file in Path(folder).glob("*.safetensors") if WEIGHT in (found := load_file(file)))
    return zlib.crc32(tensor.numpy().tobytes())


@dataclass
class Watched(StandIn):
    """Its samples depend on the weights that it has loaded. It answers only while `open` is set."""

    weights: int = 0
    updates: int = 0
    closes_at: int | None = None  # the update after which it holds its answers back
    open: threading.Event = field(default_factory=threading.Event)
    sampled: dict = field(default_factory=dict)  # a sample's tokens -> the weights that gave it

    def answer(self, route, body):
        if route == "/collective_rpc":
            self.weights, self.updates = digest(body["kwargs"]["weights_path"]), self.updates + 1
        if route == "/v1/completions" and self.updates == self.closes_at:
            self.open.wait(60)
        return super().answer(route, body)

    def seed(self, body, index):
        return body["seed"] + index + self.weights

    def choice(self, body, index):
        choice = super().choice(body, index)
        self.sampled[tuple(choice["token_ids"])] = self.weights
        return choice


def train(run, ranks, *more, server=None, at=None):
    server = server or Watched(str(run.model))
    with serving(server) as url:
        try:
            return run.train(ranks, f"generation.url='{url}'", *more, at=at)
        finally:
            server.open.set()


def assert_sampled_by(run, server, expected):
    """Each step's samples came from the weights that its `policy_step` names, and these are the expected steps."""
    lines = run.lines("rollouts.jsonl")
    assert {line["step"]: line["policy_step"] for line in lines} == expected
    weights = {n: digest(run.folder / f"exports/step-{n:06d}" if n else run.model) for n in expected.values()}
    assert len(set(weights.values())) == len(weights)
    assert all(server.sampled[tuple(line["completion_ids"][:5])] == weights[line["policy_step"]] for line in lines)


@pytest.mark.slow
def test_a_signal_saves_at_once_with_a_batch_in_flight_and_the_run_resumes_exactly(ranks, llama, tmp_path):
    count, settings = 2, (*EPISODES, "zero=stage3")
    unbroken, run = (Run(llama, tmp_path / name, (*LAGGED, *settings)) for name in ("unbroken", "run"))
    train(unbroken, ranks(count), "checkpoint.export_every=1", server=(server := Watched(str(llama))))
    assert_sampled_by(unbroken, server, {1: 0, 2: 0, 3: 1, 4: 2})
    assert server.updates == 3  # the last step has nothing to sample for
    assert {"time/trainer_wait", "time/generator_wait"} < unbroken.lines()[1].keys()

    # The third step's passes begin while the server holds back the fourth batch, which it never gives.
    silent = Watched(str(llama), closes_at=3)
    results = train(run, ranks(count), server=silent, at={("updating", 2): signal_last_rank})
    assert all("after step 2;" in str(result) for result in results)
    assert (silent.updates, run.checkpoints()) == (3, ["step-000002"])
    train(run, ranks(count))
    assert_identical(run, unbroken)


@pytest.mark.slow
def test_in_longer_cycles_no_save_evaluation_or_signal_changes_a_batch_or_its_refills(ranks, llama, tmp_path):
    refills = "algo.dynamic_sampling_rounds=2", f"reward.functions=['{lagged.__file__}:half_tied']"
    overrides = *LAGGED, *refills, "algo.num_iterations=2", "train.steps=6", "data.eval_share=0.1"
    plain, busy = (Run(llama, tmp_path / name, overrides) for name in ("plain", "busy"))
    train(plain, ranks(1), "checkpoint.export_every=2", server=(server := Watched(str(llama))))
    assert_sampled_by(plain, server, {1: 0, 3: 0, 5: 2})
    assert plain.lines()[4]["dynamic_sampling/rounds"] > 0

    (stop,) = train(busy, ranks(1), server=Watched(str(llama), delay=0.2), at={("updating", 2): signal_last_rank})
    assert "after step 3;" in str(stop)
    train(busy, ranks(1), "eval.every=1", "checkpoint.every=1")
    assert busy.lines("rollouts.jsonl") == plain.lines("rollouts.jsonl")
    torch.testing.assert_close(busy.weights(), plain.weights(), rtol=0, atol=0)


class Restarting(Watched):
    """On `/restart` it forgets its weights and their label, and then gives what it has held back."""

    def answer(self, route, body):
        if route == "/restart":
            self.label, self.weights = "default", 0
            self.open.set()
        return super().answer(route, body)


def restart(url, rank):
    if rank == 0:
        asyncio.run(Server(url, 10).post("/restart"))


@pytest.mark.slow
def test_a_server_that_restarts_under_a_batch_gets_that_batchs_weights_again(ranks, llama, tmp_path):
    count, settings, step = 1, ("algo.num_iterations=2", "train.steps=6"), 3
    unbroken, run = (Run(llama, tmp_path / name, (*LAGGED, *settings)) for name in ("unbroken", "run"))
    train(unbroken, ranks(count), server=(steady := Watched(str(llama))))
    with serving(server := Restarting(str(llama), closes_at=2)) as url:
        run.train(ranks(count), f"generation.url='{url}'", at={("updating", step): partial(restart, url)})
    assert server.updates == steady.updates + 1
    assert_identical(run, unbroken)
