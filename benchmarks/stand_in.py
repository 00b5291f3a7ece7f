"""A server on loopback that answers as `vllm serve` does, after a delay and with random tokens."""

import json
import math
import random
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

_TOKENS = range(8, 40)  # ordinary ones, in any vocabulary


@dataclass
class StandIn:
    """What the server says. It computes nothing, so it takes no core from the trainer."""

    model: str
    delay: float = 0.0  # of each request, however many wait at once
    label: str = "default"

    def answer(self, route: str, body: dict[str, Any]) -> Any:
        if route == "/v1/completions":
            time.sleep(self.delay)
            return {"choices": [self.choice(body, index) for index in range(body["n"])]}
        if route == "/update_weight_version":
            self.label = body["new_version"]
        model: dict[str, Any] = {
            "dtype": "float32",
            "quantization": None,
            "logprobs_mode": "processed_logprobs",
            "hf_overrides": {},
        }
        settings = {"model_config": model, "weight_transfer_config": None, "lora_config": {"max_lora_rank": 64}}
        return {
            "/v1/models": {"data": [{"id": "stand-in", "root": self.model, "max_model_len": 2**20}]},
            "/server_info": {"vllm_config": settings},
            "/weight_info": {"weight_version": self.label},
            "/get_world_size": {"world_size": 1},
        }.get(route, {"success": True})

    def choice(self, body: dict[str, Any], index: int) -> dict[str, Any]:
        ids = random.Random(self.seed(body, index)).choices(_TOKENS, k=body["max_tokens"])
        logps = [-math.log(len(_TOKENS))] * len(ids)
        return {"index": index, "finish_reason": "length", "token_ids": ids, "logprobs": {"token_logprobs": logps}}

    def seed(self, body: dict[str, Any], index: int) -> int:
        return int(body["seed"]) + index


@contextmanager
def serving(stand_in: StandIn) -> Iterator[str]:
    """Serves on a free port, and gives the URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            content = json.dumps(stand_in.answer(self.path.partition("?")[0], body)).encode()
            with suppress(ConnectionError):  # the client has dropped its request
                self.send_response(200)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(content)))
                self.end_headers()
                self.wfile.write(content)

        def do_GET(self) -> None:
            self.do_POST()

        def log_message(self, *_: Any) -> None:
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
