import tomllib
from pathlib import Path

import pytest

from framework import registry

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def test_every_package_of_the_source_is_listed_for_the_wheel():
    setuptools = PROJECT["tool"]["setuptools"]
    found = {
        ".".join([name, *file.parent.relative_to(ROOT / folder).parts])
        for name, folder in setuptools["package-dir"].items()
        for file in (ROOT / folder).glob("**/*.py")
    }
    assert found == set(setuptools["packages"])


@pytest.mark.parametrize("group", PROJECT["project"]["entry-points"])
def test_every_built_in_plugin_is_installed_and_loads(group):
    for name in PROJECT["project"]["entry-points"][group]:
        assert callable(registry.load(group.removeprefix("framework."), name, group))
