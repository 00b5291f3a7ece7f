"""Turns rewarded rollouts into examples to train on, with their log-probs and advantages."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
import torch

from framework.config.algo import AlgoConfig
from framework.data.example import Continuation, Example
from framework.errors import UserError
from framework.online.episodes.record import Episode
from framework.online.groups import RolloutGroup
from framework.online.rewards.call import RowId
from framework.online.shaping import RewardShaper
from framework.step.advantages import advantages_of, with_advantage
from framework.step.feed import BatchAnnotator
from framework.step.passes import with_logps


@dataclass(frozen=True)
class ExampleBuilder:
    """Builds the examples of some groups. Each trainable rollout is one entry, however many branches it has."""

    annotator: BatchAnnotator
    algo: AlgoConfig
    shaper: RewardShaper

    def build(self, groups: Sequence[RolloutGroup], rescore: bool) -> list[list[Example]]:
        """The examples of each group. Collective.

        With `rescore`, the weights will move first, so old log-probs are kept.
        """
        annotator, objective = self.annotator, self.annotator.objective
        of_group = [self._unscored(group) if group.trainable else [] for group in groups]
        examples = annotator.with_reference([example for own in of_group for example in own])
        if rescore or objective.sample_kl:
            examples = with_logps(examples, "old_logp", annotator.passes.score(annotator.policy, examples))

        rollouts, kl = [rollout for group in groups for rollout in group.rollouts], None
        trainable = [rollout.score.failure is None for rollout in rollouts]
        if objective.sample_kl:
            sums = [sum(map(_sample_kl, entry)) for example in examples for entry in example.entries]
            kl = torch.full((len(groups), len(groups[0].rollouts)), torch.nan, dtype=torch.float64)
            kl.view(-1)[torch.tensor(trainable)] = torch.tensor(sums, dtype=torch.float64)
        turns = [rollout.episode.turn_of_token for rollout in rollouts]
        advantages = compress(advantages_of(objective, self.shaper.view(groups, kl), turns), trainable)

        def advantaged(example: Example) -> Example:
            entries = (with_advantage(entry, next(advantages)) for entry in example.entries)
            return replace(example, continuations=tuple(c for entry in entries for c in entry))

        done = map(advantaged, examples)
        return [[next(done) for _ in own] for own in of_group]

    def _unscored(self, group: RolloutGroup) -> list[Example]:
        whole = self.annotator.objective.groups
        examples = [group.as_one_example(self._trained)] if whole else group.examples(self._trained)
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
