"""The real clients, against a stand-in for the hub on loopback."""

import hashlib
import io
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pyarrow
import pyarrow.parquet
import pytest

CARD = """---
configs:
- config_name: main
  data_files: [{split: train, path: main-train.jsonl}, {split: test, path: main-test.jsonl}]
- config_name: other
  data_files: [{split: train, path: other-train.jsonl}]
---
"""
# The clients read their settings when they are imported, so online and offline each take a process.
SCRIPT = """
import json, os, sys, urllib.request
from framework.config.data import DataConfig
from framework.data.read import sources
from framework.data.dataset import DataNeeds, prepare_data
from framework.data.tokenize.vocabulary import load_vocabulary
from framework.errors import UserError

sources._TRUST_SECONDS = 0
scenes = json.loads(sys.argv[1])
if sys.argv[2] == "online":
    import datasets
    datasets.config.USE_PARQUET_EXPORT = False  # a second host, which the stand-in does not play
for model, settings in scenes:
    if not model:
        urllib.request.urlopen(os.environ["HF_ENDPOINT"] + "/revise")
        continue
    try:
        data = DataConfig(**settings)
        vocabulary = load_vocabulary(model, data)
        splits = prepare_data(data, vocabulary, DataNeeds("prompts", None), quiet=True)
        print(json.dumps([[e.columns["prompt"] for e in part] for part in (splits.train, *splits.eval.values())]))
    except UserError as error:
        print(json.dumps(str(error)))
"""
STREAMING = """
import dataclasses, json, sys, datasets, huggingface_hub
from framework.config.data import DataConfig
from framework.data.dataset import DataNeeds, prepare_data
from framework.data.read import sources
from framework.data.stream import StreamOrder
from framework.data.tokenize.vocabulary import load_vocabulary

datasets.config.USE_PARQUET_EXPORT, sources.LARGE_ROWS = False, 1100
for model, settings, shuffle in json.loads(sys.argv[1]):
    if shuffle:  # marks the place among the requests
        huggingface_hub.file_exists("acme/rows", "shuffled", repo_type="dataset")
    data = DataConfig(**settings)
    vocabulary = load_vocabulary(model, data)
    splits = prepare_data(data, vocabulary, DataNeeds("prompts", None), True, "auto")
    batches = [splits.train]
    if splits.streamed:
        order = StreamOrder(splits, data, vocabulary, 0, 300, 1, shuffle, None, print)
        batches, resumed = [order.batch(0)], dataclasses.replace(order)
        order.advance(1)
        resumed.load_state_dict(order.state_dict())
        batches += [order.batch(1), resumed.batch(1)]
    print(json.dumps([[int(e.columns["prompt"]) for e in batch] for batch in batches]))
"""


def as_bytes(content):
    return content.encode() if isinstance(content, str) else content


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files, commit = unquote(urlsplit(self.path).path), self.server.files, self.server.commit
        entries = [
            {"type": "file", "path": name, "size": len(text), "oid": hashlib.sha1(as_bytes(text)).hexdigest()}
            for name, text in files.items()
        ]
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if path == "/revise":
            self.server.commit, files["main-train.jsonl"] = "b" * 40, json.dumps({"prompt": "revised"})
            self.reply(200, "")
        elif "acme/gated" in path:
            self.reply(403, "", "GatedRepo")
        elif "datasets/acme/rows" not in path:
            self.reply(404, "", "RepoNotFound")
        elif "/resolve/" in path:
            text = files.get(path.rpartition("/")[2])
            self.server.fetched.append(path.rpartition("/")[2])
            self.reply(404, "", "EntryNotFound") if text is None else self.reply(200, text)
        elif "/tree/" in path or "/paths-info/" in path:
            self.reply(200, json.dumps(entries))
        else:
            self.reply(200, json.dumps({"id": "acme/rows", "sha": commit}))

    do_HEAD = do_POST = do_GET

    def reply(self, status, text, error=None):
        content = whole = as_bytes(text)
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            status, content = 206, whole[int(part[1]) : int(part[2]) + 1]
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", hashlib.sha1(whole).hexdigest())
        self.send_header("X-Repo-Commit", self.server.commit)
        if error:
            self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        names = ("main-train", "main-test", "other-train")
        server.files = {"README.md": CARD} | {f"{name}.jsonl": json.dumps({"prompt": name}) + "\n" for name in names}
        server.commit, server.fetched = "a" * 40, []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def play(server, tmp_path):
    def play(mode, *scenes, script=SCRIPT):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hf"),
            "HF_HUB_OFFLINE": str(int(mode == "offline")),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_XET": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        }
        command = [sys.executable, "-c", script, json.dumps(scenes), mode]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    return play


@pytest.mark.slow
def test_a_hub_data_set_loads_follows_its_commits_and_stays_available_offline(server, model, play):
    main = {"path": "acme/rows", "subset": "main", "eval_split": "test"}
    both, other, no_subset, no_split, no_data, no_model, gated, revised = play(
        "online",
        (model.path, main),
        (model.path, {"path": "acme/rows", "subset": "other"}),
        (model.path, {"path": "acme/rows"}),
        (model.path, main | {"split": "dev"}),
        (model.path, {"path": "acme/misspelt"}),
        ("acme/misspelt", {}),
        ("acme/gated", {}),
        (None, "the data set gets a new commit"),
        (model.path, main),
    )
    assert (both, other) == ([["main-train"], ["main-test"]], [["other-train"]])
    assert "['main', 'other']" in no_subset
    assert "['train', 'test']" in no_split
    assert no_data.startswith("data.path=acme/misspelt is neither a file nor a data set")
    assert no_model.startswith("model.path: acme/misspelt is neither a folder nor a model")
    assert gated.startswith("model.path=acme/gated is gated")
    assert revised == [["revised"], ["main-test"]]

    prepared, pinned, older, unknown, other_subset, never_seen, no_model = play(
        "offline",
        (model.path, main),
        *((model.path, main | {"revision": revision, "date": "2026-02-02"}) for revision in ("b" * 40, "a" * 40, "v1")),
        (model.path, {"path": "acme/rows"}),
        (model.path, {"path": "a/b"}),
        ("a/b", {}),
    )
    assert prepared == pinned == [["revised"], ["main-test"]]
    assert f"is of commit {'b' * 40}, and not {'a' * 40}" in older
    assert "the subset 'main', which is not the default" in other_subset
    assert "data.revision=v1 cannot be looked up" in unknown
    assert "did not load from the hub" in never_seen
    assert "HF_HUB_OFFLINE" in no_model


@pytest.mark.slow
def test_a_large_hub_data_set_streams_and_resumes_with_no_download(server, model, play, tmp_path):
    server.files = {}
    for shard in range(4):
        rows, file = [{"prompt": str(600 * shard + number)} for number in range(600)], io.BytesIO()
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
        server.files[f"train-{shard}.parquet"] = file.getvalue()
    data = {"path": "acme/rows", "shuffle_buffer_size": 200}
    scenes = (model.path, data | {"max_rows": 5}, False), (model.path, data, False), (model.path, data, True)
    limited, in_order, (first, second, resumed) = play("online", *scenes, script=STREAMING)
    assert limited == [[0, 1, 2, 3, 4]]
    assert in_order == [list(range(300)), *[list(range(300, 600))] * 2]
    assert "train-3.parquet" not in server.fetched[: server.fetched.index("shuffled")]
    assert second == resumed
    assert (len({*first, *second}), {number // 600 for number in first}) == (600, {0, 1, 2, 3})
    assert not list((tmp_path / "hf").rglob("*.arrow"))
