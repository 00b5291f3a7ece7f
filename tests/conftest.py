import gc
import os

import pytest

from framework.system.process import spare_full_collections
from tests.shared_ranks import shared_ranks

# Before torch is imported: tests run beside their ranks on few cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
spare_full_collections()


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all the libraries that the tests have imported


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LONGREIN_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache in place of the one that all tests share."""
    monkeypatch.setenv("LONGREIN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session", autouse=True)
def _cached_composition():
    from tests import composing

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hydra.compose", composing.cached)
        yield


@pytest.fixture(autouse=True)
def _forget_users_files():
    """Hydra keeps each file that has been composed, and copies them all many times in each later call."""
    yield
    from hydra.core.config_store import ConfigStore

    ConfigStore.instance().repo.pop("experiment", None)


@pytest.fixture(scope="session")
def ranks():
    """`ranks(n)` is n gloo ranks that all tests share."""
    from framework.testing import Ranks

    yield from shared_ranks(Ranks)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny Llama with tied embeddings."""
    from framework.testing import tiny_model

    return tiny_model(tmp_path_factory.mktemp("llama"), tie_word_embeddings=True)
