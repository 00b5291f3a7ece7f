"""The rows of each batch. It is a pure function of the batch's number, so a position in the data is one integer."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from framework.data.dataset import Dataset
from framework.data.example import Example

# (dataset, seed, epoch) -> that epoch's indices into the dataset, as many in every epoch
Sampler = Callable[[Dataset, int, int], Sequence[int] | NDArray[np.int64]]


class RowOrder:
    """The examples of each batch, in a sampler's order. An epoch's last batch may be short."""

    def __init__(self, dataset: Dataset, sampler: Sampler, seed: int, batch_size: int) -> None:
        self._dataset = dataset.in_batches_of(batch_size)
        self._sampler, self._seed, self.batch_size = sampler, seed, batch_size
        self._epoch, self._indices = 0, np.asarray(sampler(self._dataset, seed, 0))
        self.batches_per_epoch = -(-len(self._indices) // batch_size)

    def batch(self, number: int) -> list[Example]:
        """The examples of one batch. Batches count from 0, on through the epochs."""
        epoch, within = divmod(number, self.batches_per_epoch)
        first = within * self.batch_size
        return [self._dataset[int(index)] for index in self.indices(epoch)[first : first + self.batch_size]]

    def indices(self, epoch: int) -> NDArray[np.int64]:
        """An epoch's rows, as places in the data set."""
        if epoch != self._epoch:
            indices = np.asarray(self._sampler(self._dataset, self._seed, epoch))
            if len(indices) != len(self._indices):
                raise ValueError(f"the sampler gave {len(self._indices)} rows in epoch 0 and {len(indices)} in {epoch}")
            self._epoch, self._indices = epoch, indices
        return self._indices


def in_file_order(dataset: Dataset, batch_size: int) -> RowOrder:
    """The order that takes the rows as their files have them."""
    return RowOrder(dataset, lambda dataset, seed, epoch: range(len(dataset)), 0, batch_size)
