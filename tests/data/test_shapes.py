import json
import re

import pytest

from framework.data.tokenize.encoder import EMPTY_SIDE, IDENTICAL
from framework.errors import UserError
from tests.data.vocabularies import Model, assistant, user

END = "<|im_end|>"
ASKED = f"<|im_start|>user\nQ{END}\n<|im_start|>assistant\n"
SYSTEM = f"<|im_start|>system\nS{END}\n"
A, B = f"«A{END}»", f"«B{END}»"
HUMAN, GPT = {"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}
WHOLE = {"chosen": [user("Q"), assistant("A")], "rejected": [user("Q"), assistant("B")]}


FOR_SFT = [
    ({"text": "QA"}, ["Q", A]),
    ({"prompt": "Q", "completion": "A"}, [ASKED, A]),
    ({"prompt": "Q", "response": "A"}, [ASKED, A]),
    ({"prompt": "Q", "completion": 42}, [ASKED, f"«42{END}»"]),
    ({"prompt": "Q", "completion": "A", "label": True}, [ASKED, A]),
    ({"prompt": "Q", "chosen": "A", "rejected": "B"}, [ASKED, A]),
    (WHOLE, [ASKED, A]),
    ({"messages": [user("Q"), assistant("A")], "prompt": "Q"}, [ASKED, A]),
    ({"messages": json.dumps([user("Q"), assistant("A")])}, [ASKED, A]),
    ({"Messages ": [{"Role": "User", "Content": "Q"}, assistant("A")]}, [ASKED, A]),
    ({"prompt": [user("Q")], "completion": [assistant("A")]}, [ASKED, A]),
    ({"prompt": [user("Q")], "completion": "A"}, [ASKED, A]),
    ({"messages": [user("Q")], "response": "A"}, [ASKED, A]),
    ({"conversations": [HUMAN, GPT], "system": "S"}, [SYSTEM + ASKED, A]),
    ({"instruction": "Q", "input": "", "output": "A", "text": "ignored"}, [ASKED, A]),
    ({"instruction": "Q", "input": "I", "output": "A"}, [ASKED.replace("Q", "Q\n\nI"), A]),
    ({"instruction": "Q", "context": "I", "response": "A"}, [ASKED.replace("Q", "Q\n\nI"), A]),
    ({"instruction": "Q", "output": "A", "history": [["Q", "B"]]}, [f"{ASKED}B{END}\n{ASKED}", A]),
    ({"question": "Q", "answer": "A"}, [ASKED, A]),
    ({"messages": [{"role": "developer", "content": "S"}, user("Q"), assistant("A")]}, [SYSTEM + ASKED, A]),
    ({"messages": [user([{"type": "text", "text": "Q"}]), assistant([{"type": "text", "text": "A"}])]}, [ASKED, A]),
]


def test_a_file_for_sft_may_mix_shapes_and_needs_no_settings(model):
    assert model.shown([row for row, _ in FOR_SFT]) == [expected for _, expected in FOR_SFT]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"chosen": "It is blue", "rejected": "It is black"}, ["It is", f"« blue{END}»", f"« black{END}»"]),
        (WHOLE | {"prompt": "Q"}, [ASKED, A, B]),
        (WHOLE | {"rejected": WHOLE["chosen"]}, [ASKED, A, A]),
    ],
)
def test_a_pair_needs_no_settings_and_serves_as_two_labelled_sides(model, row, expected):
    [pair], [labelled] = model.prepare([row], "pairs"), model.prepare([row], "labelled")
    assert model.show(pair) == model.show(labelled) == expected
    assert [side.label for side in (*pair.continuations, *labelled.continuations)] == [None, None, True, False]
    assert model.shown([row], "prompts") == [["Q" if row == WHOLE | {"prompt": "Q"} else expected[0]]]


def test_a_conversations_label_judges_its_last_answer(model):
    row = {"messages": [user("Q"), assistant("B"), user("Q"), assistant("A")], "kto_tag": False}
    assert model.shown([row], "labelled") == [[f"{ASKED}B{END}\n{ASKED}", A]]


def test_sft_never_trains_on_what_is_labelled_undesirable(model):
    dataset = model.prepare([{"prompt": "Q", "completion": "A", "label": label} for label in (False, False, True)])
    assert [example.row for example in dataset] == [2]


def test_a_prompt_keeps_the_rows_other_columns_as_json_has_them(model):
    extras = [{"answer": "007", "meta": {"a": None}}, {"answer": 7, "meta": [1.5, "2024-01-05"]}]
    plain = model.prepare([{"prompt": "Q", **extra} for extra in extras], "prompts")
    assert [example.columns for example in plain] == [{"prompt": "Q", **extra} for extra in extras]

    [asked] = model.prepare([{"Question": "Q", "Answer": "A"}], "prompts")
    assert model.show(asked) == [ASKED]
    assert asked.columns == {"prompt": "Q", "Answer": "A", "answer": "A"}
    [chat] = model.prepare([{"question": "Q", "answer": "A"}], "prompts", chat=True)
    assert chat.columns == {"prompt": [user("Q")], "answer": "A"}
    [answered] = model.prepare([{"messages": WHOLE["chosen"]}], "prompts")
    assert answered.columns == {"prompt": [user("Q")], "messages": WHOLE["chosen"]}


def test_instructions_stay_plain_for_a_model_with_no_template(tmp_path):
    row = {"instruction": "Q", "input": "I", "output": "A"}
    assert Model(tmp_path, chat_template=None).shown([row]) == [["Q\n\nI\n\n", A]]


def test_columns_can_be_renamed_and_then_win_over_those_that_would_be_found(model):
    row = {"ask": "Q", "Reply": "A", "completion": "B", "messages": [user("no"), assistant("no")]}
    assert model.shown([row], columns={"prompt": "ask", "completion": "reply"}) == [[ASKED, A]]
    assert model.shown([row | {"body": "QA"}], columns={"text": "body"}) == [["Q", A]]
    swapped = {"chosen": "rejected", "rejected": "chosen"}
    assert model.shown([{"prompt": "Q", "chosen": "A", "rejected": "B"}], "pairs", columns=swapped) == [[ASKED, B, A]]
    assert model.shown([{"text": "Q", "answer": "A"}], columns={"prompt": "text"}) == [[ASKED, A]]
    with pytest.raises(UserError, match=r"as in data\.columns\.prompt=ask"):
        model.prepare([{"ask": "Q", "completion": "A"}], columns={"ask": "prompt"})


def test_the_losss_columns_are_floats(model):
    rows = [{"prompt": "Q", "completion": "A", "score": score, "other": "x"} for score in (2, "0.5")]
    dataset = model.prepare(rows, numeric=("score",))
    assert [example.columns for example in dataset] == [{"score": 2.0}, {"score": 0.5}]
    assert dataset.summaries[0].unused == ["other"]
    for score in ("0,5", "inf", None, [1]):
        with pytest.raises(UserError, match=r"line 1: .*'score'"):
            model.prepare([rows[0] | {"score": score}], numeric=("score",))


def test_an_empty_chosen_side_is_labelled_and_is_nothing_for_sft_to_learn(model):
    rows = [{"prompt": "Q", "chosen": chosen, "rejected": "B"} for chosen in ("", "A")]
    assert model.shown(rows, "labelled")[0] == [ASKED, f"«{END}»", B]
    assert model.prepare(rows, max_dropped=0.5).summaries[0].dropped == {"an empty completion": 1}


def test_empty_and_identical_sides_are_kept_and_reported(model):
    rows = [{"prompt": "Q", "chosen": "A", "rejected": rejected} for rejected in ("B", "", "A")]
    dataset = model.prepare(rows, "pairs")
    assert model.show(dataset[1]) == [ASKED, A, f"«{END}»"]
    assert dataset.summaries[0].notes == {EMPTY_SIDE: 1, IDENTICAL: 1}
    assert dataset.summaries[0].first[IDENTICAL].endswith("line 3")


@pytest.mark.parametrize(
    ("kind", "row", "prompt", "sides"),
    [
        (
            "completions",
            {"input_ids": [1, 2, 3, 4, 5], "labels": [-100, 2, -100, 4, -100]},
            [1],
            [([2, 3, 4], [1, 0, 1])],
        ),
        ("completions", {"input_ids": [9, 1, 2, 9], "attention_mask": [0, 1, 1, 0]}, [1], [([2], [1])]),
    ],
)
def test_tokenized_rows_are_taken_as_they_are(model, kind, row, prompt, sides):
    [example] = model.prepare([row], kind)
    assert example.prompt.tolist() == prompt
    assert [(side.ids.tolist(), side.trained.tolist()) for side in example.continuations] == sides


@pytest.mark.parametrize(
    ("kind", "row", "cause"),
    [
        ("pairs", {"prompt": None, "chosen": "It is A", "rejected": "It is B"}, "'prompt' has no value"),
        ("pairs", {"chosen": "It is A", "rejected": "It is B"}, "no 'prompt' column, though the first row has"),
        ("pairs", {"prompt": "Q", "Prompt": "P", "chosen": "A", "rejected": "B"}, "could each be prompt"),
        ("labelled", {"prompt": "Q", "completion": "A", "label": -1}, "label is -1"),
        ("completions", {"problem": "Q", "solution": "A", "answer": "1"}, "could each be the completion"),
        ("completions", {"prompt": "Q", "completion": "\ud83d"}, "half of a character"),
        ("completions", {"messages": [user("Q")] * 2001}, "limit of 2,000"),
        ("completions", {"input_ids": [1, 2], "labels": [2, -100]}, "do not shift them"),
        ("completions", {"input_ids": [1, 2], "loss_mask": [1]}, "1 values for 2"),
        ("completions", {"input_ids": [1, 10**12]}, "outside the model's vocabulary"),
        ("completions", {"prompt_ids": [], "completion_ids": [1]}, "prompt_ids is empty"),
        ("prompts", ["Q"], "should be a JSON object"),
    ],
)
def test_a_bad_row_stops_the_run_with_file_line_and_cause_or_is_skipped_on_request(model, kind, row, cause):
    good = {"prompt": "Q", "chosen": "A", "rejected": "B"}
    with pytest.raises(UserError, match=rf"rows\d+\.jsonl, line 2: .*{re.escape(cause)}"):
        model.prepare([good, row, good], kind)
    dataset = model.prepare([good, row, good], kind, skip_bad_rows=True, max_dropped=0.5)
    assert [example.row for example in dataset] == [0, 2]
    assert cause in "\n".join(dataset.summaries[0].lines())
