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


@dataclass(frozen=True, kw_only=True)
class needs:
    """A decorator that declares what the trainer must supply. The loss keeps it as its attribute `needs`."""

    reference: Flag = False  # gives `ref_logp`
    entropy: Flag = False
    prompt: Flag = False  # gives the prompts' own tokens as targets
    columns: ColumnNames | Callable[..., ColumnNames] = ()  # a row's numbers
    streams: ColumnNames | Callable[..., ColumnNames] = ()  # a row's columns with a number for each trained token
    statistic: Statistic | None = None
    teacher: Flag = False  # gives `teacher_logp`
    divergence: float | Callable[..., float | None] | None = None  # the beta of a generalised JSD from the teacher
    sums_tokens: Flag = False  # promises that each value is one token's own, so a conversation may be cut across packs
    # For a loss on rollouts. `advantages` maps `Groups` to [prompts, samples]; its options are keys of `algo`.
    advantages: Callable[..., Any] = group_relative
    sample_kl: Flag = False  # gives that function `Groups.kl`, and implies a reference
    rewards: Flag = True  # False for a loss that learns without them
    groups: Flag = False  # keeps all samples of a prompt in one pack, so that the loss may compare them
    token_advantages: Flag = False  # promises that the loss reads those, so they may differ from token to token
    zero_without_advantage: Flag = False  # promises that an advantage of 0 gives no gradient, so ties skip backward

    def __call__(self, loss: Loss) -> Loss:
        loss.needs = self  # type: ignore[attr-defined]
        return loss
