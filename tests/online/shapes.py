"""Rewards, advantages, reward shaping and a filter for the tests to name."""

import torch

from framework.loss import PerToken, PerTurn, group_relative


def sometimes(completion_ids, **_):
    return [None if ids[0] % 5 == 0 else 10.0 * ids[0] for ids in completion_ids]


def zero_sum(groups):
    """Within a sample the tokens' advantages cancel, so that its mean says nothing."""
    signs = [
        (-1.0) ** torch.arange(length) * (torch.arange(length) < length // 2 * 2) for length in groups.lengths.flatten()
    ]
    return PerToken([reward * own for reward, own in zip(groups.rewards.flatten(), signs, strict=True)])


def by_call(groups, step: float = 1.0):
    pairs = zip(group_relative(groups).flatten(), groups.turns.flatten(), strict=True)
    return PerTurn([advantage + step * torch.arange(turns) for advantage, turns in pairs])


def one_short(groups):
    return PerToken([[1.0] * (length - 1) for length in groups.lengths.flatten().tolist()])


def brevity(groups, per_token: float = 0.5):
    return -per_token * groups.lengths


def above(groups, least: float = 0.5):
    return groups.rewards.mean(1) > least


async def crossing(row, llm):
    """Calls 0 and 2 make one branch, and call 1 another."""
    first = await llm.generate(row["prompt_ids"], max_new_tokens=2)
    await llm.generate([9, 9], max_new_tokens=3)
    await llm.generate([*row["prompt_ids"], *first.ids.tolist(), 7], max_new_tokens=4)
    return llm.seed % 3
