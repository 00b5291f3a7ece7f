"""How many tokens a pack may hold."""

from framework.config import Config

# A rank's share of a pack, where the data asks for no more.
_MICRO_TOKENS = {"cpu": 2048, "cuda": 8192}


def pack_budget(config: Config, longest_example: int, online: bool, degree: int, device_type: str) -> int:
    """The tokens in a pack, over all `degree` ranks of an SP group. Online, an example is a prompt alone."""
    if config.train.micro_tokens is not None:
        return config.train.micro_tokens * degree
    needed = longest_example
    if online:
        # Room for samples as long in all as the prompt: then repeating the prompt is at most half of the work.
        room = config.rollout_tokens
        needed += min(config.algo.num_generations * room, longest_example + room)
    return max(needed, _MICRO_TOKENS.get(device_type, _MICRO_TOKENS["cpu"]) * degree)
