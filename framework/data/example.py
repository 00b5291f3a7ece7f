"""An example: one row as token ids, with named streams of further values for those tokens.

A *target* stream reaches the loss alone, and has a number for each trained token: reference and sampler log-probs,
advantages, weights. An *input* stream changes what the model computes, and has whole numbers for every token, where 0
stands for none. Packing, sharding and saving carry both kinds without knowing their names.
"""

import itertools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from framework.data.picture import PICTURE, Picture

__all__ = ["Continuation", "Example", "Ids", "Logps", "token_keys"]

Ids = NDArray[np.int32]
Logps = NDArray[np.float32]
Inputs = Mapping[str, NDArray[np.integer]]  # each [tokens, ...]

CONSTRAINED = "sampled_under"  # the column in which a sample's row has its `Constrained`

# What an objective trains on: completions (SFT), pairs (DPO), labelled completions (KTO) or prompts alone (GRPO).
RowKind = Literal["completions", "pairs", "labelled", "prompts"]
# How a prompt became tokens: as plain text, or through the chat template. A "question" is text that the template was
# given as a user's message, and that the column `prompt` still holds as text.
PromptForm = Literal["plain", "chat", "question"]


def token_keys(ids: Ids, inputs: Inputs) -> NDArray[Any]:
    """A key for each token. Two tokens are the same if their keys are equal, and so are those of all their ancestors.

    It is the token's id where no input stream has a value, and otherwise a hash of the id and all of those values.
    That of a picture's first placeholder covers the others too.
    """
    if not inputs or not len(ids):
        return ids
    hashes, marked = ids.astype(np.uint64), np.zeros(len(ids), bool)
    for name in sorted(inputs):
        values = inputs[name].reshape(len(ids), -1)
        given = values.any(1)
        salts = _scrambled(np.arange(values.shape[1], dtype=np.uint64) ^ np.uint64(zlib.crc32(name.encode()) << 32))
        # A weighted sum needs no wide copy of the stream, which for routing has hundreds of columns.
        sums = np.einsum("tc,c->t", values, salts | np.uint64(1), dtype=np.uint64, casting="unsafe")
        hashes[given] = _scrambled(_scrambled(hashes[given]) ^ sums[given])
        marked |= given
    if PICTURE in inputs:  # its placeholders may see each other, so sequences share all of them or none
        places = np.flatnonzero(inputs[PICTURE][:, 0])
        firsts = np.flatnonzero(inputs[PICTURE][places, 1] == 0)
        hashes[places[firsts]] = np.add.reduceat(hashes[places], firsts)
    # Above every id, and never a negative one, such as a collator's padding, when it is cut to 32 bits.
    return np.where(marked, (hashes >> np.uint64(2)).astype(np.int64) & ~(1 << 31) | 1 << 62, ids)


def _scrambled(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser (Steele et al., 2014)."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        values = (values ^ values >> np.uint64(shift)) * np.uint64(factor)
    return values


@dataclass(frozen=True, eq=False)
class Constrained:
    """The tokens of one sample that was drawn under a grammar. Their log-probs are over what that allowed."""

    grammar: str
    forced: NDArray[np.bool_]  # [its tokens]: whether no other was allowed
    after: int = 0  # how many tokens follow them, which stays true when their prompt is cut off or joined on

    def span(self, tokens: int) -> slice:
        """Where they lie in a continuation of so many tokens."""
        return slice(tokens - self.after - len(self.forced), tokens - self.after)

    def without_last(self, count: int) -> "Constrained":
        """What is left when so many tokens are cut off the end of the continuation."""
        kept = max(len(self.forced) + self.after - count, 0)
        return Constrained(self.grammar, self.forced[:kept], max(self.after - count, 0))


@dataclass(frozen=True, eq=False)
class Continuation:
    """What follows a prompt. It may hold several turns, of which only some tokens are trained."""

    ids: Ids  # [tokens]
    trained: NDArray[np.bool_]  # [tokens]
    label: bool | None = None  # desirable or not, in labelled rows
    advantage: float | None = None  # of a sample; the mean of the stream `token_advantages`, if it has that
    # For a loss on whole groups: the number of the sample that it is, or is a branch of, and that sample's reward.
    sample: int | None = None
    reward: float | None = None
    streams: Mapping[str, Logps] = field(default_factory=dict)  # each [trained tokens]
    inputs: Inputs = field(default_factory=dict)
    constrained: tuple[Constrained, ...] = ()
    teacher_prompt: "Example | None" = None  # what a teacher reads in the place of all that precedes the first answer

    @property
    def has_advantage(self) -> bool:
        own = self.streams.get("token_advantages")
        return bool(self.advantage if own is None else own.any())

    def with_stream(self, name: str, values: Logps) -> "Continuation":
        return replace(self, streams={**self.streams, name: values})

    def cut(self, start: int, stop: int | None = None) -> "Continuation":
        """The tokens from `start` to `stop`, with their part of every stream."""
        first, trained = np.count_nonzero(self.trained[:start]), self.trained[start:stop]
        streams = {name: values[first : first + np.count_nonzero(trained)] for name, values in self.streams.items()}
        inputs = {name: values[start:stop] for name, values in self.inputs.items()}
        left = (own.without_last(len(self.ids) - len(self.ids[:stop])) for own in self.constrained)
        spans = tuple(own for own in left if len(own.forced) and own.after < len(trained))
        return replace(
            self, ids=self.ids[start:stop], trained=trained, streams=streams, inputs=inputs, constrained=spans
        )

    def untrained(self) -> "Continuation":
        """The same tokens, of which none is trained."""
        return replace(self, trained=np.zeros_like(self.trained), streams=self.cut(0, 0).streams)

    def without_forced(self) -> "Continuation":
        """The continuation as a loss gets it: a token that a grammar forced was no choice, and so is not trained."""
        chosen = self.trained.copy()
        for own in self.constrained:
            chosen[own.span(len(chosen))] &= ~own.forced
        streams = {name: values[chosen[self.trained]] for name, values in self.streams.items()}
        return replace(self, trained=chosen, streams=streams)


@dataclass(frozen=True, eq=False)
class Example:
    """A prompt and its continuations. A pair's are (chosen, rejected).

    Only an episode's prompt may be empty, and then the first token of each continuation is not trained.
    """

    row: int  # zero-based index in its source, before any rows were dropped
    prompt: Ids  # [tokens]
    continuations: tuple[Continuation, ...] = ()
    # The row's other columns. A row of kind "prompts" also keeps `prompt`, as text or messages, for rewards.
    columns: Mapping[str, Any] = field(default_factory=dict)
    source: int | None = None  # its source's place in data.path, where that has several
    source_name: str | None = None  # where the row's number alone would not say which row it is
    # Set if the continuations are the sequences that one conversation or episode became, which a loss sees as one. It
    # is 0 unless this is a later part of the conversation, and then the number of that part's first sequence.
    first_turn: int | None = None
    inputs: Inputs = field(default_factory=dict)  # of the prompt
    pictures: Mapping[int, Picture] = field(default_factory=dict)  # by key: all that its input streams mention
    prompt_form: PromptForm | None = None  # None where it is not known

    @property
    def prompt_as_read(self) -> Any:
        """The column `prompt` as it was tokenized: messages if the chat template was given it, and otherwise text."""
        prompt = self.columns.get("prompt")
        return [{"role": "user", "content": prompt}] if self.prompt_form == "question" else prompt

    @property
    def entries(self) -> list[tuple[Continuation, ...]]:
        """The continuations, grouped as a loss counts sequences: each alone, or a conversation's together."""
        if self.first_turn is None:
            return [(c,) for c in self.continuations]
        return [tuple(own) for _, own in itertools.groupby(self.continuations, key=lambda c: c.sample)] or [()]

    @property
    def opening(self) -> int:
        """The place of the first continuation with a trained token, along which a loss gets the prompt; or else 0."""
        return next((place for place, c in enumerate(self.continuations) if c.trained.any()), 0)

    @property
    def prompt_targets(self) -> int:
        """How many tokens a loss gets as the prompt."""
        return len(self.prompt_places) if self.pictures else self._prompt_span

    @property
    def prompt_places(self) -> NDArray[np.intp]:
        """Where those tokens are in the sequence of the `opening` continuation. A picture's placeholders are none."""
        places = np.arange(1, self._prompt_span + 1)
        if not self.pictures:
            return places
        opening = self.continuations[self.opening]
        parts = (self.inputs, self.prompt), (opening.inputs, opening.ids)
        keys = np.concatenate([own[PICTURE][:, 0] if PICTURE in own else np.zeros_like(ids) for own, ids in parts])
        return places[keys[places] == 0]

    @property
    def _prompt_span(self) -> int:
        """The prompt's tokens from the second on, and none in a conversation's later part.

        A conversation's prompt runs up to its first trained token, which may lie beyond what its sequences share.
        """
        if self.first_turn is None:
            return len(self.prompt) - 1
        if self.first_turn:
            return 0
        trained = self.continuations[self.opening].trained
        return max(len(self.prompt) - 1 + (int(trained.argmax()) if len(trained) else 0), 0)

    def part(self, places: Sequence[int]) -> "Example":
        """The example with only these of its continuations, which are given in ascending order."""
        if len(places) == len(self.continuations):
            return self
        turn = self.first_turn
        if turn is not None and (turn or self.opening not in places):
            turn += max(places[0], 1 - turn)
        continuations = tuple([self.continuations[place] for place in places])
        # The packer makes many parts, and `replace` takes four times as long.
        rest = self.source, self.source_name, turn, self.inputs, self.pictures, self.prompt_form
        return Example(self.row, self.prompt, continuations, self.columns, *rest)

    @property
    def has_inputs(self) -> bool:
        return bool(self.inputs) or any(c.inputs for c in self.continuations)

    def keyed(self) -> "Example":
        """The example with `token_keys` in the place of its ids, for whatever compares tokens."""
        if not self.has_inputs:
            return self
        continuations = tuple(replace(c, ids=token_keys(c.ids, c.inputs), inputs={}) for c in self.continuations)
        return replace(self, prompt=token_keys(self.prompt, self.inputs), continuations=continuations, inputs={})

    def without_forced(self) -> "Example":
        if not any(c.constrained for c in self.continuations):
            return self
        return replace(self, continuations=tuple(c.without_forced() for c in self.continuations))

    def stream_arrays(self) -> Iterator[tuple[str, NDArray[Any]]]:
        """Every stream, in a fixed order, under a key that says where it belongs."""
        yield from ((f"prompt/inputs/{name}", self.inputs[name]) for name in sorted(self.inputs))
        for place, c in enumerate(self.continuations):
            for kind, streams in (("streams", c.streams), ("inputs", c.inputs)):
                yield from ((f"{place}/{kind}/{name}", streams[name]) for name in sorted(streams))

    def with_stream_arrays(self, arrays: Mapping[str, NDArray[Any]]) -> "Example":
        """The inverse of `stream_arrays`."""

        def under(prefix: str) -> dict[str, NDArray[Any]]:
            return {key.removeprefix(prefix): values for key, values in arrays.items() if key.startswith(prefix)}

        continuations = tuple(
            replace(c, streams=under(f"{place}/streams/"), inputs=under(f"{place}/inputs/"))
            for place, c in enumerate(self.continuations)
        )
        return replace(self, continuations=continuations, inputs=under("prompt/inputs/"))


def trained_spans(trained: NDArray[np.bool_]) -> NDArray[np.intp]:
    """The [start, end) of each run of trained tokens: [runs, 2]."""
    return np.flatnonzero(np.diff(trained, prepend=False, append=False)).reshape(-1, 2)


def with_stream(examples: Sequence[Example], name: str, values: Sequence[Sequence[Logps]]) -> list[Example]:
    """The examples with one more target stream, given for each of their continuations."""
    return [
        replace(e, continuations=tuple(c.with_stream(name, x) for c, x in zip(e.continuations, own, strict=True)))
        for e, own in zip(examples, values, strict=True)
    ]
