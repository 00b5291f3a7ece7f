"""The mistakes in settings for rollouts that can be found before any weights load."""

from framework import registry
from framework.config import Config
from framework.config.section import bind_options
from framework.errors import UserError
from framework.online.rewards import Rewards


def check_online(config: Config, uses_reference: bool) -> None:
    generator = registry.load("generation", config.generation.name, "generation")
    bind_options(generator, config.generation.options, "generation", skip=2)
    Rewards(config.reward)
    if config.algo.num_generations < 2:
        raise UserError("algo.num_generations=1 leaves a sample nothing to be compared with; use 2 or more")
    if config.algo.soft_punish_cache > config.generation.max_new_tokens:
        raise UserError("algo.soft_punish_cache is longer than generation.max_new_tokens; shorten it")
    if config.reference.name == "cached" and uses_reference:
        raise UserError("reference=cached cannot score rollouts, which do not exist ahead; use reference=live")
