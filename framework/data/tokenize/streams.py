"""A row's per-token columns, as the streams of its example."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from framework.data.example import Continuation, Example
from framework.data.read.raw_row import BadRow, folded, quoted
from framework.data.rows.fields import Fields


def with_streams(example: Example, fields: Fields, targets: Mapping[str, bool], inputs: Sequence[str]) -> Example:
    """The example with the row's columns of these names. `targets` says of each whether a row must have it."""
    for name, required in targets.items():
        if found := list(_target(example, fields, name, required)):
            sides = zip(example.continuations, found, strict=True)
            example = replace(example, continuations=tuple(c.with_stream(name, values) for c, values in sides))
    for name in filter(lambda name: fields.filled(folded(name)), inputs):
        example = _with_input(example, fields, name)
    return example


def _target(example: Example, fields: Fields, name: str, required: bool) -> Iterator[NDArray[np.float32]]:
    """The values of each continuation's trained tokens. The sides of a pair may have a column each."""
    role, continuations = folded(name), example.continuations
    if len(continuations) == 2 and fields.filled(f"chosen_{role}") and fields.filled(f"rejected_{role}"):
        for side, continuation in zip(("chosen", "rejected"), continuations, strict=True):
            yield from _split(example, [continuation], fields, f"{side}_{role}")
    elif required or fields.filled(role):
        yield from _split(example, continuations, fields, role)


def _split(example: Example, parts: Sequence[Continuation], fields: Fields, role: str) -> list[NDArray[np.float32]]:
    values, counts = _numbers(fields, role), [int(c.trained.sum()) for c in parts]
    if values.ndim == 0:
        values = np.full(sum(counts), values)
    elif (along := _along_input_ids(values, fields)) is not None:
        values = along[len(example.prompt) :][: len(parts[0].ids)][parts[0].trained]
    if values.shape != (sum(counts),):
        raise BadRow(
            f"column {role!r} has {values.size} values for {sum(counts)} trained tokens; give one number, or one for "
            "each trained token, or for each of input_ids"
        )
    return np.split(values.astype(np.float32), np.cumsum(counts)[:-1])


def _with_input(example: Example, fields: Fields, name: str) -> Example:
    values, prompt = _numbers(fields, folded(name)), len(example.prompt)
    along = _along_input_ids(values, fields)
    length = prompt + sum(len(c.ids) for c in example.continuations)
    whole = values if along is None else along[:length]
    if whole.shape[:1] != (length,) or len(example.continuations) > 1 or (whole % 1).any():
        raise BadRow(
            f"the model reads column {name!r}, which should have a whole number for each token of the row's one "
            "sequence, the prompt's included"
        )
    own = whole.astype(np.int64)
    continuations = tuple(replace(c, inputs={**c.inputs, name: own[prompt:]}) for c in example.continuations)
    return replace(example, continuations=continuations, inputs={**example.inputs, name: own[:prompt]})


def _along_input_ids(values: NDArray[np.float64], fields: Fields) -> NDArray[np.float64] | None:
    """The values without those of padding, if there is one for each of the row's `input_ids`."""
    if fields.name("input_ids") not in fields.read or values.shape[:1] != (len(fields.structure("input_ids")),):
        return None
    return values[np.array(fields.structure("attention_mask"), bool)] if fields.filled("attention_mask") else values


def _numbers(fields: Fields, role: str) -> NDArray[np.float64]:
    value = fields.structure(role)
    try:
        values = np.array(value, np.float64)
    except (TypeError, ValueError, OverflowError):
        values = np.array(np.nan)
    if not (np.abs(values) <= np.finfo(np.float32).max).all():
        raise BadRow(f"column {role!r} should hold finite numbers, not {quoted(value)}")
    return values
