"""Samplers: the order of one epoch's examples, as a pure function of data, seed and epoch."""

import numpy as np
from numpy.typing import NDArray

from framework.data.dataset import Dataset


def sequential(dataset: Dataset, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.arange(len(dataset))


def shuffled(dataset: Dataset, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(len(dataset))
