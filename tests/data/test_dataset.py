"""Sources, evaluation sets and the cache."""

import multiprocessing
import os
import pickle
import shutil
from pathlib import Path

import pytest

from framework.checkpoint.migrate import reading_of
from framework.config.data import DataConfig, SourceConfig
from framework.data.cache import preparation
from framework.data.dataset import DataNeeds, prepare_data
from framework.errors import UserError
from tests.data.vocabularies import CHATML, Model, assistant, user, write_rows


def rows_of(*prompts):
    return [{"prompt": str(prompt), "completion": " A"} for prompt in prompts]


def prompts(model, dataset):
    return [model.decode(example.prompt) for example in dataset]


@pytest.fixture
def tokenized(monkeypatch, tmp_path):
    """How many times a source has been tokenized, by this process or its children."""
    log, encode_all = tmp_path / "tokenized.log", preparation.encode_all
    log.touch()

    def counted(*arguments):
        with log.open("a") as file:
            file.write("x")
        return encode_all(*arguments)

    monkeypatch.setattr(preparation, "encode_all", counted)
    return lambda: len(log.read_text())


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "rows [v1]"
    (folder / ".git").mkdir(parents=True)
    for name in ("train-1.jsonl", "train-0.jsonl", "test.jsonl", ".git/train.jsonl"):
        write_rows(folder / name, rows_of(name))
    (folder / "LICENSE.txt").write_text("Free")
    return folder


def test_a_folder_gives_its_training_files_in_order_and_keeps_its_test_file_apart(model, folder):
    splits = model.splits(folder, eval_split="test")
    assert prompts(model, splits.train) == ["train-0.jsonl", "train-1.jsonl"]
    assert [example.row for example in splits.train] == [0, 1]
    assert prompts(model, splits.eval[""]) == ["test.jsonl"]
    assert prompts(model, model.splits(folder, eval_path=str(folder)).eval[""]) == ["test.jsonl"]
    with pytest.raises(UserError, match=r"no split 'dev'; set data\.split to one of test, train"):
        model.prepare(folder, split="dev")


def folder_of(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_rows(folder / name, rows_of(name))
    return folder


def test_texts_beside_other_files_are_read_as_documents_or_refused(model, tmp_path):
    books = folder_of(tmp_path / "books", "a.txt", "b.txt", "extra.jsonl", "README.txt", "c.epub")
    for path in (books, books / "*"):
        with pytest.raises(UserError, match=r"a\.txt, b\.txt beside .*data\.sample_by=document"):
            model.prepare(path)
        dataset = model.prepare(path, sample_by="document")
        assert len(dataset) == 3
        assert "left out c.epub" in dataset.summaries[0].remarks[0]


@pytest.mark.parametrize(
    ("names", "remedy"),
    [
        (("chat.jsonl", "code_eval.jsonl", "dev_tools.jsonl", "unit_test_writing.jsonl"), "code_eval.jsonl"),
        (("train.jsonl", "more.jsonl"), "more.jsonl"),
    ],
)
def test_a_folder_whose_files_may_or_may_not_be_splits_is_refused(model, tmp_path, names, remedy):
    parts = folder_of(tmp_path / "parts", *names)
    with pytest.raises(UserError, match=rf"{remedy}.*parts/\*\*.*data\.split=train"):
        model.prepare(parts)
    assert prompts(model, model.prepare(parts / "**")) == sorted(names)
    assert prompts(model, model.prepare(parts, split="train")) == [names[0]]


def test_a_stored_run_keeps_the_files_that_it_began_with(model, tmp_path):
    data, needs = (
        DataConfig(path=str(folder_of(tmp_path / "parts", "more.jsonl", "train.jsonl"))),
        DataNeeds("completions", None),
    )
    stored = model.prepare(rows_of("train.jsonl")).fingerprint
    assert prepare_data(*reading_of(stored, data, model.vocabulary, needs), needs, True).fingerprint == stored


def test_a_revision_of_local_files_is_refused(model, folder):
    for path in (folder, folder / "test.jsonl"):
        with pytest.raises(UserError, match=r"has no revisions; remove data\.revision"):
            model.prepare(path, revision="v1")


def test_a_data_set_saved_by_datasets_loads(model, tmp_path):
    import datasets

    saved = {name: datasets.Dataset.from_list(rows_of(name)) for name in ("train", "validation")}
    datasets.DatasetDict(saved).save_to_disk(tmp_path / "saved")
    splits = model.splits(tmp_path / "saved", eval_split="validation")
    assert (prompts(model, splits.train), prompts(model, splits.eval[""])) == (["train"], ["validation"])


def test_a_missing_source_is_named_before_any_is_tokenized(model, tokenized):
    with pytest.raises(UserError, match=r"data\.eval_path\.extra=.* matches no"):
        model.prepare(rows_of("Q"), eval_path={"extra": "none/*.csv"})
    assert tokenized() == 0


def test_several_sources_follow_one_another_each_with_its_own_columns(model, tmp_path):
    first = write_rows(tmp_path / "a.jsonl", rows_of("a0", "a1"))
    second = write_rows(tmp_path / "b.jsonl", [{"ask": "b0", "completion": " A"}])
    renamed = SourceConfig(path=second, columns={"prompt": "ask"})
    splits = model.splits((first, renamed), eval_path={"one": first, "two": renamed})

    assert prompts(model, splits.train) == ["a0", "a1", "b0"]
    assert [example.row for example in splits.train] == [0, 1, 0]
    assert splits.train.source_sizes == (2, 1)
    assert {name: len(dataset) for name, dataset in splits.eval.items()} == {"one": 2, "two": 1}
    assert prompts(model, pickle.loads(pickle.dumps(splits.train))) == ["a0", "a1", "b0"]
    with pytest.raises(IndexError):
        splits.train[3]


def test_a_held_out_share_keeps_a_prompts_rows_together_whatever_their_order_or_tokenizer(model, tmp_path):
    rows = rows_of(*[index % 50 for index in range(200)])
    splits = model.splits(rows, eval_share=0.2)
    trained, held = prompts(model, splits.train), prompts(model, splits.eval[""])
    assert (len(trained), len(held)) == (160, 40)
    assert set(trained).isdisjoint(held)
    assert splits.train.source_sizes == (160,)
    assert len({splits.train.fingerprint, splits.eval[""].fingerprint, model.prepare(rows).fingerprint}) == 3

    other = Model(tmp_path, bos="<s>", adds="bos")
    again = other.splits(rows[::-1], eval_share=0.2).eval[""]
    assert {prompt.removeprefix("<s>") for prompt in prompts(other, again)} == set(held)


def test_a_held_out_share_is_never_empty_and_never_everything(model):
    documents = [{"text": f"The {index}"} for index in range(3)]
    assert [len(model.splits(documents, eval_share=share).eval[""]) for share in (0.001, 0.999)] == [1, 2]
    with pytest.raises(UserError, match="two different prompts"):
        model.splits(rows_of("Q", "Q"), eval_share=0.5)


def test_the_summary_goes_to_stderr_unless_quiet_and_controls_no_terminal(model, tmp_path, capsys):
    file = write_rows(tmp_path / "a\x1b[2J.jsonl", rows_of("Q"))
    model.splits(file, eval_path=file)
    assert capsys.readouterr() == ("", "")
    model.splits(file, eval_path=file, quiet=False)
    out, err = capsys.readouterr()
    assert (out, "\x1b" in err) == ("", False)
    assert "1 of 1 rows kept; shape: prompt-completion (plain text)" in err
    assert "1 of them have a prompt that is also trained on" in err


def test_rows_are_tokenized_again_only_when_content_tokenizer_template_or_settings_change(model, tmp_path, tokenized):
    file = tmp_path / "rows.jsonl"
    write_rows(file, [{"messages": [user("Q"), assistant("A")]}])
    first = model.prepare(file).fingerprint
    assert model.prepare(file, workers=1, max_dropped=0.5).fingerprint == first
    assert tokenized() == 1

    assert model.prepare(file, max_length=999).fingerprint == first  # tokenized again, to the same examples
    changed = [
        model.prepare(file, chat_template=CHATML.replace("\n", " ")),
        model.prepare(file, special_tokens=["assistant"]),
        model.prepare(file, system_prompt="S"),
        model.prepare(file, "prompts"),
    ]
    before = file.stat()
    file.write_text(file.read_text().replace('"A"', '"B"'))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    changed.append(model.prepare(file))
    assert len({first, *(dataset.fingerprint for dataset in changed)}) == 6
    assert tokenized() == 7


def test_a_damaged_cache_is_rebuilt_and_a_failure_leaves_nothing_behind(model, tmp_path, cache):
    file = write_rows(tmp_path / "rows.jsonl", rows_of("Q"))
    model.prepare(file)
    [examples] = cache.glob("data/*/examples.bin")
    examples.write_bytes(b"")
    assert prompts(model, model.prepare(file)) == ["Q"]
    with pytest.raises(UserError):
        model.prepare(file, "pairs")
    assert [entry for entry in (cache / "data").iterdir() if entry.is_dir()] == [examples.parent]


def test_ranks_that_start_together_tokenize_once(model, tmp_path, tokenized):
    file = write_rows(tmp_path / "rows.jsonl", rows_of(*range(500)))
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    ranks = [context.Process(target=lambda: results.put(model.prepare(file).fingerprint)) for _ in range(3)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0, 0, 0]
    assert {results.get() for _ in ranks} == {model.prepare(file).fingerprint}
    assert tokenized() == 1


def test_workers_give_the_examples_of_one_process_and_report_the_first_bad_row(model, monkeypatch):
    monkeypatch.setattr(preparation, "CHUNK_ROWS", 5)
    others = set(multiprocessing.active_children())  # the ranks that other tests share
    rows = [{"prompt_ids": [1 + index % 50], "completion_ids": [2]} for index in range(60)]
    alone, together = (model.prepare(rows, workers=workers) for workers in (1, 2))
    assert alone.fingerprint == together.fingerprint
    assert (together[-1].row, together[51].prompt.tolist()) == (len(rows) - 1, [2])

    rows[40] = rows[50] = {"prompt_ids": [1]}
    with pytest.raises(UserError, match="line 41: "):
        model.prepare(rows, workers=2)
    assert set(multiprocessing.active_children()) <= others


def test_rows_are_tokenized_again_after_the_code_of_any_stage_has_changed(model, tmp_path, monkeypatch):
    edited = "tokenize/turns.py"
    code = shutil.copytree(Path(preparation.__file__).parents[1], tmp_path / "data")
    monkeypatch.setattr(preparation, "__file__", str(code / "cache/preparation.py"))
    file = Path(write_rows(tmp_path / "rows.jsonl", [{"text": "A"}]))
    for addition, stored in (("", 1), ("", 1), ("# changed\n", 2)):
        with (code / edited).open("a") as source:
            source.write(addition)
        model.prepare(file)
        assert len(list(tmp_path.glob("cache/data/*/index.bin"))) == stored
