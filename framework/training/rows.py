"""The rows that a script gives the trainer, as examples. They are read as a file of just those rows would be."""

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from framework.data.dataset import DataNeeds, row_settings
from framework.data.example import CONSTRAINED, Constrained, Continuation, Example, RowKind, token_keys
from framework.data.picture import PICTURE
from framework.data.read.raw_row import TOO_LONG, BadRow, RawRow, as_json
from framework.data.tokenize.encoder import CUT, RowEncoder
from framework.data.tokenize.lengths import sequence_length
from framework.errors import UserError
from framework.model.routers import ROUTING
from framework.training.job import TrainerSpec
from framework.training.objective import Objective, with_advantage

Rows = Iterable[Mapping[str, Any] | Example]
_ADVANTAGES = "advantages"  # the stream into which a row's `advantage` is read
_ANY_KIND: tuple[RowKind, ...] = ("pairs", "labelled", "completions")  # in the order in which a row is tried
_LOGPS = ("old_logp", "sampler_logp")


class RowReader:
    """Turns rows into examples. A row that cannot be used is an error, since a script counts on each."""

    def __init__(self, spec: TrainerSpec, note: Callable[[str], None]) -> None:
        self._spec, self._note = spec, note
        self._encoders: dict[str, RowEncoder] = {}
        self._size = max(len(spec.vocabulary.tokenizer), spec.vocabulary.embeddings)
        self._streams = {*spec.input_streams, ROUTING, *([PICTURE] if spec.may_see else [])}
        self._noted: set[str] = set()

    def for_loss(self, rows: Rows, objective: Objective) -> list[Example]:
        """The examples to compute a loss on. For a loss on rollouts, a row is one sample with its advantage."""
        needs = self._spec.needs(objective)
        if not objective.online:
            examples = self._read(rows, needs)
        else:
            streams = {**needs.streams, _ADVANTAGES: False, **dict.fromkeys(_LOGPS, False)}
            needs = replace(needs, kind="completions", streams=streams)
            if objective.groups:
                numeric, defaults = (*needs.numeric_columns, "reward", "group"), {**needs.defaults, "group": 0.0}
                needs = replace(needs, numeric_columns=numeric, defaults=defaults)
            examples = _as_rollouts(self._read(map(_with_advantages_column, _listed(rows)), needs), objective)
        for example in examples:
            _check_needs(example, objective, needs)
        return examples

    def for_logprobs(self, rows: Rows) -> list[Example]:
        """An example for each row: a pair or a labelled completion, if the row is one."""
        needs = DataNeeds("completions", self._spec.source.context, inputs=self._spec.input_streams)
        return self._read(rows, needs, any_kind=True)

    def prompts(self, rows: Rows, max_new_tokens: int) -> list[Example]:
        """An example for each row, with no continuation."""
        spec, room = self._spec, self._spec.max_length - max_new_tokens
        env = spec.config.env
        needs = DataNeeds("prompts", spec.max_length, max_new_tokens, inputs=spec.input_streams, env=env)
        examples = [replace(example, continuations=()) for example in self._read(rows, needs)]
        for example in examples:
            if example.inputs.keys() - {PICTURE} or not (0 if env.episodes else 1) <= len(example.prompt) <= room:
                raise UserError(
                    f"row {example.row}: a prompt to sample from has no input stream but pictures, and from 1 to "
                    f"{room:,} tokens; change it, or lower max_new_tokens"
                )
        return examples

    def _read(self, rows: Rows, needs: DataNeeds, any_kind: bool = False) -> list[Example]:
        rows = _listed(rows)
        given = [row if isinstance(row, Example) else _raw(index, row) for index, row in enumerate(rows)]
        encoders = [self._encoder(replace(needs, kind=kind)) for kind in (_ANY_KIND if any_kind else [needs.kind])]
        for encoder in encoders:
            encoder.surveyed(row for row in given if isinstance(row, RawRow))
        examples, unused = list[Example](), dict[str, None]()
        for index, raw in enumerate(given):
            if isinstance(raw, Example):
                own = self._own_copy(index, raw)
                if needs.keeps_row and own.prompt_form is None:  # a teacher's prompt is to be read as this one was
                    first = (c.ids[: c.trained.argmax()] for c in own.continuations if c.trained.any())
                    ids = [*own.prompt.tolist(), *next(first, own.prompt[:0]).tolist()]  # all before the first answer
                    form = encoders[0].form_of_ids(ids, own.columns.get("prompt"))
                    own = replace(own, prompt_form=form)
                examples.append(own)
                continue
            encoder = next((encoder for encoder in encoders[:-1] if encoder.fits(raw)), encoders[-1])
            outcome, limit = encoder.encode(index, raw), encoder.settings.max_length
            if outcome.dropped == TOO_LONG or (any_kind and CUT in outcome.notes):
                raise UserError(
                    f"row {index} needs {(outcome.length or 0) + needs.reserve:,} tokens, and the limit is {limit:,}; "
                    "shorten it, raise data.max_length, or set data.overlong=truncate"
                )
            if not outcome.examples:
                raise UserError(f"row {index}: {outcome.bad or f'it has {outcome.dropped}; leave it out'}")
            sampled = any_kind or _ADVANTAGES in needs.streams  # another loss has no sampler to agree with
            if sampled and len(outcome.examples) > 1:
                raise UserError(f"row {index} makes {len(outcome.examples)} examples; give each as a row of its own")
            examples += [_as_sampled(outcome.examples[0], rows[index])] if sampled else outcome.examples
            if "weights" in outcome.unused and not any_kind:
                raise UserError(
                    f"row {index} has `weights`, which this loss does not read; remove them, or use a loss with "
                    '@needs(streams=["weights"])'
                )
            unused |= dict.fromkeys(() if any_kind else (*outcome.unused, *outcome.unused_keys))
        if new := [name for name in unused if name not in self._noted]:
            self._note(f"columns not used: {', '.join(map(repr, new))}")
            self._noted.update(new)
        return examples

    def _encoder(self, needs: DataNeeds) -> RowEncoder:
        """The encoder for these needs. It is kept, since it learns the chat template from trial conversations."""
        if (key := repr(needs)) not in self._encoders:
            settings = replace(row_settings(self._spec.config.data, needs), max_length=self._spec.max_length)
            self._encoders[key] = RowEncoder(self._spec.vocabulary, settings)
        return self._encoders[key]

    def _own_copy(self, index: int, example: Example) -> Example:
        """A script's example, checked, in arrays of the right types that the script cannot change."""

        def require(holds: Any, what: str) -> None:
            if not holds:
                raise UserError(f"row {index} is an Example, and needs {what}")

        def tokens(given: Any) -> Any:
            ids = np.array(given)
            whole = ids.ndim == 1 and (ids.dtype.kind in "iu" or not ids.size)
            require(whole and ((ids >= 0) & (ids < self._size)).all(), f"token ids from 0 to {self._size - 1:,}")
            return ids.astype(np.int32)

        def inputs(given: Mapping[str, Any], count: int) -> dict[str, Any]:
            found = {name: np.array(values) for name, values in given.items()}
            require(found.keys() <= self._streams, "only the input streams of the model's family")
            fit = (values.dtype.kind in "iub" and values.shape[:1] == (count,) for values in found.values())
            require(all(fit), "a whole number for each token in each input stream")
            if PICTURE in found:
                require(found[PICTURE].shape == (count, 2), f"a key and a row for each token in the stream {PICTURE!r}")
                shown = [(key, row) for key, row in found[PICTURE].tolist() if key]
                pictures = [example.pictures.get(key) for key, row in shown if row == 0]
                whole = [(p.key, row) for p in pictures if p for row in range(p.tokens)]
                require(shown == whole, "in `pictures` each that its streams mention, with all of its placeholders")
            return found

        def continuation(c: Continuation) -> Continuation:
            ids, trained = tokens(c.ids), np.array(c.trained, bool)
            streams = {name: np.array(values, np.float32) for name, values in c.streams.items()}
            require(trained.shape == ids.shape, "a flag in `trained` for each token")
            fit = (values.shape == (trained.sum(),) and np.isfinite(values).all() for values in streams.values())
            require(all(fit), "a finite number for each trained token in each stream")
            require(len(prompt) or (len(ids) and not trained[0]), "a token before the first that is trained")
            return replace(c, ids=ids, trained=trained, streams=streams, inputs=inputs(c.inputs, len(ids)))

        prompt = tokens(example.prompt)
        continuations = tuple(map(continuation, example.continuations))
        copy = replace(example, prompt=prompt, continuations=continuations, inputs=inputs(example.inputs, len(prompt)))
        require(sequence_length(copy) <= self._spec.max_length, f"at most {self._spec.max_length:,} tokens")
        return replace(copy, row=index)


def digest(examples: Sequence[Example]) -> int:
    """A checksum of all in the examples that a gradient depends on, for ranks to compare."""
    crc = 0
    for e in examples:
        scalars = [(len(c.ids), c.label, c.advantage, c.sample, c.reward) for c in e.continuations]
        numbers = sorted((name, value) for name, value in e.columns.items() if isinstance(value, str | int | float))
        crc = zlib.crc32(ascii((len(e.prompt), e.first_turn, scalars, numbers)).encode(), crc)
        arrays = e.prompt, *(array for c in e.continuations for array in (c.ids, c.trained))
        for array in (*arrays, *(values for _, values in e.stream_arrays())):
            crc = zlib.crc32(np.ascontiguousarray(array).data, crc)
    return crc


def _listed(rows: Any) -> list[Any]:
    if isinstance(rows, Mapping | str | bytes) or not isinstance(rows, Iterable):
        raise UserError(f"the rows are a {type(rows).__name__}; give a list of dicts, one for each row")
    return list(rows)


def _raw(index: int, row: Any) -> RawRow:
    """A row as a line of a file."""
    text: str | BadRow = BadRow(f"it is a {type(row).__name__}; give a dict, as in a file, or an Example")
    if isinstance(row, Mapping):
        try:
            text = as_json({name: value for name, value in row.items() if name not in (ROUTING, CONSTRAINED)})
        except (TypeError, ValueError, RecursionError) as error:
            text = BadRow(f"it could not be a line of a file ({error})")
    return RawRow(f"row {index}", "json", text, len(str(text)), 0.0)


def _as_sampled(example: Example, row: Mapping[str, Any]) -> Example:
    """The example of a sample's row, with its routing and its grammar, which do not go through JSON."""
    start, (side, *others), inputs = len(example.prompt), example.continuations, example.inputs

    def require(fits: bool, name: str) -> None:
        if others or not fits:
            raise UserError(f"row {example.row}: its `{name}` does not fit its tokens; leave those as sampled")

    if ROUTING in row:
        routing = np.array(row[ROUTING])
        require(routing.ndim == 3 and routing.dtype.kind in "iu" and len(routing) == start + len(side.ids), ROUTING)
        side = replace(side, inputs={**side.inputs, ROUTING: routing[start:]})
        inputs = {**inputs, ROUTING: routing[:start]}
    if CONSTRAINED in row:
        given = row[CONSTRAINED]
        require(isinstance(given, Mapping) and np.shape(given.get("forced", ())) == side.ids.shape, CONSTRAINED)
        side = replace(side, constrained=(Constrained(given["grammar"], np.array(given["forced"], bool)),))
    return replace(example, inputs=inputs, continuations=(side, *others))


def _with_advantages_column(row: Any) -> Any:
    if isinstance(row, Mapping) and "advantage" in row and _ADVANTAGES not in row:
        return {_ADVANTAGES if name == "advantage" else name: value for name, value in row.items()}
    return row


def _as_rollouts(examples: Sequence[Example], objective: Objective) -> list[Example]:
    """The examples with their advantages in place. For a loss on groups, those of one prompt become one."""
    for name in _LOGPS:
        if len({name in c.streams for example in examples for c in example.continuations}) > 1:
            raise UserError(f"only some of the rows have `{name}`; give it for all, or for none")
    examples = [
        replace(e, continuations=tuple(c for entry in e.entries for c in _advantaged(e.row, entry, objective)))
        for e in examples
    ]
    if not objective.groups:
        return examples
    groups: dict[Any, list[Example]] = {}
    for e in examples:
        if len(e.continuations) > 1 and e.continuations[0].sample is None and "reward" in e.columns:
            raise UserError(f"row {e.row} makes several sequences, and a loss on groups takes one; use grpo")
        alone = len(e.continuations) != 1 or "reward" not in e.columns  # it is a whole group already
        prompt = token_keys(e.prompt, {name: values for name, values in e.inputs.items() if name != ROUTING})
        groups.setdefault(id(e) if alone else (prompt.tobytes(), e.columns.get("group")), []).append(e)
    return list(map(_as_group, groups.values()))


def _as_group(samples: Sequence[Example]) -> Example:
    if "reward" not in samples[0].columns:
        return samples[0]
    continuations = (replace(e.continuations[0], sample=n, reward=e.columns["reward"]) for n, e in enumerate(samples))
    pictures = {key: picture for e in samples for key, picture in e.pictures.items()}
    return replace(samples[0], continuations=tuple(continuations), pictures=pictures)


def _advantaged(row: int, entry: Sequence[Continuation], objective: Objective) -> Sequence[Continuation]:
    """One sample, whose advantage is a number unless its tokens' differ."""
    if entry and all(_ADVANTAGES in c.streams for c in entry):
        values = np.concatenate([c.streams[_ADVANTAGES] for c in entry])
        entry = with_advantage(entry, values if len(np.unique(values)) > 1 else float(values[:1].sum()))
    elif any(c.advantage is None for c in entry):
        if objective.rewards and not objective.groups:
            raise UserError(f"row {row} has no `advantage`, which the loss needs; give a number, or one for each token")
        entry = with_advantage(entry, 0.0)
    if not objective.token_advantages and any("token_advantages" in c.streams for c in entry):
        raise UserError(f"row {row}: this loss takes one advantage for each sample; give a number, or use grpo")
    return entry


def _check_needs(example: Example, objective: Objective, needs: DataNeeds) -> None:
    """Raises UserError if an example lacks something that the loss reads. Only a script's own can."""
    sides, columns = example.continuations, example.columns
    lacking = {
        "a continuation": not sides,
        "two sides with trained tokens": objective.paired and [c.trained.any() for c in sides] != [True, True],
        "a `label` for each continuation": objective.kind == "labelled" and any(c.label is None for c in sides),
        "a `sample` for each continuation": objective.groups and any(c.sample is None for c in sides),
        **{f"the column {name!r}": name not in columns for name in objective.columns},
        **{f"a teacher in {name!r}": columns.get(name) not in names for name, names in needs.choices.items()},
        **{
            f"the stream {name!r}": default is None and any(name not in c.streams for c in sides)
            for name, default in objective.streams.items()
        },
    }
    if what := next(filter(lacking.get, lacking), None):
        raise UserError(f"row {example.row} lacks {what}, which the loss needs")
