"""Repeats a finished DPO run in TRL, on the same tokens in the same order, and judges both on its held-out pairs.

python -m benchmarks.preference RUN_DIR
"""

import argparse
import json
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import peer
from benchmarks.rows import as_row
from benchmarks.trial import Row, Setup, Work, sides, table
from framework.cli.compose import compose
from framework.config.training import ScheduleConfig
from framework.report.run_folder import RunFolder
from framework.system.libraries import quiet_libraries, quiet_prints, quiet_weight_bars

_RESAMPLES = 10_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    run = parser.parse_args().run
    quiet_libraries()
    quiet_weight_bars()
    from transformers import AutoModelForCausalLM

    from framework.training.job import load_job

    config = compose([str(run / "config.yaml")])
    if config.algo.name != "dpo" or config.schedule != ScheduleConfig(name="constant") or config.peft.name != "none":
        parser.error("the run must have algo=dpo, schedule=constant, no warm-up and no adapter")
    job = load_job(config, quiet=True)
    order, beta = job.order(), config.algo.options["beta"]
    work = Work("dpo", [list(map(as_row, order.batch(step))) for step in range(job.steps(order))])
    held_out = [as_row(example) for dataset in job.splits.eval.values() for example in dataset]
    if not held_out or len(set(map(len, work.batches))) > 1:
        parser.error("the run must have an evaluation set, and no short batch")

    same = {"learning_rate": config.optim.lr, "beta": beta, "max_grad_norm": config.optim.max_grad_norm}
    same |= {"weight_decay": config.optim.weight_decay, "adam_epsilon": config.optim.eps}
    same |= dict(zip(("adam_beta1", "adam_beta2"), config.optim.betas, strict=True))
    same |= {"gradient_checkpointing": config.model.gradient_checkpointing, "logging_steps": 1}
    setup = Setup(config.model.path, "cpu", "float32", len(work.batches), None)
    with tempfile.TemporaryDirectory() as folder, quiet_prints():
        trainer = peer.build(setup, work, peer.Batching(math.gcd(config.train.batch_size, 2)), folder, **same)
        trainer.train()
    start = _margins(trainer.ref_model, held_out)
    models = {"Longrein": AutoModelForCausalLM.from_pretrained(run / "final"), "TRL": trainer.model}
    rewards = {name: beta * (_margins(model, held_out) - start) for name, model in models.items()}

    prompts = np.unique([json.dumps(row["prompt_ids"]) for row in held_out], return_inverse=True)[1]
    lines = [(name, _interval(x > 0, prompts), f"{np.logaddexp(0, -x).mean():.4f}") for name, x in rewards.items()]
    print(table((f"{len(held_out)} pairs of {prompts.max() + 1} prompts", "Accuracy (95%)", "Loss"), lines))
    ours = [line["loss"] for line in RunFolder(run).read("metrics.jsonl")]
    gap = max(abs(loss - logged["loss"]) for loss, logged in zip(ours, trainer.state.log_history, strict=False))
    print(f"\nThe training losses differ by at most {gap:.1e}.")


def _margins(model: Any, rows: Sequence[Row]) -> np.ndarray:
    """The chosen side's log-probability less the rejected one's, by the stock model on one sequence at a time."""
    import torch

    @torch.no_grad()
    def logp(prompt: list[int], side: list[int]) -> float:
        logits = model.eval()(torch.tensor([prompt + side[:-1]]), use_cache=False, logits_to_keep=len(side)).logits[0]
        return -torch.nn.functional.cross_entropy(logits, torch.tensor(side), reduction="sum").item()

    chosen, rejected = np.array([[logp(row["prompt_ids"], side) for side in sides(row)] for row in rows]).T
    return chosen - rejected


def _interval(right: np.ndarray, prompts: np.ndarray) -> str:
    """A bootstrap over prompts, since pairs that share one also share answers."""
    hits, counts = np.bincount(prompts, right), np.bincount(prompts)
    drawn = np.random.default_rng(0).integers(len(counts), size=(_RESAMPLES, len(counts)))
    low, high = np.percentile(hits[drawn].sum(1) / counts[drawn].sum(1), [2.5, 97.5])
    return f"{right.mean():.3f} ({low:.2f} to {high:.2f})"


if __name__ == "__main__":
    main()
