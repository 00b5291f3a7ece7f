"""Callbacks: a user's objects that see each step on every rank, and may log, steer the next steps or end the run."""

import difflib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from types import MappingProxyType
from typing import Any

from framework.config import registry
from framework.config.registry import plain_state, plugin_state, reward_names
from framework.config.section import bind_options, unknown_key
from framework.errors import UserError, users_code
from framework.parallel.mesh import RankGroup
from framework.system import signals
from framework.training.job import Job
from framework.training.objective import Objective, call_argument
from framework.training.trainer import Trainer

__all__ = ["Progress"]

_HOOKS = ("after_step", "after_evaluation", "on_phase")
_MEMBERS = (*_HOOKS, "check", "watched_metric", "state_dict", "load_state_dict")


@dataclass
class Answer:
    """What the callbacks ask for after a step or an evaluation."""

    metrics: dict[str, float] = field(default_factory=dict)
    stop: str | None = None  # the reason
    lr: float | None = None
    options: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=dict)


@dataclass
class Progress:
    """What a callback is told of a step, and how it answers."""

    step: int  # the last one taken; 0 for an evaluation at the start
    steps: int  # that the run is to take
    rank: int
    metrics: Mapping[str, float]  # the step's, as rank 0 has them; after an evaluation, with its `eval/` ones
    trainer: Trainer  # every rank must make the same calls of it
    _objective: Objective  # as the config has it
    _options: Mapping[str, Any]  # that were set in earlier steps
    _answer: Answer = field(default_factory=Answer)

    @property
    def options(self) -> Mapping[str, Any]:
        """The options of the loss and its advantages, as the next step would have them."""
        return {**self._objective.options, **self._options, **self._answer.options}

    def log(self, name: str, value: float) -> None:
        """Adds a metric to this step's. Where ranks give different values, the first rank's counts."""
        number = value.item() if hasattr(value, "item") else value
        if name in self.metrics or not isinstance(number, Real):
            raise UserError(f"a callback logs `{name}` as {value!r}; give a number, under a name that is not taken")
        self._answer.metrics[str(name)] = float(number)

    def set_lr(self, lr: float) -> None:
        """Puts this rate in the place of `optim.lr`, from the next step on. The schedule still scales it."""
        self._answer.lr = float(call_argument("lr", lr, 0.0))

    def set_options(self, **options: Any) -> None:
        """Changes options of the loss, such as `beta`, from the next step on. Evaluations keep those of the config."""
        given = {
            name: value.item() if getattr(value, "shape", None) == () else value for name, value in options.items()
        }
        self._objective.with_options({**self._options, **self._answer.options, **plain_state(given, "set_options")})
        self._answer.options |= given

    def set_weight(self, name: str, weight: float) -> None:
        """Weighs a loss anew, from the next step on: the algorithm's own, under its name, or one of `algo.also`."""
        algo = self._objective.algo
        if name not in (known := (algo.name, *algo.also)):
            raise unknown_key(name, known)
        self._answer.weights[name] = float(call_argument("weight", weight, 0.0))

    def stop(self, reason: str) -> None:
        """Makes this step the last on all ranks. The run then ends as after its last step: with final/ and a report."""
        self._answer.stop = str(reason) or "a callback asked"


def configured_callbacks(job: Job) -> dict[str, Callable[[], Any]]:
    """A function that builds each callback of the config, under its name. Raises UserError for a wrong setting."""
    settings, builders = job.config.callbacks, dict[str, Callable[[], Any]]()
    for name, entry in reward_names(settings.names).items():
        plugin = registry.load("callbacks", entry, "callbacks.names")
        if not inspect.isclass(plugin) or not any(hasattr(plugin, hook) for hook in _HOOKS):
            raise UserError(
                f"callbacks.names={entry} would never be called; give a class with one of {', '.join(_HOOKS)}"
            )
        for member in (member for member in dir(plugin) if member not in _MEMBERS and not member.startswith("_")):
            if close := [m for m in difflib.get_close_matches(member, _MEMBERS, cutoff=0.75) if not hasattr(plugin, m)]:
                raise UserError(
                    f"the callback `{name}` has `{member}`, which nothing calls; did you mean `{close[0]}`?"
                )
        options = bind_options(plugin, settings.params.get(name, {}), f"callbacks.params.{name}")
        if hasattr(plugin, "check"):
            plugin.check(job.config, options)
        builders[name] = partial(plugin, **options)
    if stray := sorted(settings.params.keys() - builders.keys()):
        raise UserError(f"callbacks.params.{stray[0]} belongs to none of callbacks.names; add it there, or remove it")
    return builders


class Callbacks:
    """A run's callbacks on one rank. A checkpoint holds rank 0's state, which every rank gets back."""

    def __init__(self, job: Job, world: RankGroup) -> None:
        self._world, self._named = world, dict[str, Any]()
        for name, build in configured_callbacks(job).items():
            with users_code(f"the callback `{name}` failed"):
                self._named[name] = build()
        self._all = self._named | {type(callback).__name__: callback for callback in job.callbacks}
        self.state_dict()  # a state that cannot be saved is refused now

    @property
    def watched(self) -> dict[str, str]:
        """The metric that each callback goes by, if it names one as `watched_metric`, under words for a message."""
        named = ((name, getattr(callback, "watched_metric", None)) for name, callback in self._named.items())
        return {f"the metric of the callback `{name}`": metric for name, metric in named if metric}

    @property
    def may_log(self) -> bool:
        """Whether a callback may add metrics. One that has a `watched_metric` only watches."""
        adding = (c for c in self._all.values() if hasattr(c, "after_step") or hasattr(c, "after_evaluation"))
        return any(not hasattr(callback, "watched_metric") for callback in adding)

    def on_phase(self, phase: str, step: int) -> None:
        """Says that this rank begins a phase. It is not collective."""
        for _, hook in self._having("on_phase"):
            hook(phase, step)

    def call(self, hook: str, progress: Progress) -> Answer:
        """Calls `after_step` or `after_evaluation`. Where ranks answer differently, the first counts. Collective."""
        if not (hooks := self._having(hook)):
            return Answer()
        # Times differ from rank to rank, and states that went by them would drift apart.
        seen = self._world.gather_objects(dict(progress.metrics))[0]
        progress.metrics = MappingProxyType(seen)
        with signals.postponed():  # a callback that samples must not be cut short, as it is not called again
            for name, function in hooks:
                with progress.trainer.lent(f"the callback `{name}`"), users_code(f"the callback `{name}` failed"):
                    function(progress)
                seen.update(progress._answer.metrics)
        answers = self._world.gather_objects(progress._answer)
        return Answer(
            metrics={name: value for own in reversed(answers) for name, value in own.metrics.items()},
            stop=next((own.stop for own in answers if own.stop), None),
            lr=next((own.lr for own in answers if own.lr is not None), None),
            options={name: value for own in reversed(answers) for name, value in own.options.items()},
            weights={name: value for own in reversed(answers) for name, value in own.weights.items()},
        )

    def state_dict(self) -> dict[str, Any]:
        states = {name: plugin_state(callback, f"the callback `{name}`") for name, callback in self._named.items()}
        return {name: state for name, state in states.items() if state}

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        for name in (name for name in self._named if name in states):
            with users_code(f"the callback `{name}` failed"):
                self._named[name].load_state_dict(states[name])

    def _having(self, hook: str) -> list[tuple[str, Callable[..., Any]]]:
        return [(name, getattr(callback, hook)) for name, callback in self._all.items() if hasattr(callback, hook)]
