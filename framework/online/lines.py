"""Rollouts as lines of JSON, for rollouts.jsonl and its kin."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from framework.data.example import Continuation, Example
from framework.online.episodes.record import Episode
from framework.online.groups import RolloutGroup


def group_lines(group: RolloutGroup, examples: Sequence[Example] | None = None) -> list[dict[str, Any]]:
    """A line for each rollout. `examples` are those that were built from the group, and give the advantages."""
    example, prompt_ids = group.example, group.example.prompt.tolist()
    trained = (entry[0].advantage for built in examples or () for entry in built.entries)
    return [
        {
            "row": example.row,
            **({} if example.source is None else {"source": example.source}),
            "prompt_ids": prompt_ids,
            "completion_ids": rollout.episode.ids.tolist(),
            "completion": rollout.text,
            "reward": rollout.score.reward,
            **({} if examples is None else {"advantage": 0.0 if rollout.score.failure else next(trained)}),
            "finished": rollout.episode.ending == "done",
            "rewards": rollout.score.parts,
            **({"extra": rollout.score.extras} if rollout.score.extras else {}),
            **(_of_episode(rollout.episode, prompt_ids) if group.by_agent else {}),
            **({"error": rollout.episode.error or rollout.score.failure} if rollout.score.failure else {}),
        }
        for rollout in group.rollouts
    ]


def _of_episode(episode: Episode, prompt_ids: list[int]) -> dict[str, Any]:
    return {
        "ending": episode.ending,
        "calls": episode.calls,
        "error": episode.error,
        "messages": episode.messages or [],
        "prompt_messages": episode.prompt_messages,
        **({"tools": episode.tools} if episode.tools else {}),
        "sequences": [
            {"ids": prompt_ids[: episode.shared] + branch.ids.tolist(), "trained": _spans(branch, episode.shared)}
            for branch in episode.branches
        ],
    }


def _spans(branch: Continuation, offset: int) -> list[list[int]]:
    """The [start, end) of each run of sampled tokens."""
    edges = np.flatnonzero(np.diff(branch.trained, prepend=False, append=False))
    return list((edges + offset).reshape(-1, 2).tolist())
