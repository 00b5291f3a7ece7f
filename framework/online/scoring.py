"""Scores a rank's finished episodes: what the reward functions get of each, and the agent's own reward."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from framework.data.example import Example
from framework.data.tokenize.control import control_ids
from framework.data.tokenize.vocabulary import Vocabulary
from framework.online.episodes.live import LiveEpisode
from framework.online.episodes.record import Episode
from framework.online.groups import Rollout, RolloutGroup
from framework.online.rewards import Logged, Rewards, TrainerState
from framework.online.rewards.call import plain
from framework.system.redaction import masked

ENV_REWARD = "env"


class EpisodeScorer:
    """Calls the reward functions on episodes. One that failed, or never called the model, is left unscored."""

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
        sound = [live for live in episodes if records[live].failure is None and records[live].calls]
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
                found.get(live) or self._rewards.unscored.withheld(record.failure),
            )
            for live, record in records.items()
        ], logged


def with_env_rewards(groups: Sequence[RolloutGroup]) -> list[RolloutGroup]:
    """The groups with what their agents returned as one more reward."""
    if all(rollout.episode.reward is None for group in groups for rollout in group.rollouts):
        return list(groups)

    def added(rollout: Rollout, others_have_one: bool) -> Rollout:
        episode, score = rollout.episode, rollout.score
        given = [value for value in (score.reward, episode.reward) if value is not None]
        total = math.fsum(given) if given else None
        score = replace(score, reward=total, parts=score.parts | {ENV_REWARD: episode.reward})
        # An agent that a limit stopped before it could return would otherwise be spared a negative reward.
        lacking = score.failure is not None or not episode.calls or (others_have_one and not episode.returned)
        return replace(rollout, score=score.withheld(score.failure) if lacking else score)

    def with_own(group: RolloutGroup) -> RolloutGroup:
        any_has_one = any(rollout.episode.reward is not None for rollout in group.rollouts)
        return replace(group, rollouts=tuple(added(rollout, any_has_one) for rollout in group.rollouts))

    return list(map(with_own, groups))


def _arguments(live: LiveEpisode, episode: Episode) -> dict[str, Any]:
    """What reward functions get of an episode beyond a single turn's arguments, or in their place."""
    given: dict[str, Any] = {"messages": masked(episode.messages or []), "environments": live.environment}
    given |= {"tools": plain(episode.tools)} if episode.tools else {}
    prompt = live.example.columns.get("prompt")
    if live.transcript is not None:
        return given | {"prompts": masked(live.transcript[0]), "completions": masked(live.transcript[1])}
    if episode.messages and isinstance(prompt, list):
        return given | {"completions": episode.messages[episode.prompt_messages :]}
    return given
