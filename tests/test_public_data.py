"""Reshaping the public data sets, on rows in their publishers' formats."""

import math

from benchmarks.public_data import pandalm, qa_feedback


def pair(prompt, chosen, rejected):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def test_a_majority_decides_and_ties_are_left_out():
    row = {"instruction": "Do.", "input": math.nan, "response1": "a", "response2": "b"}
    votes = [(2, 1, 2), (0, 0, 1), (0, 1, 2), (1, 1, 1)]
    rows = [row | {f"annotator{n}": vote for n, vote in enumerate(own, 1)} for own in votes]
    assert list(pandalm(rows)) == [pair("Do.", "b", "a"), pair("Do.", "a", "b")]


def test_a_question_gives_its_first_decided_comparison():
    row = {"question": "Q?", "passages": [["T", "One.", "Two."]], **{f"prediction {n}": str(n) for n in (1, 2, 3, 4)}}
    rows = [row | {"preference": [0, 0, 0, 2, 1, 1]}, row | {"preference": [0] * 6}]
    assert list(qa_feedback(rows)) == [pair("T: One. Two.\n\nQuestion: Q?", "3", "2")]
