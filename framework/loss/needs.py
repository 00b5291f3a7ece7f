"""How a loss asks for more than the policy's log-probs. Its first parameter's annotation gives the kind of row."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor

from framework.data.example import Example
from framework.loss.advantages import group_relative
from framework.loss.records import Sequences

Loss = TypeVar("Loss", bound=Callable[..., Any])

# A function here is called with those of the loss's options that it names: `lambda beta: beta != 0`.
Flag = bool | Callable[..., bool]
# The names of numeric columns. In a mapping, each has the value that a row without it gets.
ColumnNames = Sequence[str] | Mapping[str, float]


@dataclass(frozen=True)
class Statistic:
    """A value of the whole step, found without gradient before the training pass."""

    # (the step's examples, the most tokens in a sequence) -> the examples to score
    probes: Callable[[Sequence[Example], int], Sequence[Example]]
    # all of their continuations, scored -> the value
    value: Callable[[Sequences], Tensor]
    min_rows: int = 1  # a smaller train.batch_size is refused


@dataclass(frozen=True)
class Needs:
    """What `needs` has declared, which a loss keeps as its attribute `needs`."""

    reference: Flag = False
    entropy: Flag = False
    prompt: Flag = False
    columns: ColumnNames | Callable[..., ColumnNames] = ()
    statistic: Statistic | None = None
    advantages: Callable[..., Any] = group_relative
    sample_kl: Flag = False
    zero_without_advantage: Flag = False
    sums_tokens: Flag = False
    teacher: Flag = False
    divergence: float | Callable[..., float | None] | None = None
    rewards: Flag = True
    groups: Flag = False
    token_advantages: Flag = False
    streams: ColumnNames | Callable[..., ColumnNames] = ()


def needs(
    *,
    reference: Flag = False,
    entropy: Flag = False,
    prompt: Flag = False,
    columns: ColumnNames | Callable[..., ColumnNames] = (),
    statistic: Statistic | None = None,
    advantages: Callable[..., Any] = group_relative,
    sample_kl: Flag = False,
    zero_without_advantage: Flag = False,
    sums_tokens: Flag = False,
    teacher: Flag = False,
    divergence: float | Callable[..., float | None] | None = None,
    rewards: Flag = True,
    groups: Flag = False,
    token_advantages: Flag = False,
    streams: ColumnNames | Callable[..., ColumnNames] = (),
) -> Callable[[Loss], Loss]:
    """Declares what the trainer must supply.

    `columns` names a row's numbers, and `streams` its columns with a number for each trained token.
    `advantages` maps `Groups` to [prompts, samples], where NaN becomes 0; its further parameters are keys of `algo`.
    `sample_kl` gives that function `Groups.kl`, and implies a reference.
    `zero_without_advantage` promises that a sample of advantage 0 has no gradient, so tied groups skip backward.
    `sums_tokens` promises that each value is one token's own, so a conversation may be cut across packs.
    `teacher` gives `teacher_logp`. `divergence` is the beta of a generalised JSD from the teacher's distribution.
    `rewards=False` is for a loss on rollouts that learns without them.
    `groups` keeps all samples of a prompt in one pack, so that the loss may compare them.
    `token_advantages` promises that the loss reads those, so an advantage may differ from token to token.
    """
    declared = Needs(**locals())

    def declare(loss: Loss) -> Loss:
        loss.needs = declared  # type: ignore[attr-defined]
        return loss

    return declare
