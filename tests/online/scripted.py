"""Generators whose samples the tests choose, named as `generation.name=scripted.py:Name`."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from framework.model.export import checkpoint_weights
from framework.online.local.generator import LocalGenerator


class Off:
    """The policy's own samples, with log-probs that are off by $OFF on the last rank. Rank 0 notes its calls."""

    max_logp_gap = 0.01

    def __init__(self, policy, longest, max_batch_tokens, gather_weights, max_logp_gap):
        self.local, self.world = LocalGenerator(policy, longest), policy.mesh.world

    def note(self, call):
        if self.world.index == 0 and "CALLS" in os.environ:
            with Path(os.environ["CALLS"]).open("a") as file:
                file.write(f"{call} ")

    def update(self):
        self.note("update")

    def release(self):
        self.note("release")

    def close(self):
        self.note("close")

    def generate(self, requests, sampling):
        self.note("generate")
        off = float(os.environ.get("OFF", 0)) * (self.world.index == self.world.size - 1)
        return [[replace(s, logps=s.logps + off) for s in group] for group in self.local.generate(requests, sampling)]


class JunkWhenCutOff(Off):
    max_logp_gap = None

    def generate(self, requests, sampling):
        junk = np.float32(os.environ["JUNK"])
        return [
            [s if s.finished else replace(s, logps=np.full_like(s.logps, junk)) for s in group]
            for group in super().generate(requests, sampling)
        ]


def listed(pattern, completions, **_):
    """Each row's `pattern` is the rewards of its group."""
    return [own[place % len(own)] for place, own in enumerate(pattern)]


class Syncing(Off):
    """Reads the merged weights as a vLLM back end does, five times for each update."""

    max_logp_gap = None

    def update(self):
        policy = self.local.policy
        before = [parameter.clone() for parameter in policy.module.parameters()]
        for _ in range(5):
            merged = {name: value for bucket in checkpoint_weights(policy) for name, value in bucket.items()}
        assert all(map(torch.equal, before, policy.module.parameters()))
        name = "model.layers.0.mlp.up_proj.weight"
        self.note(torch.equal(merged[name], policy.model.model.layers[0].mlp.up_proj.base_layer.weight))


class NoLogps(Off):
    def generate(self, requests, sampling):
        return [[replace(s, logps=None) for s in group] for group in super().generate(requests, sampling)]
