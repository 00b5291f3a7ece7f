"""GRPO on a real model and real problems, through each back end."""

import json
from pathlib import Path

import pytest

from framework.cli.compose import compose
from framework.testing import tiny
from tests.runs import on_rank

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GSM8K = Path(__file__).parents[3] / "shared" / "data" / "gsm8k" / "train.jsonl"

pytestmark = pytest.mark.skipif(not GSM8K.exists(), reason="GSM8K is not beside the repository")


@pytest.fixture(scope="module")
def server(serve):
    yield (started := serve(MODEL))
    started.stop()


@pytest.mark.parametrize("backend", ["local", "vllm", "vllm_server"])
def test_the_gsm8k_recipe_runs_with_only_generation_changed(ranks, server, tmp_path, backend):
    rows = tmp_path / "rows.jsonl"
    rows.write_text("".join(GSM8K.read_text().splitlines(keepends=True)[:2]))
    generation = [f"generation={backend}", "generation.max_new_tokens=6"]
    if backend == "vllm_server":
        generation.append(f"generation.url={server.ready().url}")
    short = ["train.steps=2", "train.batch_size=1", "algo.num_generations=4", "sp=zigzag", "schedule.warmup=0"]
    # Six tokens solve nothing, so a second reward gives the update something to follow.
    rewards = f"reward.functions=[math,'{tiny.__file__}:tiny_reward']"
    places = [f"model.path={MODEL}", f"data.path={rows}", f"run.dir={tmp_path / 'run'}"]
    update = ["optim=sgd", "optim.lr=0.01", "model.gradient_checkpointing=false"]
    ranks(2).run(on_rank, compose(["experiment=grpo_gsm8k", *generation, *short, rewards, *places, *update]), {})

    steps = [json.loads(line) for line in (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()]
    print(backend, [metrics["sampling/sampling_logp_difference/mean"] for metrics in steps])
    assert [metrics["step"] for metrics in steps] == [1, 2]
    for metrics in steps:
        assert metrics["grad_norm"] > 0
        assert 0 <= metrics["rewards/math/mean"] <= 1
        assert metrics["sampling/sampling_logp_difference/mean"] < 1e-3
