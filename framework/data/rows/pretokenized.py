"""Rows that are already tokenized. Nothing is added to them."""

from typing import NamedTuple

from framework.data.example import RowKind
from framework.data.read.raw_row import BadRow, quoted
from framework.data.rows.fields import Fields

_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
TOKENIZED_COLUMNS = ("prompt_ids", "completion_ids", "chosen_ids", "rejected_ids", "input_ids", "labels", *_MASKS)
_IGNORED = -100


class Tokens(NamedTuple):
    """Token ids, and whether each is trained."""

    ids: list[int]
    trained: list[bool]


def read_pretokenized(fields: Fields, kind: RowKind) -> tuple[list[int], tuple[Tokens, ...]] | None:
    """The prompt and the sides, if the row has ids."""
    if fields.peek("prompt_ids") not in (None, ""):
        prompt = _integers(fields, "prompt_ids")
        if not prompt:
            raise BadRow("prompt_ids is empty; the first trained token needs one before it")
        roles: tuple[str, ...] = ("completion_ids",)
        if kind == "prompts":
            roles = ()
        elif kind == "pairs" or (fields.filled("chosen_ids") and not fields.filled("completion_ids")):
            roles = ("chosen_ids",) if kind == "completions" else ("chosen_ids", "rejected_ids")
        sides = [_integers(fields, role) for role in roles]
        return prompt, tuple(Tokens(ids, [True] * len(ids)) for ids in sides)
    if kind == "pairs" or not fields.filled("input_ids"):
        return None

    ids, trained = _masked(fields)
    if not ids:
        raise BadRow("input_ids holds no token")
    if kind == "prompts":
        return ids[: trained.index(True)] if True in trained and not trained[0] else ids, ()
    start = trained.index(True, 1) if True in trained[1:] else len(ids)
    return ids[:start], (Tokens(ids[start:], trained[start:]),)


def _masked(fields: Fields) -> Tokens:
    """A row's `input_ids` without padding. A token is trained only if all of the row's masks say so."""
    ids = _integers(fields, "input_ids")
    trained = [True] * len(ids)
    attended = trained
    for role in filter(fields.filled, ("labels", *_MASKS, "attention_mask")):
        values = _integers(fields, role)
        if len(values) != len(ids):
            raise BadRow(f"{role} has {len(values)} values for {len(ids)} input_ids")
        if role == "labels":
            if any(label not in (token, _IGNORED) for token, label in zip(ids, values, strict=True)):
                raise BadRow(f"each of labels should be its own token or {_IGNORED}; do not shift them")
            values = [label != _IGNORED for label in values]
        elif not set(values) <= {0, 1}:
            raise BadRow(f"{role} should hold only 0 and 1, not {quoted(sorted(set(values)))}")
        if role == "attention_mask":
            attended = list(map(bool, values))
        trained = [bool(old and new) for old, new in zip(trained, values, strict=True)]
    kept = [index for index, real in enumerate(attended) if real]
    return Tokens([ids[index] for index in kept], [trained[index] for index in kept])


def _integers(fields: Fields, role: str) -> list[int]:
    values = fields.structure(role)
    allowed = {int, bool} if "mask" in role else {int}
    if not isinstance(values, list) or not set(map(type, values)) <= allowed:
        raise BadRow(f"{role} should be a list of whole numbers, not {quoted(values)}")
    return values
