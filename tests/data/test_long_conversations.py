"""A conversation that becomes a sequence for each turn is tokenized and stored as its trie."""

import random

import numpy as np
import pytest
from tokenizers import AddedToken

from framework.data.tokenize.text import Openings, TextEncoder
from tests.data.vocabularies import Model, assistant, template, user


def conversation(turns):
    asked = [(user(f"What is {n}?"), assistant(f"It is {n}.", reasoning_content=f"Say {n}.")) for n in range(turns)]
    return {"messages": [message for turn in asked for message in turn]}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("qwen"), chat_template=template("qwen3"))


def test_each_turn_has_the_ids_of_its_whole_text_and_the_largest_row_is_their_trie(qwen):
    messages = conversation(9)["messages"]
    dataset = qwen.prepare([{"messages": messages}])
    prefixes = set()
    for turn, side in zip(range(9), dataset[0].continuations, strict=True):
        prompt = qwen.tokenizer.apply_chat_template(messages[: 2 * turn + 1], add_generation_prompt=True)["input_ids"]
        whole = qwen.tokenizer.apply_chat_template(messages[: 2 * turn + 2])["input_ids"][:-1]
        assert [*dataset[0].prompt, *side.ids] == whole
        assert side.ids[side.trained].tolist() == whole[len(prompt) :]
        prefixes |= {tuple(whole[: end + 1]) for end in range(len(whole))}
    assert dataset.longest == len(prefixes)


def test_four_times_the_turns_tokenize_and_store_about_four_times_as_much(qwen, cache, monkeypatch):
    def cost(turns):
        texts.clear()
        before = set(cache.glob("data/*/*.bin"))
        qwen.prepare([conversation(turns)])
        return sum(map(len, texts)), sum(file.stat().st_size for file in set(cache.glob("data/*/*.bin")) - before)

    texts = []
    monkeypatch.setattr("framework.data.tokenize.text._check_characters", texts.append)
    assert np.divide(cost(64), cost(16)).max() < 4.5


def test_texts_that_start_alike_get_the_ids_that_each_has_alone(tmp_path):
    sentencepiece = True
    model = Model(tmp_path, sentencepiece=sentencepiece)
    odd = {"<l>": {"lstrip": True}, "<r>": {"rstrip": True}, "is": {"single_word": True}, "<n>": {"normalized": True}}
    added = {"<a>": {}, "<a><a>!": {}, "x<a>y": {}, "\n\n": {}, **odd}
    model.tokenizer.add_tokens([AddedToken(name, **({"normalized": False} | how)) for name, how in added.items()])
    parts = [*added, "<a>", "<|im_end|>", "x", "y", "!", " ", "\n", "The", " answer", "é", "😀", "<", "a>"]
    draw, openings, text = random.Random(0), Openings(TextEncoder(model.vocabulary)), ""
    for _ in range(3000):
        text = text[: max(len(text) - draw.randrange(30), 0)][:200] + "".join(draw.choices(parts, k=draw.randrange(14)))
        assert openings.ids(text).tolist() == model.tokenizer.encode(text, add_special_tokens=False), text
