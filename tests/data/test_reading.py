"""A text file's rows hold the characters and values that were saved in it."""

# ruff: noqa: RUF001 (these letters are meant)

import json
import math
import tracemalloc

import pytest

from framework.data.read.files import read_file
from framework.data.read.raw_row import UNDECODABLE, BadRow
from framework.data.rows.fields import Fields

AROUND = {
    "a.csv": "id,text\n1,%s\n",
    "a.tsv": "id\ttext\n1\t%s\n",
    "a.txt": "%s",
    "a.jsonl": '{"id": 1, "text": "%s"}\n',
    "a.json": '[{"id": 1, "text": "%s"}]',
}


def read(file, content, column="text"):
    """Each row's value in `column`, or why the row is bad; and the remarks."""
    file.write_bytes(content)
    values, remarks = [], []
    for raw in read_file(file, None, {"text"}, remarks):
        try:
            values.append(Fields(raw, {}).values[column])
        except BadRow as cause:
            values.append(str(cause))
    return values, remarks


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1250", "Zażółć gęślą jaźń"),
        ("cp1251", "Столица?"),
        ("cp1252", "Le garçon a été très content à Noël"),
        ("cp1254", "Günaydın"),
        ("gbk", "你好。世界。今天天气很好"),
        ("cp932", "こんにちは、世界"),
    ],
)
def test_a_file_in_a_code_page_reads_right_and_the_guess_is_named(tmp_path, encoding, text):
    for name, around in AROUND.items():
        values, remarks = read(tmp_path / name, (around % text).encode(encoding))
        assert values == [text], name
        assert "set data.encoding" in remarks[0], name


@pytest.mark.parametrize("text", ["Hi", "é", "a 你好", "\x1b[31mred\x1b[0m", "one NUL \0 in a text", "+ADw-b+AD4-"])
def test_unicode_reads_right(tmp_path, text):
    for name, around in AROUND.items():
        for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32"):
            assert read(tmp_path / name, (around % text).encode(encoding)) == ([text], []), (name, encoding)


@pytest.mark.parametrize("start", ["plain ", "é"])
@pytest.mark.parametrize(("encoding", "expected"), [("utf-8", "café"), ("cp1252", UNDECODABLE)])
def test_a_long_file_that_starts_as_ascii_or_utf_8_is_utf_8_throughout(tmp_path, start, encoding, expected):
    content = f"a{start * 2**20}\n".encode() + "café\n".encode(encoding)
    assert read(tmp_path / "a.txt", content)[0][1] == expected


@pytest.mark.parametrize("around", ["[%s]", "%s"])
def test_json_is_read_as_leniently_in_an_array_as_in_lines(tmp_path, around):
    written = ['"a\tb"', '"\\ud800"', "1" + "0" * 40, "-Infinity", "NaN"]
    content = around % "".join(f'{{"text": {value}}},\n' for value in written)
    *values, gap = read(tmp_path / "a.json", content.encode())[0]
    assert values == ["a\tb", "\ud800", 10**40, -math.inf]
    assert math.isnan(gap)


def test_a_large_array_is_never_held_whole(tmp_path):
    file = tmp_path / "a.json"
    file.write_text(json.dumps([{"text": "word " * 2000, "score": math.nan}] * 3000))
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_file(file, None, {"text"}, [])) == 3000
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < file.stat().st_size / 3


@pytest.mark.parametrize("zeros", range(36, 40))
def test_zeros_before_the_rows_are_not_taken_for_utf_32(tmp_path, zeros):
    assert read(tmp_path / "a.jsonl", bytes(zeros) + '{"text": "café"}\n'.encode()) == (["café"], [])
