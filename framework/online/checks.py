"""Checks the settings for rollouts before any weights load, and builds the generation back end from them."""

import difflib
from collections.abc import Callable

from framework.config import Config, registry
from framework.config.registry import HOOKS, check_hooks
from framework.config.section import bind_options, option_parameters
from framework.data.tokenize.vocabulary import Vocabulary
from framework.errors import UserError
from framework.model.runner import ModelRunner
from framework.online.episodes.agents import AgentSpec
from framework.online.episodes.chat import ChatFormat
from framework.online.generation import Generator
from framework.online.rewards.spec import reward_specs
from framework.online.rollouts import ENV_REWARD, Solved
from framework.system.terminal import say

_OPTIONAL_METHODS = ("configure", "release", "device_bytes", "submit", "end_episodes")
_OPTIONAL_MEMBERS = (*_OPTIONAL_METHODS, "whole_groups", "max_logp_gap", "sampling_options", *HOOKS)


def check_online(config: Config, uses_reference: bool, uses_rewards: bool = True) -> None:
    """Raises UserError for a mistake in the settings of the back end, the rewards or the sampling."""
    configured_generator(config)
    specs = reward_specs(config.reward)
    compares = uses_rewards and config.task.name != "generate"
    if compares and not specs and not config.env.episodes:
        raise UserError(
            "reward.functions is empty, and this algorithm learns from rewards; set reward.functions=[name] to "
            f"one of {', '.join(registry.installed('rewards'))}, or to file.py:name"
        )
    for spec in specs:
        spec.check()
        if config.env.episodes:
            spec.check_for_episodes()
    names = [spec.name for spec in specs] + [ENV_REWARD] * config.env.episodes
    if names.count(ENV_REWARD) > 1:
        raise UserError(f"a reward function is called `{ENV_REWARD}`, as what the agent returns is; rename it")
    Solved.of(config)
    check_hooks(config)
    if compares and config.algo.num_generations < 2:
        raise UserError("algo.num_generations=1 leaves a sample nothing to be compared with; use 2 or more")
    if config.reference.name == "cached" and uses_reference:
        raise UserError("reference=cached cannot score rollouts, which do not exist ahead; use reference=live")


def check_agent(config: Config, vocabulary: Vocabulary) -> None:
    """Raises UserError for an agent that cannot be loaded, or whose own `check` finds a mistake."""
    spec = AgentSpec.of(config.env)
    if spec is not None and hasattr(spec.plugin, "check"):
        spec.plugin.check(ChatFormat(vocabulary, config.data), spec.options)


def configured_generator(config: Config) -> Callable[[ModelRunner, int], Generator]:
    """A function that builds the run's back end from `policy` and `longest`. Its options are checked at once."""
    backend = registry.load("generation", config.generation.name, "generation")
    given = dict(config.generation.options)
    # `generation.name=mine.py:Mine` keeps the default option's keys, and a back end need not take this one.
    if given.get("max_logp_gap") is None and "max_logp_gap" not in option_parameters(backend, 2):
        given.pop("max_logp_gap", None)
    for name in ("top_k", "min_p", "stop"):
        value = getattr(config.generation, name)
        if value is not None and name in option_parameters(backend, 2):  # a user's may have an option of this name
            given[name] = value
        elif value and name != "stop" and name not in getattr(backend, "sampling_options", ()):
            raise UserError(
                f"generation.{name} is set, but generation={config.generation.name} does not say that it applies that; "
                f"remove it, or list it in the back end's `sampling_options`"
            )
    options = bind_options(backend, given, "generation", skip=2)
    if hasattr(backend, "configure"):
        options = backend.configure(config, options)

    def build(policy: ModelRunner, longest: int) -> Generator:
        generator: Generator = backend(policy, longest, **options)
        if policy.mesh.rank == 0:
            for found, meant in _misspelt_members(generator):
                say(f"warning: the generation back end's `{found}` is ignored; did you mean `{meant}`?")
        return generator

    return build


def _misspelt_members(generator: Generator) -> list[tuple[str, str]]:
    """Each public name that is nearly that of an optional member which the back end lacks, and that member's."""
    names = [name for name in dir(generator) if not name.startswith("_") and name not in _OPTIONAL_MEMBERS]
    return [
        (found, meant)
        for meant in _OPTIONAL_MEMBERS
        if not hasattr(generator, meant)
        for found in difflib.get_close_matches(meant, names, cutoff=0.85)
        if meant not in _OPTIONAL_METHODS or callable(getattr(generator, found, None))  # `released` may be a flag
    ]
