"""The rows of each batch: an epoch at a time from a pure function, or a batch at a time from a sampler with state."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framework.config.registry import plugin_state
from framework.data.dataset import Dataset
from framework.data.example import Example
from framework.errors import UserError

# (dataset, seed, epoch) -> that epoch's indices into the dataset, as many in every epoch
Sampler = Callable[[Dataset, int, int], Sequence[int] | NDArray[np.int64]]


class RowOrder(ABC):
    """The examples of each batch."""

    batch_size: int
    batches_per_epoch: int

    @abstractmethod
    def batch(self, number: int) -> list[Example]:
        """The examples of one batch. Batches count from 0, on through the epochs."""

    def indices(self, epoch: int) -> NDArray[np.int64]:
        """An epoch's rows, as places in the data set, which a stream's do not have."""
        raise NotImplementedError

    def advance(self, cursor: int) -> None:  # noqa: B027
        """Is told that the batches before this number are trained, and will not be asked for again."""

    def observe(self, number: int, rewards: Sequence[Sequence[float | None]]) -> None:  # noqa: B027
        """Takes the rewards of the samples of each row of a batch."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint must hold beyond the number of the next batch."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Takes up such a state."""


class EpochOrder(RowOrder):
    """An order that follows from the batch's number alone. An epoch's last batch may be short."""

    def __init__(self, dataset: Dataset, sampler: Sampler, seed: int, batch_size: int) -> None:
        self._dataset = dataset.in_batches_of(batch_size)
        self._sampler, self._seed, self.batch_size = sampler, seed, batch_size
        self._epoch, self._indices = 0, np.asarray(sampler(self._dataset, seed, 0))
        self.batches_per_epoch = -(-len(self._indices) // batch_size)

    def batch(self, number: int) -> list[Example]:
        epoch, within = divmod(number, self.batches_per_epoch)
        first = within * self.batch_size
        return [self._dataset[int(index)] for index in self.indices(epoch)[first : first + self.batch_size]]

    def indices(self, epoch: int) -> NDArray[np.int64]:
        if epoch != self._epoch:
            indices = np.asarray(self._sampler(self._dataset, self._seed, epoch))
            if len(indices) != len(self._indices):
                raise ValueError(f"the sampler gave {len(self._indices)} rows in epoch 0 and {len(indices)} in {epoch}")
            self._epoch, self._indices = epoch, indices
        return self._indices


class AdaptiveOrder(RowOrder):
    """The order of a sampler that is told each row's rewards.

    The sampler is asked for a batch once. Its answer is kept until the rewards come, so a batch that a signal cut short
    has the same rows after a resume.
    """

    def __init__(self, dataset: Dataset, build: Callable[[Dataset, int], Any], seed: int, batch_size: int) -> None:
        self._dataset, self.batch_size = dataset.in_batches_of(batch_size), min(batch_size, len(dataset))
        self._sampler = build(self._dataset, seed)
        self._unscored: dict[str, list[int]] = {}  # by the batch's number
        self.batches_per_epoch = -(-len(dataset) // batch_size)
        self.state_dict()  # a state that cannot be saved is refused now

    def batch(self, number: int) -> list[Example]:
        return [self._dataset[index] for index in self._rows(number)]

    def indices(self, epoch: int) -> NDArray[np.int64]:
        numbers = range(epoch * self.batches_per_epoch, (epoch + 1) * self.batches_per_epoch)
        return np.array([index for number in numbers for index in self._rows(number)], np.int64)

    def observe(self, number: int, rewards: Sequence[Sequence[float | None]]) -> None:
        for index, own in zip(self._unscored.pop(str(number)), rewards, strict=True):
            self._sampler.observe(index, list(own))

    def state_dict(self) -> dict[str, Any]:
        return {"own": plugin_state(self._sampler, "the sampler"), "unscored": dict(self._unscored)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._unscored = dict(state["unscored"])
        if state["own"]:
            self._sampler.load_state_dict(state["own"])

    def _rows(self, number: int) -> list[int]:
        if str(number) not in self._unscored:
            rows = [int(index) for index in self._sampler.next_batch(self.batch_size)]
            if not rows or not 0 <= min(rows) <= max(rows) < len(self._dataset):
                raise UserError(
                    f"the sampler's next_batch gave {str(rows)[:60]}; give some indices below {len(self._dataset)}"
                )
            self._unscored[str(number)] = rows
        return self._unscored[str(number)]


def in_file_order(dataset: Dataset, batch_size: int) -> RowOrder:
    """The order that takes the rows as their files have them."""
    return EpochOrder(dataset, lambda dataset, seed, epoch: range(len(dataset)), 0, batch_size)
