"""DPO on a random model of Llama 3.2 1B's shape: the plan's memory against the allocator's, and speed beside TRL's."""

import json
import random
import statistics
from dataclasses import dataclass, replace

import pytest
import torch

from benchmarks import flops, ours, peer
from benchmarks.trial import Setup, Work, in_new_process
from framework import run
from framework.planning.speed import peak_flops
from framework.testing import tiny_model
from tests.gpu import rehearsal

pytestmark = pytest.mark.gpu

_KEYS = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
_PAIRS = 4  # in a step


@dataclass(frozen=True)
class Bench:
    """The model and the steps, and a way to call a function with the GPU to itself."""

    setup: Setup
    work: Work
    shape: dict
    rehearsing: bool

    def alone(self, function, *arguments):
        return (rehearsal.in_this_process if self.rehearsing else in_new_process)(function, *arguments)

    def trl(self):
        """A trial with a row at a time, and one with all. The pretended device cannot run TRL, so the CPU does."""
        setup, sizes = (replace(self.setup, device="cpu"), [1]) if self.rehearsing else (self.setup, [1, _PAIRS])
        return {size: in_new_process(peer.train, setup, self.work, peer.Batching(size)) for size in sizes}


@pytest.fixture(scope="module")
def bench(request, tmp_path_factory):
    gib = torch.cuda.get_device_properties(0).total_memory / 2**30
    rehearsing, layers = request.config.pluginmanager.has_plugin(rehearsal.__name__), 16 if gib > 36 else 4
    sizes, vocabulary, prompt, side, steps = (layers, 2048, 8192, 32, 8), 128_256, 2048, 256, 5
    if rehearsing:
        sizes, vocabulary, prompt, side, steps = (2, 256, 512, 4, 2), 2048, 64, 16, 1
    shape = dict(zip(_KEYS, sizes, strict=True), vocab_size=vocabulary, head_dim=64, tie_word_embeddings=True)

    draw, lengths = random.Random(0), {"prompt_ids": prompt, "chosen_ids": side, "rejected_ids": side}
    batches = [
        [{name: draw.choices(range(4, 44), k=length) for name, length in lengths.items()} for _ in range(_PAIRS)]
        for _ in range(1 + steps)
    ]
    described = shape | lengths | {"pairs": _PAIRS, "timed_steps": steps}
    model = tmp_path_factory.mktemp("model")
    bench = Bench(Setup(str(model), "cuda", "bfloat16", steps, None), Work("dpo", batches), described, rehearsing)
    bench.alone(build, model, shape)
    return bench


def build(folder, shape):
    with torch.device("cuda"):  # where drawing a billion numbers takes no time
        tiny_model(folder, dtype="bfloat16", initializer_range=0.02, max_position_embeddings=8192, **shape)


@pytest.mark.parametrize("peft", ["none", "lora"])
def test_the_plans_peak_is_near_the_allocators(bench, tmp_path, record_property, peft):
    gib = torch.cuda.get_device_properties(0).total_memory // 2**30
    hardware = "task=plan", "task.gpus=1", f"task.gpu_memory_gib={gib}"
    run(*hardware, *ours.arguments(bench.setup, bench.work, tmp_path), f"peft={peft}")
    chosen = json.loads((tmp_path / "run/plan.json").read_text())["chosen"]
    assert chosen, "the plan says that nothing fits"
    record_property("plan", chosen)
    trial = bench.alone(ours.train, bench.setup, bench.work, "launcher.nproc=1", f"peft={peft}", *chosen["overrides"])
    record_property("measured", {"peak_bytes": trial.peak_memory, "step_seconds": statistics.median(trial.seconds)})
    assert chosen["peak_bytes"] == pytest.approx(trial.peak_memory, rel=0.15)


def test_longrein_and_trl_take_the_same_steps(bench, record_property):
    """It records their speeds, and passes whatever those are."""
    record_property("work", bench.shape)
    best_rate = bench.alone(flops.matrix_rate, bench.setup, bench.shape["intermediate_size"])
    record_property("matrix_tflops", best_rate / 1e12)
    useful, _ = flops.of_dpo_step(bench.setup.model, bench.work.batches[0])

    peak = peak_flops(torch.device("cuda", 0), torch.bfloat16)  # the data sheet's, if the GPU is known

    def figures(trial):
        rate = useful / statistics.median(trial.seconds)
        speed = {"tokens_per_second": trial.rate, "useful_tflops": rate / 1e12, "of_matrix_rate": rate / best_rate}
        return speed | {"mfu": peak and rate / peak, "peak_bytes": trial.peak_memory}

    mine = bench.alone(ours.train, bench.setup, bench.work, "launcher.nproc=1")
    record_property("longrein", figures(mine))
    plain = bench.alone(ours.train, bench.setup, bench.work, "launcher.nproc=1", "model.fused=false")
    record_property("longrein_unfused", figures(plain))
    tried = bench.trl()
    record_property("trl", {f"micro-batch {n}": figures(one) if one else "out of memory" for n, one in tried.items()})
    theirs = max(filter(None, tried.values()), key=lambda trial: trial.rate, default=None)
    assert theirs, "TRL ran out of memory"
    record_property("speed_over_trl", mine.rate / theirs.rate)
    assert mine.tokens == theirs.tokens
