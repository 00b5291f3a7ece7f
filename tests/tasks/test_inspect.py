import base64
import io
import json
import re

import pytest
from PIL import Image
from transformers import LlamaConfig

from framework.cli.compose import compose
from framework.errors import UserError
from framework.tasks import inspect
from tests.data.vocabularies import assistant, save_tokenizer, user, write_rows
from tests.runs import Run
from tests.vision_models import tiny_picture, tiny_vision_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A model's folder with no weights in it."""
    folder = tmp_path_factory.mktemp("model")
    LlamaConfig(vocab_size=400, max_position_embeddings=512).save_pretrained(folder)
    return save_tokenizer(folder)


@pytest.fixture
def run(model, tmp_path, cache):
    def run(rows, *overrides):
        path = write_rows(tmp_path / "rows.jsonl", rows)
        inspect.run(
            compose(["task=inspect", f"model.path={model}", f"data.path={path}", f"run.dir={tmp_path}", *overrides])
        )
        return examples(tmp_path)

    return run


def examples(folder):
    return [json.loads(line) for line in (folder / "examples.jsonl").read_text().splitlines()]


def test_a_picture_is_a_few_words_in_the_text_and_a_thumbnail_with_nothing_else_of_its_file(run, tmp_path):
    Image.open(io.BytesIO(tiny_picture(0))).save(tmp_path / "a.jpg", comment="a secret")
    row = {"prompt": "is <image> red?", "chosen": "yes", "rejected": "no", "image": "a.jpg"}
    [line] = run([row], "algo=dpo", f"model.path={tiny_vision_model(tmp_path / 'model', 'qwen3_vl')}")
    picture = "<|vision_start|>[picture of 24 x 16 pixels: 6 tokens]<|vision_end|>"
    assert line["sequences"][1] == {"text": f"<turn>u\nis {picture} red?<eos><turn>a\nno<eos>", "trained": ["no<eos>"]}
    page = (tmp_path / "examples.html").read_text()
    thumbnail, _ = map(base64.b64decode, re.findall('src="data:image/jpeg;base64,(.*?)"', page))
    assert Image.open(io.BytesIO(thumbnail)).size == (24, 16)
    assert b"secret" not in thumbnail


def test_each_kept_row_is_written_with_its_text_and_trained_spans(run, capsys):
    rows = [{"messages": [user("Q1")]}, {"messages": [user("Q1"), assistant("A1"), user("Q2"), assistant("A2")]}]
    turns = [f"<|im_start|>user\nQ{n}<|im_end|>\n<|im_start|>assistant\nA{n}<|im_end|>" for n in (1, 2)]
    assert run(rows, "algo=sft", "data.max_dropped=0.5") == [
        {"row": 1, "sequences": [{"text": "\n".join(turns), "trained": ["A1<|im_end|>", "A2<|im_end|>"]}]}
    ]
    shown = capsys.readouterr().out
    assert "⟦A1<|im_end|>⟧\n<|im_start|>user\nQ2" in shown
    assert "shape: messages (chat template)" in shown
    assert "1 dropped: no assistant turn to train" in shown


def test_prompts_are_shown_with_nothing_trained(run, capsys):
    overrides = ["algo=grpo", "algo.num_generations=4", "generation.max_new_tokens=6"]
    [example] = run([{"prompt_ids": [1, 2], "answer": "4"}], *overrides)
    assert [sequence["trained"] for sequence in example["sequences"]] == [[]]
    assert f"saves at least {6 / 32:.1%}" in capsys.readouterr().out


def test_a_run_that_would_lose_too_many_rows_is_shown_and_then_refused(run, tmp_path, capsys):
    with pytest.raises(UserError, match="1 of 2 rows"):
        run([{"input_ids": [1] * length} for length in (4, 600)], "algo=sft")
    assert "513 to 1,024" in capsys.readouterr().out
    assert [example["row"] for example in examples(tmp_path)] == [0]


def test_users_text_is_shown_and_never_obeyed(run, capsys):
    text = "[/bold] [red]x :smile: ${oc.env:HOME} {0} \x1b[2J"
    [example] = run([{"prompt": text, "completion": text, "[/x]": 1}], "algo=sft")
    assert example["sequences"][0]["trained"] == [f"{text}<|im_end|>"]
    shown = capsys.readouterr().out
    assert shown.count(text.replace("\x1b", "\\x1b")) == 2
    assert "\x1b" not in shown


def test_an_epoch_is_what_the_sampler_draws(run, tmp_path, capsys):
    other = write_rows(tmp_path / "other.jsonl", [{"prompt_ids": [1] * 90, "completion_ids": [2] * 10}])
    sources = f"data.path=[{tmp_path}/rows.jsonl,{other}]"
    run([{"input_ids": [1, 2]}] * 7, "algo=sft", sources, "sampler=weighted", "sampler.weights=[1,1]")
    shown = capsys.readouterr().out
    assert "draws 8 rows, 5 of them distinct" in shown
    assert f"and trains on {4 * 1 + 4 * 10}" in shown
    assert f"Without sharing it would compute {4 * 2 + 4 * 100}," in shown


def stories(count, questions):
    """Pairs of a 60-token story, a 4-token question and two sides of 3 tokens, of which only the stories repeat."""
    return [
        {"prompt_ids": [3 + story] * 60 + [3 + question] * 4, "chosen_ids": [1] * 3, "rejected_ids": [2] * 3}
        for question in range(questions)
        for story in range(count)
    ]


def test_it_says_what_grouping_and_larger_packs_would_save(run, capsys):
    run(stories(8, 4), "algo=dpo", "sampler=sequential", "train.batch_size=4", "train.micro_tokens=80")
    shown = capsys.readouterr().out
    assert f"An epoch computes {32 * 70:,} tokens" in shown
    assert f"sampler=grouped would compute {16 * 80:,}, which saves {1 - 40 / 70:.1%} more" in shown
    assert f"train.micro_tokens could bring that down to {8 * 100}," in shown
    assert "estimated" not in shown


def test_a_large_epoch_is_estimated_from_some_of_its_steps(run, capsys, monkeypatch):
    monkeypatch.setattr("framework.planning.workload.MOST_ROWS", 20)
    run(stories(20, 4), "algo=dpo", "sampler=grouped", "train.batch_size=4")
    shown = capsys.readouterr().out
    assert f"An epoch computes about {20 * 100:,} tokens" in shown
    assert "estimated from 5 of its 20 steps" in shown


@pytest.mark.slow
def test_the_tokens_of_an_epoch_are_those_that_training_logs(ranks, llama, tmp_path, capsys):
    count, settings = 2, "algo=kto sampler=shuffled train.micro_tokens=200"
    path = write_rows(tmp_path / "stories.jsonl", stories(3, 5))
    epoch = (f"data.path={path}", "train.steps=null", "train.epochs=1", f"launcher.nproc={count}")
    training = Run(llama, tmp_path / "run", (*settings.split(), *epoch, "checkpoint.at_end=false"))
    inspect.run(training.config("task=inspect", f"run.dir={tmp_path}/inspected"))
    shown = capsys.readouterr().out
    training.train(ranks(count))
    assert len(training.lines()) == 4
    assert f"An epoch computes {sum(line['tokens'] for line in training.lines()):,} tokens" in shown
