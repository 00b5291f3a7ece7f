"""Turns each entry of `reward.functions`, with its options, into something that can be called."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from framework.config import registry
from framework.config.registry import reward_names
from framework.config.section import bind_options, checked, unknown_key
from framework.config.training import RewardConfig
from framework.errors import UserError
from framework.online.failures import described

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

    def check(self) -> None:
        """Raises UserError for a wrong name or option. It builds nothing, since a reward may hold a model."""
        self._options(self._plugin())

    @property
    def is_async(self) -> bool:
        """Whether the reward is async, as far as can be told without building it."""
        plugin = self._plugin()
        return inspect.iscoroutinefunction(plugin.__call__) if inspect.isclass(plugin) else is_async(plugin)

    @property
    def reads_environments(self) -> bool:
        """Whether the reward can take `environments`, which exist only in the rank's own process."""
        plugin, parameters = self._plugin(), self._parameters()
        if _is_factory(plugin) and not inspect.isclass(plugin):
            return True
        return "environments" in parameters or any(p.kind == p.VAR_KEYWORD for p in parameters.values())

    def check_for_episodes(self) -> None:
        """Raises UserError if the reward names `environments`, but runs in a process of its own."""
        if self.sample_timeout_seconds is not None and not self.is_async and "environments" in self._parameters():
            raise UserError(
                f"the reward `{self.name}` takes `environments`, which cannot follow it into the process that "
                f"sample_timeout_seconds gives it; make it async, or set "
                f"reward.params.{self.name}.sample_timeout_seconds=null"
            )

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

    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        plugin = self._plugin()
        return inspect.signature(plugin.__call__ if inspect.isclass(plugin) else plugin).parameters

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


def _is_factory(plugin: Any) -> bool:
    """Whether calling it with the options gives the reward: so for a class, or a function that takes no samples."""
    if inspect.isclass(plugin):
        return True
    parameters = inspect.signature(plugin).parameters
    return not parameters.keys() & _SAMPLE_ARGUMENTS and all(p.kind != p.VAR_KEYWORD for p in parameters.values())
