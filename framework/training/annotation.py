"""What examples get ahead of the training pass: the reference's and the old policy's read-outs, and a statistic."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from framework.data.example import Continuation, Example, Logps, with_stream
from framework.errors import UserError
from framework.loss import Completions
from framework.model.head import COLUMNS, LOGP
from framework.training.engine import release_frozen
from framework.training.objective import Objective
from framework.training.records import build_record
from framework.training.reference import CachedReference

if TYPE_CHECKING:
    from framework.training.trainer import Trainer


class Scorer:
    """A trainer's passes without gradient, whose results become streams. Every method is collective."""

    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer
        self._cached: CachedReference | None = None
        # The tables of the last pass for old log-probs, which serve a statistic until the policy moves: by the step
        # and the id of a stream `old_logp`, that stream and its table.
        self._kept: dict[tuple[int, int], tuple[Logps, Logps]] = {}

    def annotated(self, examples: Sequence[Example], objective: Objective) -> tuple[Sequence[Example], Tensor | None]:
        """The examples as the loss gets them, with all that it asks for, and the step-wide statistic."""
        trainer, statistic = self._trainer, objective.statistic
        if objective.teacher:
            examples = trainer.teachers.prompts.added(examples, objective)
        examples = [example.without_forced() for example in examples]  # only now, as a teacher's prompt may quote them
        if not all("ref_logp" in c.streams for example in examples for c in example.continuations):
            examples = self.with_reference(examples, objective)
        if statistic is None or not examples:  # all of a step's samples may have failed
            return examples, None
        if statistic.probes is None:
            return step_statistic(objective, examples, self._table(examples, objective))
        probes = self.with_reference(statistic.probes(examples, trainer.spec.max_length), objective)
        table = self._table(probes, replace(objective, teacher=False, divergence=None))
        return examples, step_statistic(objective, probes, table)[1]

    def with_reference(self, examples: Sequence[Example], objective: Objective) -> Sequence[Example]:
        """The examples with the stream `ref_logp`, if the objective asks for it."""
        trainer = self._trainer
        if not objective.reference:
            return examples
        if self._cached is not None and not trainer.borrower:  # a callback's rows were not known ahead
            return with_stream(examples, "ref_logp", self._cached.logprobs(examples))
        logps = trainer.passes(objective, examples).logprobs(examples, trainer.reference)
        return with_stream(examples, "ref_logp", logps)

    def with_old(self, examples: Sequence[Example], objective: Objective) -> list[Example]:
        """The examples with the present policy's log-probs as the stream `old_logp`, and any `old_values`."""
        reused = objective.statistic is not None and objective.statistic.probes is None
        asked = objective if reused else replace(objective, entropy=False, teacher=False, divergence=None)
        tables = self._trainer.passes(asked, examples).read_outs(examples)
        logps = [[table[:, LOGP].copy() for table in own] for own in tables]
        pairs = (pair for both in zip(logps, tables, strict=True) for pair in zip(*both, strict=True))
        self._kept = {(self._trainer.step, id(pair[0])): pair for pair in pairs if reused}
        if (column := objective.read_outs.get("values")) is not None:
            examples = with_stream(examples, "old_values", [[t[:, column].copy() for t in own] for own in tables])
        return with_stream(examples, "old_logp", logps)

    def cache_reference(self, batches: Iterable[Sequence[Example]], objective: Objective) -> None:
        """Scores all that the reference will be asked, so that no second model stays in memory.

        Call it before the policy moves.
        """
        trainer = self._trainer

        def score(examples: Sequence[Example]) -> list[list[Logps]]:
            model = trainer.policy if trainer.config.reference.path is None else trainer.reference
            return trainer.passes(objective, examples).logprobs(examples, model)

        self._cached = CachedReference(trainer.spec, trainer.policy)
        for examples in batches:
            self._cached.fill(examples, score)
            if objective.statistic is not None and objective.statistic.probes is not None:
                self._cached.fill(objective.statistic.probes(examples, trainer.spec.max_length), score)
        self._cached.flush()
        if "reference" in vars(trainer):  # it was loaded only if the cache lacked something
            release_frozen(vars(trainer).pop("reference"))

    def _table(self, examples: Sequence[Example], objective: Objective) -> Tensor:
        """The head's columns for all trained tokens, under the present policy."""
        keys = [(self._trainer.step, id(c.streams.get("old_logp"))) for e in examples for c in e.continuations]
        if all(key in self._kept for key in keys):
            tables = [self._kept[key][1] for key in keys]
        else:
            tables = [table for own in self._trainer.passes(objective, examples).read_outs(examples) for table in own]
        nothing = np.zeros((0, len(COLUMNS) + objective.value_columns), np.float32)  # which may be wider than the rest
        return torch.from_numpy(np.concatenate([table for table in tables if len(table)] or [nothing]))


def step_statistic(objective: Objective, examples: Sequence[Example], table: Tensor) -> tuple[list[Example], Tensor]:
    """The examples, with the statistic's stream if it is one, and its value. They are its probes, if it has any."""
    statistic = objective.statistic
    assert statistic is not None
    assert statistic.value is not None
    plain = Objective(Completions, reference=objective.reference, entropy=objective.entropy)
    shown = plain if statistic.probes else replace(objective, prompt=False)
    found = statistic.value(build_record(shown, examples, table, None))
    if statistic.stream is None:
        return list(examples), torch.as_tensor(found)
    sides, continuations = 1 + objective.paired, [c for example in examples for c in example.continuations]
    streams: dict[Continuation, Tensor] = {}
    for side, values in zip(range(sides), found if objective.paired else [found], strict=False):
        counts = [int(c.trained.sum()) for c in continuations[side::sides]]
        if isinstance(values, Tensor) and values.shape == (sum(counts),):
            streams |= dict(zip(continuations[side::sides], values.float().split(counts), strict=True))
    if not streams.keys() >= set(continuations):
        raise UserError(
            f"the statistic is the stream {statistic.stream!r}, and has another shape; return a tensor with a value "
            "for each token, or on pairs one such tensor for each side"
        )
    given = [[streams[c].numpy() for c in example.continuations] for example in examples]
    return with_stream(examples, statistic.stream, given), torch.zeros(())
