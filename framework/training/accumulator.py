"""Turns a loss's terms into the number to differentiate, and keeps (sum, count) pairs for the log."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import get_args

import numpy as np
import torch
from torch import Tensor

from framework.data.example import Example
from framework.errors import UserError, agreed, first_line
from framework.loss import Count, Denominator, Mean, Term, Terms, Weight
from framework.model.routers import RoutingSums
from framework.parallel.forest import Forest
from framework.parallel.mesh import Mesh
from framework.training.objective import Objective

_UNNAMED = ""
LOOP_KEYS = {"step", "loss", "grad_norm", "lr", "step_seconds", "tokens", "trained_tokens", "peak_memory_bytes"}


@dataclass
class Sums:
    """A step's sums over all ranks, on the host. Adding two gives those of the union of their rows."""

    pairs: dict[str, tuple[float, float]] = field(default_factory=dict)  # name -> (sum, count)
    weights: dict[str, float] = field(default_factory=dict)  # of those that are terms of the loss
    tokens: int = 0
    costs: Counter[str] = field(default_factory=Counter)  # what each rank has measured of itself, summed

    def add(self, other: "Sums") -> None:
        for name, (total, count) in other.pairs.items():
            mine = self.pairs.get(name, (0.0, 0.0))
            self.pairs[name] = mine[0] + total, mine[1] + count
        self.weights |= other.weights
        self.tokens += other.tokens
        self.costs.update(other.costs)

    def means(self) -> dict[str, float]:
        """The loss and each metric. A metric of no values is left out, and a term of none is 0."""
        means = {name: total / count for name, (total, count) in sorted(self.pairs.items()) if count}
        loss = sum(weight * means.get(name, 0.0) for name, weight in self.weights.items())
        return {"loss": float(loss)} | {name: mean for name, mean in means.items() if name != _UNNAMED}


class LossAccumulator:
    """One rank's sums over one step. They stay on the device until `reduce`."""

    def __init__(self, objective: Objective, examples: Sequence[Example]) -> None:
        self._objective, self._examples = objective, examples
        self._trained = [[sum(int(c.trained.sum()) for c in entry) for entry in e.entries] for e in examples]
        self._totals: dict[Denominator, float] = {}
        self.trained_tokens = int(self._total(("tokens", "prompt_tokens") if objective.prompt else "tokens"))
        self._pairs: dict[str, list[Tensor]] = defaultdict(list)
        self._terms: dict[str, tuple[float, float]] = {}  # name -> (weight, the step's total)
        self.routing = RoutingSums()
        self.tokens = 0
        self.unshared_tokens = 0  # of the whole step's trained sequences, each on its own
        self.packs: list[tuple[Forest, int]] = []  # that were trained on, each with its count of targets
        self.failure: Exception | None = None  # the first that a script's loss has raised

    def add(self, terms: Terms, rows: int) -> Tensor:
        """Counts a pack's terms and metrics, and gives its share of the step's loss."""
        if not isinstance(terms, Terms):
            raise UserError(f"the loss returned a {type(terms).__name__}; return Terms(loss=...) from framework.loss")
        named = self._named(terms.loss, rows)
        if clash := sorted((LOOP_KEYS & {*named, *terms.metrics}) | (named.keys() & terms.metrics.keys())):
            raise UserError(f"the loss logs `{clash[0]}`, and that name is taken; choose another")
        shares = []
        for name, term in named.items():
            total = self._total(term.per)
            if self._terms.setdefault(name, (term.weight, total)) != (term.weight, total):
                raise UserError(
                    "a term's weight or denominator differs from pack to pack, so the loss would depend on the layout; "
                    'name a total of the step, such as per="tokens", instead of counting the record'
                )
            summed = _unreduced(term.values, name or "loss").sum()
            shares.append(summed * (term.weight / total if total else 0.0))
            self.observe(name, summed[None])
        for name, metric in terms.metrics.items():
            self.observe(name, metric)
        return torch.stack(shares).sum()

    def add_whole(self, name: str, value: Tensor, weight: float, groups: int) -> None:
        """Counts a term whose value for the whole step each of the `groups` SP groups knows."""
        self._terms[name] = weight, float(groups)
        self.observe(name, value[None])

    def observe(self, name: str, metric: Tensor | Mean) -> None:
        values = _unreduced(metric.values if isinstance(metric, Mean) else metric, name).detach().double()
        kept = metric.where if isinstance(metric, Mean) else torch.ones_like(values, dtype=torch.bool)
        self._pairs[name].append(torch.stack([torch.where(kept, values, 0).sum(), kept.sum().double()]))

    def reduce(self, mesh: Mesh, costs: Mapping[str, float] | None = None) -> Sums:
        """Adds up all ranks' sums, in the step's one exchange of metrics. Raises UserError for any rank's `failure`.

        Ranks may have different names. The ranks of an SP group hold the same sums, so only one of them counts.
        """
        mine = Sums(weights={name: weight for name, (weight, _) in self._terms.items()})
        mine.costs.update(costs or {})
        if mesh.sp.index == 0 and self._pairs:
            table = torch.stack([torch.stack(pairs).sum(0) for pairs in self._pairs.values()]).tolist()
            mine.pairs, mine.tokens = dict(zip(self._pairs, map(tuple, table), strict=True)), self.tokens
        sums, terms = Sums(self.routing.metrics(mesh)), dict[str, tuple[float, float]]()
        own_failure = None if self.failure is None else first_line(self.failure)
        for theirs, their_terms, failure in mesh.world.gather_objects((mine, self._terms, own_failure)):
            if failure is not None:
                raise agreed(UserError(f"the loss failed: {failure}")) from self.failure
            sums.add(theirs)
            if any(terms.setdefault(name, term) != term for name, term in their_terms.items()):
                raise UserError("a term's weight or denominator differs from rank to rank; name a total of the step")
        sums.pairs |= {name: (sums.pairs[name][0], total) for name, (_, total) in terms.items()}
        return sums

    def _total(self, per: Denominator) -> float:
        """A count of the whole step that a term can be divided by, such as its tokens or pairs."""
        if per not in self._totals:
            self._totals[per] = float(self._count(per))
        return self._totals[per]

    def _count(self, per: Denominator) -> float:
        paired = self._objective.paired
        units = [1 if paired else len(counts) for counts in self._trained]
        match per:
            case int() | float():
                return per
            case tuple():
                return sum(self._total(part) for part in per)
            case Weight(column) if column in self._objective.streams:
                own = (self._objective.stream(c, column) for e in self._examples for c in e.continuations)
                return math.fsum(values.sum(dtype=np.float64) for values in own)
            case Weight(column, tokens):
                if any(column not in example.columns for example in self._examples):
                    raise UserError(f"the loss divides by Weight({column!r}); add @needs(columns=[{column!r}])")
                sizes = map(sum, self._trained) if tokens else units
                return sum(example.columns[column] * size for example, size in zip(self._examples, sizes, strict=True))
            case "sequences":
                return sum(map(len, self._trained))
            case "tokens":
                return sum(map(sum, self._trained))
            case "prompt_tokens":
                return sum(e.prompt_targets * count for e, count in zip(self._examples, units, strict=True))
            case "pairs" if paired:
                return len(self._examples)
            case "groups" if self._objective.groups:
                return len(self._examples)
            case "chosen_tokens" | "rejected_tokens" if paired:
                return sum(counts[per == "rejected_tokens"] for counts in self._trained)
        raise UserError(
            f"a term of the loss is per={per!r}, which is no total of this step; use a number, a Weight, or one of "
            f"{', '.join(get_args(Count))} (those of pairs only in a loss on pairs, and groups with groups=True)"
        )

    def _named(self, loss: Tensor | Term | Mapping[str, Term], rows: int) -> Mapping[str, Term]:
        if isinstance(loss, Tensor):
            unit = "pair" if self._objective.paired else "sequence"
            if _unreduced(loss, "loss").shape != (rows,):
                raise UserError(
                    f"the loss has shape {list(loss.shape)} for {rows} {unit}s; give one value for each {unit}, or "
                    'say what to divide by, as in Term(values, per="tokens")'
                )
            loss = Term(loss, "pairs" if self._objective.paired else "sequences")
        return {_UNNAMED: loss} if isinstance(loss, Term) else loss


def _unreduced(values: Tensor, name: str) -> Tensor:
    if not isinstance(values, Tensor) or values.ndim == 0:
        raise UserError(
            f"the loss's `{name}` is a single number, which would depend on how the step is cut into packs; return a "
            "tensor with a value for each token, sequence or pair, and leave the averaging to the loop"
        )
    return values
