"""Turns rewarded rollouts into examples to train on, with their log-probs and advantages."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from framework.config.algo import AlgoConfig
from framework.data.example import Continuation, Example
from framework.errors import UserError
from framework.loss import Groups
from framework.online.episodes.record import Episode
from framework.online.groups import Rollout, RolloutGroup
from framework.online.rewards.call import RowId
from framework.step.feed import BatchAnnotator
from framework.step.passes import with_logps


@dataclass(frozen=True)
class ExampleBuilder:
    """Builds the examples of some groups. Each rollout is one entry of them, however many branches it has."""

    annotator: BatchAnnotator
    algo: AlgoConfig
    max_tokens: int  # that one rollout may sample

    def punish_length(self, group: RolloutGroup) -> RolloutGroup:
        """DAPO's soft over-length penalty, from 0 where the cache begins to -1 at `max_tokens`."""
        limit, cache = self.max_tokens, self.algo.soft_punish_cache
        if not cache:
            return group
        cache = cache * limit if cache < 1 else cache

        def punished(rollout: Rollout) -> Rollout:
            score, penalty = rollout.score, min(0.0, (limit - cache - rollout.episode.length) / cache)
            reward = None if score.reward is None else score.reward + penalty
            return replace(rollout, score=replace(score, reward=reward, parts=score.parts | {"overlong": penalty}))

        return replace(group, rollouts=tuple(map(punished, group.rollouts)))

    def build(self, groups: Sequence[RolloutGroup], rescore: bool) -> list[list[Example]]:
        """The examples of each group. Collective.

        With `rescore`, the weights will move first, so old log-probs are kept.
        """
        annotator, objective = self.annotator, self.annotator.objective
        of_group = [self._unscored(group) for group in groups]
        examples = annotator.with_reference([example for own in of_group for example in own])
        if rescore or objective.sample_kl:
            examples = with_logps(examples, "old_logp", annotator.passes.score(annotator.policy, examples))

        rewards = np.array([[rollout.score.reward for rollout in group.rollouts] for group in groups], dtype=float)
        kl = None
        if objective.sample_kl:
            sums = [sum(map(_sample_kl, entry)) for example in examples for entry in example.entries]
            kl = torch.tensor(sums, dtype=torch.float64).view(rewards.shape)
        advantages = iter(objective.advantages_of(Groups(torch.from_numpy(rewards), kl)).flatten().tolist())

        def advantaged(example: Example) -> Example:
            pairs = zip(example.entries, advantages, strict=False)
            return replace(example, continuations=tuple(replace(c, advantage=a) for entry, a in pairs for c in entry))

        done = map(advantaged, examples)
        return [[next(done) for _ in own] for own in of_group]

    def _unscored(self, group: RolloutGroup) -> list[Example]:
        examples = group.examples(self._trained)
        for example in examples:
            for place, branch in enumerate(example.continuations):
                if branch.sampler_logp is not None and not np.isfinite(branch.sampler_logp).all():
                    raise self._not_finite(example.part([place]))
        return examples

    def _trained(self, episode: Episode) -> tuple[Continuation, ...]:
        if not (episode.truncated and self.algo.mask_truncated_completions):
            return episode.branches
        return tuple(
            Continuation(
                b.ids, np.zeros_like(b.trained), sampler_logp=None if b.sampler_logp is None else b.sampler_logp[:0]
            )
            for b in episode.branches
        )

    def _not_finite(self, sampled: Example) -> UserError:
        """The error for a sample whose log-probs are not finite. The trainer's show whose fault that is. Collective."""
        found = f"the generator gave a log-prob that is not finite for {RowId(sampled.row, sampled.source_name)}"
        ((own,),) = self.annotator.passes.score(self.annotator.policy, [sampled])
        if np.isfinite(own).all():
            return UserError(
                f"{found}, and the policy's own are finite, so the fault is in the generation back end; check how it "
                "computes them and its dtype, or let it give logps=None"
            )
        return UserError(f"{found}, and so does the policy, which has overflowed; lower optim.lr, or use a wider dtype")


def _sample_kl(continuation: Continuation) -> float:
    assert continuation.old_logp is not None
    assert continuation.ref_logp is not None
    return float((continuation.old_logp - continuation.ref_logp).sum(dtype=np.float64))
