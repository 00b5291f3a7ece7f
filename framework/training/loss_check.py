"""Refuses a loss whose gradient would depend on the layout, by trying it on a few rows that are cut in several ways.

Start-up makes those rows up. A loss that fails on them is tried on the first rows of every real batch instead.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from framework.data.example import Continuation, Example, Logps
from framework.errors import UserError, first_line
from framework.loss import Groups, Term, Terms
from framework.model.head import COLUMNS, IS_GREEDY, LOGP
from framework.model.loss_parameters import LossParameters, build_modules
from framework.training.accumulator import LossAccumulator
from framework.training.advantages import with_advantages
from framework.training.annotation import step_statistic
from framework.training.objective import TRIAL_HIDDEN_SIZE, Objective, with_advantage
from framework.training.records import build_record

_ROWS = 3
_MOST_SAMPLES = 64  # in a made-up group
_REMEDY = (
    "so it would depend on the layout; let each value depend on its own sequence or pair alone (no .mean() or len() of "
    "the record, and no other sample of its group), and leave counts to Term(per=)"
)


class _LossError(Exception):
    """The loss has raised, or has no finite gradient. Made-up rows may be to blame."""


def checked_loss(objective: Objective, across_packs: bool = True) -> Objective:
    """The objective, once its loss has passed on made-up rows. If it cannot run on them, it `checks_batches`."""
    draw = np.random.default_rng(0)
    for examples in _made_up(objective, draw):
        try:
            _Trial(objective, examples, draw).check(across_packs)
        except _LossError:
            objective = replace(objective, checks_batches=True)
    return objective


def check_lone_samples(objective: Objective) -> None:
    """Raises UserError if one sample for each prompt would teach nothing. With a critic or a batch's mean it does."""
    if objective.algo.num_generations > 1 or objective.extra_samples or not objective.rewards:
        return
    examples = next(_made_up(objective, np.random.default_rng(0)))
    compares = objective.groups or not any(c.has_advantage for example in examples for c in example.continuations)
    if compares or (objective.algo.dynamic_sampling_rounds and objective.algo.group_filter == "varied"):
        remedy = "use 2 or more, or " + ("algo=ppo" if compares else "algo.dynamic_sampling_rounds=0")
        raise UserError(f"algo.num_generations=1 leaves a sample nothing to be compared with; {remedy}")


def check_batch(objective: Objective, examples: Sequence[Example], statistic: Tensor | None) -> None:
    """Checks the loss on a real batch's first rows. If it fails on those too, that failure is raised."""
    examples = [example for example in examples if any(c.trained.any() for c in example.continuations)][:_ROWS]
    if not examples:
        return
    try:
        _Trial(objective, examples, np.random.default_rng(0), statistic).check()
    except _LossError as error:
        if error.__cause__ is not None:  # a gradient that is not finite is the loop's to count, and to skip
            raise error.__cause__ from None


def ignores_sampler(objective: Objective) -> bool:
    """Whether a loss on rollouts has the same gradient on made-up rows whatever the generator's log-probs were."""
    draw, tried, failure = np.random.default_rng(0), False, None
    for examples in _made_up(objective, draw):
        # As in a round's first step, the old policy is the policy, so that no ratio is clipped.
        versions = [_without(examples, "old_logp", *more) for more in (["sampler_logp"], [])]
        try:
            trials = (_Trial(objective, own, np.random.default_rng(0)) for own in versions)
            fresh, stale = (trial.gradient([trial.examples]) for trial in trials)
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


def refuse_own_parameters(objective: Objective) -> None:
    """Raises UserError for undeclared tensors that get a gradient: the leaves that two steps have in common."""
    steps: list[set[Tensor]] = []

    def watched(record: Any) -> Terms:
        terms = objective.terms(record)
        steps[-1] |= _leaves(terms)
        return terms

    for _ in range(2):
        steps.append(set())
        checked_loss(replace(objective, loss=watched), across_packs=False)
    if owned := steps[0] & steps[1]:
        shapes = ", ".join(sorted({str(list(tensor.shape)) for tensor in owned}))
        raise UserError(
            f"the loss has parameters of its own, of shape {shapes}, which would be neither trained nor saved; build "
            "them in @needs(module=...) and read them from the record's `module`, or call requires_grad_(False) on them"
        )


def check_modules(objective: Objective, owned: LossParameters | None) -> None:
    """Raises UserError unless the trainer holds the loss's modules. It can take none in once DeepSpeed has started."""
    for name, wanted in objective.builders.items():
        held = None if owned is None else owned.builders.get(name)
        if held is None or (held.func, held.keywords) != (wanted.func, wanted.keywords):
            raise UserError(
                f"the loss `{objective.algo.loss or objective.algo.name}` has a `{name}` of its own, and the trainer "
                "was not opened with that one; name the loss as algo= or algo.loss=, and keep its module's options"
            )


def _leaves(terms: Terms) -> set[Tensor]:
    """The tensors at which the gradient of these terms ends."""
    parts = terms.loss.values() if isinstance(terms.loss, Mapping) else [terms.loss]
    values = [value for part in parts for value in (vars(part).values() if isinstance(part, Term) else [part])]
    waiting: list[Any] = [value.clone().grad_fn for value in values if isinstance(value, Tensor)]
    nodes = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {node.variable for node in nodes if hasattr(node, "variable")}


def _without(examples: Sequence[Example], *names: str) -> list[Example]:
    def stripped(c: Continuation) -> Continuation:
        return replace(c, streams={name: values for name, values in c.streams.items() if name not in names})

    return [replace(example, continuations=tuple(map(stripped, example.continuations))) for example in examples]


class _Trial:
    """A step of a few rows, with made-up values of the head: a table for each continuation and each prompt."""

    def __init__(
        self,
        objective: Objective,
        examples: Sequence[Example],
        draw: np.random.Generator,
        statistic: Tensor | None = None,
    ) -> None:
        def drawn(targets: int, near: Logps | None = None) -> Tensor:
            table = draw.random((targets, len(COLUMNS))) * [-1, 1, 1, -1, 1]
            table = np.column_stack([table, draw.random((targets, objective.value_columns))])
            table[:, IS_GREEDY] = table[:, IS_GREEDY].round()
            if near is not None:  # or the ratio of a long sequence would overflow
                table[:, LOGP] = near + table[:, LOGP] / max(targets, 1)
            return torch.tensor(table, dtype=torch.float32, requires_grad=True)

        continuations = [c for example in examples for c in example.continuations]
        tables = [
            drawn(int(c.trained.sum()), c.streams.get("old_logp", c.streams.get("ref_logp"))) for c in continuations
        ]
        # By the identity of an example's prompt, which its parts share.
        self.prompts = {id(example.prompt): drawn(example.prompt_targets) for example in examples}
        if objective.statistic is not None and statistic is None:
            with _blaming_the_rows():  # the rows stand in for any probes
                examples, statistic = step_statistic(objective, examples, torch.cat(tables).detach())
        self.objective, self.examples, self.statistic = objective, examples, statistic
        self.values = dict(zip((c for example in examples for c in example.continuations), tables, strict=True))
        self.module = dict(build_modules(objective.builders, TRIAL_HIDDEN_SIZE, 0)).get("module")

    def check(self, across_packs: bool = True) -> None:
        """Calls the loss with all rows in one pack, and then, with `across_packs`, cut in two ways."""
        objective, examples = self.objective, self.examples
        whole = self.gradient([examples], must_learn=True)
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
        sums = LossAccumulator(self.objective, self.examples)
        loss = torch.stack([self._share(examples, sums) for examples in packs]).sum()
        own = [value for value in self.module.parameters() if value.requires_grad] if self.module is not None else []
        leaves = [*self.values.values(), *self.prompts.values(), *own]
        if loss.requires_grad:
            gradient = torch.cat([part.flatten() for part in torch.autograd.grad(loss, leaves, materialize_grads=True)])
            if not gradient.isfinite().all():
                raise _LossError("its gradient is not finite")
            return gradient
        if must_learn:
            raise UserError("the loss does not depend on the policy's log-probs, so nothing would be learnt")
        return torch.zeros(sum(leaf.numel() for leaf in leaves))

    def _share(self, examples: Sequence[Example], sums: LossAccumulator) -> Tensor:
        objective = self.objective
        values = [self.values[c] for example in examples for c in example.continuations]
        values += [self.prompts[id(e.prompt)][: e.prompt_targets] for e in examples if objective.prompt]
        record = build_record(objective, examples, torch.cat(values), self.statistic, self.module)
        with _blaming_the_rows():
            terms = objective.terms(record)
        return sums.add(terms, len(record))


@contextmanager
def _blaming_the_rows() -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise _LossError(first_line(error)) from error


def _made_up(objective: Objective, draw: np.random.Generator) -> Iterator[list[Example]]:
    """The examples of some steps, of the kind that the loss trains on."""
    samples = min(objective.algo.num_generations, _MOST_SAMPLES) if objective.online else 2
    lengths = np.array(
        [[1 if place % 2 or objective.scores else 2 + row for place in range(samples)] for row in range(_ROWS)]
    )
    graded = draw.random(lengths.shape)
    for rewards in (graded, (graded > graded.mean(1, keepdims=True)) * 1.0)[: 1 + objective.online]:
        examples = []
        for row in range(_ROWS):
            continuations = []
            for place, length in enumerate(lengths[row].tolist()):
                logps = -draw.random((3, length), dtype=np.float32)
                streams = {name: np.linspace(1, 2 + row, length, dtype=np.float32) for name in objective.streams}
                streams |= zip(("ref_logp", "old_logp", "sampler_logp"), logps, strict=True)
                if objective.value_columns:
                    table = draw.random((length, objective.value_columns), dtype=np.float32)
                    streams["old_values"] = table[:, objective.read_outs["values"]]
                made = Continuation(np.zeros(length, np.int32), np.ones(length, bool), length > 2, streams=streams)
                made = replace(made, sample=place, reward=float(rewards[row, place])) if objective.groups else made
                continuations += with_advantage([made], draw.normal() * objective.online)
            columns, turn = dict.fromkeys(objective.columns, 1.0 + row), 0 if objective.kind == "completions" else None
            examples.append(Example(row, np.zeros(2, np.int32), tuple(continuations), columns, first_turn=turn))
        yield _advantaged(objective, examples, rewards, lengths) if objective.online else examples


def _advantaged(
    objective: Objective, examples: list[Example], rewards: np.ndarray, lengths: np.ndarray
) -> list[Example]:
    """The examples with the run's own advantages. Functions that shape rewards get to refuse their options too."""
    firsts = [np.zeros(length, np.int32) for length in lengths.flatten()]
    groups = Groups(
        rewards=torch.tensor(rewards),
        parts={"made_up": torch.tensor(rewards)},
        weights={"made_up": 1.0},
        lengths=torch.tensor(lengths),
        turns=torch.ones(lengths.shape, dtype=torch.long),
        max_tokens=objective.max_new_tokens,
        completion_ids=firsts,
        extras=[{}] * len(firsts),
        turn_of_token=firsts,
        turn_rewards=torch.tensor(rewards)[..., None],
        roles=[None] * len(rewards),
    )
    try:
        for function in objective.reward_shaping.values():
            function(groups)
        return with_advantages(objective, groups, [True] * rewards.size, examples)
    except UserError:
        raise
    except Exception:  # as for the loss, the made-up rewards may be to blame
        return examples


def _parts(examples: Sequence[Example], objective: Objective) -> Iterator[Example]:
    """The smallest parts that the packer may put into packs of their own."""
    for example in examples:
        places = [place for place, c in enumerate(example.continuations) if c.trained.any()]
        yield from [example] if objective.keeps_whole(example) else (example.part([place]) for place in places)
