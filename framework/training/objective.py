"""A loss with its options bound, and its needs settled."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from framework.config import Config, registry
from framework.config.options import option_file
from framework.config.registry import reward_names
from framework.config.section import bind_options, checked, option_parameters, unknown_key
from framework.config.training import AlgoConfig
from framework.data.example import Continuation, Example, Logps, RowKind
from framework.errors import UserError, users_code
from framework.loss import Groups, Record, ScoredPairs, Statistic, Terms, group_relative, needs
from framework.model.head import COLUMNS
from framework.model.loss_parameters import Builders, build_modules

Loss = str | Callable[..., Terms]  # a name, as `algo=` or `algo.loss=` takes it, or the function itself
# What a call on rollouts may set beside its loss's options.
_CORRECTION_KEYS = [name for name in AlgoConfig.__dataclass_fields__ if name.startswith("vllm_importance_sampling")]
_SAMPLING_KEYS = ("temperature", "max_new_tokens")
_PLAIN_FLAGS = ("entropy", "prompt", "sums_tokens", "rewards", "groups", "token_advantages")  # of `needs`
TRIAL_HIDDEN_SIZE = 256  # for which a head is built before the model is known


@dataclass(frozen=True)
class Objective:
    """A loss that is ready to call, and what the trainer must supply for it.

    One without a loss only says how rows are read and scored.
    """

    record: type[Record]
    loss: Callable[[Any], Terms] | None = None
    algo: AlgoConfig = field(default_factory=AlgoConfig)
    temperature: float = 1.0  # at which log-probs are taken
    max_new_tokens: int = 0  # of one rollout
    advantages: Callable[[Groups], Any] = group_relative
    reference: bool = False
    entropy: bool = False
    prompt: bool = False
    columns: Mapping[str, float | None] = field(default_factory=dict)  # each with its default, if it has one
    streams: Mapping[str, float | None] = field(default_factory=dict)  # likewise
    statistic: Statistic | None = None
    builders: Builders = field(default_factory=dict)  # of the loss's own modules
    value_columns: int = 0  # the outputs of its head, which are the last columns of a pass's table
    sample_kl: bool = False
    zero_without_advantage: bool = False
    sums_tokens: bool = False
    of_call: bool = False  # a script has named the loss, so its failure is an error that leaves the trainer usable
    checks_batches: bool = False  # for a loss that could not be checked on made-up rows
    # The defaults of a user's loss or advantages that give way to those of the algorithm.
    displaced_defaults: Mapping[str, Any] = field(default_factory=dict)
    teacher: bool = False
    divergence: float | None = None
    rewards: bool = True
    groups: bool = False
    token_advantages: bool = False
    # Online: the functions that add a part to the rewards, by its name, and the one that says which groups to keep.
    reward_shaping: Mapping[str, Callable[[Groups], Any]] = field(default_factory=dict)
    group_filter: Callable[[Groups], Any] | None = None
    extra_samples: partial[Any] | None = None  # the hook's function or class, with its options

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
    def scores(self) -> bool:
        """Whether the loss is on a classifier's scores, and not on log-probs."""
        return issubclass(self.record, ScoredPairs)

    @property
    def read_outs(self) -> dict[str, int | slice]:
        """The columns of a pass's table that the loss gets only because it has asked."""
        asked = {"entropy": self.entropy, "teacher_logp": self.teacher, "divergence": self.divergence is not None}
        columns: dict[str, int | slice] = {name: COLUMNS.index(name) for name, wanted in asked.items() if wanted}
        if self.value_columns:
            columns["values"] = -1 if self.value_columns == 1 else slice(-self.value_columns, None)
        return columns

    @property
    def keep_whole(self) -> bool:
        """Whether an example must stay in one pack: a pair, a conversation, or a group whose samples are compared."""
        return self.paired or self.groups or (self.kind == "completions" and not self.sums_tokens)

    def keeps_whole(self, example: Example) -> bool:
        """Whether this example must stay in one pack: as `keep_whole` says, or because it is an episode."""
        return self.keep_whole or (self.online and example.first_turn is not None)

    @property
    def options(self) -> dict[str, Any]:
        """The options of the loss and of the functions that serve it, as far as they may change during a run."""
        statistic = self.statistic and self.statistic.value
        functions = *self.reward_shaping.values(), self.group_filter, statistic, self.advantages, self.loss
        found = {name: value for own in functions for name, value in getattr(own, "keywords", {}).items()}
        return {name: value for name, value in found.items() if name not in AlgoConfig.__dataclass_fields__}

    def with_options(self, options: Mapping[str, Any]) -> "Objective":
        """The objective with other `options`, under which it may need less than before, but nothing new."""
        if not options:
            return self
        for name in options.keys() - self.options.keys():
            raise unknown_key(name, self.options)
        other = Objective.load(replace(self.algo, params=self.algo.params | dict(options)))
        for need in ("reference", "teacher", "sample_kl", "prompt", "columns", "streams", "groups", "rewards"):
            if getattr(other, need) and getattr(other, need) != getattr(self, need):
                raise UserError(
                    f"with {dict(options)} the loss needs `{need}`, which the run was not set up for; start it with "
                    "values that need that too"
                )
        kept = "temperature", "max_new_tokens", "checks_batches", "builders", "value_columns", "extra_samples"
        return replace(other, **{name: getattr(self, name) for name in kept})

    def terms(self, record: Record) -> Terms:
        assert self.loss is not None
        return self.loss(record)

    def stream(self, continuation: Continuation, name: str) -> Logps:
        """A continuation's values of a stream that the loss has asked for, or else the default."""
        if name in continuation.streams:
            return continuation.streams[name]
        return np.full(continuation.trained.sum(), self.streams[name], np.float32)

    @classmethod
    def of(cls, config: Config) -> "Objective":
        """The objective of a run."""
        objective = cls.load(config.algo)
        if not objective.online:
            return objective
        required = [name for name, default in objective.streams.items() if default is None and name != "old_values"]
        if required and getattr(objective.advantages, "func", None) is group_relative:
            raise lacking_stream(required[0])
        return replace(objective, temperature=config.generation.temperature, max_new_tokens=config.rollout_tokens)

    @classmethod
    def for_call(cls, config: Config, loss: Loss, options: Mapping[str, Any]) -> "Objective":
        """The objective of one call of the trainer. If it names the config's own, `algo` gives it defaults."""
        name = loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
        algo = config.algo if loss in (config.algo.name, config.algo.loss or "") else AlgoConfig(name=name)
        function = _as_function(registry.load("losses", algo.loss or loss, "loss") if isinstance(loss, str) else loss)
        online = _record_type(function, f"loss={name}").kind == "prompts"
        own = [name for part, skip in [(function, 1), *_helpers(function)] for name in option_parameters(part, skip)]
        known = [*own, *((*_CORRECTION_KEYS, *_SAMPLING_KEYS) if online else ())]
        for option in sorted(options.keys() - set(known)):
            raise UserError(f"loss={name}: {unknown_key(option, known)}")
        params = algo.params | {key: value for key, value in options.items() if key in own}
        fields = {key: options[key] for key in _CORRECTION_KEYS if key in options}
        objective = cls.load(checked(vars(algo) | fields | {"params": params}, AlgoConfig, "algo"), function)
        objective = replace(objective, of_call=True)
        if not online:
            return objective
        given = {key: options[key] for key in _SAMPLING_KEYS if key in options and key not in own}
        generation = config.sampling_with(given).generation
        return replace(objective, temperature=generation.temperature, max_new_tokens=generation.max_new_tokens)

    @classmethod
    def load(cls, algo: AlgoConfig, given: Callable[..., Terms] | None = None) -> "Objective":
        """Loads the loss that `algo` names, and checks its options. A `given` one gets its advantages with its rows."""
        key = "loss" if given else "algo" if algo.loss is None else "algo.loss"
        loss = _as_function(given or registry.load("losses", algo.loss or algo.name, key))
        setting = f"{key}={algo.loss or algo.name}"
        record, declared = _record_type(loss, setting), getattr(loss, "needs", needs())
        online, unset = record.kind == "prompts", {own for own in _placeholders(algo) if algo.options.get(own) is None}
        algo = replace(algo, options={name: value for name, value in algo.options.items() if name not in unset})
        advantages = declared.advantages
        if online and algo.advantages is not None:
            advantages = registry.load("advantages", algo.advantages, "algo.advantages")
        shaping = {
            name: registry.load("reward_shaping", entry, "algo.reward_shaping")
            for name, entry in reward_names(algo.reward_shaping if online else ()).items()
        }
        keeps = [registry.load("group_filters", algo.group_filter, "algo.group_filter")] if online else []
        functions = [loss, advantages] if online else [loss]
        hook = online and algo.extra_samples
        hooks = [registry.load("extra_samples", hook, "algo.extra_samples")] if hook else []
        adders = [(own, 0 if inspect.isclass(own) else 2) for own in hooks]
        takers = [*((function, 1) for function in (*functions, *shaping.values(), *keeps)), *_helpers(loss), *adders]
        _refuse_unused(algo, {name for taker in takers for name in option_parameters(*taker)}, online)
        options, advantage_options = _options(loss, algo), _options(declared.advantages, algo) if online else {}

        def settled(name: str) -> Any:
            return _settled(getattr(declared, name), advantage_options | options, f"{setting}: @needs({name}=...)")

        def bound(function: Callable[..., Any], skip: int = 1) -> partial[Any]:
            return partial(function, **_options(function, algo, fields=True, skip=skip))

        streams, divergence = _with_defaults(settled("streams")), settled("divergence")
        if (statistic := declared.statistic) and statistic.value:
            statistic = replace(statistic, value=bound(statistic.value))
            streams |= {statistic.stream: 0.0} if statistic.stream else {}
        builders = {name: bound(own, name == "head") for name in ("head", "module") if (own := getattr(declared, name))}
        sample_kl = given is None and bool(settled("sample_kl"))
        flags: dict[str, Any] = {name: bool(settled(name)) for name in _PLAIN_FLAGS}
        objective = cls(
            **flags,
            record=record,
            loss=partial(loss, **options),
            algo=algo,
            advantages=partial(advantages, **_options(advantages, algo) if online else {}),
            reference=bool(settled("reference") or sample_kl),
            columns=_with_defaults(settled("columns")),
            streams=streams,
            statistic=statistic,
            builders=builders,
            value_columns=_value_columns(builders, setting),
            sample_kl=sample_kl,
            zero_without_advantage=online and bool(settled("zero_without_advantage")),
            displaced_defaults=dict(_displaced_defaults(algo, [f for f in functions if f is not group_relative])),
            teacher=bool(settled("teacher")) or divergence is not None,
            divergence=divergence,
            reward_shaping={name: bound(function) for name, function in shaping.items()},
            group_filter=next(map(bound, keeps), None),
            extra_samples=bound(*adders[0]) if adders else None,
        )
        objective._refuse_clashes(algo, setting)
        return objective

    def _refuse_clashes(self, algo: AlgoConfig, setting: str) -> None:
        """Raises UserError for needs and settings that cannot be met together."""
        if self.scores and (self.reference or self.read_outs or self.prompt or self.statistic or self.streams):
            raise UserError(f"{setting} takes ScoredPairs, and a classifier has no log-probs; ask only for columns")
        reserved = {*COLUMNS, *self.read_outs, "ref_logp", "token_advantages", *self.columns}
        if taken := sorted(self.streams.keys() & reserved):
            raise UserError(f"{setting} asks for the stream {taken[0]!r}, and that name is taken; choose another")
        if self.groups and (not self.online or self.prompt):
            raise UserError(f"{setting}: @needs(groups=True) is for a loss on Rollouts that does not ask for `prompt`")
        if self.divergence is not None and not 0 <= self.divergence <= 1:
            raise UserError(f"{setting} asks for a divergence with a beta of {self.divergence}; give one from 0 to 1")
        if algo.advantages is not None and self.sample_kl:
            raise UserError(
                f"algo.advantages would replace the function in which {setting} takes the KL from the rewards; set "
                "algo.beta=0 (PPO's algo.kl_coef), or use a loss with the KL as a term of its own, such as algo=grpo"
            )
        for name in ("advantages", "soft_punish_cache", "dynamic_sampling_rounds") if not self.rewards else ():
            if getattr(algo, name):
                raise UserError(f"algo.{name} is set, but {setting} does not learn from rewards; remove it")
        shaped = any("soft_punish_cache" in option_parameters(f, 1) for f in self.reward_shaping.values())
        if algo.soft_punish_cache and not shaped:
            raise UserError("algo.soft_punish_cache is set, but nothing in algo.reward_shaping reads it; set it to 0")


def call_argument(name: str, value: Any, least: float = -math.inf, whole: bool = False) -> float:
    """A number that a script has given. Raises UserError unless it is finite, and at least `least`."""
    number = value.item() if getattr(value, "shape", None) == () else value
    if not isinstance(number, int if whole else int | float) or not (math.isfinite(number) and number >= least):
        bound = f" of at least {least:g}" * math.isfinite(least)
        raise UserError(f"{name}={value!r} is not allowed; give a {'whole' if whole else 'finite'} number{bound}")
    return number


def lacking_stream(name: str) -> UserError:
    return UserError(
        f"the loss reads the stream {name!r}, which sampled tokens do not have; let algo.advantages return it as "
        "PerToken(advantages, streams), or give the rows to framework.Trainer"
    )


def _as_function(loss: Any) -> Any:
    """A loss that is a class of nn.Module, as the function that calls its instance. Any other stays as it is."""
    if not (isinstance(loss, type) and issubclass(loss, nn.Module)):
        return loss

    def function(record: Record, **options: Any) -> Any:
        return record.module(record, **options)

    function.__signature__ = inspect.signature(partial(loss.forward, None), eval_str=True)  # type: ignore[attr-defined]
    return replace(getattr(loss, "needs", needs()), module=loss)(function)


def _helpers(loss: Any) -> list[tuple[Callable[..., Any], int]]:
    """The functions in a loss's needs that have options too, each with the number of arguments before those."""
    declared = getattr(loss, "needs", needs())
    helpers = (declared.statistic and declared.statistic.value, 1), (declared.head, 1), (declared.module, 0)
    return [(function, skip) for function, skip in helpers if function]


def _value_columns(builders: Builders, setting: str) -> int:
    """How many outputs the loss's head has, or 0 if it has none. Raises UserError if a module cannot be built."""
    remedy = (
        "give @needs a function or class that builds an nn.Module, and for `head` one from [targets, hidden_size] to "
        "[targets, outputs]"
    )
    with users_code(f"{setting}: a module of the loss cannot be built or run", remedy):
        modules = build_modules(builders, TRIAL_HIDDEN_SIZE, 0)
        outputs = modules["head"](torch.zeros(1, TRIAL_HIDDEN_SIZE)) if "head" in modules else torch.zeros(1, 0)
        return torch.column_stack([outputs]).size(1)


def _with_defaults(names: str | Iterable[str]) -> dict[str, float | None]:
    return dict(names) if isinstance(names, Mapping) else dict.fromkeys([names] if isinstance(names, str) else names)


def _placeholders(algo: AlgoConfig) -> set[str]:
    """The keys that a built-in algorithm's file leaves null, so that each loss has its own default for them."""
    file = option_file("algo", algo.name)
    own = option_parameters(_as_function(registry.load("losses", algo.name, "algo")), 1) if file else {}
    return {name for name, p in own.items() if p.default is not None and file.get(f"algo.{name}", "") is None}


def _settled(need: Any, options: Mapping[str, Any], where: str) -> Any:
    """The value of a need, which may be a function of some of the loss's options."""
    if not callable(need):
        return need
    names = inspect.signature(need).parameters
    for name in (name for name in names if name not in options):
        raise UserError(f"{where} takes what is no option of the loss: {unknown_key(name, options)}")
    with users_code(f"{where} failed", "repair that function"):
        return need(**{name: options[name] for name in names})


def _displaced_defaults(algo: AlgoConfig, functions: Sequence[Callable[..., Any]]) -> Iterator[tuple[str, Any]]:
    # Any value that a placeholder has is the user's.
    theirs = {name: value for name, value in _defaults(algo).items() if name not in _placeholders(algo)}
    own = {name: p.default for function in functions[::-1] for name, p in option_parameters(function, 1).items()}
    for name, default in own.items():
        inherited = name in theirs and name in algo.options and algo.options[name] == theirs[name]
        if inherited and name not in algo.params and default not in (inspect.Parameter.empty, theirs[name]):
            yield name, default


def _record_type(loss: Any, setting: str) -> type[Record]:
    """The kind of record that a loss takes, from the annotation of its first parameter."""
    parameters = option_parameters(loss, 0) if callable(loss) else {}
    annotation = next(iter(parameters.values())).annotation if parameters else None
    if not (isinstance(annotation, type) and issubclass(annotation, Record) and hasattr(annotation, "kind")):
        raise UserError(
            f"{setting}: a loss's first parameter says what it trains on; annotate it as Pairs, Completions, Labelled "
            "or Rollouts, or as ScoredPairs, from framework.loss"
        )
    return annotation


def _options(function: Callable[..., Any], algo: AlgoConfig, fields: bool = False, skip: int = 1) -> dict[str, Any]:
    """A function's options. `algo.params.x` wins over `algo.x`, and an error names the one that was given.

    With `fields`, it may also take the keys that steer the loop.
    """
    names, keys = option_parameters(function, skip), (vars(algo) if fields else {}) | algo.options
    given = {name: value for name, value in (keys | algo.params).items() if name in names}
    plain = keys.keys() - algo.params.keys()
    return bind_options(function, given, "algo.params", skip=skip, keys={name: f"algo.{name}" for name in plain})


def _refuse_unused(algo: AlgoConfig, taken: set[str], online: bool) -> None:
    """Raises for a setting that nothing reads, unless it is only the default of the loss that was replaced."""
    if unknown := sorted(algo.params.keys() - taken):
        raise unknown_key(f"algo.params.{unknown[0]}", taken)
    defaults = _defaults(algo)
    for name in sorted(algo.options.keys() - taken):
        if name not in defaults:
            raise unknown_key(f"algo.{name}", taken)
        if algo.options[name] != defaults[name]:
            replaced = f"algo.loss={algo.loss}" if algo.loss else f"algo.advantages={algo.advantages}"
            raise UserError(f"algo.{name} is set, but {replaced} has no such parameter; remove it")
    if not online:
        plain = AlgoConfig()
        for name in vars(plain).keys() - {"name", "loss", "params", "also", "options", "critic_warmup", "critic_lr"}:
            if getattr(algo, name) != getattr(plain, name):
                raise UserError(f"algo.{name} applies only to losses on rollouts; remove it, or use algo=grpo")


def _defaults(algo: AlgoConfig) -> Mapping[str, Any]:
    """The defaults of the loss that `algo.loss` or `algo.advantages` replaces in part, if one does."""
    if not (algo.loss or algo.advantages) or algo.name not in registry.installed("losses"):
        return {}
    loss = _as_function(registry.load("losses", algo.name, "algo"))
    functions = getattr(loss, "needs", needs()).advantages, loss
    return {name: p.default for function in functions for name, p in option_parameters(function, 1).items()}


def with_advantage(
    entry: Sequence[Continuation], advantage: float | Logps, streams: Mapping[str, Logps] | None = None
) -> list[Continuation]:
    """The branches of one sample, with its advantage or with those of its tokens. A masked sample has no tokens."""
    streams, ends = dict(streams or {}), np.cumsum([c.trained.sum() for c in entry])
    if isinstance(advantage, np.ndarray):
        streams["token_advantages"] = advantage
        advantage = float(advantage.sum(dtype=np.float64)) / max(len(advantage), 1)
    parts = {name: np.split(values, ends) for name, values in streams.items()}
    return [
        replace(c, advantage=advantage, streams={**c.streams, **{name: own[place] for name, own in parts.items()}})
        for place, c in enumerate(entry)
    ]
