"""A conversation that becomes several sequences counts once."""

import json

import pytest
import torch

from framework.cli.compose import compose
from framework.loss import Completions, Term, Terms, Weight, needs
from framework.testing import assert_close, parity, tiny_model, train
from framework.testing.tiny import tiny_tokenizer
from tests import reference

# The generation prompt ends in "?", which earlier turns lack, so each turn is a sequence of its own.
TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role[0] }}\n{% if loop.last and m.role == 'assistant' %}?{% endif %}"
    "{{ m.content }}<eos>{% endfor %}{% if add_generation_prompt %}<turn>a\n?{% endif %}"
)
CHATS = [(["ab", "cde", "f", "ghijk", "lm", "n"], 2.0), (["opq", "rs"], 0.5), (["t", "uv", "wx", "yz1"], 1.25)]


@needs(columns=["weight"], prompt=True)
def by_conversation(rows: Completions) -> Terms:
    weighed = Term(-rows.columns["weight"] * rows.sum_logp, Weight("weight"), 0.1)
    prompts = Term(-rows.prompt.mean_logp, "sequences")
    return Terms({"mean": Term(rows.mean_logp**2, "sequences", 0.1), "weighed": weighed, "prompts": prompts})


def model_and_rows(folder):
    model = tiny_model(folder / "model")
    (model / "chat_template.jinja").write_text(TEMPLATE)
    roles = ["user", "assistant"] * 3
    return model, [
        {"messages": [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)], "weight": w}
        for texts, w in CHATS
    ]


def expected(name, policy, _reference, chats):
    encode, answers, prompts = tiny_tokenizer().encode, [], []
    for texts, _ in chats:
        said = [f"<turn>{'ua'[at % 2]}\n{text}<eos>" for at, text in enumerate(texts)]
        turns = [
            reference.score(policy, encode("".join(said[:at]) + "<turn>a\n?"), encode(texts[at] + "<eos>"))
            for at in range(1, len(texts), 2)
        ]
        answers.append(torch.cat([turn.logp for turn in turns]))
        prompts.append(turns[0].prompt_logp)
    if name == "sft":
        return -torch.cat(answers + prompts).mean(), {"trained_tokens": sum(map(len, answers + prompts))}
    weighed = -sum(w * logp.sum() for (_, w), logp in zip(chats, answers, strict=True)) / sum(w for _, w in chats)
    squares = reference.mean(logp.mean() ** 2 for logp in answers)
    return 0.1 * (weighed + squares) - reference.mean(logp.mean() for logp in prompts), {}


@pytest.mark.parametrize(
    ("name", "count", "layout"),
    [("by_conversation", 1, "train.micro_tokens=8"), ("sft", 2, "train.micro_tokens=45 zero=stage3")],
)
def test_the_update_is_the_references(ranks, tmp_path, name, count, layout):
    model, rows = model_and_rows(tmp_path)
    loss = "algo.completion_only_loss=false" if name == "sft" else f"algo.loss='{__file__}:{name}'"
    actual = train(ranks(count), model, rows, tmp_path, "algo=sft", loss, "train.steps=1", *layout.split())
    assert_close(actual, reference.train(reference.load(model), lambda *given: expected(name, *given), [CHATS]))


@pytest.mark.slow
def test_verify_agrees_on_conversations_of_unequal_turns(ranks, tmp_path):
    model, rows = model_and_rows(tmp_path)
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    paths = f"model.path={model}", f"data.path={tmp_path / 'rows.jsonl'}", f"run.dir={tmp_path / 'run'}"
    loss = "algo=sft", f"algo.loss='{__file__}:by_conversation'"
    config = compose(["task=verify", *loss, *paths, "zero=stage3", "zero.persistence_threshold=0"])
    assert ranks(2).run(parity._run, config)[0]["gradient_difference"] < 1e-5
