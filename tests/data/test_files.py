"""Files as people save them give the same examples as clean ones."""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import re

import pyarrow
import pyarrow.parquet
import pytest

from framework.data.read.raw_row import MAX_ROW_CHARACTERS
from framework.errors import UserError
from tests.data.vocabularies import Model, assistant, template, user

ROWS = [
    {"prompt": 'Café, "naïve"; €5 — ok?', "completion": "007"},
    {"prompt": "Two\n\nlines", "completion": "NA"},
    {"prompt": "2024-01-05", "completion": " 1.10 "},
]
EXPECTED = [[row["prompt"], f"«{row['completion']}<|im_end|>»"] for row in ROWS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("prompt", "completion")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *(row.values() for row in ROWS)])
    return text.getvalue()


TEXTS = {
    "lines.jsonl": LINES,
    "lines.json": LINES,
    "no-suffix": LINES,
    "blank-lines.jsonl": "\n" + LINES.replace("\n", "\n \n").rstrip(),
    "array.json": json.dumps(ROWS, ensure_ascii=False),
    "indented.json": json.dumps(ROWS, indent=2),
    "objects.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "trailing-comma.json": json.dumps(ROWS)[:-1] + ",]",
    "two-arrays.json": json.dumps(ROWS[:1]) + "\n" + json.dumps(ROWS[1:]),
    "misnamed.jsonl.gz": LINES,
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=1),
    "mixed-extras.jsonl": "".join(json.dumps(r | {"id": i}) + "\n" for r, i in zip(ROWS, (1, "x", [{}]), strict=True)),
    "plain.csv": table(),
    "plain.tsv": table("\t"),
    "semicolons.csv": "sep=;\n" + table(";"),
    "title.csv": "Prompt\nExported 5 January, by hand\n\n" + table(),
    "names.CSV": table(header=(" Prompt", "COMPLETION ")),
    "empty-rows.csv": table() + ",\n\n,\n",
    "header-again.csv": table() + "prompt,completion\n",
}
SAVED = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be, no mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "utf-32-le, no mark": lambda text: text.encode("utf-32-le"),
    "cp1252": lambda text: text.encode("cp1252"),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "gzip in two members": lambda text: gzip.compress(text.encode()[:20]) + gzip.compress(text.encode()[20:]),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "zstd": lambda text: pyarrow.compress(text.encode(), "zstd", asbytes=True),
}


def test_a_file_gives_the_same_examples_however_it_was_saved(model, tmp_path):
    """Bytes become text before a layout is looked at, so each layout is saved in just one of the ways."""
    for name, (way, save) in zip(TEXTS, itertools.cycle(SAVED.items())):
        (tmp_path / name).write_bytes(save(TEXTS[name]))
        dataset = model.prepare(tmp_path / name, encoding=way if way == "cp1252" else None, chat=False)
        assert [(example.row, model.show(example)) for example in dataset] == list(enumerate(EXPECTED)), (name, way)


def test_parquet_and_arrow_give_the_same_examples(model, tmp_path):
    rows = pyarrow.Table.from_pylist(ROWS)
    pyarrow.parquet.write_table(rows, tmp_path / "rows.parquet")
    with pyarrow.ipc.new_file(tmp_path / "rows.arrow", rows.schema) as file:
        file.write(rows)
    for name in ("rows.parquet", "rows.arrow"):
        assert model.shown(tmp_path / name, chat=False) == EXPECTED


def test_parquets_null_padding_never_reaches_the_template(tmp_path):
    model = Model(tmp_path, chat_template=template("qwen2_5"))
    rows = []
    for name, value in (("city", "Oslo"), ("days", 3)):
        schema = {"name": name, "parameters": {name: {"type": "string", "default": None}}}
        call = {"type": "function", "function": {"name": name, "arguments": {name: value}}}
        messages = [user("Q"), assistant("", tool_calls=[call])]
        rows.append({"tools": [{"type": "function", "function": schema}], "messages": messages})
    columns = pyarrow.Table.from_pylist(rows)
    # As `datasets` saves a column of mixed objects, whose nulls are then the user's own.
    texts = pyarrow.array([[json.dumps(tool) for tool in row["tools"]] for row in rows])
    columns = columns.set_column(0, "tools", texts.cast(pyarrow.list_(pyarrow.json_())))
    pyarrow.parquet.write_table(columns, tmp_path / "rows.parquet")
    assert model.shown(tmp_path / "rows.parquet") == model.shown(rows)


def test_a_tables_cells_reach_rewards_as_text_and_may_hold_messages(model, tmp_path):
    file = tmp_path / "rows.csv"
    with file.open("w", newline="") as stream:
        csv.writer(stream).writerows([["prompt", "answer"], [json.dumps([user("Q")]), "007"], [[user("Q")], "NA"]])
    columns = [example.columns for example in model.prepare(file, "prompts")]
    assert columns == [{"prompt": [user("Q")], "answer": answer} for answer in ("007", "NA")]


def test_a_tsv_with_no_quoting_keeps_its_quotes(model, tmp_path):
    (tmp_path / "rows.tsv").write_text('prompt\tcompletion\n"Hi" she said\tA "b"\n')
    assert model.shown(tmp_path / "rows.tsv", chat=False) == [['"Hi" she said', '«A "b"<|im_end|>»']]


def test_rows_that_cross_the_readers_blocks_are_whole(model, tmp_path):
    rows = [{"prompt_ids": [1], "note": "é" * (index * 997 % 90_000), "index": index} for index in range(40)]
    for name, text in (("a.json", json.dumps(rows, indent=1)), ("a.jsonl", "\n".join(map(json.dumps, rows)))):
        (tmp_path / name).write_text(text)
        columns = [example.columns for example in model.prepare(tmp_path / name, "prompts")]
        assert [(c["index"], c["note"]) for c in columns] == [(row["index"], row["note"]) for row in rows]


@pytest.mark.parametrize("name", ["lines.jsonl", "plain.csv"])
def test_a_byte_that_is_not_in_the_files_encoding_spoils_only_its_row(model, tmp_path, name):
    (tmp_path / name).write_bytes(TEXTS[name].encode().replace(b"NA", b"N\xe9"))
    dataset = model.prepare(tmp_path / name, encoding="utf-8", skip_bad_rows=True, max_dropped=0.5, chat=False)
    assert [model.show(example) for example in dataset] == EXPECTED[::2]
    assert "bytes that are not valid" in "".join(dataset.summaries[0].lines())


def test_data_encoding_overrules_the_guess(model, tmp_path):
    (tmp_path / "rows.csv").write_bytes("prompt,completion\nDobrý večer,Ahoj\n".encode("cp1250"))
    assert model.shown(tmp_path / "rows.csv", encoding="cp1250", chat=False) == [["Dobrý večer", "«Ahoj<|im_end|>»"]]
    with pytest.raises(UserError, match=r"data\.encoding='czech' is not a text encoding"):
        model.prepare(tmp_path / "rows.csv", encoding="czech")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + '\n{"prompt": "Q", "compl', "line 5: this is not valid JSON"),
        ("a.json", json.dumps(ROWS, indent=1).replace('"NA"', "NA"), "line 8: this is not valid JSON"),
        ("a.json", json.dumps(ROWS)[:-1], "ends before its closing ]"),
        ("a.csv", table() + "Hello, you,A\n", "line 7: the row has 3 cells and the header 2"),
        ("a.csv", table() + '"Q,A\nQ,A\n', "line 7: the quotes do not pair up"),
        ("a.csv", "prompt,prompt,completion\nP,Q,A\n", "two columns are called 'prompt'"),
        ("a.jsonl", "", "has no rows"),
        ("a.jsonl.zst", b"\x28\xb5\x2f\xfd" + b"\xff" * 20, "cannot be read"),
        ("a.parquet", b"PAR1 and no more", "cannot be read"),
        ("a.xlsx", b"PK\x03\x04", "save it as CSV"),
        ("a.doc", "Hello", "no known format"),
        ("a.jsonl", '{"text": "A", "x": ' + "[" * 101 + "]" * 101 + "}", "line 1: the row is nested deeper"),
        ("a.jsonl", '{"text": ' + "[" * 100_000, "line 1: the row is nested deeper"),
        ("a.json", "[" * 100_000, "line 1: the row is nested deeper"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_broken_file_is_refused_with_its_line_and_cause(model, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UserError, match=rf"{re.escape(name)}.*{re.escape(message)}"):
        model.prepare(tmp_path / name)


def test_a_row_past_the_size_limit_is_refused_before_it_is_tokenized(model, tmp_path):
    name, around = "a.csv", "text\n%s\n"
    (tmp_path / name).write_text(around % ("a" * (MAX_ROW_CHARACTERS + 1)))
    with pytest.raises(UserError, match=r"line \d: the row is larger than the limit"):
        model.prepare(tmp_path / name)
    (tmp_path / name).unlink()
