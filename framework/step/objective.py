"""A loss with its options bound, and its needs settled."""

import difflib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from framework import registry
from framework.config.algo import AlgoConfig
from framework.config.section import bind_options, option_parameters, unknown_key
from framework.data.example import Example, RowKind
from framework.errors import UserError, first_line
from framework.loss import Groups, Statistic, Terms, group_relative
from framework.loss.needs import Needs
from framework.loss.records import Record


@dataclass(frozen=True)
class Objective:
    """A loss that is ready to call, and what the step must supply for it."""

    record: type[Record]
    loss: Callable[[Any], Terms]
    advantages: Callable[[Groups], Tensor]
    reference: bool
    entropy: bool
    prompt: bool
    columns: tuple[str, ...]
    statistic: Statistic | None
    sample_kl: bool
    zero_without_advantage: bool
    sums_tokens: bool = False
    warnings: tuple[str, ...] = ()  # for the user, once in a run

    @property
    def kind(self) -> RowKind:
        return self.record.kind

    @property
    def online(self) -> bool:
        return self.kind == "prompts"

    @property
    def paired(self) -> bool:
        return self.kind == "pairs"

    @property
    def keep_whole(self) -> bool:
        """Whether an example must stay in one pack, being one entry of the record: a pair, or a conversation."""
        return self.paired or (self.kind == "completions" and not self.sums_tokens)

    def keeps_whole(self, example: Example) -> bool:
        """Whether this example must stay in one pack: as `keep_whole` says, or because it is an episode."""
        return self.keep_whole or (self.online and example.first_turn is not None)

    def advantages_of(self, groups: Groups) -> Tensor:
        """Each sample's advantage, [prompts, samples], with 0 where the loss's function gives NaN."""
        found = self.advantages(groups)
        if not isinstance(found, Tensor) or found.shape != groups.rewards.shape:
            given = f"shape {list(found.shape)}" if isinstance(found, Tensor) else f"a {type(found).__name__}"
            raise UserError(
                f"the loss's advantage function gave {given} for rewards of shape {list(groups.rewards.shape)}; return "
                "a tensor with a value for each sample"
            )
        return torch.where(found.isnan(), 0, found.detach())

    @classmethod
    def load(cls, algo: AlgoConfig) -> "Objective":
        """Loads the loss that `algo` names, and checks its options."""
        key = "algo" if algo.loss is None else "algo.loss"
        loss = registry.load("losses", algo.loss or algo.name, key)
        setting = f"{key}={algo.loss or algo.name}"
        record, needs = _record_type(loss, setting), getattr(loss, "needs", Needs())
        online = record.kind == "prompts"
        functions = [loss, needs.advantages] if online else [loss]
        _refuse_unused(algo, {name for function in functions for name in option_parameters(function, 1)}, online)
        options, advantage_options = _options(loss, algo), _options(needs.advantages, algo) if online else {}

        def settled(name: str) -> Any:
            return _settled(getattr(needs, name), advantage_options | options, f"{setting}: @needs({name}=...)")

        return cls(
            record=record,
            loss=partial(loss, **options),
            advantages=partial(needs.advantages, **advantage_options),
            reference=bool(settled("reference") or settled("sample_kl")),
            entropy=bool(settled("entropy")),
            prompt=bool(settled("prompt")),
            columns=(columns,) if isinstance(columns := settled("columns"), str) else tuple(columns),
            statistic=needs.statistic,
            sample_kl=bool(settled("sample_kl")),
            zero_without_advantage=online and bool(settled("zero_without_advantage")),
            sums_tokens=bool(settled("sums_tokens")),
            warnings=tuple(_displaced_defaults(algo, [f for f in functions if f is not group_relative])),
        )


def _settled(need: Any, options: Mapping[str, Any], where: str) -> Any:
    """The value of a need, which may be a function of some of the loss's options."""
    if not callable(need):
        return need
    names = inspect.signature(need).parameters
    if unknown := [name for name in names if name not in options]:
        close = difflib.get_close_matches(unknown[0], options, n=1)
        remedy = f"did you mean `{close[0]}`?" if close else f"its options are: {', '.join(options) or 'none'}"
        raise UserError(f"{where} takes `{unknown[0]}`, which is no option of the loss; {remedy}")
    try:
        return need(**{name: options[name] for name in names})
    except UserError:
        raise
    except Exception as error:  # it is the user's code
        raise UserError(f"{where} failed ({first_line(error)}); repair that function") from error


def _displaced_defaults(algo: AlgoConfig, functions: Sequence[Callable[..., Any]]) -> Iterator[str]:
    """A warning for each default of a user's loss that gives way to the default of the algorithm that it replaces."""
    theirs = _defaults(algo)
    own = {name: p.default for function in functions[::-1] for name, p in option_parameters(function, 1).items()}
    for name, default in own.items():
        inherited = name in theirs and name in algo.options and algo.options[name] == theirs[name]
        if inherited and name not in algo.params and default not in (inspect.Parameter.empty, theirs[name]):
            used, written = ("null" if value is None else value for value in (theirs[name], default))
            yield (
                f"warning: algo.loss={algo.loss} gets {name}={used} from algo={algo.name}, and not its own default of "
                f"{written}; set algo.params.{name}={written} to use that, or algo.params.{name}={used} to keep this"
            )


def _record_type(loss: Any, setting: str) -> type[Record]:
    """The kind of record that a loss takes, from the annotation of its first parameter."""
    parameters = option_parameters(loss, 0) if callable(loss) else {}
    annotation = next(iter(parameters.values())).annotation if parameters else None
    if not (isinstance(annotation, type) and issubclass(annotation, Record) and hasattr(annotation, "kind")):
        raise UserError(
            f"{setting}: a loss's first parameter says what it trains on; annotate it as Pairs, Completions, Labelled "
            "or Rollouts, from framework.loss"
        )
    return annotation


def _options(function: Callable[..., Any], algo: AlgoConfig) -> dict[str, Any]:
    """A function's options. `algo.params.x` wins over `algo.x`, and an error names the one that was given."""
    names = option_parameters(function, 1)
    given = {name: value for name, value in (algo.options | algo.params).items() if name in names}
    plain = algo.options.keys() - algo.params.keys()
    return bind_options(function, given, "algo.params", skip=1, keys={name: f"algo.{name}" for name in plain})


def _refuse_unused(algo: AlgoConfig, taken: set[str], online: bool) -> None:
    """Raises for a setting that nothing reads, unless it is only the default of the loss that was replaced."""
    if unknown := sorted(algo.params.keys() - taken):
        raise unknown_key(f"algo.params.{unknown[0]}", taken)
    defaults = _defaults(algo)
    for name in sorted(algo.options.keys() - taken):
        if name not in defaults:
            raise unknown_key(f"algo.{name}", taken)
        if algo.options[name] != defaults[name]:
            raise UserError(f"algo.{name} is set, but algo.loss={algo.loss} has no such parameter; remove it")
    if not online:
        plain = AlgoConfig()
        for name in vars(plain).keys() - {"name", "loss", "params", "options"}:
            if getattr(algo, name) != getattr(plain, name):
                raise UserError(f"algo.{name} applies only to losses on rollouts; remove it, or use algo=grpo")


def _defaults(algo: AlgoConfig) -> Mapping[str, Any]:
    """The defaults of the loss that `algo.loss` replaces, if it does."""
    if algo.loss is None or algo.name not in registry.installed("losses"):
        return {}
    loss = registry.load("losses", algo.name, "algo")
    functions = getattr(loss, "needs", Needs()).advantages, loss
    return {name: p.default for function in functions for name, p in option_parameters(function, 1).items()}
