"""Long texts: cut into pieces, and read from whole files."""

import pytest

from framework.data.tokenize import encoder, lengths
from framework.errors import UserError
from tests.data.vocabularies import Model, user

TEXT = "A story that goes on.\n\nAnd on,\n  for many lines, to its café."


def test_pieces_train_each_token_once_after_the_token_before_it(tmp_path):
    model, limit = Model(tmp_path, bos="<s>", adds="bos"), 16
    lead = [model.tokenizer.bos_token_id]
    whole = [*lead, *model.tokenizer.encode(TEXT, add_special_tokens=False), model.tokenizer.eos_token_id]
    pieces = model.prepare([{"text": TEXT}], max_length=limit, overlong="split")
    trained = []
    for number, piece in enumerate(pieces):
        (side,) = piece.continuations
        assert piece.prompt.tolist() == [*lead * bool(number), whole[len(trained)]]
        assert side.trained.all()
        assert len(piece.prompt) + len(side.ids) == limit or number == len(pieces) - 1
        trained += side.ids.tolist()
    assert trained == whole[1:]
    assert pieces.longest_sequence == limit
    assert f"1 of 1 rows kept, as {len(pieces)} pieces" in next(pieces.summaries[0].lines())


def test_a_huge_text_loses_no_middle(model, monkeypatch):
    for module in (lengths, encoder):
        monkeypatch.setattr(module, "HUGE", 100)
    text = " ".join(map(str, range(3000)))
    pieces = model.prepare([{"text": text}], max_length=16, overlong="split")
    ids = [token for piece in pieces for token in piece.continuations[0].ids]
    assert model.decode([*pieces[0].prompt, *ids[:-1]]) == text


def test_a_row_of_ids_keeps_its_mask_and_a_piece_with_nothing_to_train_is_left_out(model):
    row = {"input_ids": list(range(10, 20)), "loss_mask": [0, 1, 0, 1, 0, 0, 0, 0, 1, 1]}
    pieces = model.prepare([row], max_length=4, overlong="split")
    found = [(x.prompt.tolist(), side.ids.tolist(), side.trained.tolist()) for x in pieces for side in x.continuations]
    assert found == [([10], [11, 12, 13], [True, False, True]), ([16], [17, 18, 19], [False, True, True])]


def test_a_row_with_a_prompt_is_never_cut_from_it(model):
    chat = {"messages": [user("Q"), {"role": "assistant", "content": TEXT}]}
    rows = [{"prompt": "Q", "completion": TEXT}, chat, {"text": "ab"}]
    kept = model.prepare(rows, max_length=16, overlong="split", max_dropped=1)
    assert ([example.row for example in kept], kept.summaries[0].dropped.total()) == ([2], 2)
    with pytest.raises(UserError, match=r"data\.overlong=split cuts texts"):
        model.prepare([{"prompt": "Q", "chosen": "A", "rejected": "B"}], "pairs", overlong="split")
