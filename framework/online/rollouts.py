"""Rollouts, which are episodes with their rewards, and the group of them that one prompt has.

In order: a group as examples; scoring episodes; a group's lines for a log; which samples count as solved; metrics.
"""

import math
from bisect import bisect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framework.config import Config, registry
from framework.config.registry import reward_names
from framework.data.example import Continuation, Example, Inputs, token_keys, trained_spans
from framework.data.picture import PICTURE, Picture
from framework.data.rows.fields import as_structure
from framework.data.rows.shapes import TEMPLATE_COLUMNS
from framework.data.rows.traces import IDS_FOR
from framework.data.tokenize.vocabulary import Vocabulary, control_ids
from framework.data.trie import common_length
from framework.errors import UserError
from framework.model.routers import ROUTING
from framework.online.episodes.episode import Episode, LiveEpisode, joined_inputs, mean_of_given, pictures_shown
from framework.online.rewards import Rewards, SampleReward, TrainerState
from framework.online.rewards.function import Logged, RewardInputs, RowId, plain
from framework.system.redaction import masked

ENV_REWARD = "env"  # the name of the reward that an agent returns
TURNS_REWARD = "env_turns"  # and of the sum of those that it gives to single calls
ABSENT = "the role made no call"  # the failure that fills its place in a role's group
_ENDINGS = ("done", "turns", "tokens", "context", "time", "length", "error")


@dataclass(frozen=True)
class Rollout:
    """One episode, which may be a single turn, with the text of its last sample and its reward."""

    episode: Episode
    text: str
    score: SampleReward
    # Each role's part, if calls were made as roles. Those are what is trained, and `score` is then the mean of theirs.
    roles: Mapping[str | None, "Rollout"] = field(default_factory=dict)

    def rescored(self, score_of: Callable[["Rollout"], SampleReward]) -> "Rollout":
        """The rollout with a new score, or with one for each of its roles."""
        if not self.roles:
            return replace(self, score=score_of(self))
        roles = {role: own.rescored(score_of) for role, own in self.roles.items()}
        scores = [own.score for own in roles.values()]
        parts = {name: mean_of_given(score.parts[name] for score in scores) for name in scores[0].parts}
        reward = mean_of_given(score.reward for score in scores)
        return replace(self, roles=roles, score=replace(self.score, reward=reward, parts=parts))

    def light(self) -> "Rollout":
        """What metrics need: scores and counts, with no tokens or text, which a large set would fill memory with."""
        episode, none = self.episode, np.zeros(0, np.int32)
        # A broadcast mask keeps its length, and takes no room.
        branches = tuple(Continuation(none, np.broadcast_to(True, b.trained.sum())) for b in episode.branches)
        episode = Episode(0, branches, none, none, episode.calls, episode.ending, counts=episode.counts)
        return Rollout(episode, "", replace(self.score, extras={}), {k: own.light() for k, own in self.roles.items()})


@dataclass(frozen=True)
class RolloutGroup:
    """The rollouts of one prompt."""

    example: Example
    rollouts: tuple[Rollout, ...]
    by_agent: bool = False  # otherwise each is one turn after the example's prompt
    role: str | None = None  # whose parts of the prompt's episodes they are, in a group that `by_role` has given

    def by_role(self) -> list["RolloutGroup"]:
        """The groups within which samples are compared: one for each role, or just this one.

        Each has a place for every episode. Where its role did not play, that holds a rollout which has failed.
        """
        if not any(rollout.roles for rollout in self.rollouts):
            return [self]

        def part(rollout: Rollout, role: str | None) -> Rollout:
            parts = rollout.roles or {None: rollout}
            if role in parts:
                return parts[role]
            nothing = replace(rollout.episode, branches=(), turns=(), calls=0, shared=0, reported={})
            return Rollout(nothing, "", rollout.score.withheld(ABSENT))

        roles = sorted({role for rollout in self.rollouts for role in rollout.roles or [None]}, key=repr)
        return [replace(self, rollouts=tuple(part(r, role) for r in self.rollouts), role=role) for role in roles]

    def rescored(self, score_of: Callable[[Rollout], SampleReward]) -> "RolloutGroup":
        return replace(self, rollouts=tuple(rollout.rescored(score_of) for rollout in self.rollouts))

    @property
    def trainable(self) -> list[Rollout]:
        """The rollouts that did not fail. The others reach no loss, and count in none of its denominators."""
        return [rollout for rollout in self.rollouts if rollout.score.failure is None]

    @cached_property
    def opened(self) -> Example:
        """The example with all that the group was shown, and with the routing of its first sample's prompt."""
        example, episodes = self.example, [rollout.episode for rollout in self.rollouts]
        # An agent may keep only the start of the row's prompt, so it is the first of those that kept most.
        first = max(episodes, key=lambda episode: episode.shared * bool(episode.reported))
        reported = joined_inputs((first.reported, first.shared), ({}, len(example.prompt) - first.shared))
        given = {key: picture for episode in episodes for key, picture in episode.pictures.items()}
        return replace(example, inputs={**reported, **example.inputs}, pictures={**example.pictures, **given})

    def examples(
        self, branches: Callable[[Episode], tuple[Continuation, ...]] = lambda episode: episode.branches
    ) -> list[Example]:
        """The group as examples, whose entries are its trainable rollouts: one for single turns, or one an episode."""
        example, episodes = self.opened, [rollout.episode for rollout in self.trainable]
        if not self.by_agent:
            turns = tuple(branches(episode)[0].cut(len(example.prompt) - episode.shared) for episode in episodes)
            return [replace(example, continuations=turns)]
        # An episode that never called the model still counts as a sequence, as one whose tokens are masked does.
        nothing = (Continuation(example.prompt[:0], np.zeros(0, bool)),)
        examples = [replace(self._opening(e.shared), continuations=branches(e) or nothing) for e in episodes]
        return [replace(example, first_turn=0) for example in with_shared_routing(examples)]

    def as_one_example(self, branches: Callable[[Episode], tuple[Continuation, ...]]) -> Example:
        """The group as one example, for a loss that compares its samples. Each knows its number and its reward."""
        parts, rollouts = self.examples(branches), self.trainable
        shared = min(len(part.prompt) for part in parts)
        prompt = Continuation(self.opened.prompt, np.zeros(len(self.opened.prompt), bool), inputs=self.opened.inputs)
        entries = [(prompt.cut(shared, len(part.prompt)), entry) for part in parts for entry in part.entries]
        continuations = tuple(
            replace(
                c,
                ids=np.concatenate([rest.ids, c.ids]),
                trained=np.concatenate([rest.trained, c.trained]),
                inputs=joined_inputs((rest.inputs, len(rest.ids)), (c.inputs, len(c.ids))),
                sample=number,
                reward=rollouts[number].score.reward,
            )
            for number, (rest, entry) in enumerate(entries)
            for c in entry
        )
        return replace(self._opening(shared), continuations=continuations, first_turn=parts[0].first_turn)

    def _opening(self, tokens: int) -> Example:
        """The example with only the first tokens of its prompt."""
        inputs = {name: values[:tokens] for name, values in self.opened.inputs.items()}
        return replace(self.opened, prompt=self.opened.prompt[:tokens], inputs=inputs)


def with_shared_routing(examples: Sequence[Example]) -> list[Example]:
    """A group's episodes, with the routing of common prefixes made the same, so that each is still computed once.

    A branch takes the routing of the earlier one that it has most in common with, up to the first token where that
    would change the routing under which one of its own tokens was sampled.
    """
    earlier: list[tuple[bytes, NDArray[Any], NDArray[Any]]] = []  # keys and routing, sorted: neighbours share most

    def shared(example: Example, branch: Continuation) -> Continuation:
        if ROUTING not in branch.inputs:
            return branch
        start = len(example.prompt)
        inputs = dict(joined_inputs((example.inputs, start), (branch.inputs, len(branch.ids))))
        routing = inputs.pop(ROUTING)[:-1]  # no call ran the last token
        keys = token_keys(np.concatenate([example.prompt, branch.ids]), inputs).astype(np.int64)[:-1]
        predictors = start + np.flatnonzero(branch.trained[1:])

        def agreement(their_keys: NDArray[Any], theirs: NDArray[Any]) -> tuple[int, NDArray[Any]]:
            own = predictors[predictors < (count := common_length(keys, their_keys))]
            return int(own[(routing[own] != theirs[own]).any((1, 2))].min(initial=count)), theirs

        place = bisect(earlier, order := keys.tobytes(), key=itemgetter(0))
        neighbours = (agreement(*other[1:]) for other in earlier[max(place - 1, 0) : place + 1])
        count, theirs = max(neighbours, key=itemgetter(0), default=(0, routing))
        routing[start:count] = theirs[start:count]
        earlier.insert(place, (order, keys, routing))
        own = np.concatenate([routing[start:], branch.inputs[ROUTING][-1:]])
        return replace(branch, inputs={**branch.inputs, ROUTING: own})

    # A prompt's routing is settled, so the longest go first.
    done = {
        example: replace(example, continuations=tuple(shared(example, branch) for branch in example.continuations))
        for example in sorted(examples, key=lambda example: -len(example.prompt))
    }
    return [done[example] for example in examples]


class EpisodeScorer:
    """Calls the reward functions on episodes. One that failed, or never called the model, is left unscored."""

    def __init__(self, rewards: Rewards, vocabulary: Vocabulary) -> None:
        self.rewards, self._decode = rewards, vocabulary.tokenizer.decode
        self._control = control_ids(vocabulary.tokenizer, vocabulary.stop_ids)

    def score(
        self, episodes: Sequence[LiveEpisode], by_agent: bool, state: TrainerState, batch: Sequence[Example]
    ) -> tuple[list[Rollout], Logged]:
        """The rollout of each episode, and the values that reward functions logged.

        `batch` has the rows of all ranks, so that every rank's call has the same columns.
        """
        records = dict(zip(episodes, _recorded(episodes), strict=True))
        texts = {live: self._text(record) for live, record in records.items()}
        sound = [live for live in episodes if records[live].failure is None and records[live].calls]
        given = [self._arguments(live, records[live], texts[live], by_agent) for live in sound]
        names = dict.fromkeys(name for own in (*given, *(row.columns for row in batch)) for name in own)
        lists = {name: [own.get(name) for own in given] for name in names if name != "prompt"}
        rows = [RowId(live.example.row, live.example.source_name) for live in sound]
        pictures = [pictures_of(live.example, records[live]) for live in sound]
        shown = any(pictures) or any(example.pictures for example in batch)
        samples = RewardInputs(rows, lists, state, has_environments(sound), pictures if shown else ())
        scores, logged = self.rewards.score(samples)
        for callback in (callback for live in episodes for callback in live.on_scored):
            callback()
        found = dict(zip(sound, scores, strict=True))
        rollouts = []
        for live, record in records.items():
            score = found.get(live) or self.rewards.unscored.withheld(record.failure)
            parts = {role: live.role_record(record, role) for role in live.roles}
            roles = {role: Rollout(_sendable(part), self._text(part), score) for role, part in parts.items()}
            rollouts.append(Rollout(_sendable(record) if by_agent else record, texts[live], score, roles))
        return rollouts, logged

    def _arguments(self, live: LiveEpisode, record: Episode, text: str, by_agent: bool) -> dict[str, Any]:
        """One sample's value of each argument of a reward function."""
        prompt = live.example.columns.get("prompt")
        given = {"prompt_endings": self._decode(record.before_last.tolist()), **live.example.columns}
        given |= {"prompts": prompt, "completions": text, "completion_ids": record.ids.tolist()}
        if isinstance(prompt, list):
            reply = [{"role": "assistant", "content": text}]
            given["completions"] = record.messages[record.prompt_messages :] if record.messages else reply
        if by_agent:
            given |= {"messages": masked(record.messages or []), "environments": live.environment}
            given |= {"tools": plain(record.tools)} if record.tools else {}
        if live.transcript is not None:
            given["prompts"], given["completions"] = map(masked, live.transcript)
        return given

    def _text(self, record: Episode) -> str:
        return str(self._decode([token for token in record.last.tolist() if token not in self._control]))


def has_environments(episodes: Sequence[LiveEpisode]) -> bool:
    return any(episode.environment is not None for episode in episodes)


def pictures_of(example: Example, episode: Episode) -> list[Picture]:
    """The row's pictures in order, and then the episode's own in the order in which it got them."""
    return [*pictures_shown(example), *episode.pictures.values()]


def _sendable(record: Episode) -> Episode:
    """What the agent put in its messages may be anything, and they go to other ranks and into files."""
    return replace(record, messages=plain(record.messages), tools=plain(record.tools))


def _recorded(episodes: Sequence[LiveEpisode]) -> Iterator[Episode]:
    """The episodes' records. They share one object for a prompt's routing or a picture, so it is sent once."""
    reported: dict[tuple[Example, int], Inputs] = {}
    pictures: dict[int, Picture] = {}
    for live in episodes:
        record = live.record()
        own = record.reported and reported.setdefault((live.example, record.shared), record.reported)
        yield replace(record, reported=own, pictures={k: pictures.setdefault(k, p) for k, p in record.pictures.items()})


def with_env_rewards(groups: Sequence[RolloutGroup]) -> list[RolloutGroup]:
    """The groups with up to two more rewards: what their agents returned, and the sum of what those gave to calls."""

    def with_own(group: RolloutGroup) -> RolloutGroup:
        returns = any(rollout.episode.reward is not None for rollout in group.rollouts)
        by_turn = any(rollout.episode.turn_reward is not None for rollout in group.rollouts)

        def added(rollout: Rollout) -> SampleReward:
            episode, score = rollout.episode, rollout.score
            parts = {ENV_REWARD: episode.reward} if returns else {}
            parts |= {TURNS_REWARD: episode.turn_reward or 0.0} if by_turn else {}
            given = [value for value in (score.reward, *parts.values()) if value is not None]
            score = replace(score, reward=math.fsum(given) if given else None, parts=score.parts | parts)
            # An agent that a limit stopped before it could return would otherwise be spared a negative reward.
            lacking = score.failure is not None or not episode.calls or (returns and not episode.returned)
            return score.withheld(score.failure) if lacking else score

        return group.rescored(added) if returns or by_turn else group

    return list(map(with_own, groups))


def sample_lines(
    group: RolloutGroup, examples: Sequence[Example] | None, vocabulary: Vocabulary, variables: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """A line for each rollout, or for each role's part of it. `examples`, built from the group, give the advantages.

    Its ids have one placeholder for each picture, and `pictures` lists those for whatever writes the line. For another
    tokenizer it has the prompt as text or messages, with the template's `variables`. `data.rows.traces` reads it.
    """
    example = group.example
    asked = _prompt_columns(example, variables) if "prompt" in example.columns else {}
    if group.by_agent:  # which gives the template its own messages and tools
        asked = {name: asked[name] for name in ("prompt", "chat_template_kwargs") if name in asked}
    prompt_ids = example.prompt[_logged(example.inputs, len(example.prompt))].tolist()
    trained = (entry[0].advantage for built in examples or () for entry in built.entries)
    return [
        {
            **asked,
            "row": example.row,
            **({} if example.source is None else {"source": example.source}),
            **({} if part.role is None else {"role": part.role, "sample": number}),
            "prompt_ids": prompt_ids,
            "completion_ids": rollout.episode.ids.tolist(),
            "completion": rollout.text,
            "reward": rollout.score.reward,
            **({} if examples is None else {"advantage": 0.0 if rollout.score.failure else next(trained)}),
            "finished": rollout.episode.ending == "done",
            "rewards": rollout.score.parts,
            **({"extra": rollout.score.extras} if rollout.score.extras else {}),
            **({"pictures": own} if (own := pictures_of(example, rollout.episode)) else {}),
            **(_of_episode(rollout.episode, example, prompt_ids) if group.by_agent else {}),
            **({"error": rollout.episode.error or rollout.score.failure} if rollout.score.failure else {}),
            IDS_FOR: vocabulary.ids_for,
        }
        for part in group.by_role()
        for number, rollout in enumerate(part.rollouts)
        if rollout.score.failure != ABSENT
    ]


def _prompt_columns(example: Example, variables: Mapping[str, Any]) -> dict[str, Any]:
    """A row's prompt: as messages, with what else its template read, if it went through one; and otherwise as text."""
    if isinstance(prompt := example.prompt_as_read, str):
        return {"prompt": prompt}
    columns = {name: example.columns[name] for name in TEMPLATE_COLUMNS if example.columns.get(name) not in (None, "")}
    if variables:
        own = as_structure(columns.get("chat_template_kwargs"), "chat_template_kwargs")
        columns["chat_template_kwargs"] = {**variables, **(own if isinstance(own, dict) else {})}
    return {"prompt": prompt} | columns


def _logged(inputs: Inputs, tokens: int) -> NDArray[np.bool_]:
    """Which tokens a log keeps: all but a picture's later placeholders."""
    return inputs[PICTURE][:, 1] == 0 if PICTURE in inputs else np.ones(tokens, bool)


def _of_episode(episode: Episode, example: Example, prompt_ids: list[int]) -> dict[str, Any]:
    shared = int(_logged(example.inputs, len(example.prompt))[: episode.shared].sum())
    kept = [(branch, _logged(branch.inputs, len(branch.ids))) for branch in episode.branches]
    return {
        "ending": episode.ending,
        "calls": episode.calls,
        **({} if episode.turn_reward is None else {"turn_rewards": [turn.reward for turn in episode.turns]}),
        "error": episode.error,
        "messages": episode.messages or [],
        "prompt_messages": episode.prompt_messages,
        **({"tools": episode.tools} if episode.tools else {}),
        "sequences": [
            {
                "ids": prompt_ids[:shared] + branch.ids[own].tolist(),
                "trained": (trained_spans(branch.trained[own]) + shared).tolist(),
            }
            for branch, own in kept
        ],
    }


class Undecided(UserError):
    """A sample has several rewards, and the user has not said which of them decides."""


@dataclass(frozen=True)
class Solved:
    """A sample is solved if the deciding reward's own, unweighted score reaches `threshold`.

    The sum of the rewards cannot decide: a wrong answer in the right format reaches 1 too.
    """

    rewards: tuple[str, ...] = ()  # those that the user named, or else all, of which a sample may then have only one
    named: bool = False
    threshold: float = 1.0
    needed_by: str = "eval/pass@k"

    @classmethod
    def of(cls, config: Config) -> "Solved":
        """A run's rule. Raises UserError for a wrong name, or if the run needs a rule that its settings lack."""
        functions = tuple(reward_names(config.reward.functions))
        rewards = functions + (ENV_REWARD,) * config.env.episodes  # an agent may or may not return one
        given = config.eval.pass_function
        named = (given,) if isinstance(given, str) else tuple(given or ())
        for name in named:
            if name not in rewards and (name, config.env.episodes) != (TURNS_REWARD, True):
                raise UserError(
                    f"eval.pass_function={name} is none of reward.functions; use one of {', '.join(rewards)}"
                )
        needed_by = _needed_by(config)
        solved = cls(named or rewards, bool(named), config.eval.pass_reward, needed_by or cls.needed_by)
        if needed_by:
            solved._deciding(dict.fromkeys(functions))
        return solved

    @property
    def chosen(self) -> bool:
        """Whether the user has said what solves a row."""
        return self.named or self.threshold != Solved.threshold

    def score(self, sample: SampleReward) -> float | None:
        """What must reach the threshold: the lowest of the deciding scores that the sample has, if it has any."""
        scores = [score for name in self._deciding(sample.parts) if (score := sample.parts[name]) is not None]
        return None if sample.reward is None else min(scores, default=None)

    def __call__(self, sample: SampleReward) -> bool | None:
        """Whether the sample is solved, or None if nothing that decides has scored it."""
        return None if (score := self.score(sample)) is None else score >= self.threshold

    def _deciding(self, parts: Mapping[str, float | None]) -> list[str]:
        names = [name for name in self.rewards if name in parts]
        if not names and not self.named and TURNS_REWARD in parts:  # beside any other reward, it only shapes
            return [TURNS_REWARD]
        if len(names) > 1 and not self.named:
            other = ", or set task.min_reward to go by their sum" * self.needed_by.startswith("task.keep")
            raise Undecided(
                f"{self.needed_by} needs to know which samples are solved, and there are several rewards; set "
                f"eval.pass_function to the one that decides ({', '.join(names)}){other}"
            )
        return names


def sampler_goes_by_solved(config: Config) -> bool:
    """Whether the sampler asks to observe each sample's deciding score, in place of the sum of its rewards."""
    return getattr(registry.load("samplers", config.sampler.name, "sampler"), "goes_by_solved", False)


def _needed_by(config: Config) -> str | None:
    """The setting that cannot do without the rule, if there is one."""
    if config.task.name == "generate":
        return "task.keep=best" if config.task.keep == "best" and config.task.min_reward is None else None
    if config.task.trains and sampler_goes_by_solved(config):
        return f"sampler={config.sampler.name}"
    return next((f"{key}={name}" for key, name in config.chosen_metrics.items() if "pass@" in name), None)


def is_tied(group: RolloutGroup) -> bool:
    """Whether all scored samples of each role have the same reward, so that none has an advantage."""
    return all(len({rollout.score.reward for rollout in part.rollouts} - {None}) <= 1 for part in group.by_role())


def rollout_metrics(groups: Sequence[RolloutGroup]) -> dict[str, float]:
    """Lengths and rewards over all samples of these groups."""
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    lengths = [rollout.episode.length for rollout in rollouts]
    metrics = {
        "completions/mean_length": float(np.mean(lengths)),
        "completions/min_length": min(lengths),
        "completions/max_length": max(lengths),
        "completions/clipped_ratio": float(np.mean([rollout.episode.truncated for rollout in rollouts])),
        "frac_unscored": float(np.mean([rollout.score.reward is None for rollout in rollouts])),
        "frac_failed": float(np.mean([rollout.score.failure is not None for rollout in rollouts])),
    }
    if len(rollouts) > len(groups):  # a lone sample would always count as a tie
        metrics["frac_reward_zero_std"] = float(np.mean([is_tied(group) for group in groups]))
    metrics |= _moments([rollout.score.reward for rollout in rollouts], "reward", "reward_std")
    for name in dict.fromkeys(name for rollout in rollouts for name in rollout.score.parts):
        values = [rollout.score.parts.get(name) for rollout in rollouts]
        metrics |= _moments(values, f"rewards/{name}/mean", f"rewards/{name}/std")
    for name in dict.fromkeys(name for rollout in rollouts for name in rollout.score.timed_out):
        metrics[f"rewards/{name}/timeouts"] = sum(rollout.score.timed_out.get(name, 0) for rollout in rollouts)
    for role in sorted({role for rollout in rollouts for role in rollout.roles if role is not None}):
        parts = [rollout.roles[role] for rollout in rollouts if role in rollout.roles]
        metrics |= _moments([part.score.reward for part in parts], f"roles/{role}/reward", f"roles/{role}/reward_std")
        metrics[f"roles/{role}/mean_length"] = float(np.mean([part.episode.length for part in parts]))
        metrics[f"roles/{role}/calls"] = float(np.mean([part.episode.calls for part in parts]))
    episodes = [rollout.episode for group in groups if group.by_agent for rollout in group.rollouts]
    return metrics | (_episode_metrics(episodes) if episodes else {})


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


def pass_at_k(group: RolloutGroup, solved: Solved) -> dict[str, float]:
    """A row's unbiased estimate (Chen et al., 2021) for k = 1, 2, 4, ... and the group's size.

    Only scored samples count. A row that has fewer than k goes by those that it has, and one with none gives nothing.
    """
    verdicts = [solved(rollout.score) for rollout in group.rollouts]
    size, failed, scored = len(verdicts), verdicts.count(False), len(verdicts) - verdicts.count(None)
    return {
        f"pass@{k}": 1 - math.comb(failed, min(k, scored)) / math.comb(scored, min(k, scored))
        for k in sorted({size, *(2**power for power in range(size.bit_length()))})
        if scored
    }


def _moments(values: Sequence[float | None], mean: str, deviation: str) -> dict[str, float]:
    given = [value for value in values if value is not None]
    if not given:
        return {}
    return {mean: float(np.mean(given)), deviation: float(np.std(given, ddof=1)) if len(given) > 1 else 0.0}
