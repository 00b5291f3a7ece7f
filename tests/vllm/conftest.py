import os

import pytest

from tests.vllm.servers import ServerProcess

os.environ |= {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}


@pytest.fixture(scope="session", autouse=True)
def _own_vllm_cache(tmp_path_factory):
    os.environ.setdefault("VLLM_CACHE_ROOT", str(tmp_path_factory.mktemp("vllm-cache")))


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Heads as narrow as vLLM takes, a second stop token, and sampling defaults that a back end must override."""
    from transformers import GenerationConfig

    from framework.testing import tiny_model

    folder = tiny_model(tmp_path_factory.mktemp("model"), head_dim=32, tie_word_embeddings=True)
    defaults = GenerationConfig(eos_token_id=[1, 9], do_sample=True, top_k=5, repetition_penalty=1.3)
    defaults.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def serve(tmp_path_factory):
    started = []

    def start(model, *flags):
        started.append(ServerProcess(model, tmp_path_factory.mktemp("server") / "log", *flags))
        return started[-1]

    yield start
    for server in started:
        server.stop()


@pytest.fixture(scope="session")
def started(serve, model):
    servers = [serve(model, "--enable-lora"), serve(model, "--logprobs-mode", "raw_logprobs", "--skip-tokenizer-init")]
    for server in servers:
        server.ready().get("/server_info")  # slow the first time, and some tests allow little
    return servers


@pytest.fixture
def servers(started, model):
    """Two servers with the weights that they started with.

    The first takes adapters. The second does not, has no tokenizer, and gives raw log-probs.
    """
    from tests.vllm.faults import as_restarted

    for server in started:
        as_restarted(server.ready().url, model)
    return started


@pytest.fixture(autouse=True)
def _record(tmp_path, monkeypatch):
    monkeypatch.setenv("RECORD", str(tmp_path))
