"""All that a loss imports. A loss is a function from a record of whole sequences to terms, and knows nothing of ranks.

In order: the records that come in; the terms that go out; the way from rewards to advantages; and `needs`, with which a
loss asks for more than the policy's log-probs.

In a record, per-token values are flat, one sequence's trained tokens after another's. There is no padding, and so no
mask to forget. A loss never divides by a count of rows or tokens: its terms name the count, and the trainer divides.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal, TypeVar

import torch
from torch import Tensor, nn

from framework.data.example import Example, Ids, RowKind
from framework.errors import UserError
from framework.system.bounds import BelowOne, NonNegative, Positive

__all__ = [
    "BelowOne",
    "Completions",
    "Groups",
    "Labelled",
    "Mean",
    "NonNegative",
    "Pairs",
    "PerToken",
    "PerTurn",
    "Positive",
    "Rollouts",
    "ScoredPairs",
    "Sequences",
    "Statistic",
    "Term",
    "Terms",
    "Weight",
    "deviation",
    "group_relative",
    "needs",
    "top_share",
    "wins",
]

T = TypeVar("T")
Loss = TypeVar("Loss", bound=Callable[..., Any])


def _declared(value: T | None, name: str, declaration: str) -> T:
    if value is None:
        raise UserError(f"the loss reads `{name}` without asking for it; decorate it with @needs({declaration})")
    return value


class Columns(dict[str, Tensor]):
    """The data's numeric columns that a loss asked for. Reading any other says how to ask for it."""

    def __missing__(self, name: str) -> Tensor:
        return _declared(None, f"columns[{name!r}]", f"columns=[{name!r}]")


class Streams(dict[str, Tensor]):
    """The per-token values that a loss asked for. Reading any other says how to ask for it."""

    def __missing__(self, name: str) -> Tensor:
        return _declared(None, f"streams[{name!r}]", f"streams=[{name!r}]")


@dataclass(frozen=True, kw_only=True)
class Sequences:
    """The trained tokens of some sequences, one after another, with the means to sum them by sequence."""

    logp: Tensor  # [tokens], under the policy, with gradient
    is_greedy: Tensor  # [tokens]: 1 where no token was likelier than this one
    lengths: Tensor  # [sequences]: trained tokens
    streams: Mapping[str, Tensor] = field(default_factory=Streams)  # each [tokens]: those that the loss has asked for

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def ref_logp(self) -> Tensor:
        """Each token's log-prob under the reference: [tokens]."""
        return _declared(self.streams.get("ref_logp"), "ref_logp", "reference=True")

    @property
    def entropy(self) -> Tensor:
        """The entropy of the policy's distribution at each token, with gradient: [tokens]."""
        return _declared(self.streams.get("entropy"), "entropy", "entropy=True")

    @property
    def teacher_logp(self) -> Tensor:
        """Each token's log-prob under the teacher: [tokens]."""
        return _declared(self.streams.get("teacher_logp"), "teacher_logp", "teacher=True")

    @property
    def divergence(self) -> Tensor:
        """How far the policy's whole distribution is from the teacher's at each token, with gradient: [tokens]."""
        return _declared(self.streams.get("divergence"), "divergence", "divergence=1.0")

    @property
    def values(self) -> Tensor:
        """The loss's own head on the state before each token, with gradient: [tokens], or [tokens, its outputs]."""
        return _declared(self.streams.get("values"), "values", "head=...")

    @property
    def sum_logp(self) -> Tensor:
        return self.sum(self.logp)

    @property
    def mean_logp(self) -> Tensor:
        return self.mean(self.logp)

    def sum(self, per_token: Tensor) -> Tensor:
        """Each sequence's sum: [tokens] to [sequences]. It is taken in float64, as there may be 100,000 terms."""
        totals = per_token.new_zeros(len(self), dtype=torch.float64)
        return totals.index_add(0, self._sequence, per_token.double()).to(self.logp.dtype)

    def mean(self, per_token: Tensor) -> Tensor:
        """Each sequence's mean: [tokens] to [sequences]."""
        return self.sum(per_token) / self.lengths.clamp(min=1)

    def first(self, per_token: Tensor) -> Tensor:
        """The value at each sequence's first token, or 0 if it has none: [tokens] to [sequences]."""
        return self.sum(per_token * (self._sequence.diff(prepend=self._sequence.new_full((1,), -1)) != 0))

    def spread(self, per_sequence: Tensor) -> Tensor:
        """Gives each token its sequence's value: [sequences] to [tokens]."""
        return per_sequence[self._sequence]

    @cached_property
    def _sequence(self) -> Tensor:
        return torch.repeat_interleave(self.lengths, output_size=len(self.logp))


@dataclass(frozen=True, kw_only=True)
class Record:
    """The argument of a loss: the rows of one pack.

    Per-row values come once for each pair, or else for each sequence.
    """

    kind: ClassVar[RowKind]
    columns: Columns = field(default_factory=Columns)
    context: Mapping[str, Any] = field(default_factory=dict)  # the values that exist only on request

    def __len__(self) -> int:
        raise NotImplementedError

    @property
    def prompt(self) -> Sequences:
        """The prompts' own tokens as targets, from the second on."""
        return _declared(self.context.get("prompt"), "prompt", "prompt=True")

    @property
    def statistic(self) -> Tensor:
        """The step-wide value, without gradient."""
        return _declared(self.context.get("statistic"), "statistic", "statistic=Statistic(...)")

    @property
    def module(self) -> Any:
        """The loss's own module, whose parameters are trained with the policy."""
        return _declared(self.context.get("module"), "module", "module=...")


@dataclass(frozen=True, kw_only=True)
class Pairs(Record):
    """Chosen and rejected completions. Sequence i of each side answers the same prompt."""

    kind: ClassVar[RowKind] = "pairs"
    chosen: Sequences
    rejected: Sequences

    def __len__(self) -> int:
        return len(self.chosen)


@dataclass(frozen=True, kw_only=True)
class ScoredPairs(Record):
    """The scores of chosen and rejected completions. With a loss on these, the model is a classifier of one output."""

    kind: ClassVar[RowKind] = "pairs"
    chosen: Tensor  # [pairs], read at the sequence's last token, with gradient
    rejected: Tensor  # [pairs]

    def __len__(self) -> int:
        return len(self.chosen)


@dataclass(frozen=True, kw_only=True)
class Completions(Sequences, Record):
    """Completions to imitate, as in SFT. A conversation is one sequence here, however many the model reads."""

    kind: ClassVar[RowKind] = "completions"


@dataclass(frozen=True, kw_only=True)
class Labelled(Sequences, Record):
    """Completions that are each marked as desirable or not, as in KTO."""

    kind: ClassVar[RowKind] = "labelled"
    labels: Tensor  # [sequences]: True where desirable


@dataclass(frozen=True, kw_only=True)
class Rollouts(Sequences, Record):
    """Samples of the policy, with their advantages. All log-probs are taken at the sampling temperature."""

    kind: ClassVar[RowKind] = "prompts"
    advantages: Tensor  # [sequences]
    old_logp: Tensor  # [tokens], under the trainer's weights at the time of the rollout
    sampler_logp: Tensor  # [tokens], as the generator reported them
    correction: Tensor  # [tokens]: the importance weight from the generator to the old policy; 1 if turned off
    max_new_tokens: int

    @property
    def token_advantages(self) -> Tensor:
        """Each token's advantage: [tokens]. It is its sequence's, unless `algo.advantages` tells tokens apart."""
        own = self.streams.get("token_advantages")
        return self.spread(self.advantages) if own is None else own

    @property
    def rewards(self) -> Tensor:
        """Each sample's reward, or NaN if nothing scored it: [sequences]."""
        return _declared(self.context.get("rewards"), "rewards", "groups=True")

    def by_group(self, per_sequence: Tensor, fill: float = 0.0) -> Tensor:
        """A row for each prompt: [sequences] to [groups, samples]. A sample with no trained token gets `fill`."""
        places: Tensor = _declared(self.context.get("group_places"), "by_group", "groups=True")
        return torch.cat([per_sequence, per_sequence.new_full((1,), fill)])[places]


Count = Literal["pairs", "groups", "sequences", "tokens", "chosen_tokens", "rejected_tokens", "prompt_tokens"]


@dataclass(frozen=True)
class Weight:
    """A denominator: the sum of a column over the step's pairs or sequences, or over their trained tokens.

    Of a stream, it is the sum of its values.
    """

    column: str
    tokens: bool = False


# A tuple stands for the sum of its counts.
Denominator = Count | tuple[Count, ...] | Weight | float


@dataclass(frozen=True)
class Term:
    """One term of a loss. It adds weight * (the sum of `values` over the whole step) / (the step's total of `per`)."""

    values: Tensor
    per: Denominator
    weight: float = 1.0


@dataclass(frozen=True)
class Mean:
    """A metric that is averaged over only those of its values that `where` selects."""

    values: Tensor
    where: Tensor


@dataclass(frozen=True)
class Terms:
    """The result of a loss: what to minimise, and what to log."""

    # A bare tensor has a value for each pair, or else for each sequence, and is averaged over them.
    # Named terms are also logged, without their weights.
    loss: Tensor | Term | Mapping[str, Term]
    # Each is logged as its mean over the whole step.
    metrics: Mapping[str, Tensor | Mean] = field(default_factory=dict)


def wins(margin: Tensor, size: Tensor | float) -> Tensor:
    """Whether a margin is above 0 by more than float32's rounding, so that a tie is no win in any layout.

    `size` is that of the numbers whose difference it is, such as the sum of two sequences' absolute log-probs.
    """
    return margin > 1e-5 * size


def top_share(values: Tensor, share: float) -> Tensor:
    """Whether each value is among the largest `share` of them, for a `Statistic`.

    Values that tie with the last of those but for float32's rounding are in too, as after a shared prefix.
    """
    if not (count := min(math.ceil(round(share * len(values), 6)), len(values))):
        return values.new_zeros(len(values)).bool()
    least = values.kthvalue(len(values) - count + 1).values
    return ~wins(least - values, 1 + least.abs())


@dataclass(frozen=True)
class Groups:
    """The rewards of the samples that were generated together, a row for each prompt; on the host, in float64.

    Where calls are made as roles, a prompt has a row for each role, and a sample is that role's part of an episode.
    """

    rewards: Tensor  # [prompts, samples]; NaN where the sample is unscored. If it failed, so are `kl` and all `parts`
    kl: Tensor | None = None  # [prompts, samples]: old minus reference log-probs, summed; see `needs(sample_kl=)`
    # Each function's own reward, [prompts, samples] with NaN where it gave none, and its weight in `rewards`.
    parts: Mapping[str, Tensor] = field(default_factory=dict)
    weights: Mapping[str, float | Tensor] = field(default_factory=dict)  # [prompts, 1] where sources differ in it
    lengths: Tensor = field(default_factory=Tensor)  # [prompts, samples]: sampled tokens
    turns: Tensor = field(default_factory=Tensor)  # [prompts, samples]: calls of the model
    max_tokens: int = 0  # that one sample or episode may have
    # For each sample, one prompt's after another's: its sampled tokens, and what the rewards passed to `log_extra`.
    completion_ids: Sequence[Ids] = ()
    extras: Sequence[Mapping[str, Any]] = ()
    turn_of_token: Sequence[Ids] = ()  # for each of a sample's tokens, the number of the call that sampled it
    # [prompts, samples, most calls]: what `llm.reward` gave each call, or 0, which `rewards` includes. NaN beyond a
    # sample's last call, and where the sample is unscored.
    turn_rewards: Tensor = field(default_factory=Tensor)
    roles: Sequence[str | None] = ()  # of each row
    # For each sample, a number for each of its tokens, or NaN if it is not trained: the old policy's values, under
    # `needs(head=)`, and the terms of `kl`.
    values: Sequence[Tensor] = ()
    token_kl: Sequence[Tensor] = ()


@dataclass(frozen=True)
class PerToken:
    """Advantages that differ within a sample: for each, one prompt's after another's, a value for each token."""

    values: Sequence[Tensor | Sequence[float]]
    # Further values of the same shapes, such as returns. They reach the loss under `needs(streams=)`.
    streams: Mapping[str, Sequence[Tensor | Sequence[float]]] = field(default_factory=dict)


@dataclass(frozen=True)
class PerTurn:
    """Advantages that differ within an episode: for each, one prompt's after another's, a value for each call.

    They may also be one tensor of the shape of `Groups.turn_rewards`.
    """

    values: Sequence[Tensor | Sequence[float]] | Tensor
    streams: Mapping[str, Sequence[Tensor | Sequence[float]] | Tensor] = field(default_factory=dict)  # as in `PerToken`


def centred(rewards: Tensor) -> Tensor:
    """The rewards less the mean of the last dimension's scored entries. Equal ones give exactly 0; NaN stays NaN."""
    # The mean of equal numbers can differ from them by rounding, which a small deviation would then magnify.
    shifted = rewards - rewards.nan_to_num(nan=-torch.inf).amax(-1, keepdim=True)
    return shifted - shifted.nanmean(-1, keepdim=True)


def deviation(rewards: Tensor) -> Tensor:
    """The sample standard deviation of the last dimension's scored entries; 0 for fewer than two."""
    scored = (~rewards.isnan()).sum(-1, keepdim=True)
    return (centred(rewards).square().nansum(-1, keepdim=True) / (scored - 1).clamp(min=1)).sqrt()


def group_relative(groups: Groups, scale_rewards: Literal["group", "batch", "none"] | bool = "group") -> Tensor:
    """A = (r - mean of the group) / (deviation + 1e-4), as in GRPO (Shao et al., 2024)."""
    advantages = centred(groups.rewards)
    if scale_rewards in ("none", False):
        return advantages
    return advantages / (deviation(groups.rewards.flatten() if scale_rewards == "batch" else groups.rewards) + 1e-4)


# A function here is called with those of the loss's options that it names: `lambda beta: beta != 0`.
Flag = bool | Callable[..., bool]
# The names of numeric columns. In a mapping, each has the value that a row without it gets.
ColumnNames = Sequence[str] | Mapping[str, float]


@dataclass(frozen=True)
class Statistic:
    """A value of the whole step, found without gradient before the training pass.

    `Statistic(value=lambda rows: rows.entropy.mean())` is over the step's own rows.
    """

    # (the step's examples, the most tokens in a sequence) -> other examples to score in their place
    probes: Callable[[Sequence[Example], int], Sequence[Example]] | None = None
    # The whole step as one record, or the probes' continuations as `Sequences` -> the value. It may have options.
    value: Callable[..., Any] | None = None
    min_rows: int = 1  # a smaller train.batch_size is refused
    stream: str | None = None  # set if the value has a number for each token, which the loss gets as this stream

    def __post_init__(self) -> None:
        if self.value is None or (self.probes and self.stream):
            raise UserError("give a Statistic its function as `value=`, and a `stream` only if it has no `probes`")


@dataclass(frozen=True, kw_only=True)
class needs:
    """A decorator that declares what the trainer must supply. The loss keeps it as its attribute `needs`."""

    reference: Flag = False  # gives `ref_logp`
    entropy: Flag = False
    prompt: Flag = False  # gives the prompts' own tokens as targets
    columns: ColumnNames | Callable[..., ColumnNames] = ()  # a row's numbers
    # A number for each trained token, from a row's columns or the advantage function. A default of None is none.
    streams: Sequence[str] | Mapping[str, float | None] | Callable[..., Any] = ()
    statistic: Statistic | None = None
    # These build the modules whose parameters are trained with the policy. Their further arguments are options.
    module: Callable[..., nn.Module] | None = None  # gives `module`
    head: Callable[..., nn.Module] | None = None  # gives `values`: head(hidden_size) on each target's last hidden state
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
