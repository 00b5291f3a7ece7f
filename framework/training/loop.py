"""The training loop, the same for every algorithm."""

import resource
import sys
import time

import torch

from framework.display import Display
from framework.model.export import export
from framework.run_folder import RunFolder
from framework.training.schedule import lr_factor
from framework.training.session import Session
from framework.training.tally import LOOP_KEYS
from framework.training.totals import Totals


def train(session: Session, folder: RunFolder, display: Display) -> dict[str, float]:
    """Collective. Gives the last step's metrics."""
    config, evaluation = session.job.config, session.evaluation
    metrics: dict[str, float] = {}

    def evaluate(step: int) -> dict[str, float]:
        results = evaluation.run(step)
        folder.append("eval.jsonl", [{"step": step} | results])
        display.evaluated(step, results)
        return results

    if evaluation.sets and config.eval.at_start:
        evaluate(0)
    with display.steps(session.steps) as show:
        for step in range(1, session.steps + 1):
            metrics = _take_step(session, step, folder)
            if evaluation.sets and (step == session.steps or step % (config.eval.every or session.steps) == 0):
                metrics |= evaluate(step)
            folder.append("metrics.jsonl", [metrics])
            show(metrics)
    export(session.policy, session.job.vocabulary, folder.final, config.peft.merge)
    display.note(f"saved {folder.final}")
    return metrics


def _take_step(session: Session, step: int, folder: RunFolder) -> dict[str, float]:
    config, objective, mesh, engine = session.job.config, session.job.objective, session.policy.mesh, session.engine
    assert engine is not None
    started = time.perf_counter()
    lr = config.optim.lr * lr_factor(config.schedule, step, session.steps)

    fed = session.feed.next(step)
    tally = session.passes.train(session.policy, fed.batch, engine.backward)
    grad_norm = engine.step(lr)
    sums = tally.reduce(mesh, _peak_memory(mesh.device))

    folder.append("rollouts.jsonl", fed.rollouts)
    trained = Totals(fed.batch.examples, objective.paired).of(
        ("tokens", "prompt_tokens") if objective.prompt else "tokens"
    )
    means = sums.means()
    return {
        "step": step,
        "loss": means.pop("loss"),
        "grad_norm": grad_norm,
        "lr": lr,
        "step_seconds": time.perf_counter() - started,
        "tokens": sums.tokens,
        "trained_tokens": int(trained),
        "peak_memory_bytes": sums.peak_memory,
        **means,
        **{name: value for name, value in fed.metrics.items() if name not in LOOP_KEYS},
    }


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
