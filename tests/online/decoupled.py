"""The reference for training on samples from older weights: decoupled PPO (Hilton et al., 2022), under GRPO's mean."""

import copy
from dataclasses import dataclass, field

import torch

from tests import reference


@dataclass
class Decoupled(reference.Online):
    """`reference.train` renews `old` as each cycle begins. No log-prob of the run is believed."""

    sampled_by: tuple = ()  # for each step, the steps that its sampler had taken
    history: list = field(default_factory=list)
    weights: list = field(default_factory=list)

    def __call__(self, policy, start, rows):
        self.history.append(copy.deepcopy(policy).requires_grad_(False))
        sampler = self.history[self.sampled_by[len(self.history) - 1]]
        losses = []
        for row, advantage in zip(rows, self.advantages(rows, [0] * len(rows)), strict=True):
            now, old, sampled, ref = (
                reference.score(model, row["prompt_ids"], row["completion_ids"], self.temperature).logp
                for model in (policy, self.old, sampler, start)
            )
            ratio, weight = (now - old).exp(), (old - sampled).exp().clamp(max=3)
            gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            losses.append((-weight * gain + self.beta * ((ref - now).exp() - (ref - now) - 1)).mean())
            self.weights += weight.tolist()
        return sum(losses) / len(rows), {}
