"""Shows rewarded groups to the objective's functions: those that add to the rewards, and the filter of groups."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from framework.errors import UserError
from framework.loss import Groups
from framework.online.groups import Rollout, RolloutGroup
from framework.step.advantages import per_sample
from framework.step.objective import Objective


@dataclass(frozen=True)
class RewardShaper:
    """Applies `algo.reward_shaping` and `algo.group_filter`. Every rank does so alike, to all groups."""

    objective: Objective
    weights: Mapping[str, float]  # of the reward functions; any other part has a weight of 1
    max_tokens: int  # that one rollout may sample

    def view(self, groups: Sequence[RolloutGroup], kl: Tensor | None = None) -> Groups:
        """The groups as such a function gets them."""
        rollouts = [rollout for group in groups for rollout in group.rollouts]

        def table(values: Sequence[float | None], dtype: type = float) -> Tensor:
            return torch.from_numpy(np.array(values, dtype).reshape(len(groups), -1))

        names = dict.fromkeys(name for rollout in rollouts for name in rollout.score.parts)
        return Groups(
            rewards=table([rollout.score.reward for rollout in rollouts]),
            kl=kl,
            parts={name: table([rollout.score.parts.get(name) for rollout in rollouts]) for name in names},
            weights={name: self.weights.get(name, 1.0) for name in names},
            lengths=table([rollout.episode.length for rollout in rollouts], int),
            turns=table([rollout.episode.calls for rollout in rollouts], int),
            max_tokens=self.max_tokens,
            completion_ids=[rollout.episode.ids for rollout in rollouts],
            extras=[rollout.score.extras for rollout in rollouts],
        )

    def shaped(self, groups: Sequence[RolloutGroup]) -> Sequence[RolloutGroup]:
        """The groups with each shaping function's part added to their rewards. An unscored sample stays unscored."""
        for name, function in self.objective.reward_shaping.items():
            if (found := function(view := self.view(groups))) is None:
                continue
            if not per_sample(found, view, f"algo.reward_shaping's `{name}`")[~view.rewards.isnan()].isfinite().all():
                raise UserError(
                    f"algo.reward_shaping's `{name}` gave a value that is not finite; give 0 to add nothing"
                )
            groups = [
                replace(
                    group, rollouts=tuple(_added(r, name, value) for r, value in zip(group.rollouts, own, strict=True))
                )
                for group, own in zip(groups, found.double().nan_to_num().tolist(), strict=True)
            ]
        return groups

    def kept(self, groups: Sequence[RolloutGroup]) -> list[bool]:
        """Whether each group is worth training on."""
        assert self.objective.group_filter is not None
        found = self.objective.group_filter(self.view(groups))
        if not isinstance(found, Tensor) or found.shape != (len(groups),) or found.dtype != torch.bool:
            raise UserError("algo.group_filter must give a tensor of booleans, with one for each prompt")
        return list(found.tolist())


def _added(rollout: Rollout, name: str, value: float) -> Rollout:
    score = rollout.score
    if score.reward is None:  # its part must not move the baseline of an advantage function that reads the parts
        return replace(rollout, score=replace(score, parts=score.parts | {name: None}))
    return replace(rollout, score=replace(score, reward=score.reward + value, parts=score.parts | {name: value}))
