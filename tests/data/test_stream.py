"""Sources that are read only in part, or as a run goes."""

import json
from collections import Counter
from dataclasses import replace

import pytest

from framework.config.data import DataConfig, SourceConfig
from framework.data.dataset import DataNeeds, prepare_data
from framework.data.order import in_file_order
from framework.data.read import sources
from framework.data.stream import StreamOrder
from framework.data.tokenize.encoder import RowEncoder
from framework.errors import UserError, is_agreed
from tests.data.vocabularies import write_rows

FUNCTIONS = """
import itertools, random
calls = []

def endless():
    calls.append(1)
    return ({"prompt": f"Q{number}", "completion": " A"} for number in itertools.count())

def unseeded():
    return ({"text": str(random.random())} for _ in range(5))
"""


def rows_of(numbers):
    return [{"prompt": f"Q{number}", "completion": " A"} for number in numbers]


def shards(folder, *sizes):
    """Files whose rows are numbered on from one to the next."""
    folder.mkdir()
    for shard, size in enumerate(sizes):
        write_rows(folder / f"{shard:02}.jsonl", rows_of(range(sum(sizes[:shard]), sum(sizes[:shard]) + size)))
    return str(folder)


def splits_of(model, path, streaming=True, kind="completions", **settings):
    return prepare_data(DataConfig(path=path, **settings), model.vocabulary, DataNeeds(kind, 99), True, streaming)


def stream(model, path, size=4, shuffle=True, weights=None, seed=0, note=print, kind="completions", **settings):
    splits, data = splits_of(model, path, kind=kind, **settings), DataConfig(**settings)
    return StreamOrder(splits, data, model.vocabulary, seed, size, 1, shuffle, weights, note)


def numbers(model, order, batches):
    return [int(model.decode(e.prompt).strip("Q")) for number in batches for e in order.batch(number)]


def described(model, batch):
    return [(model.show(e), e.row, e.source, e.source_name, e.first_turn, e.columns) for e in batch]


@pytest.fixture
def functions(tmp_path):
    (tmp_path / "rows.py").write_text(FUNCTIONS)
    return lambda name: f"{tmp_path}/rows.py:{name}"


@pytest.fixture
def short_opening(monkeypatch):
    for module in ("dataset", "stream"):
        monkeypatch.setattr(f"framework.data.{module}.OPENING_ROWS", 10)


def calls(functions):
    return len(sources.registry.load("data", functions("calls"), ""))


def test_in_file_order_a_stream_gives_the_batches_of_prepared_rows(model, tmp_path):
    kind = "prompts"
    mixed = [*rows_of([20]), {"nothing": 1}, {"prompt": "long " * 200, "completion": " A"}, *rows_of([21, 22])]
    paths = [shards(tmp_path / "a", 5, 0, 6), write_rows(tmp_path / "b.jsonl", mixed)]
    settings = {"kind": kind, "skip_bad_rows": True, "max_dropped": 0.5, "shuffle_buffer_size": 3}
    for size in (4, 7):  # an epoch of 14 rows ends inside a batch, and with one
        order = stream(model, paths, size, shuffle=False, **settings)
        prepared = in_file_order(splits_of(model, paths, False, **settings).train, size)
        for number in range(9):
            assert described(model, order.batch(number)) == described(model, prepared.batch(number))


def test_each_epoch_has_every_row_once_in_an_order_of_its_own(model, tmp_path):
    folder = shards(tmp_path / "rows", *[10] * 12)
    orders = [stream(model, folder, 20, seed=seed, shuffle_buffer_size=16) for seed in (0, 0, 1)]
    first, same, other = (numbers(model, order, range(6)) for order in orders)
    second = numbers(model, orders[0], range(6, 12))
    assert sorted(first) == sorted(second) == sorted(other) == list(range(120))
    assert first == same
    assert len({tuple(first), tuple(second), tuple(other)}) == 3
    assert len({number // 10 for number in first[:16]}) == 8


def test_a_stream_resumes_after_any_batch_even_inside_a_text(model, tmp_path):
    weights = [3, 1]
    texts = write_rows(tmp_path / "texts.jsonl", [{"text": f"The {number} " * 12} for number in range(3)])
    paths = [shards(tmp_path / "rows", *[2] * 10), texts]
    settings = {"weights": weights, "overlong": "split", "max_length": 16, "shuffle_buffer_size": 5}
    unbroken, resumed = stream(model, paths, **settings), stream(model, paths, **settings)
    expected = [described(model, unbroken.batch(number)) for number in range(30)]
    for cursor in range(26):  # as under a lag, the batches after it have been asked for
        unbroken.advance(cursor)
        resumed = replace(resumed)
        resumed.load_state_dict(json.loads(json.dumps(unbroken.state_dict())))
        for number in (cursor + 2, cursor + 3, cursor, cursor + 1):
            assert described(model, resumed.batch(number)) == expected[number]


def test_a_resume_tokenizes_no_earlier_row_and_opens_no_finished_shard(model, tmp_path, monkeypatch):
    monkeypatch.setattr("framework.data.stream.OPENING_ROWS", 1)
    order = stream(model, shards(tmp_path / "rows", 10, 10, 20), shuffle=False, shuffle_buffer_size=3)
    order.batch(7)
    order.advance(8)
    (tmp_path / "rows/01.jsonl").unlink()
    tokenized, encode = [], RowEncoder.encode
    monkeypatch.setattr(RowEncoder, "encode", lambda self, row, raw: tokenized.append(row) or encode(self, row, raw))
    resumed = replace(order)
    resumed.load_state_dict(order.state_dict())
    assert numbers(model, resumed, [8]) == [32, 33, 34, 35]
    assert tokenized == [31, 32, 33, 34, 35]


def test_weights_give_each_source_its_share_and_a_small_one_repeats(model, tmp_path):
    paths = [
        shards(tmp_path / "a", 500),
        write_rows(tmp_path / "b.jsonl", rows_of([-1, -2])),
        shards(tmp_path / "c", 1),
    ]
    batch = stream(model, paths, 400, weights=[3, 1, 0]).batch(0)
    counts = Counter(example.source for example in batch)
    assert (counts[0] + counts[1], counts[2]) == (400, 0)
    assert abs(counts[1] - 100) < 44  # five standard deviations
    assert len({example.row for example in batch if example.source == 0}) == counts[0]


def test_a_late_mistake_stops_all_ranks_alike_and_the_remedy_keeps_the_digest(model, tmp_path, short_opening):
    file = write_rows(tmp_path / "rows.jsonl", [*rows_of(range(110)), *[{"nothing": 1}] * 20, *rows_of([0])])
    notes = []
    for settings, message in (({}, r"line 111: .*skip_bad_rows"), ({"skip_bad_rows": True}, r"data\.max_dropped=")):
        with pytest.raises(UserError, match=message) as caught:
            stream(model, file, 111, shuffle=False, **settings).batch(0)
        assert is_agreed(caught.value)
    lenient = stream(model, file, 111, shuffle=False, note=notes.append, skip_bad_rows=True, max_dropped=0.2)
    assert lenient.batch(0)[-1].row == 130
    assert [note.splitlines()[1].split()[0] for note in notes] == ["1", "10"]
    assert lenient.splits.fingerprint == splits_of(model, file).fingerprint


def test_a_streams_digest_follows_its_shards_and_settings_but_not_its_place(model, tmp_path, short_opening):
    folder = shards(tmp_path / "rows", 10, 5)
    digests = [splits_of(model, folder).fingerprint]
    assert splits_of(model, shards(tmp_path / "moved", 10, 5)).fingerprint == digests[0]
    for settings in ({"overlong": "truncate"}, {"max_rows": 12}, {"shuffle_buffer_size": 9}, {"streaming": False}):
        digests.append(splits_of(model, folder, **settings).fingerprint)
    write_rows(tmp_path / "rows/01.jsonl", rows_of(range(2000, 2005)))
    assert len({*digests, splits_of(model, folder).fingerprint}) == 6


def test_only_a_large_source_streams_unasked(model, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "LARGE_ROWS", 10)
    small, large = shards(tmp_path / "small", 5, 5), shards(tmp_path / "large", 5, 6)
    assert not splits_of(model, small, "auto", eval_path=large).streamed
    assert not splits_of(model, large, "auto", max_rows=10).streamed
    assert len(splits_of(model, [small, large], "auto").streamed) == 2


def test_max_rows_reads_only_the_start_of_each_training_source(model, tmp_path, functions):
    folder = shards(tmp_path / "rows", 2, 2)
    (tmp_path / "rows/02.jsonl").write_text("[broken")
    whole = write_rows(tmp_path / "whole.jsonl", rows_of(range(5)))
    paths, sets = (folder, functions("endless"), SourceConfig(path=whole, max_rows=1)), {"a": whole}
    splits = model.splits(paths, max_rows=3, eval_path=sets)
    assert (splits.train.source_sizes, len(splits.eval["a"])) == ((3, 3, 1), 5)
    write_rows(tmp_path / "rows/01.jsonl", rows_of([7, 8]))
    assert [model.decode(example.prompt) for example in model.prepare(folder, max_rows=3)] == ["Q0", "Q1", "Q7"]


def test_an_endless_function_streams_from_one_call(model, functions):
    splits_of(model, functions("endless"))
    order = stream(model, functions("endless"), 1200, shuffle=False)
    assert numbers(model, order, [0]) == list(range(1200))
    assert calls(functions) == 3


def test_a_function_that_gives_other_rows_at_each_call_is_refused(model, functions):
    name, streaming = "unseeded", True
    with pytest.raises(UserError, match="gave different rows"):
        splits_of(model, functions(name), streaming)
