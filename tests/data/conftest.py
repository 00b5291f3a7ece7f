import pytest

from tests.data.vocabularies import Model


@pytest.fixture(autouse=True)
def _empty_cache(cache):
    """Makes each test prepare its own rows."""


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """ChatML, with no BOS, and with a pad token that is the EOS."""
    return Model(tmp_path_factory.mktemp("chatml"))
