import ast
import itertools
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version
from setuptools import Distribution
from setuptools.config.pyprojecttoml import apply_configuration

from framework.config import registry

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def test_setuptools_finds_every_package_of_the_source(monkeypatch):
    monkeypatch.chdir(ROOT)
    built = apply_configuration(Distribution(), "pyproject.toml")
    built.set_defaults()
    found = {
        ".".join([name, *file.parent.relative_to(ROOT / folder).parts])
        for name, folder in PROJECT["tool"]["setuptools"]["package-dir"].items()
        for file in (ROOT / folder).glob("**/*.py")
    }
    assert "framework.data.read" in found
    assert found <= set(built.packages)


def test_every_built_in_plugin_is_installed_and_loads():
    plugins = [(group, name) for group, names in PROJECT["project"]["entry-points"].items() for name in names]
    assert all(callable(registry.load(group.removeprefix("framework."), name, group)) for group, name in plugins)


def canonical(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


@pytest.fixture(scope="module")
def imported():
    """The distributions whose modules the source imports, anywhere in a file."""
    ours, modules = PROJECT["tool"]["setuptools"]["package-dir"], set()
    for file in (file for folder in ours.values() for file in (ROOT / folder).glob("**/*.py")):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                modules |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module)
    # In Hydra's namespace, the second part names the package.
    tops = {name.removeprefix("hydra_plugins.").partition(".")[0] for name in modules}
    providers = packages_distributions()  # an extra that is not installed has its module's name
    return {canonical(providers.get(top, [top])[0]) for top in tops - ours.keys() - sys.stdlib_module_names}


def test_all_that_is_imported_is_declared_and_all_that_is_declared_is_imported(imported):
    project = PROJECT["project"]
    extras = [line for extra, lines in project["optional-dependencies"].items() if extra != "dev" for line in lines]
    assert imported - set(map(canonical, [*project["dependencies"], *extras])) == set()
    for_users = {"trl"}  # the manual offers its rewards
    assert set(map(canonical, PROJECT["project"]["dependencies"])) - imported - for_users == set()


def pins(file):
    return {canonical(line): Version(pin) for line, pin in re.findall(r"^([\w.-]+)==(\S+)", file.read_text(), re.M)}


def ends_at_the_last_tested_minor_release(name):
    project = PROJECT["project"]
    lines = [*project["dependencies"], *itertools.chain(*project["optional-dependencies"].values())]
    allowed = next(Requirement(line).specifier for line in lines if canonical(line) == name)
    environments = map(pins, (ROOT / "constraints.txt", ROOT / "tests/vllm/requirements.txt"))
    tested = [pinned[key] for pinned in environments for key in (name, f"{name}-cpu") if key in pinned]
    beyond = f"{max(tested).major}.{max(tested).minor + 1}.0"
    return all(version in allowed for version in tested) and beyond not in allowed


def test_what_is_used_through_private_names_ends_at_the_last_minor_release_that_is_tested():
    names = "bitsandbytes", "deepspeed", "hydra-core", "peft", "submitit", "torch", "transformers", "trl", "vllm"
    assert [name for name in names if not ends_at_the_last_tested_minor_release(name)] == []
