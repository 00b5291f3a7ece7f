"""Batches from sources that are read and tokenized as a run goes, in bounded memory.

Every rank reads the same rows, in an order that follows from the seed. In each epoch the shards are shuffled, and a few
at a time give a row each in turn. Those rows fill a buffer, which is shuffled and used up before the next is read:

    shards    c: c0 c1 c2 | a: a0 a1 | b: b0 b1 b2      two are open at a time, and a buffer holds four rows
    read      c0 a0 c1 a1 | c2 b0 b1 b2
    given     a1 c0 a0 c1 | b1 c2 b2 b0

So a position is a few numbers: how far each open shard had been read when the buffer began, and the place in the
buffer. A resumed run passes over those shards' earlier rows without tokenizing them, and opens no finished shard.
"""

import json
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np

from framework.config.data import DataConfig
from framework.data.cache.preparation import encode_row
from framework.data.cache.store import SourceSummary
from framework.data.dataset import Source, Splits
from framework.data.example import Example
from framework.data.order import RowOrder
from framework.data.read.raw_row import RawRow
from framework.data.read.sources import OPENING_ROWS, FirstRows
from framework.data.tokenize.encoder import RowEncoder
from framework.data.tokenize.vocabulary import Vocabulary
from framework.errors import UserError, agreed

# Both are part of a stored run's order, and so never change.
_OPEN_SHARDS = 8
_BUFFER_CHARACTERS = 2**26

T = TypeVar("T")


class Position(NamedTuple):
    """How far some sources have been read. The order of the fields is part of the checkpoint format."""

    epoch: int = 0
    # As the present buffer began:
    opened: int = 0  # shards, which are numbered in the epoch's order
    reading: Sequence[Sequence[int]] = ()  # each open shard's number, and the rows that it had given
    rows: Sequence[int] = ()  # that each source had given in this epoch
    # The next example:
    place: int = 0  # its row's, in the shuffled buffer
    piece: int = 0  # of a text that is cut into several


@dataclass
class StreamOrder(RowOrder):
    """The order of sources that stream. An epoch's last batch may be short, as that of prepared rows is."""

    splits: Splits
    data: DataConfig
    vocabulary: Vocabulary
    seed: int
    batch_size: int
    batches_per_epoch: int  # is not known, so the run's length stands in
    shuffle: bool
    weights: Sequence[float] | None  # with these, each row's source is drawn, and each source has epochs of its own
    note: Callable[[str], None]

    def __post_init__(self) -> None:
        sources = range(len(self.splits.streamed))
        self._groups = [list(sources)] if self.weights is None else [[source] for source in sources]
        self._starts = {0: [Position()] * len(self._groups)}  # of the batches that may still be asked for, by number
        self._next: int | None = None  # the batch at which `_readers` stand; nothing is opened before one is asked for
        self._readers: list[Iterator[tuple[Example | None, Position]]] = []
        self._tokenizers: dict[int, _SourceTokenizer] = {}

    def batch(self, number: int) -> list[Example]:
        first = max(known for known in self._starts if known <= number)
        if first != self._next:
            self._readers = list(map(self._examples, self._groups, self._starts[first]))
        self._next = None  # an error leaves the readers inside a batch
        for current in range(first, number + 1):  # more than one after a resume with batches that were made ahead
            examples, self._starts[current + 1] = self._take(current)
        self._next = number + 1
        return examples

    def advance(self, cursor: int) -> None:
        first = max(known for known in self._starts if known <= cursor)
        self._starts = {number: start for number, start in self._starts.items() if number >= first}

    def state_dict(self) -> dict[str, Any]:
        first = min(self._starts)
        return {"batch": first, "positions": json.dumps(self._starts[first])}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._starts, self._next = {state["batch"]: [Position(*own) for own in json.loads(state["positions"])]}, None

    def _take(self, number: int) -> tuple[list[Example], list[Position]]:
        """The batch at which the readers stand, and their positions after it."""
        examples, positions = list[Example](), list(self._starts[number])
        draw, weights = np.random.default_rng([self.seed, number]), np.array(self.weights or [1.0])
        for group in draw.choice(len(weights), self.batch_size, p=weights / weights.sum()).tolist():
            example, positions[group] = next(self._readers[group])
            if example is None and examples and self.weights is None:
                break
            while example is None:
                example, positions[group] = next(self._readers[group])
            examples.append(example)
        return examples, positions

    def _examples(self, group: Sequence[int], start: Position) -> Iterator[tuple[Example | None, Position]]:
        """Some sources' examples from `start` on, with None after each epoch. Each comes with the position after it."""
        while True:
            for at, rows in self._buffers(group, start):
                for place, (source, index, raw) in enumerate(rows[at.place :], at.place):
                    if source not in self._tokenizers:
                        self._tokenizers[source] = _SourceTokenizer(self.splits.streamed[source], self)
                    used = at.piece if place == at.place else 0
                    for piece, example in enumerate(self._tokenizers[source](index, raw)[used:], used + 1):
                        yield self.splits.train.placed(example, source), at._replace(place=place, piece=piece)
            yield None, (start := Position(start.epoch + 1))

    def _buffers(self, group: Sequence[int], at: Position) -> Iterator[tuple[Position, list[tuple[int, int, RawRow]]]]:
        """The rest of an epoch's buffers, each with its position. A row comes after its source's number and its own."""

        def shuffled(items: list[T], *key: int) -> list[T]:
            draw = np.random.default_rng([self.seed, at.epoch, group[0], *key])
            return [items[place] for place in draw.permutation(len(items))] if self.shuffle else items

        sources, width = self.splits.streamed, _OPEN_SHARDS if self.shuffle else 1
        shards = shuffled([(source, shard) for source in group for shard in sources[source].rows.shards()], 1)
        reading = deque((shard, given, islice(shards[shard][1](), given, None)) for shard, given in at.reading)
        opened, counts = at.opened, list(at.rows) or [0] * len(sources)
        while reading or opened < len(shards):
            rows, size = list[tuple[int, int, RawRow]](), 0
            while len(rows) < self.data.shuffle_buffer_size and size < _BUFFER_CHARACTERS:
                while len(reading) < width and opened < len(shards):
                    reading.append((opened, 0, islice(shards[opened][1](), None)))
                    opened += 1
                if not reading:
                    break
                shard, given, rest = reading.popleft()
                if (raw := next(rest, None)) is not None:
                    source = shards[shard][0]
                    reading.append((shard, given + 1, rest))
                    rows.append((source, counts[source], raw))
                    counts[source] += 1
                    size += raw.size
            yield at, shuffled(rows, 2, sum(at.rows))
            at = Position(at.epoch, opened, [entry[:2] for entry in reading], list(counts))


class _SourceTokenizer:
    """Tokenizes a streamed source's rows as preparing it would, and watches how many it loses."""

    def __init__(self, source: Source, order: StreamOrder) -> None:
        rows, settings = source
        self._encoder = RowEncoder(order.vocabulary, settings)
        self._max_dropped, self._note = order.data.max_dropped, order.note
        self._encoder.surveyed(FirstRows(rows, OPENING_ROWS).raw_rows())
        self._summary = SourceSummary(rows.name, settings.max_length, settings.reserve)

    def __call__(self, index: int, raw: RawRow) -> list[Example]:
        summary = self._summary
        try:
            examples = encode_row(self._encoder, index, raw, summary).examples
            if not examples and summary.kept and summary.rows >= OPENING_ROWS:
                summary.check(self._max_dropped)
        except UserError as error:  # every rank meets the same row, so the run can save before it ends
            raise agreed(error) from None
        if not examples and str(summary.dropped.total()).rstrip("0") == "1":  # the 1st, 10th, 100th and so on
            self._note("So far, " + "\n".join(summary.lines()))
        # Columns are plain values, as the cache gives them back.
        return [replace(example, columns=json.loads(json.dumps(example.columns, default=str))) for example in examples]
