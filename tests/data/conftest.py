import pytest

from tests.data.vocabularies import Model


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LONGREIN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """ChatML, with no BOS, and with a pad token that is the EOS."""
    return Model(tmp_path_factory.mktemp("chatml"))
