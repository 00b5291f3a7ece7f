"""What a step sends and computes, and the switches that lower it."""

import gzip
import json

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from framework.errors import UserError
from framework.testing import tiny_model, train
from tests import reference
from tests.model.families import FAMILIES
from tests.runs import Run

CHECKPOINTED = "model.gradient_checkpointing=true"


def rows_of(*lengths):
    return [{"prompt_ids": [4 + n] * (length - 1), "completion_ids": [1]} for n, length in enumerate(lengths)]


def step(ranks, model, rows, folder, *settings):
    own = "algo=sft", "train.steps=1", f"train.batch_size={len(rows)}", "checkpoint.at_end=false"
    return train(ranks, model, rows, folder, *own, *settings)


@pytest.mark.slow
def test_keeping_attention_spares_one_lap_of_the_ring_and_changes_nothing(ranks, llama, tmp_path):
    kept, repeated = (
        step(ranks(2), llama, rows_of(200), tmp_path / flag, "sp=zigzag", CHECKPOINTED, f"model.keep_attention={flag}")
        for flag in ("auto", "false")
    )
    lap = 2 * 200 * (2 * 2 * 8) * 4  # layers x tokens x (keys and values) x bytes
    values = 2 * 1 * 3 * 4  # each rank's share of the one target
    assert kept.metrics[0]["sp_bytes_sent"] == (2 + 2) * lap + values  # the gradient goes all the way round
    assert repeated.metrics[0]["sp_bytes_sent"] == (3 + 2) * lap + values
    torch.testing.assert_close(kept.change, repeated.change, rtol=0, atol=0)


def test_flops_are_those_that_torch_counts_in_the_stock_model_less_its_masked_pairs(ranks, llama, tmp_path):
    rows = [{"prompt_ids": [5], "completion_ids": [6] * 299}]
    (metrics,) = step(ranks(2), llama, rows, tmp_path, "sp=ulysses").metrics
    model = reference.load(llama)
    with FlopCounterMode(display=False) as counter:
        model(input_ids=torch.tensor([[5] + [6] * 299])).logits.sum().backward()
    counts = counter.get_flop_counts()["Global"]
    assert metrics["flops"] == pytest.approx(counts[torch.ops.aten.mm] + counts[torch.ops.aten.bmm] / 2, rel=0.01)
    assert metrics["time/waiting"] >= 0
    assert "mfu" not in metrics


def test_mlp_chunks_are_refused_where_they_would_be_wrong_or_idle(ranks, llama, tmp_path):
    with pytest.raises(UserError, match="with other dropout"):
        Run(llama, tmp_path / "run").config("model.mlp_chunk_tokens=9", "peft=lora", "peft.dropout=0.1")
    routed = tiny_model(tmp_path / "model", "mixtral", **FAMILIES["mixtral"])
    with pytest.raises(UserError, match="no dense gated MLP"):
        Run(routed, tmp_path / "run").train(ranks(1), "model.mlp_chunk_tokens=9")


@pytest.mark.slow
def test_a_chosen_step_is_profiled_on_each_rank(ranks, llama, tmp_path):
    run = Run(llama, tmp_path / "run", ("train.steps=2", "run.profile=[2]"))
    run.train(ranks(2))
    files = sorted((run.folder / "profile").iterdir())
    assert [file.name for file in files] == [f"step-000002-rank-{rank}.json.gz" for rank in range(2)]
    assert "aten::mm" in {event["name"] for event in json.loads(gzip.decompress(files[1].read_bytes()))["traceEvents"]}
