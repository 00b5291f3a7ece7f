"""Samplers: the order of one epoch's examples, as a pure function of data, seed and epoch."""

import random

import numpy as np
from numpy.typing import NDArray

from framework.bounds import NonNegative
from framework.data.dataset import Dataset
from framework.errors import UserError
from framework_plugins.grouping import grouped_steps


def sequential(dataset: Dataset, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.arange(len(dataset))


def shuffled(dataset: Dataset, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(len(dataset))


def grouped(dataset: Dataset, seed: int, epoch: int) -> NDArray[np.int64]:
    """Shuffled, but rows with a long common prefix stay in the same step, as far as a step holds them."""
    draw = random.Random(f"{seed} {epoch}")
    return grouped_steps(dataset.prefix_order, dataset.measure("longest"), dataset.batch_size, draw)


def weighted(dataset: Dataset, seed: int, epoch: int, weights: list[NonNegative] | None = None) -> NDArray[np.int64]:
    """Each source fills its weight's share of an epoch, and repeats no row before it has given them all."""
    return _mixed(dataset, seed, epoch, _parts(dataset, weights))


def weighted_tokens(
    dataset: Dataset, seed: int, epoch: int, weights: list[NonNegative] | None = None
) -> NDArray[np.int64]:
    """As `weighted`, but the shares are of the tokens that are trained; online, of the prompts' tokens."""
    trained = dataset.measure("trained")
    sources = np.split(trained if trained.any() else dataset.measure("prompt"), np.cumsum(dataset.source_sizes)[:-1])
    return _mixed(dataset, seed, epoch, _parts(dataset, weights) / [own.mean() if len(own) else 1 for own in sources])


def _parts(dataset: Dataset, weights: list[float] | None) -> NDArray[np.float64]:
    sizes = dataset.source_sizes
    parts = np.array([1.0] * len(sizes) if weights is None else weights, float)
    if len(parts) != len(sizes):
        raise UserError(f"sampler.weights has {len(parts)} values for {len(sizes)} sources in data.path; give one each")
    if not parts.any():
        raise UserError("sampler.weights are all 0; give some source a weight")
    return parts


def _mixed(dataset: Dataset, seed: int, epoch: int, parts: NDArray[np.float64]) -> NDArray[np.int64]:
    """An epoch whose rows come from the sources in these proportions."""
    sizes = dataset.source_sizes
    counts = np.diff(np.round(np.cumsum([0, *parts]) / parts.sum() * len(dataset))).astype(int)

    drawn, first = [], 0
    for source, (size, count) in enumerate(zip(sizes, counts, strict=True)):
        if parts[source] and not (size and count):
            raise UserError(
                f"source {source + 1} of data.path would give no row to an epoch; raise its weight, or set it to 0"
            )
        if count:
            # A source is one endless run of shuffled passes, of which each epoch takes the next stretch.
            passes, positions = np.divmod(np.arange(epoch * count, (epoch + 1) * count), size)
            numbers = range(passes[0], passes[-1] + 1)
            orders = np.stack(
                [np.random.default_rng([seed, number, source + 1]).permutation(size) for number in numbers]
            )
            drawn.append(first + orders[passes - passes[0], positions])
        first += size
    return np.random.default_rng([seed, epoch]).permutation(np.concatenate(drawn))
