"""Whole steps on one real CUDA device, against stock transformers on the same device."""

import json

import pytest

from framework import run
from framework.testing import tiny
from tests.model import families
from tests.parity import rows_for
from tests.vision_models import tiny_picture, tiny_vision_model

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:a fused layer falls back")]
PLAIN = "model.fused=false"  # for most, since each family's kernels take some seconds to compile


@pytest.mark.parametrize(
    ("family", "algo", "settings"),
    [
        ("llama", "dpo", f"model.dtype=float32 zero=stage0 {PLAIN}"),
        ("llama", "dpo", "model.dtype=bfloat16 zero=stage1"),
        ("llama", "grpo", "model.dtype=bfloat16 zero=stage3 peft=lora algo.beta=0.1"),
        ("mistral", "sft", f"model.dtype=bfloat16 zero=stage2 zero.offload_optimizer=true {PLAIN}"),
        ("gemma2", "dpo", f"zero=stage3 zero.offload_params=true zero.offload_optimizer=true {PLAIN}"),
        ("llama", "sft", "model.dtype=bfloat16 model.offload_activations=true model.mlp_chunk_tokens=40"),
        ("qwen3_moe", "dpo", "model.dtype=bfloat16"),  # grouped products
        ("qwen3_moe", "sft", "model.dtype=bfloat16 peft=lora"),
        ("gpt_oss", "sft", f"model.dtype=float32 {PLAIN}"),
        ("qwen3_5_text", "grpo", f"model.dtype=bfloat16 {PLAIN}"),
    ],
)
def test_verify_passes(tmp_path, capfd, record_property, family, algo, settings):
    model = families.build(family, tmp_path / "model")
    verify(tmp_path, capfd, record_property, model, rows_for(algo), algo, settings)


def test_verify_passes_on_pictures(tmp_path, capfd, record_property):
    answers = {side: [{"role": "assistant", "content": text}] for side, text in (("chosen", "3"), ("rejected", "4 5"))}
    rows = [{"prompt": [{"role": "user", "content": "<image>1 2"}], "images": [f"{n}.png"]} | answers for n in range(4)]
    for number in range(4):
        (tmp_path / f"{number}.png").write_bytes(tiny_picture(number))
    verify(tmp_path, capfd, record_property, tiny_vision_model(tmp_path / "model", "qwen3_vl"), rows, "dpo", "")


def verify(tmp_path, capfd, record_property, model, rows, algo, settings):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    paths = f"model.path='{model}'", f"data.path='{tmp_path}/rows.jsonl'", f"run.dir='{tmp_path}/run'"
    online = f"reward.functions=['{tiny.__file__}:tiny_reward']", "generation=local", "generation.max_new_tokens=9"
    differences = run("task=verify", "launcher.nproc=1", f"algo={algo}", *paths, *online, *settings.split())
    record_property("differences", differences)
    assert "on cuda" in capfd.readouterr().err
