"""`algo.extra_samples`: a user's hook that adds samples which the policy did not just draw to the groups of training.

It gets and gives samples as plain dicts, so that it can keep them in its state, as a replay buffer does.
"""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from framework.config import registry
from framework.config.section import unknown_key
from framework.data.example import Continuation, Example, Logps, token_keys, trained_spans
from framework.data.rows.shapes import TEMPLATE_COLUMNS
from framework.data.trie import common_length
from framework.errors import UserError, first_line
from framework.online.episodes.episode import Episode, Turn, joined_inputs, pictures_shown
from framework.online.rewards import SampleReward, TrainerState
from framework.online.rewards.function import RowId
from framework.online.rollouts import Rollout, RolloutGroup
from framework.parallel.mesh import on_all
from framework.training.objective import Objective
from framework.training.rows import RowReader, digest
from framework.training.trainer import Trainer

KEY = "algo.extra_samples"
_FIELDS = ("tag", "completion", "completion_ids", "sequences", "logps", "reward", "rewards", "finished")
_PADDING = "it only fills a table of groups"


class ExtraSamples:
    """The hook on one rank. Every rank has one, and shows it all groups."""

    def __init__(self, trainer: Trainer, objective: Objective, note: Callable[[str], None]) -> None:
        plugin, self._needs_rewards = objective.extra_samples, objective.rewards
        assert plugin is not None
        self._hook: Any = plugin() if inspect.isclass(plugin.func) else plugin
        # Its rows have our own names for their columns, and say by their shape whether they are chats.
        data = replace(trainer.config.data, columns={}, chat=trainer.config.data.chat and "by_shape")
        self._reader = RowReader(replace(trainer.spec, config=replace(trainer.config, data=data)), note)
        self._trainer = trainer
        self.state_dict()  # a state that cannot be saved is refused now

    def added_to(self, groups: Sequence[RolloutGroup], state: TrainerState) -> list[RolloutGroup]:
        """The groups with the hook's samples, rewarded, and with failed ones that make all of one size. Collective."""
        added: list[list[Rollout]] = []

        def ask() -> Any:
            added.extend(map(self._of_group, groups))
            tokens = [replace(g.example, continuations=r.episode.branches) for g, r in _pairs(groups, added)]
            return digest(tokens), repr([rollout.score for _, rollout in _pairs(groups, added)])

        if len(set(on_all(self._trainer.mesh.world, ask))) > 1:
            raise UserError(f"{KEY} gave different samples on different ranks; seed whatever chooses them alike")
        # An episode has no agent to reward it, and so stays unscored.
        lacking = [(g.example, r) for g, r in _pairs(groups, added) if r.score.reward is None and not g.by_agent]
        found = self._trainer.worker.rewards_of([(example, r.episode.ids) for example, r in lacking], state)
        scores = {id(rollout): score for (_, rollout), score in zip(lacking, found, strict=True)}

        def rewarded(rollout: Rollout) -> Rollout:
            score = scores.get(id(rollout), rollout.score)
            return replace(rollout, score=replace(score, extras=score.extras | rollout.score.extras))

        most = max(map(len, added))
        return [
            replace(
                group, rollouts=(*group.rollouts, *map(rewarded, own), *(_padding() for _ in range(len(own), most)))
            )
            for group, own in zip(groups, added, strict=True)
        ]

    def state_dict(self) -> dict[str, Any]:
        return registry.plugin_state(self._hook, KEY)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._hook.load_state_dict(state)

    def _of_group(self, group: RolloutGroup) -> list[Rollout]:
        example = group.example
        if any(rollout.roles for rollout in group.rollouts):
            raise UserError(f"{KEY} cannot add to episodes that have roles; remove it")
        row = {**example.columns, "prompt_ids": example.prompt.copy(), "key": f"{example.source or 0}/{example.row}"}
        where = f"{KEY} on {RowId(example.row, example.source_name)}"
        try:
            given = self._hook(row, [_as_dict(group, rollout) for rollout in group.trainable]) or []
            if not isinstance(given, list | tuple) or not all(isinstance(sample, Mapping) for sample in given):
                raise UserError(f"it gave {repr(given)[:60]}; give a list with a dict for each sample")
            return [self._as_rollout(group, sample) for sample in given]
        except UserError as error:
            raise UserError(f"{where}: {error}") from error
        except Exception as error:  # it is the user's code
            raise UserError(f"{where} failed: {first_line(error)}") from error

    def _as_rollout(self, group: RolloutGroup, sample: Mapping[str, Any]) -> Rollout:
        for name in sample.keys() - set(_FIELDS):
            raise unknown_key(name, _FIELDS)
        tag, reward, logps = sample.get("tag", "extra"), sample.get("reward"), sample.get("logps")
        if not (isinstance(tag, str) and tag.isidentifier()) or tag.endswith(("_logp", "advantages")):
            raise UserError(f"the tag {tag!r} cannot name a stream; give a word, such as 'replay'")
        if reward is not None and not (isinstance(reward, Real) and math.isfinite(reward)):
            raise UserError(f"a sample's reward is {reward!r}; give a finite number, or leave it to reward.functions")
        if reward is None and group.by_agent and self._needs_rewards:
            raise UserError("an episode cannot be rewarded again without its agent; give each sample its `reward`")
        (read,) = self._reader.for_logprobs([_as_row(group.example, sample)])
        shared, branches = _branches(group, read)
        counts = [int(branch.trained.sum()) for branch in branches]
        # Without log-probs, a sample is trained as if the policy had drawn it.
        streams = {tag: np.ones(sum(counts), np.float32)} | _checked_logps(logps, sum(counts))
        branches = [
            replace(branch, streams={name: values[end - count : end] for name, values in streams.items()})
            for branch, count, end in zip(branches, counts, np.cumsum(counts), strict=True)
        ]
        spans = (trained_spans(branch.trained).tolist() for branch in branches)  # each counts as a turn
        turns = tuple(Turn(place, end - start) for place, own in enumerate(spans) for start, end in own)
        last = branches[turns[-1].branch]
        episode = Episode(
            shared=shared,
            branches=tuple(branches),
            last=last.ids[last.trained][-turns[-1].tokens :],
            before_last=group.example.prompt[:0],
            calls=len(turns),
            ending="done" if sample.get("finished", True) else "length",
            turns=turns,
            pictures={key: own for key, own in read.pictures.items() if key not in group.example.pictures},
        )
        score = SampleReward(None if reward is None else float(reward), dict(sample.get("rewards", {})), {"tag": tag})
        return Rollout(episode, self._trainer.tokenizer.decode(episode.last, skip_special_tokens=True), score)


def without_padding(group: RolloutGroup) -> RolloutGroup:
    return replace(group, rollouts=tuple(rollout for rollout in group.rollouts if rollout.score.failure != _PADDING))


def extra_metrics(groups: Sequence[RolloutGroup], drawn: int) -> dict[str, float]:
    """For each tag, how many samples a group got beyond the `drawn` ones, and their mean reward."""
    rewards = defaultdict[str, list[float | None]](list)
    for rollout in (rollout for group in groups for rollout in group.rollouts[drawn:]):
        if rollout.score.failure is None:
            rewards[rollout.score.extras["tag"]].append(rollout.score.reward)
    metrics = {"extra_samples/per_group": sum(map(len, rewards.values())) / len(groups)}
    for tag, own in sorted(rewards.items()):
        metrics |= {f"extra_samples/{tag}/per_group": len(own) / len(groups)}
        if scored := [reward for reward in own if reward is not None]:
            metrics |= {f"extra_samples/{tag}/reward": float(np.mean(scored))}
    return metrics


def _pairs(groups: Sequence[RolloutGroup], added: Sequence[Sequence[Rollout]]) -> list[tuple[RolloutGroup, Rollout]]:
    return [(group, rollout) for group, own in zip(groups, added, strict=True) for rollout in own]


def _padding() -> Rollout:
    none = np.zeros(0, np.int32)
    return Rollout(Episode(0, (), none, none, 0, "done"), "", SampleReward(None, {}, failure=_PADDING))


def _as_dict(group: RolloutGroup, rollout: Rollout) -> dict[str, Any]:
    """A drawn sample as the hook gets it. Log-probs under a grammar would not fit it once it comes back without."""
    episode, opening = rollout.episode, group.example.prompt[: rollout.episode.shared]
    plain = episode.branches and all("sampler_logp" in b.streams and not b.constrained for b in episode.branches)
    sample: dict[str, Any] = {
        "completion": rollout.text,
        "completion_ids": episode.ids,
        "logps": np.concatenate([branch.streams["sampler_logp"] for branch in episode.branches]) if plain else None,
        "reward": rollout.score.reward,
        "rewards": dict(rollout.score.parts),
        "finished": not episode.truncated,
    }
    if group.by_agent:
        unmarked = np.zeros(len(opening), bool)
        sample["sequences"] = [
            {"ids": np.concatenate([opening, branch.ids]), "trained": np.concatenate([unmarked, branch.trained])}
            for branch in episode.branches
        ]
    return sample


def _as_row(prompt: Example, sample: Mapping[str, Any]) -> Example | dict[str, Any]:
    """A sample with its prompt, as a script would give it to the trainer. Ids count before text."""
    if "sequences" in sample:
        whole = tuple(Continuation(own["ids"], own["trained"]) for own in sample["sequences"])
        return Example(0, prompt.prompt[:0], whole, first_turn=0)
    if "completion_ids" in sample:
        ids = np.asarray(sample["completion_ids"])
        return replace(prompt, continuations=(Continuation(ids, np.ones(ids.shape, bool)),))
    if "completion" not in sample or prompt.columns.get("prompt") is None:
        raise UserError("give each sample its `completion_ids`; or its `completion`, if the row's prompt is text")
    row = {name: prompt.columns[name] for name in TEMPLATE_COLUMNS if name in prompt.columns}
    row["prompt"], text = prompt.prompt_as_read, sample["completion"]
    chat = isinstance(row["prompt"], list) and isinstance(text, str)
    row["completion"] = [{"role": "assistant", "content": text}] if chat else text
    return row | ({"images": pictures_shown(prompt)} if prompt.pictures else {})


def _branches(group: RolloutGroup, read: Example) -> tuple[int, list[Continuation]]:
    """How many tokens of the row's prompt a sample begins with, and its sequences from there on."""
    row, start = group.example, len(read.prompt)
    whole = [
        Continuation(
            np.concatenate([read.prompt, c.ids]),
            np.concatenate([np.zeros(start, bool), c.trained]),
            inputs=joined_inputs((read.inputs, start), (c.inputs, len(c.ids))),
        )
        for c in read.continuations
        if c.trained.any()
    ]
    if not whole:
        raise UserError("a sample has no token to train on; leave it out")
    keys = token_keys(row.prompt, row.inputs)
    # Bare ids stand for the row's pictures where they repeat its prompt.
    common = [common_length(keys if c.inputs else row.prompt, token_keys(c.ids, c.inputs)) for c in whole]
    if group.by_agent:
        shared = min(*common, *(int(c.trained.argmax()) for c in whole))
    elif len(whole) > 1 or (shared := common[0]) < len(row.prompt) or not whole[0].trained[shared:].any():
        raise UserError("a sample does not go on from its row's prompt in one sequence; give its `completion_ids`")
    return shared, [c.cut(shared) for c in whole]


def _checked_logps(given: Any, count: int) -> dict[str, Logps]:
    if given is None:
        return {}
    logps = np.array(given, np.float32)
    if logps.shape != (count,) or not np.isfinite(logps).all():
        raise UserError(f"a sample's `logps` need a finite number for each of its {count} trained tokens, or None")
    return {"sampler_logp": logps}
