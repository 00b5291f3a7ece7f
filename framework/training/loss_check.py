"""Refuses a loss whose gradient would depend on the layout, by trying it on a few rows that are cut in several ways.

Start-up makes those rows up. A loss that fails on them is tried on the first rows of every real batch instead.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from framework.data.example import Continuation, Example, Logps
from framework.errors import UserError, first_line
from framework.loss import Groups
from framework.model.head import COLUMNS, IS_GREEDY, LOGP
from framework.step.advantages import advantages_of, with_advantage
from framework.step.objective import Objective
from framework.step.passes import Batch
from framework.step.records import RecordBuilder
from framework.step.tally import Tally
from framework.step.totals import Totals

_ROWS = 3
_MOST_SAMPLES = 64  # in a made-up group
_REMEDY = (
    "so it would depend on the layout; let each value depend on its own sequence or pair alone (no .mean() or len() of "
    "the record, and no other sample of its group), and leave counts to Term(per=)"
)


class _LossError(Exception):
    """The loss has raised, or has no finite gradient. Made-up rows may be to blame."""


def check_loss(records: RecordBuilder, across_packs: bool = True) -> bool:
    """Checks the loss on made-up rows, and gives whether it could run on them. If not, call `check_batch`."""
    draw, ran = np.random.default_rng(0), True
    for examples in _made_up(records, draw):
        try:
            _Trial.of(records, examples, draw).check(examples, across_packs)
        except _LossError:
            ran = False
    return ran


def check_batch(records: RecordBuilder, batch: Batch) -> None:
    """Checks the loss on a real batch's first rows. If it fails on those too, that failure ends the run."""
    examples = [example for example in batch.examples if any(c.trained.any() for c in example.continuations)][:_ROWS]
    if not examples:
        return
    try:
        _Trial.of(records, examples, np.random.default_rng(0), batch.statistic).check(examples)
    except _LossError as error:
        if error.__cause__ is not None:  # a gradient that is not finite is the loop's to count, and to skip
            raise error.__cause__ from None


def ignores_sampler(records: RecordBuilder) -> bool:
    """Whether a loss on rollouts has the same gradient on made-up rows whatever the generator's log-probs were."""
    draw, tried, failure = np.random.default_rng(0), False, None
    for examples in _made_up(records, draw):
        # As in a cycle's first step, the old policy is the policy, so that no ratio is clipped.
        versions = [
            [
                replace(
                    e, continuations=tuple(replace(c, old_logp=None, sampler_logp=drawn(c)) for c in e.continuations)
                )
                for e in examples
            ]
            for drawn in (lambda c: None, lambda c: c.sampler_logp)
        ]
        try:
            fresh, stale = (_Trial.of(records, own, np.random.default_rng(0)).gradient([own]) for own in versions)
        except _LossError as error:
            failure = error
            continue
        if not torch.equal(fresh, stale):
            return False
        tried |= bool(fresh.any())
    if failure is not None and not tried:
        raise UserError(
            f"the loss fails on made-up rows ({failure}), so it cannot be shown to correct for algo.rollout_lag; let "
            "it take any samples, or remove the lag"
        )
    return tried


@dataclass(frozen=True)
class _Trial:
    """A step of a few rows, with made-up values of the head: a table for each continuation and each prompt."""

    records: RecordBuilder
    totals: Totals
    values: dict[Continuation, Tensor]
    prompts: dict[int, Tensor]  # by the identity of an example's prompt, which its parts share
    statistic: Tensor | None

    @classmethod
    def of(
        cls,
        records: RecordBuilder,
        examples: Sequence[Example],
        draw: np.random.Generator,
        statistic: Tensor | None = None,
    ) -> "_Trial":
        def drawn(targets: int, near: Logps | None = None) -> Tensor:
            table = draw.random((targets, len(COLUMNS))) * [-1, 1, 1, -1, 1]
            table[:, IS_GREEDY] = table[:, IS_GREEDY].round()
            if near is not None:  # or the ratio of a long sequence would overflow
                table[:, LOGP] = near + table[:, LOGP] / max(targets, 1)
            return torch.tensor(table, dtype=torch.float32, requires_grad=True)

        objective, continuations = records.objective, [c for example in examples for c in example.continuations]
        values = {
            c: drawn(int(c.trained.sum()), c.ref_logp if c.old_logp is None else c.old_logp) for c in continuations
        }
        prompts = {id(example.prompt): drawn(example.prompt_targets) for example in examples}
        if objective.statistic is not None and statistic is None:
            with _blaming_the_rows():  # the rows stand in for the probes
                statistic = records.statistic(examples, torch.cat([values[c] for c in continuations]).detach())
        return cls(records, Totals(examples, objective.paired, objective.groups), values, prompts, statistic)

    def check(self, examples: Sequence[Example], across_packs: bool = True) -> None:
        """Calls the loss with all rows in one pack, and then, with `across_packs`, cut in two ways."""
        objective, whole = self.records.objective, self.gradient([examples], must_learn=True)
        cuts = [examples[:1], examples[1:]], [[part] for part in _parts(examples, objective)]
        try:
            gradients = [self.gradient([pack for pack in packs if pack]) for packs in cuts if across_packs]
        except _LossError as error:
            raise UserError(f"the loss fails once the rows are cut into packs ({error}), {_REMEDY}") from error
        if any((whole - cut).norm() > 1e-3 * whole.norm() for cut in gradients):
            promise = "; sums_tokens=True also promises that a conversation may be cut" * objective.sums_tokens
            raise UserError(f"the loss's gradient changes with how the rows are cut into packs, {_REMEDY}{promise}")

    def gradient(self, packs: Sequence[Sequence[Example]], must_learn: bool = False) -> Tensor:
        """The gradient of the step's loss in all the values, when the step is cut into these packs."""
        tally = Tally(self.totals, self.records.objective.paired)
        loss = torch.stack([self._share(examples, tally) for examples in packs]).sum()
        leaves = [*self.values.values(), *self.prompts.values()]
        if loss.requires_grad:
            gradient = torch.cat(torch.autograd.grad(loss, leaves, materialize_grads=True))
            if not gradient.isfinite().all():
                raise _LossError("its gradient is not finite")
            return gradient
        if must_learn:
            raise UserError("the loss does not depend on the policy's log-probs, so nothing would be learnt")
        return torch.zeros_like(torch.cat(leaves))

    def _share(self, examples: Sequence[Example], tally: Tally) -> Tensor:
        objective = self.records.objective
        values = [self.values[c] for example in examples for c in example.continuations]
        values += [self.prompts[id(e.prompt)][: e.prompt_targets] for e in examples if objective.prompt]
        record = self.records.build(examples, torch.cat(values), self.statistic)
        with _blaming_the_rows():
            terms = objective.loss(record)
        return tally.add(terms, len(record))


@contextmanager
def _blaming_the_rows() -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise _LossError(first_line(error)) from error


def _made_up(records: RecordBuilder, draw: np.random.Generator) -> Iterator[list[Example]]:
    """The examples of some steps, of the kind that the loss trains on."""
    objective = records.objective
    samples = min(records.algo.num_generations, _MOST_SAMPLES) if objective.online else 2
    lengths = np.array(
        [[1 if place % 2 or objective.scores else 2 + row for place in range(samples)] for row in range(_ROWS)]
    )
    graded = draw.random(lengths.shape)
    for rewards in (graded, (graded > graded.mean(1, keepdims=True)) * 1.0)[: 1 + objective.online]:
        advantages = _advantages(records, rewards, lengths, draw) if objective.online else [0.0] * rewards.size
        examples = []
        for row in range(_ROWS):
            continuations = []
            for place, length in enumerate(lengths[row].tolist()):
                logps = -draw.random((3, length), dtype=np.float32)
                made = Continuation(np.zeros(length, np.int32), np.ones(length, bool), length > 2, None, *logps)
                made = replace(made, sample=place, reward=float(rewards[row, place])) if objective.groups else made
                continuations += with_advantage([made], advantages[row * samples + place])
            columns, turn = dict.fromkeys(objective.columns, 1.0 + row), 0 if objective.kind == "completions" else None
            examples.append(Example(row, np.zeros(2, np.int32), tuple(continuations), columns, first_turn=turn))
        yield examples


def _advantages(
    records: RecordBuilder, rewards: np.ndarray, lengths: np.ndarray, draw: np.random.Generator
) -> Sequence[float | Logps]:
    """What the run's own function makes of these rewards. Those that shape rewards get to refuse their options too."""
    objective, firsts = records.objective, [np.zeros(length, int) for length in lengths.flatten()]
    groups = Groups(
        rewards=torch.tensor(rewards),
        kl=torch.from_numpy(draw.normal(size=rewards.shape) / 10) if objective.sample_kl else None,
        parts={"made_up": torch.tensor(rewards)},
        weights={"made_up": 1.0},
        lengths=torch.tensor(lengths),
        turns=torch.ones(lengths.shape, dtype=torch.long),
        max_tokens=records.max_new_tokens,
        completion_ids=firsts,
        extras=[{}] * len(firsts),
    )
    try:
        for function in objective.reward_shaping.values():
            function(groups)
        return advantages_of(objective, groups, firsts)
    except UserError:
        raise
    except Exception:  # as for the loss, the made-up rewards may be to blame
        return list(draw.normal(size=rewards.size).tolist())


def _parts(examples: Sequence[Example], objective: Objective) -> Iterator[Example]:
    """The smallest parts that the dealer may put into packs of their own."""
    for example in examples:
        places = [place for place, c in enumerate(example.continuations) if c.trained.any()]
        yield from [example] if objective.keeps_whole(example) else (example.part([place]) for place in places)
