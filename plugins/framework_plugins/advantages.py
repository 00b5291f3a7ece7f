"""What becomes of rewards before the loss: a part that is added to them, a filter of groups, and advantages."""

import torch
from torch import Tensor

from framework.errors import UserError
from framework.loss import Groups, NonNegative, group_relative


def overlong(groups: Groups, soft_punish_cache: NonNegative = 0) -> Tensor | None:
    """DAPO's soft length penalty (Yu et al., 2025): from 0 where the cache begins, to -1 at the limit."""
    limit = groups.max_tokens
    if soft_punish_cache > limit:
        raise UserError(
            f"algo.soft_punish_cache is longer than generation.max_new_tokens, or than env.max_tokens for episodes, "
            f"which is {limit}; shorten it"
        )
    cache = soft_punish_cache * limit if soft_punish_cache < 1 else soft_punish_cache
    return ((limit - cache - groups.lengths.double()) / cache).clamp(max=0) if cache else None


def varied(groups: Groups) -> Tensor:
    """DAPO's filter: keeps the groups whose scored samples do not all have one reward."""
    return groups.rewards.nan_to_num(-torch.inf).amax(1) > groups.rewards.nan_to_num(torch.inf).amin(1)


def gdpo(groups: Groups) -> Tensor:
    """GDPO (Liu et al., 2026): standardizes each reward in its group, and then their weighted sum over the batch."""
    parts = [groups.weights[name] * group_relative(Groups(part)) for name, part in groups.parts.items()]
    total = torch.stack(parts).nansum(0).where(~groups.rewards.isnan(), torch.nan)
    return group_relative(Groups(total.view(1, -1))).view_as(total)
