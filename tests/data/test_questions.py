"""Which plain sources get the chat template, and what makes a row bad that the template would drop."""

import pytest

from framework.checkpoint.migrate import reading_of
from framework.config.data import DataConfig
from framework.data.dataset import DataNeeds, prepare_data
from framework.errors import UserError
from tests.data.test_every_template import TOOLS
from tests.data.vocabularies import assistant, user, write_rows

END = "<|im_end|>"
PAIR = {"prompt": "Name a prime above 10.", "chosen": "11.", "rejected": "12."}
SPACED = {"prompt": "The capital is", "chosen": " Lima.", "rejected": " Cusco."}


def asked(question):
    return f"<|im_start|>user\n{question}{END}\n<|im_start|>assistant\n"


def prompts(model, rows, kind="pairs", **settings):
    return [shown[0] for shown in model.shown(rows, kind, **settings)]


def test_answers_that_do_not_continue_their_prompts_get_the_template(model):
    kind = "pairs"
    assert prompts(model, [PAIR], kind) == [asked(PAIR["prompt"])]
    assert prompts(model, [PAIR], kind, chat=False) == [PAIR["prompt"]]


def test_a_blank_at_the_seam_or_turn_markers_keep_a_source_plain(model):
    change = {"prompt": "Name a prime.\n\n### Response:"}
    assert prompts(model, [PAIR | change]) == [change["prompt"]]


def test_the_source_decides_and_not_the_row(model, monkeypatch):
    monkeypatch.setattr("framework.data.cache.preparation.CHUNK_ROWS", 2)
    monkeypatch.setattr("framework.data.tokenize.encoder._SURVEYED_ROWS", 3)
    assert prompts(model, [SPACED, PAIR, PAIR]) == [asked(row["prompt"]) for row in (SPACED, PAIR, PAIR)]
    assert prompts(model, [PAIR, SPACED, SPACED]) == [row["prompt"] for row in (PAIR, SPACED, SPACED)]
    late = model.prepare([PAIR] * 3 + [SPACED] * 12, "pairs", workers=2)
    assert model.show(late[-1])[0] == asked(SPACED["prompt"])


def test_a_system_prompt_beside_plain_text_brings_the_template_or_makes_a_bad_row(model):
    kind = "prompts"
    row = SPACED | {"system": "S"}
    assert prompts(model, [row], kind) == [f"<|im_start|>system\nS{END}\n{asked(row['prompt'])}"]
    with pytest.raises(UserError, match=r"line 1: plain text has no place .* data\.columns\.unused=system"):
        model.prepare([row], kind, chat=False)
    assert prompts(model, [row], kind, columns={"unused": "system"}) == [row["prompt"]]


def test_an_example_knows_whether_its_prompt_went_through_the_template(model):
    ids, words = model.tokenizer.encode(asked("Q")), model.tokenizer.encode("The capital is")
    rows = [
        {"question": "Q"},
        {"prompt": [user("Q")]},
        {"prompt": "Q", "prompt_ids": ids},
        {"prompt_ids": ids},
        {"prompt_ids": words},
        {"prompt": (long := "The capital is " * 40)},  # its tokens no longer start as its text does
    ]
    examples = model.prepare(rows, "prompts", max_length=len(ids) + 8, overlong="truncate")
    assert [e.prompt_form for e in examples] == ["question", "chat", "question", "chat", "plain", "plain"]
    assert [e.prompt_as_read for e in examples] == [*[[user("Q")]] * 3, asked("Q"), "The capital is", long]


def test_tools_that_the_template_has_no_place_for_make_a_bad_row(model):
    question = "When is the tide?"
    row = {"prompt": [user(question)], "tools": TOOLS, "chosen": [assistant("A")], "rejected": [assistant("B")]}
    with pytest.raises(UserError, match=r"line 1: .*no place for the row's tools.*data\.columns\.unused=tools"):
        model.prepare([row], "pairs")
    assert prompts(model, [row], columns={"unused": "tools"}) == [asked(question)]


CHAT = {"prompt": [user(f"Q{END}")], "chosen": "A", "rejected": "B"}


@pytest.mark.parametrize(
    ("row", "left_out", "prompt"),
    [
        (PAIR, {}, PAIR["prompt"]),
        (CHAT, {"chosen": [assistant("A", reasoning_content="So")]}, asked(f"Q{END}")),
    ],
)
def test_a_run_that_an_earlier_release_began_keeps_its_tokens(model, tmp_path, row, left_out, prompt):
    digest = model.prepare([row], "pairs", chat=False, special_tokens=[END]).fingerprint
    data, needs = DataConfig(path=write_rows(tmp_path / "rows.jsonl", [row | left_out])), DataNeeds("pairs", None)
    (example,) = prepare_data(*reading_of(digest, data, model.vocabulary, needs), needs, True).train
    assert example.prompt.tolist() == model.tokenizer.encode(prompt)
    assert reading_of("another run's", data, model.vocabulary, needs) == (data, model.vocabulary)


def test_such_a_run_on_prompts_keeps_its_columns_too(model, tmp_path):
    row = {"prompt": "Two and two make", "system": "S"}
    data, needs = DataConfig(path=write_rows(tmp_path / "rows.jsonl", [row])), DataNeeds("prompts", None)
    digest = model.prepare([row], "prompts", columns={"_": "system"}).fingerprint
    (example,) = prepare_data(*reading_of(digest, data, model.vocabulary, needs), needs, True).train
    assert (model.show(example), example.columns) == ([row["prompt"]], row)


def test_a_generated_rows_ids_serve_only_the_tokenizer_that_they_are_for(model):
    row = {"prompt": [user("Q")], "completion": [assistant(f"A{END}.")], "prompt_ids": [5], "completion_ids": [6]}
    own, foreign = model.prepare([row | {"ids_for": mark} for mark in (model.vocabulary.ids_for, "tokenizer-0")])
    assert (own.prompt.tolist(), own.continuations[0].ids.tolist()) == ([5], [6])
    assert model.show(foreign) == [asked("Q"), f"«A{END}.{END}»"]
    assert foreign.continuations[0].ids.tolist().count(model.tokenizer.eos_token_id) == 1
