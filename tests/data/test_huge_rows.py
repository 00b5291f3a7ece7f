"""A row far past the limit is dropped or cut from its ends alone, to the tokens that the whole of it would give."""

import random

import pytest

from framework.data.read.raw_row import TOO_LONG
from framework.data.tokenize import encoder as encoding
from framework.data.tokenize.text import TextEncoder
from framework.errors import UserError
from tests.data.stand_ins import encoder
from tests.data.vocabularies import CORPUS, Model, assistant, template, user

LIMIT = 200


def prose(size, seed=0):
    draw = random.Random(seed)
    block = " ".join(draw.choices(CORPUS[0].split(" "), k=min(size, 50_000) // 4))
    return (block * (size // len(block) + 1))[:size]


def turns(count, size):
    return [speak(f"{n} {prose(size, n)}") for n in range(count) for speak in (user, assistant)]


def result(content):
    return [user("Q"), assistant("", tool_calls=[{"name": "f"}]), {"role": "tool", "content": content}, assistant("A")]


# Each makes a row of about `size` characters.
ROWS = {
    "one letter": lambda size: ("completions", {"prompt": "Is " + "s" * (size + 1) + " it?", "completion": "A"}),
    "many turns": lambda size: (
        "completions",
        {"messages": turns(count := min(size // 2000, 999), size // count // 2)},
    ),
    "long side": lambda size: (
        "pairs",
        {
            "chosen": turns(count := min(size // 2000, 999), size // count // 2),
            "rejected": turns(1, size // count // 2),
        },
    ),
    "result": lambda size: ("completions", {"messages": result([{"n": prose(40)}] * (size // 50))}),
}


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("model"), chat_template=template("qwen3")).vocabulary


def described(outcome):
    (example,) = outcome.examples or [None]
    tokens = example and [
        example.prompt.tolist(),
        [(c.ids.tolist(), c.trained.tolist()) for c in example.continuations],
    ]
    return tokens, example and example.columns, outcome.prompt_key, outcome.dropped, outcome.bad


@pytest.mark.parametrize("name", ["one letter", "long side", "result"])
def test_truncating_an_abridged_row_gives_the_tokens_of_the_whole_row(vocabulary, monkeypatch, name):
    kind, row = ROWS[name](20_000 if name == "long side" else 120_000)
    encode = encoder(vocabulary, kind, LIMIT, "truncate")
    whole = encode(row)
    monkeypatch.setattr(encoding, "HUGE", 0)
    abridged = encode(row)
    assert (whole.estimated, abridged.estimated) == (False, True)
    assert described(abridged) == described(whole)


def test_little_of_a_huge_row_is_tokenized(vocabulary, monkeypatch):
    (kind, row), sizes, ids = ROWS["many turns"](4_000_000), [], TextEncoder.ids
    monkeypatch.setattr(TextEncoder, "ids", lambda self, text: sizes.append(len(text)) or ids(self, text))
    assert encoder(vocabulary, kind, LIMIT)(row).dropped == TOO_LONG
    assert sum(sizes) < 200_000


def test_a_huge_row_is_kept_if_what_the_template_writes_of_it_fits(tmp_path):
    model = Model(tmp_path, chat_template=template("qwen3"))
    history = [user("P"), assistant(f"<think>{prose(2_000_000)}</think>" + "\n" * 2_000_000 + "E"), user("Q")]
    [[prompt]] = model.shown([{"prompt": history}], "prompts", max_length=LIMIT)
    short = [user("P"), assistant("E"), user("Q")]
    assert prompt == model.tokenizer.apply_chat_template(short, add_generation_prompt=True, tokenize=False)


def test_the_length_of_a_huge_row_is_given_as_an_estimate(model):
    with pytest.raises(UserError, match=r"needs about [12],\d{3},\d{3} tokens.*to about"):
        model.prepare([{"text": "xz" * 2**20}], max_length=LIMIT, overlong="error")
