"""A reward function: finding and building it from its settings, and calling it once with the arguments of TRL's."""

import functools
import inspect
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from framework.config import registry
from framework.config.registry import reward_names
from framework.config.section import bind_options, checked, unknown_key
from framework.config.training import RewardConfig
from framework.data.picture import Picture
from framework.data.read.raw_row import as_json
from framework.errors import UserError
from framework.online.user_code import described
from framework.system.redaction import masked

Logged = Mapping[str, list[float]]  # the values that rewards passed to `log_metric`

_SAMPLE_ARGUMENTS = {"prompts", "completions", "completion_ids", "environments"}
_GIVEN = {*_SAMPLE_ARGUMENTS, "prompt_endings", "trainer_state", "log_metric", "log_extra"}


@dataclass(frozen=True)
class RewardSpec:
    """One reward's settings. It can be sent to another process, and built there."""

    name: str  # in metrics, in errors and under `reward.params`
    source: str  # what `registry.load` is given
    weight: float
    sample_timeout_seconds: float | None
    fallback: float | None  # None leaves a sample that timed out unscored
    options: dict[str, Any] = field(default_factory=dict)

    def check(self, episodes: bool = False) -> None:
        """Raises UserError for a wrong name or option. It builds nothing, since a reward may hold a model."""
        options = self._options(plugin := self._plugin())
        if hasattr(plugin, "check_options"):
            plugin.check_options(options)
        apart = episodes and self.sample_timeout_seconds is not None and not self.is_async
        if apart and "environments" in inspect.signature(_called(plugin)).parameters:
            raise UserError(
                f"the reward `{self.name}` takes `environments`, which cannot follow it into the process that "
                f"sample_timeout_seconds gives it; make it async, or set "
                f"reward.params.{self.name}.sample_timeout_seconds=null"
            )

    @property
    def is_async(self) -> bool:
        """Whether the reward is async, as far as can be told without building it."""
        return is_async(_called(self._plugin()))

    def build(self) -> Callable[..., Any]:
        """The function that scores samples, with its options bound."""
        plugin = self._plugin()
        options = self._options(plugin)
        if not _is_factory(plugin):
            return functools.partial(plugin, **options) if options else plugin
        try:
            return plugin(**options)
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"the reward `{self.name}` could not be set up: {described(error)}") from error

    def _plugin(self) -> Any:
        plugin = registry.load("rewards", self.source, "reward.functions")
        if not callable(plugin):
            raise UserError(f"reward.functions={self.source} is a {type(plugin).__name__}; name a function or a class")
        return plugin

    def _options(self, plugin: Any) -> dict[str, Any]:
        """The options, checked against the plugin's parameters."""
        key = f"reward.params.{self.name}"
        if _is_factory(plugin):
            return bind_options(plugin, self.options, key)
        if not self.options:
            return {}
        # Its other parameters are columns, or have defaults.
        parameters = inspect.signature(plugin, eval_str=True).parameters
        known = {n: p for n, p in parameters.items() if p.kind != p.VAR_KEYWORD and n not in _GIVEN}
        if unknown := sorted(self.options.keys() - known.keys()):
            raise unknown_key(f"{key}.{unknown[0]}", known)
        return {
            name: value
            if known[name].annotation is known[name].empty
            else checked(value, known[name].annotation, f"{key}.{name}")
            for name, value in self.options.items()
        }


def reward_specs(config: RewardConfig) -> list[RewardSpec]:
    """A spec for each of `reward.functions`. Its `reward.params` may override the time limit and the fallback."""
    hints = RewardConfig.__annotations__
    specs: dict[str, RewardSpec] = {}
    weights = config.weights or [1.0] * len(config.functions)
    for (name, entry), weight in zip(reward_names(config.functions).items(), weights, strict=True):
        options, key = dict(config.params.get(name, {})), f"reward.params.{name}"
        source = checked(options.pop("function", entry), str, f"{key}.function")
        seconds, fallback = (
            checked(options.pop(own, getattr(config, own)), hints[own], f"{key}.{own}")
            for own in ("sample_timeout_seconds", "fallback")
        )
        specs[name] = RewardSpec(name, source, weight, seconds, None if fallback == "unscored" else fallback, options)
    if stray := sorted(config.params.keys() - specs.keys()):
        raise UserError(
            f"reward.params.{stray[0]} belongs to none of reward.functions ({', '.join(specs)}); add it there, or "
            "remove it"
        )
    return list(specs.values())


def is_async(function: Any) -> bool:
    """Whether calling it gives a coroutine, be it a function, a partial or an instance."""
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def _called(plugin: Any) -> Any:
    return plugin.__call__ if inspect.isclass(plugin) else plugin


def _is_factory(plugin: Any) -> bool:
    """Whether calling it with the options gives the reward: so for a class, or a function that takes no samples."""
    if inspect.isclass(plugin):
        return True
    parameters = inspect.signature(plugin).parameters
    return not parameters.keys() & _SAMPLE_ARGUMENTS and all(p.kind != p.VAR_KEYWORD for p in parameters.values())


class RowId(NamedTuple):
    """A row's number, with its source's name where the number alone would not say which row it is."""

    row: int
    source: str | None = None

    def __str__(self) -> str:
        return f"row {self.row}" + (f" of {self.source}" if self.source else "")


class Decoded(Sequence[Any]):
    """For each sample, its pictures as PIL images, or only the `first`. Each is decoded when it is first looked at."""

    def __init__(self, pictures: Sequence[Sequence[Picture]], first: bool) -> None:
        self._pictures, self._first, self._open = pictures, first, functools.cache(Picture.open)

    def __len__(self) -> int:
        return len(self._pictures)

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return [self[each] for each in range(len(self))[place]]
        images = map(self._open, self._pictures[place])
        return next(images, None) if self._first else list(images)


@dataclass(frozen=True)
class RewardInputs:
    """The samples that one call scores, as the columns that a reward function takes."""

    rows: list[RowId]
    lists: dict[str, list[Any]]  # the arguments that have a value for each sample
    trainer_state: Any
    has_environments: bool = False  # of agents, which exist only in the rank's own process
    pictures: Sequence[Sequence[Picture]] = ()  # of each sample; empty if the batch has none

    def take(self, places: Sequence[int]) -> "RewardInputs":
        lists = {name: [values[place] for place in places] for name, values in self.lists.items()}
        pictures = self.pictures and [self.pictures[place] for place in places]
        return replace(self, rows=[self.rows[place] for place in places], lists=lists, pictures=pictures)

    def each(self) -> list["RewardInputs"]:
        return [self.take([place]) for place in range(len(self.rows))]

    def places_by_row(self) -> list[list[int]]:
        places = defaultdict(list)
        for place, row in enumerate(self.rows):
            places[row].append(place)
        return list(places.values())

    def __str__(self) -> str:
        rows = list(dict.fromkeys(self.rows))
        shown = ", ".join(str(row).removeprefix("row ") for row in rows[:12])
        shown += f" and {len(rows) - 12} more" if len(rows) > 12 else ""
        return f"row{'s' * (len(rows) > 1)} {shown}"


@dataclass(frozen=True)
class RewardValue:
    """One function's result for one sample."""

    value: float | None
    extras: dict[str, Any] = field(default_factory=dict)
    timed_out: bool = False
    failure: str | None = None  # why there is no value, unless the function chose to give none


@dataclass
class RewardValues:
    """One function's results for some samples, and what it passed to `log_metric`."""

    samples: list[RewardValue]
    logged: Logged = field(default_factory=dict)

    @classmethod
    def failed(cls, samples: RewardInputs, failure: str) -> "RewardValues":
        return cls([RewardValue(None, failure=failure)] * len(samples.rows))

    @classmethod
    def joined(cls, parts: Sequence["RewardValues"]) -> "RewardValues":
        return cls([value for part in parts for value in part.samples], pooled([part.logged for part in parts]))

    def worth_retrying(self) -> list[int]:
        """The places of the samples that failed, but not by using up a time limit of their own."""
        return [place for place, own in enumerate(self.samples) if own.failure is not None and not own.timed_out]

    def mend(self, places: Sequence[int], again: "RewardValues") -> None:
        """Takes a further call's results for those of its samples that had failed."""
        if all(self.samples[place].failure is not None for place in places):  # or else its values are logged already
            self.logged = pooled([self.logged, again.logged])
        for place, value in zip(places, again.samples, strict=True):
            if self.samples[place].failure is not None:
                self.samples[place] = value


class RewardCall:
    """One call of a reward function. An exception or a NaN fails its samples; a misuse raises UserError."""

    def __init__(self, name: str, function: Callable[..., Any], samples: RewardInputs) -> None:
        self._name, self._function, self._samples = name, function, samples
        self._logged: dict[str, list[float]] = defaultdict(list)
        self._extras: dict[str, list[Any]] = {}

    def run(self) -> RewardValues:
        arguments = self._arguments()
        try:
            result = self._function(**arguments)
            result = list(result) if inspect.isgenerator(result) else result
        except (Exception, SystemExit) as error:
            return self._failed(error)
        return self._reward_values(result)

    async def run_async(self) -> RewardValues:
        arguments = self._arguments()
        try:
            result = await self._function(**arguments)
        except (Exception, SystemExit) as error:
            return self._failed(error)
        return self._reward_values(result)

    def _arguments(self) -> dict[str, Any]:
        function, samples = self._function, self._samples
        # Lists of its own, so that a function that reorders one does not mislead the next.
        arguments = {name: list(values) for name, values in samples.lists.items()} | {
            "trainer_state": samples.trainer_state,
            "log_metric": lambda name, value: self._logged[str(name)].append(float(value)),
            "log_extra": lambda name, values: self._extras.__setitem__(str(name), plain(list(values))),
        }
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        for name in {"images", "image"} - arguments.keys():  # as TRL's columns
            own = next((parameter for parameter in named if parameter.name == name), None)
            if samples.pictures or (own and own.default is own.empty):
                decoded = Decoded(samples.pictures or [()] * len(samples.rows), first=name == "image")
                arguments[name] = list(decoded) if own else decoded
        for option in function.keywords if isinstance(function, functools.partial) else ():
            arguments.pop(option, None)  # an option wins over a column of its name
        for parameter in named:
            if parameter.default is parameter.empty and parameter.name not in arguments:
                raise UserError(
                    f"the reward `{self._name}` takes `{parameter.name}`, which is no column of {samples} (it can have "
                    f"{', '.join(samples.lists)}); add the column, or set reward.params.{self._name}.{parameter.name}"
                )
        if any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
            return arguments
        return {parameter.name: arguments[parameter.name] for parameter in named if parameter.name in arguments}

    def _failed(self, error: BaseException) -> RewardValues:
        if isinstance(error, UserError):
            raise UserError(f"the reward `{self._name}` failed on {self._samples}: {error}") from error
        return RewardValues.failed(self._samples, f"the reward `{self._name}` raised {described(error)}")

    def _reward_values(self, result: Any) -> RewardValues:
        samples = self._samples
        values = result.tolist() if hasattr(result, "tolist") else result  # a tensor leaves its device once
        listed = isinstance(values, Iterable) and not isinstance(values, str | bytes | Mapping | set)
        if not listed or len(values := list(values)) != len(samples.rows):
            given = f"{len(values)} values" if listed else f"a {type(values).__name__}"
            raise UserError(
                f"the reward `{self._name}` gave {given} for {len(samples.rows)} samples of {samples}; return a list "
                "with a number for each, or with None for a sample that it does not score"
            )
        found = [
            self._reward_value(value, row, {key: own[i] for key, own in self._extras.items() if i < len(own)})
            for i, (value, row) in enumerate(zip(values, samples.rows, strict=True))
        ]
        return RewardValues(found, dict(self._logged))

    def _reward_value(self, value: Any, row: RowId, extras: dict[str, Any]) -> RewardValue:
        if value is None:
            return RewardValue(None, extras)
        with suppress(OverflowError, RuntimeError, TypeError, ValueError):
            if not isinstance(value, str | bytes):
                if math.isfinite(number := float(value)):
                    return RewardValue(number, extras)
                return RewardValue(None, extras, failure=f"the reward `{self._name}` gave {number}")
        raise UserError(
            f"the reward `{self._name}` gave {repr(value)[:80]} for {row}; return a finite number, or None to "
            "leave the sample unscored"
        )


def pooled(parts: Sequence[Logged]) -> Logged:
    """All the values of each name."""
    whole: dict[str, list[float]] = defaultdict(list)
    for part in parts:
        for name, values in part.items():
            whole[name] += values
    return whole


def plain(values: Any) -> Any:
    """Any values as JSON holds them, less the environment's secrets, for rollouts.jsonl."""
    text = as_json(values)
    return masked(json.loads(text, parse_constant=lambda _: None))
