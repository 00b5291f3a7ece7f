"""Against a hub of our own. The hub's client reads its settings on import, so these commands start cold."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from transformers import AutoModelForCausalLM

from framework.testing.tiny import tiny_tokenizer
from tests.runs import Run

COMMIT = "1" * 40


def hub_of(folder, asked):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append((self.command, self.path))
            file, code = folder / self.path.partition("?")[0].rpartition("/")[2], 200
            if "/resolve/" in self.path and file.is_file():
                body = file.read_bytes()
            elif self.path.partition("?")[0].endswith(("/lab/tiny", "/revision/main")):
                files = [{"rfilename": path.name} for path in folder.iterdir()]
                body = json.dumps({"id": "lab/tiny", "sha": COMMIT, "siblings": files}).encode()
            elif "/tree/" in self.path:
                body = b"[]"
            else:
                body, code = b"", 404
            self.send_response(code)
            headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}
            for name, value in (headers | ({"X-Error-Code": "EntryNotFound"} if code == 404 else {})).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    return ThreadingHTTPServer(("127.0.0.1", 0), Hub)


@pytest.mark.long
@pytest.mark.slow
def test_after_two_jobs_have_prepared_at_once_training_needs_no_network(llama, tmp_path):
    served, asked = tmp_path / "served", []
    AutoModelForCausalLM.from_pretrained(llama).save_pretrained(served, max_shard_size="40KB")
    tiny_tokenizer().save_pretrained(served)
    (served / "pytorch_model.bin").write_text("the same weights again, which nobody needs")
    hub = hub_of(served, asked)
    threading.Thread(target=hub.serve_forever, daemon=True).start()

    run = Run("lab/tiny", tmp_path / "run", ("train.steps=2",))
    variables = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(tmp_path / "hf"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "LONGREIN_CACHE": str(tmp_path / "cache"),
        "CUDA_VISIBLE_DEVICES": "",
        "no_proxy": "127.0.0.1",
    }

    def start(*more):
        command = [sys.executable, "-m", "framework", *run.arguments(*more)]
        return subprocess.Popen(command, cwd=tmp_path, env=variables, stderr=subprocess.PIPE, text=True)

    try:
        for job in [start("task=prepare"), start("task=prepare", "launcher=slurm")]:
            assert "ready to train with no network" in job.communicate()[1]
    finally:
        hub.shutdown()
        hub.server_close()
    fetched = [path.rpartition("/")[2] for method, path in asked if method == "GET" and "/resolve/" in path]
    shards = sorted(name for name in fetched if name.endswith((".safetensors", ".bin")))
    assert shards == sorted(path.name for path in served.glob("*.safetensors"))
    tokens = {path: path.stat().st_mtime_ns for path in (tmp_path / "cache/data").glob("*/*")}
    assert len({path.parent for path in tokens}) == 1

    training = start()
    output = training.communicate(timeout=240)[1]
    assert training.returncode == 0, output
    assert "the hub does not answer" in output
    assert len(run.lines()) == 2
    assert {path: path.stat().st_mtime_ns for path in (tmp_path / "cache/data").glob("*/*")} == tokens
