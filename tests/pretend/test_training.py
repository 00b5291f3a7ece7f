"""Training on the pretended device. No layer may wait for the host, and the result is the CPU's."""

import pytest

from framework.testing import tiny_model, tiny_rows, train
from tests.model import families
from tests.parity import check
from tests.runs import Run, assert_identical

OFFLOADING = "zero.offload_optimizer=true zero.offload_params=true"
RECOMPUTING = "model.gradient_checkpointing=true model.offload_activations=true"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "algo", "layout", "options"),
    [
        (2, "dpo", f"sp=zigzag zero=stage3 {OFFLOADING} {RECOMPUTING}", {}),
        (2, "sft", "sp=ulysses zero=stage2 zero.offload_optimizer=true", {}),
        (2, "dpo", f"sp=adaptive train.micro_tokens=20 model.mlp_chunk_tokens=9 {RECOMPUTING}", {}),
    ],
)
def test_in_float32_the_update_is_the_references(watched, llama, tmp_path, count, algo, layout, options):
    check(watched(count), llama, tmp_path, algo, layout, **options)


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "family", "layout"),
    [
        (1, "qwen3_moe", "zero=stage1 train.micro_tokens=60"),
        (2, "qwen3_5_text", "sp=stripe zero=stage2"),
        (2, "gpt_oss", "sp=zigzag zero=stage1"),
        (2, "granitemoehybrid", "sp=zigzag zero=stage3 model.config_overrides.output_router_logits=true"),
        (2, "qwen4_moe_text", "sp=zigzag zero=stage1 model.gradient_checkpointing=true"),
        (1, "llama", "zero=stage1 peft=qlora"),
    ],
)
def test_in_bfloat16_the_loss_and_the_gradient_are_the_cpus(watched, ranks, tmp_path, count, family, layout):
    """Here the device takes the flash operators, and the CPU a kernel of its own.

    The first update is a small one: after a large one, two roundings of it are two different models.
    """
    model, rows = families.build(family, tmp_path / "model"), tiny_rows("pairs")
    settings = "algo=simpo", "model.dtype=bfloat16", "optim.lr=0.002", "checkpoint.at_end=false", *layout.split()
    ours = train(watched(count), model, rows, tmp_path / "device", *settings)
    cpus = train(ranks(count), model, rows, tmp_path / "cpu", *settings)
    for name in ("loss", "grad_norm"):
        assert [line[name] for line in ours.metrics] == pytest.approx([line[name] for line in cpus.metrics], rel=0.03)


@pytest.mark.slow
def test_a_resumed_run_equals_an_unbroken_one(watched, llama, tmp_path):
    count = 1
    unbroken, run = (
        Run(llama, tmp_path / name, ("algo=sft", "zero=stage1", "train.steps=3")) for name in ("whole", "stopped")
    )
    unbroken.train(watched(count))
    run.stop(watched(count), 1)
    run.train(watched(count))
    assert_identical(run, unbroken)


@pytest.mark.slow
def test_a_runs_peak_memory_is_its_tensors_on_the_device(pretended, tmp_path):
    """With one short row a step, float32 Adam holds little but weights, gradients and two moments: 16 bytes each."""
    model = tiny_model(tmp_path / "model", hidden_size=256, intermediate_size=1024)
    run = Run(model, tmp_path / "run", ("algo=sft", "model.dtype=float32", "zero=stage0", "train.steps=2"))
    pretended(1).run_config(run.config("train.batch_size=1", "sampler=sequential", "checkpoint.at_end=false"))
    parameters = sum(weight.numel() for weight in run.weights().values())
    assert 16 * parameters <= run.lines()[-1]["peak_memory_bytes"] < 17 * parameters
