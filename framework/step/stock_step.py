"""A step on stock transformers, for `task=verify` to compare with.

The forward pass sees one whole sequence at a time, and the loss one pair or sequence. It uses no pack, layout, plan,
exchange or kernel of ours, and not our LM head.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from framework.data.example import Continuation, Example
from framework.model.attention import as_stock
from framework.model.divergence import divergence
from framework.model.head import LOGP
from framework.model.runner import ModelRunner
from framework.step.passes import Batch, Passes
from framework.step.tally import Tally
from framework.step.totals import Totals


@dataclass(frozen=True)
class StockStep:
    """Computes a step's gradient the slow, obvious way."""

    policy: ModelRunner
    passes: Passes
    own_reference: bool  # the policy has not moved, so it is its reference

    def train(self, batch: Batch, backward: Callable[[Tensor], None]) -> float:
        """Gives the loss, and leaves the gradient spread over the ranks. Collective."""
        objective, world = self.passes.records.objective, self.policy.mesh.world
        tally = Tally(Totals(batch.examples, objective.paired, objective.groups), objective.paired)
        units, total = list(_units(batch.examples, objective.paired, objective.groups)), 0.0
        with as_stock(self.policy.scorer.model):
            for first in range(0, len(units), world.size):
                # A rank with nothing left repeats the last unit with a weight of zero.
                unit, weight = units[min(first + world.index, len(units) - 1)], float(first + world.index < len(units))
                # Ranks run equally many passes, so one with a shorter conversation repeats a sequence to no effect.
                most = max(len(other.continuations) for other in units[first : first + world.size])
                own = len(unit.continuations)
                padded = [*unit.continuations, *unit.continuations[:1] * (most - own)]
                with self.policy.frozen():
                    values = [self._values(unit, c).requires_grad_() for c in padded][:own]
                loss = self._loss(unit, values, batch.statistic, tally) * weight
                total += loss.item()
                pulls = torch.autograd.grad(loss, values, materialize_grads=True)
                for continuation, pull in zip(padded, [*pulls, *[0 * pulls[0]] * (most - own)], strict=True):
                    backward((self._values(unit, continuation) * pull).sum())
        return sum(world.gather_objects(total))

    def _values(self, unit: Example, continuation: Continuation) -> Tensor:
        """The read-outs of a continuation's trained tokens, and then the prompt's if the loss asks."""
        device = self.policy.mesh.device
        ids = torch.from_numpy(np.concatenate([unit.prompt, continuation.ids], dtype=np.int64)).to(device)
        if self.passes.records.objective.scores:
            return self.policy.forward(ids[None], None, None, ids.new_full((1,), len(ids) - 1))
        targets = len(unit.prompt) + np.flatnonzero(continuation.trained)
        if self.passes.records.objective.prompt and continuation is unit.continuations[0]:
            targets = np.concatenate([targets, np.arange(1, unit.prompt_targets + 1)])
        places = torch.from_numpy(targets).to(device)
        logp = (self.policy.forward(ids[None], None, None, places - 1) / self.passes.temperature).log_softmax(1)
        picked = logp.gather(1, ids[places, None])[:, 0]
        columns = [picked, (picked == logp.amax(1)).float(), -(logp.exp() * logp).sum(1)]
        if (teachers := self.passes.teachers) is not None:
            # Every rank runs every teacher, since another's row may need it.
            logits = {teacher: _stock_logits(teacher, ids, places) for teacher in teachers.models.values()}
            theirs = (logits[teachers.of(unit)][:, : logp.shape[1]] / self.passes.temperature).log_softmax(1)
            beta = self.passes.records.objective.divergence or 0.0
            columns += [theirs.gather(1, ids[places, None])[:, 0], divergence(logp, theirs, beta)]
        return torch.stack(columns, dim=1)

    def _loss(self, unit: Example, values: Sequence[Tensor], statistic: Tensor | None, tally: Tally) -> Tensor:
        counts = [int(c.trained.sum()) for c in unit.continuations]
        own = [part[:count] for part, count in zip(values, counts, strict=True)]
        # What stands for the unmoved policy is taken from this pass, or its rounding would count as a move.
        continuations = []
        for continuation, part in zip(unit.continuations, own, strict=True):
            logp = part[:, LOGP].detach().cpu().numpy()
            reference = logp if self.own_reference else continuation.ref_logp
            continuations.append(replace(continuation, ref_logp=reference, old_logp=logp))
        examples = [replace(unit, continuations=tuple(continuations))]
        record = self.passes.records.build(examples, torch.cat([*own, values[0][counts[0] :]]), statistic)
        return tally.add(self.passes.records.objective.loss(record), len(record))


def _stock_logits(model: ModelRunner, ids: Tensor, places: Tensor) -> Tensor:
    with model.frozen(), as_stock(model.scorer.model):
        return model.forward(ids[None], None, None, places - 1)


def _units(examples: Sequence[Example], paired: bool, grouped: bool) -> Iterator[Example]:
    for example in examples:
        trained = [place for place, c in enumerate(example.continuations) if c.trained.any()]
        if paired:
            yield example
        elif example.first_turn is None and not grouped:
            yield from (example.part([place]) for place in trained)
        elif trained:
            yield example.part(trained)
