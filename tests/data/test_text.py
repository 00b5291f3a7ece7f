"""Plain text: BOS, EOS, and the boundary between prompt and completion."""

import itertools

import pytest

from framework.errors import UserError
from tests.data.vocabularies import Model


def test_a_bos_comes_only_from_the_tokenizer_or_the_text_and_never_twice(tmp_path):
    model = Model(tmp_path, chat_template=None, bos="<s>", eos="</s>", adds="bos eos")
    rows = [{"prompt": prompt, "completion": "A"} for prompt in ("Q", "<s>Q", "<s><s>Q")]
    assert model.shown(rows) == [["<s>Q", "«A</s>»"], ["<s>Q", "«A</s>»"], ["<s>Q", "«A</s>»"]]
    assert model.shown(rows, "prompts") == [["<s>Q"], ["<s>Q"], ["<s>Q"]]
    assert model.shown([{"text": "QA"}, {"text": "<s>QA</s>"}]) == [
        ["<s>", "«QA</s>»"],
        ["<s>", "«QA</s>»"],
    ]


def test_the_prompt_keeps_its_own_ids_and_the_completion_its_own_text(tmp_path):
    model = Model(tmp_path, chat_template=None, eos="</s>", sentencepiece=True)
    prompts = ["The capital is", "The capital is ", "The capital is Par", "Paris.", "Paris.\n"]
    cases = list(itertools.product(prompts, ["Paris", " Paris", "is.", "\n\nThe", "The capital is"]))
    examples = model.prepare([{"prompt": p, "chosen": c, "rejected": "no"} for p, c in cases], "pairs")

    merged = 0
    for (prompt, completion), example in zip(cases, examples, strict=True):
        alone, joined = (model.tokenizer(text)["input_ids"] for text in (prompt, prompt + completion))
        assert example.prompt.tolist() == alone
        assert model.show(example)[1:] == [f"«{completion}</s>»", "«no</s>»"]
        if joined[: len(alone)] == alone:
            assert example.continuations[0].ids[:-1].tolist() == joined[len(alone) :]
        else:
            merged += 1
    assert 0 < merged < len(cases)


def test_a_tokenizer_with_no_eos_asks_for_one(tmp_path):
    with pytest.raises(UserError, match=r"set data\.eos_token"):
        Model(tmp_path, chat_template=None, eos=None).prepare([{"text": "Hello"}])
