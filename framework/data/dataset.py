"""Prepared data: examples by index."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from framework.config.data import DataConfig
from framework.data.example import Example, RowKind
from framework.data.tokenizer import Vocabulary


@dataclass(frozen=True)
class Demand:
    """What the objective and the model ask of the data."""

    kind: RowKind
    context: int | None  # the model's, which is the default of data.max_length
    reserve: int = 0  # tokens that generation will add to a prompt
    numeric_columns: tuple[str, ...] = ()  # columns that the loss reads: a finite number in every row


class Dataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Example: ...

    @property
    def longest(self) -> int:
        """The most tokens in one example: its prompt once, and all of its continuations."""

    @property
    def longest_sequence(self) -> int:
        """The most tokens in a prompt and one of its continuations."""

    @property
    def fingerprint(self) -> str:
        """Changes whenever the examples do."""


@dataclass(frozen=True)
class Splits:
    train: Dataset
    eval: Mapping[str, Dataset]  # a lone evaluation set has the name ""


def prepare_data(data: DataConfig, vocabulary: Vocabulary, demand: Demand, quiet: bool = False) -> Splits:
    raise NotImplementedError
