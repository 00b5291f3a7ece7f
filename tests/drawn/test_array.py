"""The same update in any set-up: the stored array of drawn cases, and what keeps it complete."""

import re
from pathlib import Path

import pytest
import yaml

from framework.config import Config
from framework.config.section import Role
from tests.drawn import drawing
from tests.drawn.__main__ import shrunk
from tests.drawn.dimensions import DIMENSIONS
from tests.drawn.judge import ALWAYS, Judge
from tests.drawn.left_out import LEFT_OUT

ARRAY = drawing.stored_array()
CONF = Path(__file__).parents[2] / "conf"


@pytest.fixture(scope="module")
def judge(ranks, tmp_path_factory):
    return Judge(ranks, tmp_path_factory.mktemp("models"))


def lines():
    """All are slow but a few cheap ones, in which each value still occurs."""
    values, quick = {pair for case in ARRAY for pair in case.items() if pair[0] != "seed"}, []
    while values:
        quick.append(max(ARRAY, key=lambda case: len(values & case.items()) / drawing.cost(case) ** 0.5))
        values -= quick[-1].items()
    for number, case in enumerate(ARRAY, 1):
        yield pytest.param(case, id=f"line-{number}", marks=() if case in quick else pytest.mark.slow)


@pytest.mark.parametrize("case", list(lines()))
def test_a_drawn_run_makes_the_references_update(judge, tmp_path, case):
    print(f"python -m tests.drawn {drawing.written(case)}")
    judge.check(case, tmp_path)


def test_the_array_has_every_pair_of_values_and_every_triple_of_layout_memory_and_rows():
    assert all(map(drawing.is_allowed, ARRAY))
    assert not drawing.missing_meetings(ARRAY), "run `python -m tests.drawn array`"
    met = {pair for case in ARRAY for pair in case.items() if pair[0] != "seed"}
    assert met == {(name, value) for name, values in drawing.COMMON.items() for value in values}


def options(group):
    return {file.stem for file in CONF.glob(f"{group}/[!_]*.yaml")}


def keys():
    """Those of each group: the schema's, and those in the file of any option. A file may set other groups' too."""
    for group, own in Config().to_dict().items():
        for file in CONF.glob(f"{group}/*.yaml"):
            values = yaml.safe_load(text := file.read_text()) or {}
            own |= values.get(group, {}) if "@package _global_" in text else values
        yield from {f"{group}.{key}" for key in own.keys() - {"name", "defaults"}} - {"zero.stage"}


def test_every_setting_that_can_change_the_arithmetic_is_drawn_or_left_out_for_a_reason():
    groups = Config().to_dict()
    choices = {f"{group}={name}" for group in groups for name in options(group) - {"default"}}
    every = {name for name in (*keys(), *choices) if Config.role(name.replace("=", ".")) is not Role.OPERATION}
    words = " ".join([ALWAYS, *(own for values in DIMENSIONS.values() for own in values.values())])
    drawn = set(re.findall(r"(?<!\S)(\w+\.\w+|\w+=\w+)", words))
    left_out = [name for names in LEFT_OUT.values() for name in names.split()]
    assert sorted(left_out) == sorted(every - drawn), "make it a dimension, or give the reason in left_out.py"


def test_a_failing_case_shrinks_to_the_values_that_it_needs():
    needed = {"mesh": "2x1", "zero": "2", "mlp_chunks": "on"}
    for seed in range(5):
        found = shrunk(drawing.drawn(seed, needed), lambda case: needed.items() <= case.items())
        assert drawing.written(found) == f"mesh=2x1 zero=2 mlp_chunks=on seed={seed}"
