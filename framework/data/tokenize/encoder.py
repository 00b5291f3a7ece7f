"""One raw row to one example.

`RowEncoder.encode` reads the row's shape, tokenizes it, adds its streams, refuses it if the tokens lack a part of it,
and fits it to the length limit. `SampleEncoder` gives a reward model its samples as training gave it its pairs.
"""

import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from framework.config.data import DataConfig
from framework.data.example import Continuation, Example, Ids, Inputs, PromptForm, RowKind
from framework.data.picture import PICTURE, Picture
from framework.data.read.raw_row import BLANK, TOO_LONG, BadRow, Dropped, RawRow, first_rows, folded, quoted
from framework.data.rows.fields import Fields, values_of
from framework.data.rows.messages import MESSAGE_KEYS, read_messages
from framework.data.rows.pictures import picture_columns, without_pictures
from framework.data.rows.shapes import (
    IMPLICIT,
    INPUT_ALONE,
    KNOWN_COLUMNS,
    NO_PROMPT,
    QUESTIONS,
    TEMPLATE_COLUMNS,
    TOKENIZED_COLUMNS,
    TOOL_COLUMNS,
    Row,
    Shapes,
    Text,
    chat_row,
)
from framework.data.rows.traces import IDS_FOR, Trace, read_trace
from framework.data.tokenize.lengths import HUGE, Abridger, characters, in_pieces, sequence_length, trimmed, truncated
from framework.data.tokenize.pictures import Album, with_parts
from framework.data.tokenize.streams import with_streams
from framework.data.tokenize.template import Template, any_of
from framework.data.tokenize.text import Openings, TextEncoder
from framework.data.tokenize.turns import (
    EARLIER_REASONING_LEFT_OUT,
    REASONING_LEFT_OUT,
    TOOLS_LEFT_OUT,
    SequenceText,
    Turns,
)
from framework.data.tokenize.vocabulary import (
    SCORING,
    Vocabulary,
    control_ids,
    load_vocabulary,
    score_padding,
    special_tokens,
)
from framework.data.trie import common_length
from framework.errors import UserError

__all__ = ["SampleEncoder"]

# Any family's tokens, Llama 2's tag, a transcript's speakers, and a last line that is a label, such as `### Response:`.
_TURNS = r"<\|\w+\|>|\[/INST\]|^(?:Human|Assistant):|(?:^[#\w ]{1,16}|\b(?:A|Answer|Assistant)):\Z"

_FORMS = {"plain": " (plain text)", "chat": " (chat template)", "ids": ""}  # as the summary names them
_BESIDE_A_TRACE = ("system", "tools", "label", "kto_tag")  # roles that say nothing of where prompt and answer are
_RESULT_KEYS = MESSAGE_KEYS | {"name", "tool_call_id"}  # many templates match results to calls by order alone

# Notes on rows, worded for the summary at start-up.
IDENTICAL = "are pairs whose sides are identical, which teach nothing"
EMPTY_SIDE = "have a side with no text, which is trained as its stop token alone"
TRUNCATED = "were truncated"
CUT = "were cut into pieces"
SPLIT = "became several sequences, because earlier turns read differently in a later turn's prompt"

# How much of a source's start decides whether its plain prompts are questions.
_SURVEYED_ROWS, _SURVEYED_CHARACTERS = 1000, 2**24


@dataclass(frozen=True)
class RowNeeds:
    """What the objective and the model ask of each row."""

    kind: RowKind
    context: int | None  # the model's, which is the default of data.max_length
    reserve: int = 0  # tokens that generation will add to a prompt
    numeric_columns: tuple[str, ...] = ()  # columns that the loss reads: a finite number in every row
    scored: bool = False  # each side is a whole text, whose last token is marked as trained
    defaults: Mapping[str, float] = field(default_factory=dict)  # of the numeric columns that a row may lack
    choices: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # columns that must hold one of these names
    streams: Mapping[str, bool] = field(default_factory=dict)  # the loss's per-token columns, and if each is required
    inputs: tuple[str, ...] = ()  # the per-token columns that the model reads
    # Whether an example keeps all its columns, as a prompt alone does; or the column whose having a value decides that.
    keeps_row: bool | str = False


@dataclass(frozen=True, kw_only=True)
class RowSettings(RowNeeds):
    """All that decides what becomes of a row: those needs, and some keys of `data`. The cache's key covers it."""

    agent: bool  # whether an agent plays the rows, so that they need no prompt
    max_length: int | None
    overlong: Literal["drop", "truncate", "split", "error"]
    skip_bad_rows: bool
    columns: Mapping[str, str]
    chat: Literal["auto", "by_shape"] | bool
    system_prompt: str | None
    chat_template_kwargs: Mapping[str, Any]
    date: str


@dataclass
class Outcome:
    """What became of a raw row: an example or its pieces, or else why it was dropped or is bad."""

    examples: Sequence[Example] = ()
    dropped: str | None = None
    bad: str | None = None
    shape: str | None = None
    length: int | None = None  # of its longest sequence, before any truncation
    estimated: bool = False  # whether `length` was scaled up from a part of the row
    prompt_key: int = 0  # equal for equal prompts, whatever the tokenizer
    notes: set[str] = field(default_factory=set)
    unused: tuple[str, ...] = ()
    unused_keys: tuple[str, ...] = ()  # of messages
    files: dict[str, str] = field(default_factory=dict)  # the stamps of the pictures' files that it depends on


class RowEncoder:
    """The tokenizer of raw rows, for one vocabulary and one set of settings."""

    def __init__(self, vocabulary: Vocabulary, settings: RowSettings) -> None:
        self.settings, self._vocabulary = settings, vocabulary
        self._tokenizer = tokenizer = vocabulary.tokenizer
        self._size = max(len(tokenizer), vocabulary.embeddings)
        self._text = TextEncoder(vocabulary)
        templated = bool(tokenizer.chat_template)
        self._shapes = Shapes(settings.kind, settings.chat, settings.system_prompt, templated, agent=settings.agent)
        self._template = Template(tokenizer, settings.chat_template_kwargs, settings.date, vocabulary.pictures)
        self._turns = Turns(vocabulary, self._template)
        self._control = control_ids(tokenizer, vocabulary.stop_ids)
        self._first_shape = ""
        self._padding = score_padding(vocabulary) if settings.scored else None
        self._limit = None if settings.max_length is None else settings.max_length - settings.reserve

    def surveyed(self, raw_rows: Iterable[RawRow]) -> Iterator[RawRow]:
        """A source's rows, once its first have shown its shape, and whether its plain prompts get the chat template."""
        rows, votes = iter(raw_rows), self.settings.chat == "auto" and self._shapes.has_template
        first = list(first_rows(rows, _SURVEYED_ROWS if votes else 1, _SURVEYED_CHARACTERS))
        self._shapes = replace(self._shapes, questions=False)  # an earlier source has no say
        self._shapes = replace(self._shapes, questions=votes and self._are_questions(first))
        self._first_shape = next((row.shape for row, _ in self._read(first[:1])), "")
        return itertools.chain(first, rows)

    def fits(self, raw: RawRow) -> bool:
        """Whether a row has a shape that the objective takes."""
        return any(self._read([raw]))

    def _read(self, raw_rows: Iterable[RawRow]) -> Iterator[tuple[Row, Fields]]:
        """Those of the rows that are neither bad nor dropped for their shape. No picture is read."""
        for raw in raw_rows:
            with suppress(BadRow, Dropped):
                fields = self._fields(self._trace(raw).rows[0])
                yield self._shapes.read(fields), fields

    def _are_questions(self, raw_rows: list[RawRow]) -> bool:
        """Whether most plain answers do not continue their prompts, or a plain prompt has a system prompt or tools."""
        tokens = any_of(token for token in special_tokens(self._tokenizer) if not token.isalnum())
        marker, votes = re.compile(f"{_TURNS}|{tokens.pattern}", re.MULTILINE), 0
        for row, fields in self._read(raw_rows):
            if row.form != "plain" or not row.prompt or row.shape == IMPLICIT:
                continue
            with suppress(BadRow):
                if _chat_columns(row, fields):
                    return True
                # Online, a file reads as it did in SFT or DPO. A reference answer is no continuation, and says nothing.
                sides = row.sides or [fields.peek(role) for role in ("completion", "chosen", "rejected")]
                if sides := [side for side in sides if isinstance(side, str) and side]:
                    # A row that was written as one text has a blank where its parts meet, or marks its own turns.
                    blank = row.prompt[-1].isspace() or any(side[0].isspace() for side in sides)
                    votes += -1 if blank or marker.search(row.prompt) else 1
        return votes > 0

    def _trace(self, raw: RawRow) -> Trace:
        """The trace that a row holds. Any other row, or one whose columns the user names, is its own one context."""
        raw = raw._replace(value=values_of(raw))
        named = any(role in KNOWN_COLUMNS and role not in _BESIDE_A_TRACE for role in self.settings.columns)
        trace = None if named else read_trace(raw, self.settings.kind, lambda: self._vocabulary.ids_for)
        return trace or Trace("", [raw], set())

    def _fields(self, raw: RawRow) -> Fields:
        """A row's columns, less its ids if they are another tokenizer's, under which they would be other text."""
        fields = Fields(raw, self.settings.columns)
        if isinstance(mark := fields.values.get(IDS_FOR), str) and mark.startswith("tokenizer-"):
            fields.read.add(IDS_FOR)
            for role in (*TOKENIZED_COLUMNS, "sequences") if mark != self._vocabulary.ids_for else ():
                fields.hide(role)
        return fields

    def encode(self, index: int, raw: RawRow) -> Outcome:
        """The outcome of the source's row number `index`. A bad row is returned, not raised."""
        outcome = Outcome()
        try:
            name, contexts, outcome.notes = self._trace(raw)
            outcome.examples = [own for context in contexts for own in self._context(index, context, name, outcome)]
        except Dropped as reason:
            outcome.dropped = str(reason)
        except BadRow as cause:
            outcome.bad = str(cause)
        return outcome

    def _context(self, index: int, raw: RawRow, name: str, outcome: Outcome) -> list[Example]:
        """The examples of a row, or of one context of the trace with this name. `outcome` is told all else."""
        album, fields = Album(self._vocabulary.pictures, raw.folder), self._fields(raw)
        album.files, fields.mark = outcome.files, album.mark
        if fields.empty:
            raise Dropped(BLANK)
        row = self._shapes.read(fields)
        _refuse_gap(row, self._first_shape)
        if outcome.shape is None:
            outcome.shape, outcome.prompt_key = (name or row.shape) + _FORMS[row.form], _prompt_key(row, fields)
        columns = self._columns(row, fields, bool(album.pictures))
        example = self._example(index, row, columns, raw, outcome, album)
        example = with_streams(example, fields, self.settings.streams, self.settings.inputs)
        if self.settings.kind != "prompts" and not self._keeps_row(fields):
            given = (column for column, value in fields.values.items() if not name or value is not None)
            outcome.unused = tuple(column for column in given if column not in fields.read)
        _refuse_omissions(row, fields, outcome.notes, self._template)
        outcome.unused_keys += _unused_keys(row, fields, self._template)
        examples, form = self._fitted(example, row, outcome.notes), self._form(row, columns)
        turn = 0 if self.settings.kind == "completions" and len(examples[0].continuations) > 1 else None
        return [replace(own, first_turn=turn, prompt_form=form, pictures=_shown_pictures(own)) for own in examples]

    def _form(self, row: Row, columns: Mapping[str, Any]) -> PromptForm | None:
        """How a row's prompt became tokens. Ids are looked into only where an example keeps the prompt as a column."""
        if row.form == "ids":
            return self.form_of_ids(row.prompt, columns["prompt"]) if "prompt" in columns else None
        return "question" if row.form == "chat" and isinstance(columns.get("prompt"), str) else row.form

    def form_of_ids(self, ids: list[int], written: Any) -> PromptForm:
        """The form of a prompt that was tokenized elsewhere. `written` is its row's column `prompt`, if any."""
        if not self._shapes.has_template:
            return "plain"
        if isinstance(written, list) or not ids:
            return "chat"
        text = self._tokenizer.decode(ids).rstrip()
        opening = self._template.opening.strip()  # which is all that shows of a template without special tokens
        if self._control.isdisjoint(ids[1:]) and not (opening and text.endswith(opening)):
            return "plain"
        return "question" if isinstance(written, str) and not text.endswith(written.strip()) else "chat"

    def _example(
        self, index: int, row: Row, columns: dict[str, Any], raw: RawRow, outcome: Outcome, album: Album
    ) -> Example:
        """A row's example, whose length `outcome` is told. Of a huge row, it lacks what no truncation would keep."""
        large = raw.size > HUGE or raw.origin == "arrow"  # Arrow gives only a batch's mean size
        large = large and row.form != "ids" and not self._may_split(row) and not album.pictures
        if large and self._limit is not None and (size := characters(row)) > HUGE:
            abridged = Abridger(self._text.ids, self._limit).row(row)
            if (left := characters(abridged)) < size:
                example = Example(index, *self._tokens(abridged, outcome.notes), columns)
                if (length := sequence_length(example)) > self._limit:  # else the template left out what was long
                    outcome.length, outcome.estimated = length * size // left, True
                    return example
        example = Example(index, *self._tokens(row, outcome.notes), columns)
        outcome.length = max(sequence_length(example), outcome.length or 0)
        return album.attached(example, row) if album.pictures else example

    def _columns(self, row: Row, fields: Fields, has_pictures: bool) -> dict[str, Any]:
        """The columns that an example keeps: the loss's numbers and, with a prompt alone, all that rewards get."""
        if self.settings.kind != "prompts" and not self._keeps_row(fields):
            return self._needed_columns(fields)
        asked = {fields.name(role) for role in ("prompt", "prompt_ids", *QUESTIONS)} & fields.read
        values, prompt = fields.values, row.written or row.prompt
        if has_pictures:  # which the example has, and whose bytes would lie in every copy of its columns
            held = set(map(fields.name, picture_columns(fields).values()))
            kept = {name: value for name, value in values.items() if name == self.settings.keeps_row}  # a teacher's own
            values = {name: without_pictures(value) for name, value in values.items() if name not in held} | kept
            prompt = list(map(with_parts, row.prompt)) if row.form == "chat" else prompt
        others = {name.strip(): value for name, value in values.items() if name not in asked}
        # A reward's argument may be spelt as the file has it, or as Python would.
        columns = {folded(name): value for name, value in others.items()} | others
        renamed = {role: name for role, name in fields.renamed.items() if role != "_"}  # `_` discards
        columns |= {role: values[name] for role, name in renamed.items() if name in values}
        columns |= self._needed_columns(fields)
        if row.shape == NO_PROMPT:
            return {name: value for name, value in columns.items() if name != "prompt"}
        if row.form != "ids":
            return columns | {"prompt": prompt}
        return columns | {"prompt": fields.peek("prompt") or self._tokenizer.decode(self._checked(row.prompt).tolist())}

    def _keeps_row(self, fields: Fields) -> bool:
        keeps = self.settings.keeps_row
        return fields.filled(keeps) if isinstance(keeps, str) else keeps

    def _needed_columns(self, fields: Fields) -> dict[str, Any]:
        defaults = self.settings.defaults
        numbers = {
            name: defaults[name] if name in defaults and not fields.filled(folded(name)) else fields.number(name)
            for name in self.settings.numeric_columns
        }
        return numbers | {name: fields.choice(name, allowed) for name, allowed in self.settings.choices.items()}

    def _tokens(self, row: Row, notes: set[str]) -> tuple[Any, tuple[Continuation, ...]]:
        """The prompt's ids and the continuations."""
        if row.form != "ids" and any(map(_is_empty, row.sides)):
            if self.settings.kind == "completions":
                raise Dropped("an empty completion")
            notes.add(EMPTY_SIDE)
        prompt: list[int] | Ids
        if self.settings.scored:
            prompt, sides = self._scored(row, notes)
        elif row.form == "ids":
            prompt = self._checked(row.prompt)
            sides = [Continuation(self._checked(side.ids), np.array(side.trained, bool)) for side in row.sides]
        elif row.form == "chat":
            prompt, sides = self._chat(row, notes)
        else:
            completions = [self._text.completion(row.prompt, side) for side in row.sides]
            prompt = self._text.opening(row.prompt) if row.prompt else [completions[0].pop(0)]
            sides = [_alternating([[], ids]) for ids in completions]
        if not len(prompt) and row.shape != NO_PROMPT and (row.form != "ids" or len(sides) < 2):
            raise BadRow("the prompt has no token")
        continuations = tuple(
            trimmed(Continuation(side.ids, side.trained, label))
            for side, label in itertools.zip_longest(sides, row.labels)
        )
        if not all(len(continuation.ids) for continuation in continuations):
            raise Dropped("no token to train")
        return np.array(prompt, np.int32), continuations

    def _scored(self, row: Row, notes: set[str]) -> tuple[Ids, list[Continuation]]:
        """A pair as a reward model will be given it: each side tokenized whole, with its prompt."""
        wholes: Sequence[list[int] | Ids]
        if row.form == "ids":
            wholes = [self._checked([*row.prompt, *side.ids]) for side in row.sides]
        elif row.form == "chat":
            wholes = [self._text.single_bos(self._text.ids(self._turns.whole(row, side, notes))) for side in row.sides]
        else:
            wholes = [self._text.completion("", row.prompt + side) for side in row.sides]
        if any(ids[-1] == self._padding for ids in wholes):
            raise BadRow(f"a side ends in token {self._padding}, which the model would take for padding; remove it")
        pair = [np.array(ids, np.int32) for ids in wholes]
        end = common_length(pair[0][:-1], pair[1][:-1])
        return pair[0][:end], [Continuation(ids[end:], np.arange(end, len(ids)) == len(ids) - 1) for ids in pair]

    def _checked(self, ids: list[int]) -> Ids:
        if ids and not 0 <= min(ids) <= max(ids) < self._size:
            wrong = next(token for token in ids if not 0 <= token < self._size)
            raise BadRow(f"token {wrong} is outside the model's vocabulary of {self._size:,}; use its own tokenizer")
        return np.array(ids, np.int32)

    def _chat(self, row: Row, notes: set[str]) -> tuple[list[int] | Ids, list[Continuation]]:
        """The ids that all of a conversation's sequences start with, and the rest of each sequence."""
        if not row.sides:
            return self._text.single_bos(self._text.ids(self._turns.prompt(row, notes))), []
        single = self.settings.kind != "completions"
        per_side = [self._turns.sequences(row, side, single, notes) for side in row.sides]
        if not all(per_side):
            raise Dropped("no assistant turn to train")

        openings = Openings(self._text)
        sequences = [found for side in per_side for pieces in side for found in self._joined(pieces, openings, single)]
        if len(sequences) > len(row.sides):
            notes.add(SPLIT)
        prompt = sequences[0].ids[: min(sequence.trained.argmax() for sequence in sequences)]
        end = min(common_length(prompt, sequence.ids) for sequence in sequences)
        return prompt[:end], [Continuation(sequence.ids[end:], sequence.trained[end:]) for sequence in sequences]

    def _joined(self, pieces: SequenceText, openings: Openings, single: bool) -> Iterator[Continuation]:
        """The tokens of a sequence's pieces, as one sequence or several.

        An answer that would merge with its header does so in the next turn's prompt, which then starts a new sequence.
        """
        runs: list[list[int] | Ids] = [openings.ids(pieces[0])]
        merged = False
        for number in range(1, len(pieces)):
            trained = number % 2 == 1
            before = "".join(pieces[max(number - 2, 0) : number])
            ids, merges = self._text.following(before, pieces[number])
            if not (trained or single) and (merged or merges):
                yield _alternating(runs)
                runs = [openings.ids("".join(pieces[: number + 1]))]
            else:
                runs.append(ids)
            merged = merges
        yield _alternating(runs)

    def _may_split(self, row: Row) -> bool:
        """Whether the row is a text with no prompt, which a piece could do without, and the settings cut those."""
        bare = row.form != "chat" and len(row.prompt) <= (row.form == "ids")
        return self.settings.overlong == "split" and bare and len(row.sides) == 1

    def _fitted(self, example: Example, row: Row, notes: set[str]) -> list[Example]:
        """`example` within the length limit: as it is, in pieces, or truncated. Otherwise it is dropped."""
        settings, length = self.settings, sequence_length(example)
        if (limit := self._limit) is not None and length > limit:
            if any(inputs.keys() - {PICTURE} for inputs in _inputs(example)):
                raise Dropped(TOO_LONG)  # what such a stream stands for may not bear a cut
            lead = self._text.lead if row.form == "plain" else []  # nothing is added to a row of ids
            if self._may_split(row) and not example.pictures and limit > len(lead) + 1:
                notes.add(CUT)
                return in_pieces(example, limit, lead)
            if settings.overlong != "truncate":
                raise Dropped(TOO_LONG)
            example = truncated(example, limit)
            kept = tuple(continuation for continuation in example.continuations if len(continuation.ids))
            needed = 1 if settings.kind == "completions" else len(example.continuations)
            if len(kept) < needed or len(example.prompt) > limit:
                raise Dropped(TOO_LONG)
            example = replace(example, continuations=kept)
            notes.add(TRUNCATED)
        if settings.kind != "completions" and len(example.continuations) == 2:
            chosen, rejected = example.keyed().continuations
            if np.array_equal(chosen.ids, rejected.ids):
                notes.add(IDENTICAL)
        return [example]


def _inputs(example: Example) -> list[Inputs]:
    return [example.inputs, *(c.inputs for c in example.continuations)]


def _shown_pictures(example: Example) -> dict[int, Picture]:
    """An example's pictures, less those of a side that the objective does not take, or of turns that were cut off."""
    streams = (inputs[PICTURE] for inputs in _inputs(example) if PICTURE in inputs)
    shown = {key for stream in streams for key in np.unique(stream[:, 0]).tolist()} if example.pictures else set()
    return {key: picture for key, picture in example.pictures.items() if key in shown}


def header_names(settings: RowSettings) -> frozenset[str]:
    """The column names that would mean something under `settings`."""
    given = *settings.columns.values(), *settings.numeric_columns, *settings.choices, *settings.streams
    return KNOWN_COLUMNS.union(map(folded, given))


def _chat_columns(row: Row, fields: Fields) -> list[str]:
    """The columns beside a plain prompt that only a conversation has a place for."""
    given = filter(fields.filled, fields.among(("system", "tools"))) if row.form == "plain" and row.prompt else ()
    return [str(fields.name(role)) for role in given if fields.name(role) not in fields.read]


def _refuse_gap(row: Row, first_shape: str) -> None:
    """Raises BadRow if a row fits a shape only because it lacks the prompt that the source's first row has."""
    if first_shape == "preference" and (row.shape, row.form) == (IMPLICIT, "plain"):
        raise BadRow("the row has no 'prompt' column, though the first row has one")
    asks = first_shape.startswith(("Alpaca", "question", "prompt", "preference"))
    if asks and INPUT_ALONE not in first_shape and INPUT_ALONE in row.shape:
        raise BadRow("the row has only 'input', though the first row has its instruction or question in another column")


def _refuse_omissions(row: Row, fields: Fields, notes: set[str], template: Template) -> None:
    """Raises BadRow if the row's tokens lack a part of it. `notes` are those that making the tokens gave."""
    if columns := _chat_columns(row, fields):
        raise BadRow(
            f"plain text has no place for column {quoted(columns[0])}; use a chat template with data.chat=true, or "
            f"set the column aside with data.columns.unused={columns[0]}"
        )
    if TOOLS_LEFT_OUT in notes:
        raise BadRow(
            "the chat template has no place for the row's tools; set data.chat_template to one that has, such as "
            f"trl:qwen2_5, or set them aside with data.columns.unused={fields.name(fields.among(TOOL_COLUMNS)[0])}"
        )
    if template.thinking_is_off(row.template_kwargs):
        return
    if REASONING_LEFT_OUT in notes:
        raise BadRow(
            "the chat template leaves out the row's reasoning; set data.chat_template_kwargs.enable_thinking to true "
            "if the template needs that, or to false to train without the reasoning, or set data.chat_template"
        )
    if EARLIER_REASONING_LEFT_OUT in notes:
        raise BadRow(
            "the chat template drops the reasoning of a side's earlier turns; move those turns into the prompt, or set "
            "data.chat_template to one that keeps it, such as trl:qwen3_training"
        )


def _unused_keys(row: Row, fields: Fields, template: Template) -> tuple[str, ...]:
    """The keys of messages that neither we nor the template read."""
    if row.form != "chat":
        return ()
    keys = set(fields.ignored_keys)
    for message in itertools.chain(row.prompt, *row.sides):
        for key in message.keys() - (_RESULT_KEYS if message["role"] == "tool" else MESSAGE_KEYS):
            if message[key] not in ("", [], {}) and not template.reads(message["role"], key):
                keys.add(key)
    return tuple(sorted(keys))


def _alternating(runs: Sequence[list[int] | Ids]) -> Continuation:
    """Runs of ids as one sequence, in which every second run is trained."""
    ids = np.concatenate([np.asarray(run, np.int32) for run in runs])
    return Continuation(ids, (np.arange(len(runs)) % 2 == 1).repeat([len(run) for run in runs]))


def _is_empty(side: Any) -> bool:
    if isinstance(side, str):
        return not side.strip()
    answers = [message for message in side if message["role"] == "assistant"]
    said = (m["content"].strip() or m.get("tool_calls") or m.get("reasoning_content") for m in answers)
    return bool(answers) and not any(said)


def _prompt_key(row: Row, fields: Fields) -> int:
    """A hash of what a row asks, leaving out system messages. It keeps equal prompts in one split."""
    identity = [row.prompt, row.pictures] if row.pictures else row.prompt
    if row.form == "chat":
        identity = [message["content"] for message in row.prompt if message["role"] not in ("system", "developer")]
        identity = identity[0] if len(identity) == 1 else identity
    if row.shape == NO_PROMPT:
        identity = fields.values
    elif not identity or (row.form == "ids" and len(identity) == 1):  # a document, which has no prompt to share
        identity = [identity, row.sides]
    text = identity.strip() if isinstance(identity, str) else json.dumps(identity, default=str)
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest())


class SampleEncoder:
    """Tokenizes a sample for the reward model at `path`, as `algo=reward` tokenized a side of that model's pairs.

    `tokenizer` is the model's own. One that was trained elsewhere gets the default settings of `data`.
    """

    def __init__(self, path: str, tokenizer: Any) -> None:
        noted = tokenizer.init_kwargs.get(SCORING, {})
        self._data = data = DataConfig(**noted | {"chat": noted.get("chat") or "auto"})
        vocabulary = load_vocabulary(path, data, "the reward model's path")
        template = Template(vocabulary.tokenizer, data.chat_template_kwargs, data.date, vocabulary.pictures)
        self._text, self._turns = TextEncoder(vocabulary), Turns(vocabulary, template)

    def is_chat(self, prompt: Text) -> bool:
        """Whether a prompt is messages, or is text that the model was trained to get as a message."""
        return isinstance(prompt, list) or self._data.chat is True

    def chat(self, prompt: Text, completion: Text, columns: Mapping[str, Any]) -> list[int]:
        """The ids of a sample in the chat template, with the system prompt, tools and variables of its `columns`."""
        try:
            fields = Fields.of({name: columns[name] for name in TEMPLATE_COLUMNS if name in columns})
            row = chat_row("sample", _standard(prompt), [_standard(completion)], fields, self._data.system_prompt)
            return self._text.single_bos(self._text.ids(self._turns.whole(row, row.sides[0], set())))
        except BadRow as fault:
            raise UserError(f"the reward model cannot be given a sample: {fault}") from None

    def plain(self, text: str) -> list[int]:
        """The ids of plain text, ending in the stop token at which the score is read."""
        return self._text.completion("", text)


def _standard(said: Text) -> Text:
    """An agent's messages, which may have any spelling, in standard form."""
    if isinstance(said, str) or not said:
        return said
    filled = [message | {"content": ""} if message.get("content", "") is None else message for message in said]
    return read_messages(filled, "the sample", set())
