"""The denominators of a step. Every rank knows all of the step's examples, so they cost no communication."""

from collections.abc import Sequence
from typing import get_args

from framework.data.example import Example
from framework.errors import UserError
from framework.loss import Weight
from framework.loss.terms import Count, Denominator


class Totals:
    """The counts of a whole step that a term can be divided by, such as its tokens or pairs."""

    def __init__(self, examples: Sequence[Example], paired: bool, grouped: bool = False) -> None:
        """With `grouped`, each example holds all samples of a prompt."""
        self._examples, self._paired, self._grouped = examples, paired, grouped
        self._trained = [[sum(int(c.trained.sum()) for c in entry) for entry in e.entries] for e in examples]
        self._known: dict[Denominator, float] = {}

    def of(self, per: Denominator) -> float:
        if per not in self._known:
            self._known[per] = float(self._count(per))
        return self._known[per]

    def _count(self, per: Denominator) -> float:
        units = [1 if self._paired else len(counts) for counts in self._trained]
        match per:
            case int() | float():
                return per
            case tuple():
                return sum(self.of(part) for part in per)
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
            case "pairs" if self._paired:
                return len(self._examples)
            case "groups" if self._grouped:
                return len(self._examples)
            case "chosen_tokens" | "rejected_tokens" if self._paired:
                return sum(counts[per == "rejected_tokens"] for counts in self._trained)
        raise UserError(
            f"a term of the loss is per={per!r}, which is no total of this step; use a number, a Weight, or one of "
            f"{', '.join(get_args(Count))} (those of pairs only in a loss on pairs, and groups with groups=True)"
        )
