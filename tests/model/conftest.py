import functools

import pytest

from tests.model import families


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """`family(name)` is the folder of that family's tiny model."""
    return functools.cache(lambda name: families.build(name, tmp_path_factory.mktemp(name)))
