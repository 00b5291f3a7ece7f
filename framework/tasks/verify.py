"""`task=verify`: the first step in the chosen layout, against the same step on stock transformers."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from framework.config.training import OptimConfig
from framework.data.example import Continuation, Example
from framework.data.picture import PICTURE
from framework.errors import RankError, UserError
from framework.model.adapter import head_of
from framework.model.attention import as_stock
from framework.model.head import LOGP, divergence
from framework.model.runner import ModelRunner
from framework.online.episodes.episode import joined_inputs
from framework.parallel.layout import TokenLayout
from framework.parallel.mesh import Mesh
from framework.parallel.shard import PictureShare
from framework.system.terminal import Display
from framework.tasks.session import open_session
from framework.training.accumulator import LossAccumulator
from framework.training.engine import Engine
from framework.training.job import Job
from framework.training.objective import Objective
from framework.training.records import build_record
from framework.training.teachers import as_teacher_reads
from framework.training.trainer import Trainer


class StockStep:
    """Computes a step's gradient the slow, obvious way, on stock transformers.

    The forward pass sees one whole sequence at a time, and the loss one pair or sequence. It uses no pack, layout,
    plan, exchange or kernel of ours, and not our LM head.
    """

    def __init__(self, trainer: Trainer, objective: Objective) -> None:
        self.policy, self.engine, self.objective = trainer.policy, trainer.engine, objective
        self.teachers = trainer.teachers if objective.teacher else None
        self.own_reference = trainer.config.reference.path is None  # the policy has not moved, so it is its reference

    def train(self, examples: Sequence[Example], statistic: Tensor | None, scale: float) -> float:
        """Gives the loss times `scale`, and leaves the gradient spread over the ranks. Collective."""
        objective, world, sums = self.objective, self.policy.mesh.world, LossAccumulator(self.objective, examples)
        units, total = list(_units(examples, objective.paired, objective.groups)), 0.0
        with as_stock(self.policy.model):
            for first in range(0, len(units), world.size):
                # A rank with nothing left repeats the last unit with a weight of zero.
                unit, weight = units[min(first + world.index, len(units) - 1)], float(first + world.index < len(units))
                # Ranks run equally many passes, so one with a shorter conversation repeats a sequence to no effect.
                most = max(len(other.continuations) for other in units[first : first + world.size])
                own = len(unit.continuations)
                padded = [*unit.continuations, *unit.continuations[:1] * (most - own)]
                with self.policy.frozen():
                    values = [self._values(unit, c).requires_grad_() for c in padded][:own]
                again = self._values(unit, padded[0])  # the loss's own module takes its gradient through this pass
                loss = self._loss(unit, values, statistic, sums) * weight * scale
                total += loss.item()
                first_pull, *pulls = torch.autograd.grad(loss, values, retain_graph=True, materialize_grads=True)
                self.engine.backward((again * first_pull).sum() + loss)
                for continuation, pull in zip(padded[1:], pulls + [0 * first_pull] * (most - own), strict=True):
                    self.engine.backward((self._values(unit, continuation) * pull).sum())
        return sum(world.gather_objects(total))

    def _values(self, unit: Example, continuation: Continuation) -> Tensor:
        """The read-outs of a continuation's trained tokens, and then the prompt's if the loss asks."""
        device = self.policy.mesh.device
        ids = torch.from_numpy(np.concatenate([unit.prompt, continuation.ids], dtype=np.int64)).to(device)
        given = self._given(unit, continuation)
        if self.objective.scores:
            return torch.column_stack(self._forward(ids, ids.new_full((1,), len(ids) - 1), given))
        targets = len(unit.prompt) + np.flatnonzero(continuation.trained)
        if self.objective.prompt and continuation is unit.continuations[0]:
            targets = np.concatenate([targets, unit.prompt_places])
        places = torch.from_numpy(targets).to(device)
        taught = self._taught(unit, continuation, ids, places)  # first, since a teacher may be the policy's own model
        own, *of_loss = self._forward(ids, places - 1, given)
        logp = (own / self.objective.temperature).log_softmax(1)
        picked = logp.gather(1, ids[places, None])[:, 0]
        columns = [picked, (picked == logp.amax(1)).float(), -(logp.exp() * logp).sum(1)]
        if taught is not None:
            theirs = (taught[:, : logp.shape[1]] / self.objective.temperature).log_softmax(1)
            beta = self.objective.divergence or 0.0
            columns += [theirs.gather(1, ids[places, None])[:, 0], divergence(logp, theirs, beta)]
        return torch.column_stack(columns + of_loss)

    def _forward(self, ids: Tensor, predictors: Tensor, given: dict[str, Any]) -> list[Tensor]:
        """The stock logits and, if a loss has parameters, its head's outputs on the states that the LM head reads."""
        owned, of_loss = self.policy.module.loss, list[Tensor]()

        def beside(_: Any, inputs: tuple[Tensor, ...], logits: Tensor) -> None:
            if owned is not None:
                states = inputs[0].flatten(0, -2)
                states = states if len(states) == len(predictors) else states[predictors]
                of_loss.append(owned(states, logits.new_zeros(len(states), 0, dtype=torch.float32)))

        with head_of(self.policy.model).register_forward_hook(beside):
            return [self.policy.forward(ids[None], None, None, predictors, **given), *of_loss]

    def _taught(self, unit: Example, continuation: Continuation, ids: Tensor, places: Tensor) -> Tensor | None:
        """The teacher's logits for the tokens at `places`. Each rank runs all teachers, which others' rows need."""
        if (teachers := self.teachers) is None:
            return None
        seen = as_teacher_reads(unit, continuation)
        theirs = torch.from_numpy(np.concatenate([seen.prompt, seen.continuations[0].ids], dtype=np.int64)).to(ids)
        given, places = self._given(seen, seen.continuations[0]), places + len(theirs) - len(ids)
        logits = {teacher: _stock_logits(teacher, theirs, places, given) for teacher in teachers.models.values()}
        return logits[teachers.of(unit)]

    def _given(self, unit: Example, continuation: Continuation) -> dict[str, Any]:
        """A whole sequence's inputs. Its pictures go through our tower, which keeps ZeRO's ranks in step."""
        device, pictures = self.policy.mesh.device, None
        streams = dict(joined_inputs((unit.inputs, len(unit.prompt)), (continuation.inputs, len(continuation.ids))))
        stream = streams.pop(PICTURE, np.zeros((0, 2), np.int64))
        inputs = {name: own[None] for name, own in streams.items()}
        if self.policy.tower is not None:
            inputs |= self.policy.tower.stock_inputs(stream, unit.pictures)
            alone = TokenLayout(torch.zeros(len(stream), dtype=torch.long), 1)
            pictures = PictureShare.of(torch.from_numpy(stream), unit.pictures, alone, Mesh(device))
        return {
            "inputs": {name: torch.from_numpy(x).to(device).long() for name, x in inputs.items()},
            "features": pictures,
        }

    def _loss(self, unit: Example, values: Sequence[Tensor], statistic: Tensor | None, sums: LossAccumulator) -> Tensor:
        counts = [int(c.trained.sum()) for c in unit.continuations]
        own = [part[:count] for part, count in zip(values, counts, strict=True)]
        # What stands for the unmoved policy is taken from this pass, or its rounding would count as a move.
        continuations = []
        for continuation, part in zip(unit.continuations, own, strict=True):
            logp = part[:, LOGP].detach().cpu().numpy()
            unmoved = dict.fromkeys(["old_logp", *["ref_logp"] * self.own_reference], logp)
            continuations.append(replace(continuation, streams={**continuation.streams, **unmoved}))
        examples = [replace(unit, continuations=tuple(continuations))]
        table, owned = torch.cat([*own, values[0][counts[0] :]]), self.policy.module.loss
        record = build_record(self.objective, examples, table, statistic, owned and owned.module(shared=False))
        return sums.add(self.objective.terms(record), len(record))


def _stock_logits(model: ModelRunner, ids: Tensor, places: Tensor, given: dict[str, Any]) -> Tensor:
    with model.frozen(), as_stock(model.model):
        return model.forward(ids[None], None, None, places - 1, **given)


def _units(examples: Sequence[Example], paired: bool, grouped: bool) -> Iterator[Example]:
    for example in examples:
        trained = [place for place, c in enumerate(example.continuations) if c.trained.any()]
        if paired:
            yield example
        elif example.first_turn is None and not grouped:
            yield from (example.part([place]) for place in trained)
        elif trained:
            yield example.part(trained)


# Relative, for (loss, gradient). A wrong scale or mask is off by a large part of the whole.
_TOLERANCES = {torch.float32: (1e-4, 1e-3), torch.bfloat16: (2e-2, 0.2)}


def run_on_rank(job: Job, mesh: Mesh) -> dict[str, float]:
    config, display = job.config, Display(mesh.rank == 0)
    if not config.model.disable_dropout or config.peft.dropout:
        raise UserError("task=verify compares two passes, which dropout would make differ; turn it off for this check")
    # A warm-up would leave the policy without a gradient.
    algo = replace(config.algo, critic_warmup=0, critic_lr=None)
    optim = OptimConfig(name="sgd", lr=0.0, max_grad_norm=0.0)
    with open_session(replace(job, config=replace(config, optim=optim, algo=algo)), mesh, display, 1, {}) as session:
        trainer, engine = session.trainer, session.trainer.engine
        if trainer.balancing:
            display.note("the routers' loss is left out: the plain way has one sequence at a time, and no whole step")
        trainer.balancing = 0.0
        rows = list(map(_without_grammars, session.loader.next(1, session.objective).examples))
        losses = [(session.objective, rows, 1.0)]
        losses += [(own, order.batch(0), algo.also[name].weight) for name, (own, order) in session.further.items()]
        parts = [(own, *trainer.scorer.annotated(rows, own), weight) for own, rows, weight in losses]
        with _gradient(engine) as ours:
            loss = sum(weight * trainer.forward_backward(rows, own, weight)["loss"] for own, rows, _, weight in parts)
        with _gradient(engine) as theirs:
            stock_loss = sum(StockStep(trainer, own).train(rows, value, weight) for own, rows, value, weight in parts)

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
    tolerances = _TOLERANCES[trainer.policy.dtype]
    display.note(f"{'':10}{'this layout':>14}{'stock':>14}{'difference':>12}{'tolerance':>12}")
    columns = ("loss", "gradient"), (loss, sizes[0]), (stock_loss, sizes[1]), differences, tolerances
    for row in zip(*columns, strict=True):
        display.note("{:10}{:14.6g}{:14.6g}{:12.1e}{:12.0e}".format(*row))
    if not all(difference <= tolerance for difference, tolerance in zip(differences, tolerances, strict=True)):
        raise RankError(
            f"verify failed: this layout differs from the plain way by {differences[0]:.1e} in the loss and "
            f"{differences[1]:.1e} in the gradient"
        )
    display.note("verify passed, with all ranks' hooks and collectives in the same order")
    return {"loss_difference": differences[0], "gradient_difference": differences[1]}


def _without_grammars(example: Example) -> Example:
    """The example as if it had been sampled freely. The plain way has no masks, so no log-prob under one may stay."""

    def free(c: Continuation) -> Continuation:
        streams = {name: own for name, own in c.streams.items() if not name.endswith("_logp")}
        return replace(c, streams=streams, constrained=())

    if not any(c.constrained for c in example.continuations):
        return example
    return replace(example, continuations=tuple(map(free, example.without_forced().continuations)))


@contextmanager
def _gradient(engine: Engine) -> Iterator[list[Tensor]]:
    """Gives a list, which at the end has this rank's pieces of the reduced gradient as the optimizer receives them."""
    pieces: list[Tensor] = []

    def keep(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        pieces.extend(parameter.grad.to("cpu", copy=True) for parameter in parameters if parameter.grad is not None)

    with engine.lockstep.with_collectives(), engine.optimizer.register_step_pre_hook(keep):
        yield pieces
        engine.step(0.0)
    engine.lockstep.compare()
