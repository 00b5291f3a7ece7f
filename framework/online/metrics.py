"""Metrics of rollouts, under TRL's names. Every rank holds all rollouts, so none of this communicates."""

import math
from collections.abc import Sequence

import numpy as np

from framework.online.episodes.record import Episode
from framework.online.groups import RolloutGroup
from framework.online.rewards import Logged
from framework.online.solved import Solved

_ENDINGS = ("done", "turns", "tokens", "context", "time", "length", "error")


def is_tied(group: RolloutGroup) -> bool:
    """Whether all scored samples of a group have the same reward, so that none has an advantage."""
    return len({rollout.score.reward for rollout in group.rollouts} - {None}) <= 1


def rollout_metrics(groups: Sequence[RolloutGroup]) -> dict[str, float]:
    """Lengths and rewards over all samples of these groups."""
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    lengths = [rollout.episode.length for rollout in rollouts]
    metrics = {
        "completions/mean_length": float(np.mean(lengths)),
        "completions/min_length": min(lengths),
        "completions/max_length": max(lengths),
        "completions/clipped_ratio": float(np.mean([rollout.episode.truncated for rollout in rollouts])),
        "frac_reward_zero_std": float(np.mean([is_tied(group) for group in groups])),
        "frac_unscored": float(np.mean([rollout.score.reward is None for rollout in rollouts])),
        "frac_failed": float(np.mean([rollout.score.failure is not None for rollout in rollouts])),
    }
    metrics |= _moments([rollout.score.reward for rollout in rollouts], "reward", "reward_std")
    for name in dict.fromkeys(name for rollout in rollouts for name in rollout.score.parts):
        values = [rollout.score.parts.get(name) for rollout in rollouts]
        metrics |= _moments(values, f"rewards/{name}/mean", f"rewards/{name}/std")
    for name in rollouts[0].score.timed_out:
        metrics[f"rewards/{name}/timeouts"] = sum(rollout.score.timed_out[name] for rollout in rollouts)
    return metrics | (_episode_metrics([rollout.episode for rollout in rollouts]) if groups[0].by_agent else {})


def _episode_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    """The mean calls, branches and counters of an episode, and the share that ended in each way."""
    counters = sorted({name for episode in episodes for name in episode.counts})
    endings = dict.fromkeys((*_ENDINGS, *(episode.ending for episode in episodes)))
    values: dict[str, Sequence[float]] = {
        **{name: [episode.counts.get(name, 0) for episode in episodes] for name in counters},
        "calls": [episode.calls for episode in episodes],
        "branches": [len(episode.branches) for episode in episodes],
        **{f"ending/{ending}": [episode.ending == ending for episode in episodes] for ending in endings},
    }
    return {f"episodes/{name}": float(np.mean(own)) for name, own in values.items()}


def logged_means(logged: Logged) -> dict[str, float]:
    return {name: float(np.mean(values)) for name, values in logged.items()}


def pass_at_k(groups: Sequence[RolloutGroup], solved: Solved) -> dict[str, float]:
    """The unbiased estimate (Chen et al., 2021) for k = 1, 2, 4, ... and the group's size.

    Only scored samples count. A row that has fewer than k goes by those that it has, and one with none is left out.
    """
    size = len(groups[0].rollouts)
    verdicts = ([solved(rollout.score) for rollout in group.rollouts] for group in groups)
    rows = [(own.count(False), scored) for own in verdicts if (scored := len(own) - own.count(None))]
    return {
        f"pass@{k}": float(np.mean([1 - math.comb(failed, min(k, n)) / math.comb(n, min(k, n)) for failed, n in rows]))
        for k in sorted({size, *(2**power for power in range(size.bit_length()))})
        if rows
    }


def _moments(values: Sequence[float | None], mean: str, deviation: str) -> dict[str, float]:
    given = [value for value in values if value is not None]
    if not given:
        return {}
    return {mean: float(np.mean(given)), deviation: float(np.std(given, ddof=1)) if len(given) > 1 else 0.0}
