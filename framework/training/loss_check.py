"""Tries a loss on made-up rows before training, and refuses one whose gradient would depend on the layout."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from framework.data.example import Continuation, Example, Logps
from framework.errors import UserError, first_line
from framework.loss import Groups
from framework.model.head import COLUMNS
from framework.step.advantages import advantages_of, with_advantage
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
    """The loss has raised, for which the made-up rows may be to blame."""


def check_loss(records: RecordBuilder, across_packs: bool = True) -> None:
    """Calls the loss on made-up rows: all in one pack, and then, with `across_packs`, cut in two ways."""
    objective, draw = records.objective, np.random.default_rng(0)
    for examples in _made_up(records, draw):
        trial = _Trial.of(records, examples, draw)
        try:
            whole = trial.gradient([examples], must_learn=True)
        except _LossError:
            continue  # if the fault is the loss's own, the run will show its traceback
        cuts = [examples[:1], examples[1:]], [[part] for part in _parts(examples, objective.keep_whole)]
        try:
            gradients = [trial.gradient(packs) for packs in cuts if across_packs]
        except _LossError as error:
            raise UserError(f"the loss fails once the rows are cut into packs ({error}), {_REMEDY}") from error
        if any((whole - cut).norm() > 1e-3 * whole.norm() for cut in gradients):
            promise = "; sums_tokens=True also promises that a conversation may be cut" * objective.sums_tokens
            raise UserError(f"the loss's gradient changes with how the rows are cut into packs, {_REMEDY}{promise}")


def ignores_sampler(records: RecordBuilder) -> bool:
    """Whether a loss on rollouts has the same gradient on made-up rows whatever the generator's log-probs were."""
    draw, tried = np.random.default_rng(0), False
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
        trials = [_Trial.of(records, version, np.random.default_rng(0)) for version in versions]
        with suppress(_LossError):
            fresh, stale = (trial.gradient([version]) for trial, version in zip(trials, versions, strict=True))
            if not torch.equal(fresh, stale):
                return False
            tried |= bool(fresh.any())
    return tried


@dataclass(frozen=True)
class _Trial:
    """A made-up step, with the head's values for its targets: a table for each continuation and each prompt."""

    records: RecordBuilder
    totals: Totals
    values: dict[Continuation, Tensor]
    prompts: dict[int, Tensor]  # by row

    @classmethod
    def of(cls, records: RecordBuilder, examples: Sequence[Example], draw: np.random.Generator) -> "_Trial":
        def drawn(targets: int) -> Tensor:
            return torch.tensor(
                draw.random((targets, len(COLUMNS))) * [-1, 0, 1, -1, 1], dtype=torch.float32, requires_grad=True
            )

        values = {c: drawn(int(c.trained.sum())) for example in examples for c in example.continuations}
        prompts = {example.row: drawn(example.prompt_targets) for example in examples}
        return cls(records, Totals(examples, records.objective.paired, records.objective.groups), values, prompts)

    def gradient(self, packs: Sequence[Sequence[Example]], must_learn: bool = False) -> Tensor:
        """The gradient of the step's loss in all the values, when the step is cut into these packs."""
        tally = Tally(self.totals, self.records.objective.paired)
        loss = torch.stack([self._share(examples, tally) for examples in packs]).sum()
        leaves = [*self.values.values(), *self.prompts.values()]
        if loss.requires_grad:
            return torch.cat(torch.autograd.grad(loss, leaves, materialize_grads=True))
        if must_learn:
            raise UserError("the loss does not depend on the policy's log-probs, so nothing would be learnt")
        return torch.zeros_like(torch.cat(leaves))

    def _share(self, examples: Sequence[Example], tally: Tally) -> Tensor:
        objective = self.records.objective
        values = [self.values[c] for example in examples for c in example.continuations]
        values += [self.prompts[example.row][: example.prompt_targets] for example in examples if objective.prompt]
        statistic = None if objective.statistic is None else torch.zeros(())
        record = self.records.build(examples, torch.cat(values), statistic)
        try:
            terms = objective.loss(record)
        except UserError:
            raise
        except Exception as error:
            raise _LossError(first_line(error)) from error
        return tally.add(terms, len(record))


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


def _parts(examples: Sequence[Example], keep_whole: bool) -> Iterator[Example]:
    """The smallest parts that the dealer may put into packs of their own."""
    for example in examples:
        count = len(example.continuations)
        yield from [example] if keep_whole else (example.part(range(at, at + 1)) for at in range(count))
