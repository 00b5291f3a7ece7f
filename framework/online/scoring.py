"""Scores a rank's finished episodes: what the reward functions get of each, and the agent's own reward."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from framework.data.example import Example
from framework.data.tokenize.control import control_ids
from framework.data.tokenize.vocabulary import Vocabulary
from framework.errors import UserError
from framework.online.episodes.live import LiveEpisode
from framework.online.episodes.record import Episode
from framework.online.groups import Rollout, RolloutGroup
from framework.online.rewards import Logged, Rewards, TrainerState
from framework.online.rewards.call import RowId, plain

ENV_REWARD = "env"


class EpisodeScorer:
    """Calls the reward functions on episodes. One whose agent raised is left unscored."""

    def __init__(self, rewards: Rewards, vocabulary: Vocabulary) -> None:
        self._rewards, self._decode = rewards, vocabulary.tokenizer.decode
        self._control = control_ids(vocabulary.tokenizer, vocabulary.stop_ids)

    def needs_main_thread(self, episodes: Sequence[LiveEpisode]) -> bool:
        return self._rewards.needs_main_thread(any(episode.environment is not None for episode in episodes))

    def score(
        self, episodes: Sequence[LiveEpisode], by_agent: bool, state: TrainerState, batch: Sequence[Example]
    ) -> tuple[list[Rollout], Logged]:
        """The rollout of each episode, and the values that reward functions logged."""
        records = {live: live.record() for live in episodes}
        texts = {
            live: self._decode([token for token in record.last.tolist() if token not in self._control])
            for live, record in records.items()
        }
        sound = [live for live in episodes if records[live].error is None]
        scores, logged = self._rewards.score(
            [live.example for live in sound],
            [records[live].ids for live in sound],
            [texts[live] for live in sound],
            state,
            [self._decode(records[live].before_last.tolist()) for live in sound],
            batch,
            [_arguments(live, records[live]) for live in sound] if by_agent else (),
        )
        for callback in (callback for live in episodes for callback in live.on_scored):
            callback()
        found = dict(zip(sound, scores, strict=True))
        # What the agent put in its messages may be anything, and they go to other ranks and into files.
        return [
            Rollout(
                replace(record, messages=plain(record.messages), tools=plain(record.tools)) if by_agent else record,
                texts[live],
                found.get(live, self._rewards.unscored),
            )
            for live, record in records.items()
        ], logged


def with_env_rewards(groups: Sequence[RolloutGroup]) -> list[RolloutGroup]:
    """The groups with what their agents returned as one more reward. Raises UserError if most agents raised."""
    rollouts = [(group.example, rollout.episode) for group in groups for rollout in group.rollouts]
    failed = [(example, episode.error) for example, episode in rollouts if episode.error is not None]
    if 2 * len(failed) > len(rollouts):
        example, error = failed[0]
        raise UserError(
            f"the agent raised in {len(failed)} of {len(rollouts)} episodes, first on "
            f"{RowId(example.row, example.source_name)}: {error}"
        )
    if all(episode.reward is None for _, episode in rollouts):
        return list(groups)

    def added(rollout: Rollout) -> Rollout:
        score, own = rollout.score, rollout.episode.reward
        given = [value for value in (score.reward, own) if value is not None]
        total = math.fsum(given) if given else None
        return replace(rollout, score=replace(score, reward=total, parts=score.parts | {ENV_REWARD: own}))

    return [replace(group, rollouts=tuple(map(added, group.rollouts))) for group in groups]


def _arguments(live: LiveEpisode, episode: Episode) -> dict[str, Any]:
    """What reward functions get of an episode beyond a single turn's arguments, or in their place."""
    given: dict[str, Any] = {"messages": episode.messages or [], "environments": live.environment}
    prompt = live.example.columns.get("prompt")
    if live.transcript is not None:
        return given | {"prompts": live.transcript[0], "completions": live.transcript[1]}
    if episode.messages and isinstance(prompt, list):
        return given | {"completions": episode.messages[episode.prompt_messages :]}
    return given
