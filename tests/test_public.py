"""The public interface: what the modules declare, what the manual lists, and what the built-in plugins use."""

import ast
import importlib
import re
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PLUGINS = ROOT / "plugins/framework_plugins"
# The table of f8ab4ad's manual. A release only ever adds to it.
RELEASED = {
    "framework": "run UserError RankError Stopped",
    "framework.loss": "Completions Labelled Pairs Rollouts ScoredPairs Sequences Terms Term Mean Weight needs "
    "Statistic Groups PerToken PerTurn group_relative Positive NonNegative BelowOne",
    "framework.testing": "assert_same_update assert_close train Update Ranks LAYOUTS tiny_model tiny_rows",
    "framework.data.example": "Example Continuation",
    "framework.packing.collator": "Collator Arrangement PAD",
    "framework.parallel.forest": "Segment ROOT",
    "framework.parallel.mixer": "Mixer Recurrence State convolve select Index Budget",
    "framework.model.family": "Family",
    "framework.online.generation": "Generator Request Sample Sampling",
    "framework.online.episodes": "LLM Reply EpisodeOver ChatFormat",
    "framework.online.rewards": "completion_text TrainerState",
    "framework.training.callbacks": "Progress",
    "framework.report.tracking": "Tracker TrackedRun",
    "framework_plugins.agents.tools": "ToolAgent EndEpisode",
    "framework_plugins.collators": "Tree Packed Padded",
    "framework_plugins.models.decoder": "Decoder",
}
# A module with an `__all__` is a promise to users, so a new one is entered here on purpose.
ADDED = {
    "framework.data.dataset",
    "framework.data.tokenize.encoder",
    "framework.data.trie",
    "framework.errors",
    "framework.online.user_code",
    "framework.plugin",
    "framework.plugin.generation",
    "framework.plugin.tracking",
    "framework_plugins.isolation",
}


@pytest.fixture(scope="module")
def public():
    """Each module's `__all__`."""
    found = {}
    for top in (ROOT / "framework", PLUGINS, ROOT / "launchers/framework_launchers"):
        for file in (file for file in top.rglob("*.py") if "\n__all__ = " in file.read_text()):
            name = ".".join(file.relative_to(top.parent).with_suffix("").parts).removesuffix(".__init__")
            module = importlib.import_module(name)
            found[name] = {each for each in module.__all__ if getattr(module, each) is not None}
    return found


def test_only_these_modules_are_public_and_the_reference_has_all_their_names(public):
    assert public.keys() == {*RELEASED, *ADDED}
    sections = (ROOT / "docs/reference/python.md").read_text().split("\n## `")[1:]
    assert {text.partition("`")[0]: set(re.findall(r"^### `(\w+)`", text, re.M)) for text in sections} == public


def test_every_released_name_is_still_public(public):
    lost = {module: set(names.split()) - public.get(module, set()) for module, names in RELEASED.items()}
    assert {module: names for module, names in lost.items() if names} == {}


def test_built_in_plugins_import_only_public_names(public):
    private = []
    for file in PLUGINS.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                private += [
                    (file.name, node.module, n.name) for n in node.names if n.name not in public.get(node.module, ())
                ]
            elif isinstance(node, ast.Import):  # which would reach all of a module's names
                private += [(file.name, name.name, "*") for name in node.names]
    assert [entry for entry in private if entry[1].partition(".")[0] == "framework"] == []


def test_the_import_contract_lets_plugins_reach_only_public_modules(public):
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    (contract,) = (each for each in contracts if each["name"] == "A built-in plugin imports only public modules")
    assert {line.rpartition(" ")[2] for line in contract["ignored_imports"]} <= public.keys()
