"""`task=verify`: the first step in the chosen layout, against the same step on stock transformers."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from framework.config.training import OptimConfig
from framework.distributed.mesh import Mesh
from framework.engine.deepspeed import Engine
from framework.errors import RankError, UserError
from framework.job import Job
from framework.step.stock_step import StockStep
from framework.system.display import Display
from framework.training.session import open_session

# Relative, for (loss, gradient). A wrong scale or mask is off by a large part of the whole.
_TOLERANCES = {torch.float32: (1e-4, 1e-3), torch.bfloat16: (2e-2, 0.2)}


def run_on_rank(job: Job, mesh: Mesh) -> dict[str, float]:
    config, display = job.config, Display(mesh.rank == 0)
    if not config.model.disable_dropout or config.peft.dropout:
        raise UserError("task=verify compares two passes, which dropout would make differ; turn it off for this check")
    unmoving = replace(config, optim=OptimConfig(name="sgd", lr=0.0, max_grad_norm=0.0))
    with open_session(replace(job, config=unmoving), mesh, display, steps=1, sets={}) as session:
        engine, policy, batch = session.engine, session.policy, session.feed.next(1).batch
        assert engine is not None
        if session.passes.balancing:
            display.note("the routers' loss is left out: the plain way has one sequence at a time, and no whole step")
        passes = replace(session.passes, balancing=0.0)
        tally, ours = _gradient(engine, lambda: passes.train(policy, batch, engine.backward))
        loss = tally.reduce(mesh).means()["loss"]
        stock = StockStep(policy, session.passes, own_reference=config.reference.path is None)
        stock_loss, theirs = _gradient(engine, lambda: stock.train(batch, engine.backward))

    def norm(parts: list[Tensor]) -> float:
        squares = sum(mesh.world.gather_objects(sum(float(part.double().square().sum()) for part in parts)))
        return math.sqrt(squares / (mesh.world.size if config.zero.stage == 0 else 1))

    sizes = norm(ours), norm(theirs)
    if sizes == (0, 0):
        raise UserError("the first step has no gradient, so there is nothing to compare; raise train.batch_size")
    # A first loss on rollouts is a mean of advantages near 1 that cancel, so small losses are compared absolutely.
    differences = (
        abs(loss - stock_loss) / max(abs(stock_loss), 1.0),
        norm([a - b for a, b in zip(ours, theirs, strict=True)]) / max(sizes),
    )
    tolerances = _TOLERANCES[policy.dtype]
    display.note(f"{'':10}{'this layout':>14}{'stock':>14}{'difference':>12}{'tolerance':>12}")
    for row in zip(
        ("loss", "gradient"), (loss, sizes[0]), (stock_loss, sizes[1]), differences, tolerances, strict=True
    ):
        display.note("{:10}{:14.6g}{:14.6g}{:12.1e}{:12.0e}".format(*row))
    if not all(difference <= tolerance for difference, tolerance in zip(differences, tolerances, strict=True)):
        raise RankError(
            f"verify failed: this layout differs from the plain way by {differences[0]:.1e} in the loss and "
            f"{differences[1]:.1e} in the gradient"
        )
    display.note("verify passed, with all ranks' hooks and collectives in the same order")
    return {"loss_difference": differences[0], "gradient_difference": differences[1]}


def _gradient(engine: Engine, run: Callable[[], Any]) -> tuple[Any, list[Tensor]]:
    """What `run` gives, and this rank's pieces of the reduced gradient as the optimizer receives them."""
    pieces: list[Tensor] = []

    def keep(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        pieces.extend(parameter.grad.to("cpu", copy=True) for parameter in parameters if parameter.grad is not None)

    with engine.lockstep.with_collectives(), engine.optimizer.register_step_pre_hook(keep):
        result = run()
        engine.step(0.0)
    engine.lockstep.compare()
    return result, pieces
