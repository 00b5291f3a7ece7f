"""Reshaping the public data sets, on rows in their publishers' formats."""

import math

from benchmarks.public_data import calculations, conclusions, pandalm, qa_feedback, squality


def pair(prompt, chosen, rejected):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def test_a_solutions_answer_is_preferred_to_its_last_other_result():
    two_steps = {"question": "Q?", "answer": "48/2 = <<48/2=24>>24.\n48+24 = <<48+24=72>>72.\n#### 72"}
    one_step = {"question": "Q?", "answer": "<<500*2=1000>>1,000.\n#### 1,000"}
    assert list(conclusions([two_steps, one_step])) == [pair("Q?\n48/2 = 24.\n48+24 = 72.\nAnswer:", " 72", " 24")]


def test_each_small_step_of_a_solution_is_asked_once():
    solutions = "<<48/2=24>>24, <<480/2=240>>240, <<1.5*2=3>>3", "<<48/2=24>>24, <<1+2+3=6>>6, <<9-2=7>>7"
    assert list(calculations({"answer": solution} for solution in solutions)) == [
        {"question": "What is 48 / 2?", "answer": "24"},
        {"question": "What is 9 - 2?", "answer": "7"},
    ]


def test_a_majority_decides_and_ties_are_left_out():
    row = {"instruction": "Do.", "input": math.nan, "response1": "a", "response2": "b"}
    votes = [(2, 1, 2), (0, 0, 1), (0, 1, 2), (1, 1, 1)]
    rows = [row | {f"annotator{n}": vote for n, vote in enumerate(own, 1)} for own in votes]
    assert list(pandalm(rows)) == [pair("Do.", "b", "a"), pair("Do.", "a", "b")]


def test_a_question_gives_its_first_decided_comparison():
    row = {"question": "Q?", "passages": [["T", "One.", "Two."]], **{f"prediction {n}": str(n) for n in (1, 2, 3, 4)}}
    rows = [row | {"preference": [0, 0, 0, 2, 1, 1]}, row | {"preference": [0] * 6}]
    assert list(qa_feedback(rows)) == [pair("T: One. Two.\n\nQuestion: Q?", "3", "2")]


def test_the_best_rated_summary_is_set_against_the_worst():
    story = {"metadata": {"passage_id": "7"}, "document": "Once.\n", "questions": [{"question_text": "Q?"}]}
    ratings = {"a": 50, "b": 90, "c": 9}
    systems = {name: {"response": name, "overall": {"overall-rating": rating}} for name, rating in ratings.items()}
    rated = {"passage-id": "7", "questions": {"0": systems}}
    assert list(squality([story], [rated], ["7"])) == [pair("Once.\n\nQuestion: Q?", "b", "c")]
