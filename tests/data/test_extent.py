"""Small archives that unpack to gigabytes."""

import gzip

import pytest

from framework.errors import UserError

ROWS = {"jsonl": b'{"text": "Hello"}\n', "json": b'[{"text": "Hello"},\n', "csv": b"text\nHello\n", "txt": b"Hello\n"}


def archive(path, start, unit, count, end=b""):
    """A .gz of `start`, `unit` so many times, and `end`. Members may simply follow one another."""
    path.write_bytes(gzip.compress(start) + gzip.compress(unit * 10**6) * (count // 10**6) + gzip.compress(end))
    return path


@pytest.mark.parametrize(
    ("kind", "start", "skip", "line"),
    [("jsonl", b'{"text": "', False, 2), ("json", b'{"text": "', True, 2), ("csv", b"", True, 3)],
)
def test_a_line_of_ten_gigabytes_is_refused_without_reading_to_its_end(model, tmp_path, kind, start, skip, line):
    file = archive(tmp_path / f"rows.{kind}.gz", ROWS[kind] + start, b"a", 10**10)
    file.write_bytes(file.read_bytes()[:-40])  # a reader that came this far would say that the file is cut short
    with pytest.raises(UserError, match=f"line {line}: the row is larger than the limit"):
        model.prepare(file, skip_bad_rows=skip)


@pytest.mark.parametrize("kind", ["jsonl", "txt"])
def test_a_line_past_the_limit_can_be_skipped(model, tmp_path, kind):
    file = archive(tmp_path / f"rows.{kind}.gz", ROWS[kind], b"a", 10**8, b"\n" + ROWS[kind])
    assert [example.row for example in model.prepare(file, skip_bad_rows=True, max_dropped=0.5)] == [0, 2]


def test_a_spreadsheets_million_empty_rows_are_passed_over(model, tmp_path):
    file = archive(tmp_path / "rows.csv.gz", b"text,id\nHello,1\n", b",\r\n", 10**6, b",\r\n" * 48_573 + b"Bye,2\n")
    assert [example.row for example in model.prepare(file)] == [0, 1]


def test_an_array_on_one_line_may_be_longer_than_any_line(model, tmp_path, monkeypatch):
    monkeypatch.setattr("framework.data.read.files.MAX_ROW_CHARACTERS", 60_000)
    row = '{"prompt_ids": [1], "note": "%s"}' % ("é" * 50_000)
    (tmp_path / "rows.json").write_text(f"[{','.join([row] * 30)}]")
    assert [example.columns["note"] for example in model.prepare(tmp_path / "rows.json", "prompts")] == [
        "é" * 50_000
    ] * 30
