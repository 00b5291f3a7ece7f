"""The choice of `task=plan` against the fastest layout that an exhaustive search finds by the same estimate.

`python -m benchmarks.layouts` prints the table. The models' configs are written from their published sizes.
"""

import itertools
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import AutoConfig

from framework.cli.compose import compose
from framework.config.model import SpConfig, ZeroConfig
from framework.data.example import Continuation, Example
from framework.planning.layouts import best, layouts
from framework.planning.memory import peak_memory
from framework.planning.speed import step_speed
from framework.planning.workload import Setup
from framework.tasks.plan import planned_setup

_SIZES = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim vocab_size"
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_MODELS: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "Qwen3-30B-A3B": ("qwen3_moe", (2048, 6144, 48, 32, 4, 128, 151936), _EXPERTS),
    "Llama-3.1-8B": ("llama", (4096, 14336, 32, 32, 8, 128, 128256), {}),
    "Llama-3.1-70B": ("llama", (8192, 28672, 80, 64, 8, 128, 128256), {}),
    "Qwen3-32B": ("qwen3", (5120, 25600, 64, 64, 8, 128, 151936), {}),
    "Qwen2.5-7B": ("qwen2", (3584, 18944, 28, 28, 4, 128, 152064), {}),
    "Mistral-7B": ("mistral", (4096, 14336, 32, 32, 8, 128, 32000), {"sliding_window": 4096}),
}
# (model, whether `task.tokens` is only the longest of rows of mixed lengths, settings)
CASES = [
    ("Qwen3-30B-A3B", False, "algo=sft task.gpus=32 task.tokens=4096 train.batch_size=512"),
    ("Llama-3.1-8B", False, "algo=sft task.gpus=8 task.tokens=32768 train.batch_size=16"),
    ("Llama-3.1-70B", False, "algo=dpo task.gpus=32 task.tokens=4096 train.batch_size=224 task.network_gbps=400"),
    ("Qwen3-32B", False, "algo=sft peft=lora task.gpus=4 task.gpu_memory_gib=48 task.tokens=2048 train.batch_size=64"),
    ("Qwen2.5-7B", False, "algo=grpo generation=vllm_server task.gpus=8 task.tokens=16384 train.batch_size=8"),
    ("Mistral-7B", True, "algo=sft task.gpus=16 task.tokens=131072 train.batch_size=32 task.network_gbps=800"),
]
_SHARES = [None, *(eighths << power for power in range(6, 15) for eighths in range(8, 16))]  # from 512 to 245,760


def setup_of(model: str, mixed: bool, settings: str) -> Setup:
    model_type, sizes, more = _MODELS[model]
    values = dict(zip(_SIZES.split(), sizes, strict=True)) | more
    with tempfile.TemporaryDirectory() as folder:
        AutoConfig.for_model(model_type, max_position_embeddings=2**17, **values).save_pretrained(folder)
        setup = planned_setup(compose(["task=plan", f"model.path={folder}", *settings.split()]))
    if not mixed:
        return setup
    rows, longest = setup.config.train.batch_size, setup.workload.longest_example
    lengths = np.random.default_rng(0).lognormal(8.5, 1.2, (4, rows)).clip(2, longest).astype(int)
    lengths[0, 0] = longest
    heaviest, *steps = map(_rows, (np.sort(lengths, None)[-rows:], *lengths))
    return replace(setup, workload=replace(setup.workload, steps=steps, heaviest=heaviest, uneven=True))


def _rows(lengths: NDArray[np.int64]) -> list[Example]:
    ids = [np.broadcast_to(np.int32(row), length) for row, length in enumerate(lengths)]
    return [Example(row, own[:1], (Continuation(own[1:], np.ones(len(own) - 1, bool)),)) for row, own in enumerate(ids)]


def every_layout(setup: Setup) -> Iterator[Setup]:
    """All valid settings, without the plan's own code. `ring` and `stripe` are left out, being priced as zigzag is."""
    config, gpus, both = setup.config, setup.hardware.gpus, (False, True)
    degrees = [n for n in range(2, gpus + 1) if gpus % n == 0]
    names: Any = "zigzag", "adaptive", "llama3", "ulysses"
    variants = [SpConfig(), *(SpConfig(name=name, degree=n) for name in names for n in degrees)]
    variants += [
        SpConfig(name="hybrid", degree=n, ulysses_degree=u) for n in degrees for u in degrees if u < n and n % u == 0
    ]
    stages: Any = 1, 2, 3
    zeros = [
        ZeroConfig(stage=stage, offload_optimizer=optimizer, offload_params=params)
        for stage, optimizer, params in itertools.product(stages, both, both)
        if stage == 3 or not params
    ]
    keeps: Any = False, "auto", True
    models = [replace(config.model, gradient_checkpointing=False)]
    models += [replace(config.model, keep_attention=keep, offload_activations=on) for keep in keeps for on in both]
    for sp in variants:
        packings = {}  # most shares cut a step just as some other does
        for share in _SHARES:
            packed = replace(setup, config=replace(config, sp=sp, train=replace(config.train, micro_tokens=share)))
            step = packed.step
            sizes = tuple(pack.tokens for pack in step.packs)
            packings[
                packed.rank_tokens, packed.rank_targets, packed.chunk_share(setup.shape.layers[0]), sizes, step.repeats
            ] = packed.config
        for packed_config, zero, model in itertools.product(packings.values(), zeros, models):
            yield replace(setup, config=replace(packed_config, zero=zero, model=model))


def fastest_of_all(setup: Setup) -> tuple[float, int]:
    """The seconds of the fastest step that fits, and how many layouts were tried."""
    seconds = []
    for laid_out in every_layout(setup):
        memory = peak_memory(laid_out)
        fits = memory.peak <= setup.hardware.usable_bytes
        seconds.append(step_speed(laid_out, memory.keeping).seconds if fits else np.inf)
    return min(seconds), len(seconds)


def main() -> None:
    print(
        "| Model | Run | The plan's choice | Step, s | Over the fastest | Of layouts | Planning, s |\n"
        + "|---" * 7
        + "|"
    )
    for model, mixed, settings in CASES:
        setup, began = setup_of(model, mixed, settings), time.process_time()
        chosen, taken = best(layouts(setup)), time.process_time() - began
        assert chosen is not None
        seconds, (least, count) = chosen.speed.seconds, fastest_of_all(setup)
        run = f"`{settings}`" + ", in rows of mixed lengths" * mixed
        print(
            f"| {model} | {run} | `{chosen}` | {seconds:.1f} | {seconds / least:.3f} | {count:,} | {taken:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
