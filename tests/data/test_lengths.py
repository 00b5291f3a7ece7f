import itertools

import pytest

from framework.data.tokenize.encoder import TRUNCATED
from framework.errors import UserError
from tests.data.vocabularies import write_rows

LENGTHS = list(itertools.product(range(1, 11), repeat=3))
PAIRS = [
    {"prompt_ids": list(range(p)), "chosen_ids": list(range(20, 20 + c)), "rejected_ids": list(range(40, 40 + r))}
    for p, c, r in LENGTHS
]


def rows_of(*lengths):
    return [{"input_ids": [1] * length} for length in lengths]


def test_truncation_fills_the_limit_and_never_empties_a_side(model):
    limit = 7
    dataset = model.prepare(PAIRS, "pairs", max_length=limit, overlong="truncate")
    for row, (p, c, r), example in zip(PAIRS, LENGTHS, dataset, strict=True):
        chosen, rejected = (side.ids.tolist() for side in example.continuations)
        assert len(example.prompt) + max(len(chosen), len(rejected)) == min(limit, p + max(c, r))
        assert (chosen, rejected) == (row["chosen_ids"][: len(chosen) or 1], row["rejected_ids"][: len(rejected) or 1])
        assert example.prompt[-1] == p - 1
    assert dataset.summaries[0].notes == {TRUNCATED: sum(p + max(c, r) > limit for p, c, r in LENGTHS)}


def test_losing_more_than_a_tenth_stops_the_run_unless_allowed(model, tmp_path):
    assert len(model.prepare(rows_of(*[4] * 9, 5), context=4)) == 9
    rows = write_rows(tmp_path / "rows.jsonl", rows_of(*[4] * 8, 7))
    remedies = r"1 of 9 rows .*line 9.*raise data\.max_length to 7 .*data\.max_dropped=0\.12"
    for _ in ("tokenized", "cached"):
        with pytest.raises(UserError, match=remedies):
            model.prepare(rows, context=4)
    assert len(model.prepare(rows, context=4, max_dropped=0.12)) == 8
    assert len(model.prepare(rows, context=4, max_length=7)) == 9


def test_a_prompt_must_leave_room_for_what_is_generated(model):
    assert [e.row for e in model.prepare(rows_of(4, 5), "prompts", context=10, reserve=6, max_dropped=1)] == [0]
    with pytest.raises(UserError, match=r"generation\.max_new_tokens=10 leaves no room"):
        model.prepare(rows_of(4), "prompts", context=10, reserve=10)
