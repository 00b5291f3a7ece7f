"""A run's training and evaluation sets, prepared from its data settings."""

import copy
import hashlib
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from framework.config.data import ENV_ROWS, DataConfig, SourceConfig
from framework.config.training import EnvConfig
from framework.data.cache.preparation import Preparation
from framework.data.cache.store import SourceSummary, Store
from framework.data.example import Example
from framework.data.read.agents import agent_source
from framework.data.read.raw_row import is_hub_id
from framework.data.read.sources import OPENING_ROWS, DataSource, FirstRows, FunctionSource, demo_rows, find_source
from framework.data.tokenize.encoder import RowNeeds, RowSettings, header_names
from framework.data.tokenize.vocabulary import Vocabulary
from framework.data.trie import BLOCK, Places, PrefixOrder, sort_by_prefix
from framework.errors import UserError
from framework.system.terminal import printable

__all__ = ["Dataset"]

HELD_OUT = "held_out"
STREAMED = "streamed-"  # starts the digest of a training set that streams, so that its run goes on streaming
_OPENING_CHARACTERS = 2**22  # that are tokenized beforehand of a source that streams

# The evaluation set that a source is in, or None for training; and its place in data.path, if that has several.
_Whose = tuple[str | None, int | None]


@dataclass(frozen=True)
class DataNeeds(RowNeeds):
    """What the objective and the model ask of a run's data."""

    # What plays the rows. An agent's need no prompt, and the path `env` stands for those that its plugin supplies.
    env: EnvConfig = field(default_factory=EnvConfig)
    # In the place of these: a training source's under its place in data.path, and an evaluation set's under its name.
    own: Mapping[int | str, "DataNeeds"] = field(default_factory=dict)


class Dataset:
    """The examples of one source or more, in the order of their files."""

    batch_size = 1  # the rows in a step, in the data set that a sampler is given

    def __init__(
        self, stores: Sequence[Store], chosen: Places | None = None, places: Sequence[int | None] | None = None
    ) -> None:
        """An evaluation set has `places`, which are its stores' `Example.source`. Its examples all carry a name."""
        self._stores, self._named = tuple(stores), places is not None or len(stores) > 1
        self._places = places or (range(len(stores)) if len(stores) > 1 else [None])
        self._starts = np.cumsum([0, *map(len, stores)])
        self._all = chosen is None
        self._chosen = np.arange(self._starts[-1]) if chosen is None else chosen  # through all the stores, ascending

    def __len__(self) -> int:
        return len(self._chosen)

    def __getitem__(self, index: int) -> Example:
        position = int(self._chosen[index])
        source = int(np.searchsorted(self._starts, position, "right")) - 1
        return self.placed(self._stores[source][position - int(self._starts[source])], source)

    def placed(self, example: Example, source: int) -> Example:
        """An example of the source with this number, marked as the data set gives it."""
        name = self._stores[source].summary.name if self._named else None
        return replace(example, source=self._places[source], source_name=name)

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))

    def in_batches_of(self, rows: int) -> "Dataset":
        """The same examples, with that `batch_size`."""
        batched = copy.copy(self)
        batched.batch_size = rows
        return batched

    @cached_property
    def longest(self) -> int:
        """The most tokens in the trie of one example's sequences."""
        return int(self.measure("distinct").max())

    @cached_property
    def longest_sequence(self) -> int:
        """The most tokens in a prompt and one of its continuations."""
        return int(self.measure("longest").max())

    @cached_property
    def fingerprint(self) -> str:
        """A digest that changes whenever the examples do, and with nothing else."""
        places = b"" if self._all else self._chosen.astype("<i8").tobytes()
        return hashlib.sha256("".join(store.fingerprint for store in self._stores).encode() + places).hexdigest()

    @cached_property
    def prefix_order(self) -> PrefixOrder:
        """The examples sorted by how their longest sequences start. None of them is read for it."""
        blocks = np.concatenate([store.index["longest"] for store in self._stores]).astype(np.int64) // BLOCK
        hashes, starts = np.concatenate([store.hashes for store in self._stores]), np.cumsum(blocks) - blocks
        return sort_by_prefix(hashes, starts[self._chosen], blocks[self._chosen])

    @property
    def source_sizes(self) -> tuple[int, ...]:
        """How many examples each source gives. `Example.row` starts again in each."""
        return tuple(np.diff(np.searchsorted(self._chosen, self._starts)).tolist())

    @property
    def summaries(self) -> tuple[SourceSummary, ...]:
        """What became of each source's rows."""
        return tuple(store.summary for store in self._stores)

    def measure(self, name: str) -> NDArray[Any]:
        """One field of `store.INDEX` for every example, without reading the examples."""
        return np.concatenate([store.index[name] for store in self._stores])[self._chosen]


class Source(NamedTuple):
    """A source, and how its rows are read."""

    rows: DataSource
    settings: RowSettings


@dataclass(frozen=True)
class Splits:
    """A run's training set, and its evaluation sets by name."""

    train: Dataset  # of sources that stream, only their first rows: a sample to check and to plan with
    eval: Mapping[str, Dataset]  # a lone evaluation set has the name ""
    fingerprint: str  # by which a resumed run knows its training data again
    streamed: Sequence[Source] = ()  # all of the training sources, if they stream

    @property
    def has_pictures(self) -> bool:
        """Whether any row has a picture. Of a stream, only the first rows are known."""
        return any(summary.pictures for own in (self.train, *self.eval.values()) for summary in own.summaries)

    def also_trained(self, name: str) -> int:
        """How many rows of an evaluation set have a prompt that is also trained on."""
        return int(np.isin(self.eval[name].measure("prompt_key"), self.train.measure("prompt_key")).sum())


def prepare_data(
    data: DataConfig,
    vocabulary: Vocabulary,
    needs: DataNeeds,
    quiet: bool = False,
    streaming: Literal["auto"] | bool = False,
) -> Splits:
    """The sets that `data` describes, tokenized or found in the cache. "auto" streams if a training source is large.

    Many processes may call it at once: one of them tokenizes, and all map the same files.
    """

    def say(*lines: str) -> None:
        if lines and not quiet:
            print(printable("\n".join(lines)), file=sys.stderr)

    sources = _sources(data, needs, quiet)  # all are found before any takes an hour to tokenize
    streamed = [source for (name, _), source in sources.items() if name is None and streaming]
    if streaming == "auto" and not any(source.rows.is_large() for source in streamed):
        streamed = []
    if streamed:
        say("The training rows stream, so their summary is of the first ones; data.streaming=false prepares them all")
    preparation = Preparation(vocabulary, data.workers, quiet)
    stores: dict[str | None, dict[int | None, Store]] = {}
    for (name, place), (rows, settings) in sources.items():
        rows = FirstRows(rows, OPENING_ROWS, _OPENING_CHARACTERS) if streamed and name is None else rows
        store = preparation.store(rows, settings)
        store.summary.check(data.max_dropped)
        stores.setdefault(name, {})[place] = store
        say(*store.summary.lines())

    training = list(stores.pop(None).values())
    train = Dataset(training)
    evaluation = {str(name): Dataset(list(own.values()), places=list(own)) for name, own in stores.items()}
    if data.eval_share:
        held = _held_out(train.measure("prompt_key"), data.eval_share)
        train = Dataset(training, np.flatnonzero(~held))
        evaluation[HELD_OUT if evaluation else ""] = Dataset(training, np.flatnonzero(held))
    digest = _stream_digest(train, streamed, data) if streamed else train.fingerprint
    splits = Splits(train, evaluation, digest, streamed)
    say(*() if quiet else _warnings(splits, needs))
    return splits


def _stream_digest(opening: Dataset, sources: Sequence[Source], data: DataConfig) -> str:
    """A digest of the first examples, the sources' outlines, and the settings that could change only later examples.

    Those that decide only whether a row stops the run are left out, so that it can be resumed past that row.
    """
    cut = data.overlong if data.overlong in ("truncate", "split") else None
    settings = cut, data.chat, data.system_prompt, data.encoding, data.shuffle_buffer_size
    described = [opening.fingerprint, settings, [(rows.outline(), own.columns) for rows, own in sources]]
    return STREAMED + hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()


def row_settings(data: DataConfig, needs: DataNeeds) -> RowSettings:
    max_length = data.max_length or needs.context
    if data.overlong == "split" and needs.kind != "completions":
        raise UserError(
            f"data.overlong=split cuts texts, and this algorithm trains on {needs.kind} rows; use drop or truncate"
        )
    reserve = needs.reserve if needs.kind == "prompts" else 0
    if max_length is not None and max_length <= reserve:
        limit = f"data.max_length={max_length}" if data.max_length else f"the model's context of {max_length} tokens"
        raise UserError(f"generation.max_new_tokens={reserve} leaves no room for a prompt in {limit}; lower it")
    given: dict[str, Any] = vars(data) | vars(needs) | {"max_length": max_length, "reserve": reserve}
    given["agent"] = needs.kind == "prompts" and needs.env.episodes
    return RowSettings(**{own.name: given[own.name] for own in fields(RowSettings)})


def _sources(data: DataConfig, needs: DataNeeds, quiet: bool) -> dict[_Whose, Source]:
    """Every source, with those for training first."""
    training = {place if len(data.sources) > 1 else None: given for place, given in enumerate(data.sources)}
    wanted: dict[_Whose, SourceConfig] = {(None, place): given for place, given in training.items()}
    if data.eval_path:
        for name, path in ({"": data.eval_path} if isinstance(data.eval_path, str) else data.eval_path).items():
            wanted[name, None] = SourceConfig(path=path) if isinstance(path, str) else path
    elif data.eval_split and not training:
        raise UserError("data.eval_split needs data.path or data.eval_path; set one")
    else:
        for place, given in training.items():
            if data.eval_split or (_is_agents(given, needs.own.get(place or 0, needs)) and not data.eval_share):
                wanted["", place] = replace(given, split=None, max_rows=None)
    if data.eval_share and (HELD_OUT, None) in wanted:
        raise UserError(f"data.eval_path.{HELD_OUT} has the name of the set that data.eval_share makes; rename it")

    sources: dict[_Whose, Source] = {}
    if not training:
        demo = FunctionSource("the generated task", partial(demo_rows, needs.kind), "data.path", data.max_rows)
        sources[None, None] = Source(demo, replace(row_settings(data, needs), columns={}))
    for whose, given in wanted.items():
        evaluation = whose[0] is not None
        apart = evaluation and bool(data.eval_path)  # or else it is a split of a training source, and goes by that
        given = _inherited(given, data, evaluation)
        asked = needs.own.get(str(whose[0]) if apart else whose[1] or 0, needs)
        uncut = data.overlong == "split" and asked.kind != needs.kind  # prompts to evaluate on, beside texts
        own = row_settings(replace(data, overlong="drop") if uncut else data, asked)
        own = own if given.columns is None else replace(own, columns=given.columns)
        if not _is_agents(given, asked):
            key = f"data.eval_path.{whose[0]}".rstrip(".") if apart else "data.path"
            sources[whose] = Source(find_source(given, key, header_names(own), evaluation, quiet), own)
            continue
        rows = agent_source(asked.env, given, evaluation)
        if rows.opening or not evaluation or data.eval_path or data.eval_split:  # an agent need hold no rows out
            sources[whose] = Source(rows, own)
    return sources


def _is_agents(given: SourceConfig, needs: DataNeeds) -> bool:
    """Whether a source is the rows that its agent supplies. With no agent, `env` is a file's name."""
    return given.path == ENV_ROWS and needs.env.episodes


def _inherited(given: SourceConfig, data: DataConfig, evaluation: bool) -> SourceConfig:
    """A source's settings, with those of `data` where it has none."""
    paths = [source.path for source in data.sources]
    same = given.path in paths  # a subset and a revision belong to one data set, and not to one that is evaluated on
    beside_hub = not is_hub_id(given.path) and any(map(is_hub_id, paths))
    return replace(
        given,
        subset=given.subset or (data.subset if same else None),
        revision=given.revision or (data.revision if same and not beside_hub else None),
        split=given.split or (data.eval_split if evaluation else data.split),
        encoding=given.encoding or data.encoding,
        sample_by=given.sample_by or data.sample_by,
        max_rows=given.max_rows or (None if evaluation else data.max_rows),
    )


def _held_out(keys: NDArray[np.uint64], share: float) -> NDArray[np.bool_]:
    """The rows of the prompts with the lowest hashes, as near to `share` of all rows as whole prompts come."""
    prompts, counts = np.unique(keys, return_counts=True)
    if len(prompts) < 2:
        raise UserError("data.eval_share needs two different prompts or more, and the data has one; remove it")
    last = np.abs(np.cumsum(counts)[:-1] - share * len(keys)).argmin()
    return np.asarray(keys <= prompts[last])


def _warnings(splits: Splits, needs: DataNeeds) -> Iterator[str]:
    needed = splits.train.longest_sequence + needs.reserve
    if needs.context is not None and needed > needs.context:
        yield f"Sequences reach {needed:,} tokens, beyond the model's context of {needs.context:,}"
    for name, dataset in splits.eval.items():
        seen = splits.also_trained(name)
        overlap = f"; {seen:,} of them have a prompt that is also trained on" if seen else ""
        yield f"Evaluation set{f' {name}' if name else ''}: {len(dataset):,} rows{overlap}"
