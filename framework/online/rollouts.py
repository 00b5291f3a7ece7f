"""Shares the generating and rewarding of samples among all ranks, and gives every rank all of the results."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from framework.data.example import Example
from framework.data.tokenizer import Vocabulary
from framework.online.generation import Generator, Request, Sample, Sampling
from framework.online.rewards import Rewards, Score, TrainerState
from framework.parallel.mesh import Mesh


@dataclass(frozen=True)
class Rollout:
    sample: Sample
    text: str
    score: Score


@dataclass(frozen=True)
class RolloutGroup:
    example: Example
    rollouts: tuple[Rollout, ...]


def first_seed(*identity: int) -> int:
    """A group's samples take consecutive seeds from here. Among 2^62 starts, two groups' runs do not overlap."""
    return int(np.random.SeedSequence(identity).generate_state(1, np.uint64)[0]) >> 2


class RolloutSampler:
    def __init__(self, generator: Generator, rewards: Rewards, vocabulary: Vocabulary, mesh: Mesh) -> None:
        self._generator, self._rewards, self._vocabulary, self._mesh = generator, rewards, vocabulary, mesh
        self._weights_of_step: int | None = None

    def sample(
        self, examples: Sequence[Example], seeds: Sequence[int], count: int, sampling: Sampling, state: TrainerState
    ) -> tuple[list[RolloutGroup], dict[str, float]]:
        """Collective. `count` samples for each example, and the metrics that reward functions logged."""
        if self._weights_of_step != state.global_step:
            self._generator.update()
            self._weights_of_step = state.global_step
        shares = _shares([len(example.prompt) for example in examples], count, self._mesh.world.size)
        mine = shares[self._mesh.rank]
        requests = [Request(examples[i].prompt, tuple(seeds[i] + n for n in numbers)) for i, numbers in mine]
        samples = [sample for group in self._generator.generate(requests, sampling) for sample in group]
        # A stop token ends the sample but is no part of what it says, even if the tokenizer does not call it special.
        said = [sample.ids[: len(sample.ids) - sample.finished].tolist() for sample in samples]
        texts = [self._vocabulary.tokenizer.decode(ids, skip_special_tokens=True) for ids in said]
        owners = [examples[i] for i, numbers in mine for _ in numbers]
        scores, logged = self._rewards.score(owners, [sample.ids for sample in samples], texts, state)

        rollouts = [Rollout(*parts) for parts in zip(samples, texts, scores, strict=True)]
        found: dict[tuple[int, int], Rollout] = {}
        metrics = defaultdict(list)
        for share, (theirs, values) in zip(shares, self._mesh.world.gather_objects((rollouts, logged)), strict=True):
            found.update(zip(((i, n) for i, numbers in share for n in numbers), theirs, strict=True))
            for name in values:
                metrics[name] += values[name]
        groups = [RolloutGroup(example, tuple(found[i, n] for n in range(count))) for i, example in enumerate(examples)]
        return groups, {name: float(np.mean(values)) for name, values in metrics.items()}

    def close(self) -> None:
        self._generator.close()


def _shares(prompt_lengths: Sequence[int], count: int, ranks: int) -> list[list[tuple[int, range]]]:
    """For each rank, (example, sample numbers). A group is split only where there are ranks to spare."""
    parts = min(max(ranks // max(len(prompt_lengths), 1), 1), count)
    pieces = [
        (index, range(part * count // parts, (part + 1) * count // parts))
        for index in sorted(range(len(prompt_lengths)), key=lambda index: -prompt_lengths[index])
        for part in range(parts)
    ]
    shares: list[list[tuple[int, range]]] = [[] for _ in range(ranks)]
    for place, piece in enumerate(pieces):
        lap, seat = divmod(place, ranks)
        shares[ranks - 1 - seat if lap % 2 else seat].append(piece)
    return [sorted(share, key=lambda piece: piece[0]) for share in shares]
