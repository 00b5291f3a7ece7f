"""The same update in any set-up: the stored array of drawn cases, and what keeps it complete."""

import re

import pytest

from framework.config import Config
from framework.config.section import Role
from tests.drawn import drawing
from tests.drawn.__main__ import shrunk
from tests.drawn.dimensions import DIMENSIONS
from tests.drawn.judge import ALWAYS, Judge
from tests.drawn.left_out import LEFT_OUT
from tests.test_docs import options, schema

ARRAY = drawing.stored_array()


@pytest.fixture(scope="module")
def judge(ranks, tmp_path_factory):
    return Judge(ranks, tmp_path_factory.mktemp("models"))


@pytest.mark.parametrize("case", ARRAY, ids=lambda case: f"line-{ARRAY.index(case) + 1}")
def test_a_drawn_run_makes_the_references_update(judge, tmp_path, case):
    print(f"python -m tests.drawn {drawing.written(case)}")
    judge.check(case, tmp_path)


def test_the_array_has_every_pair_of_values_and_every_triple_of_layout_memory_and_rows():
    assert all(map(drawing.is_allowed, ARRAY))
    missing = drawing.wanted_meetings().difference(*map(drawing.meetings, ARRAY))
    assert not missing, "run `python -m tests.drawn array`"
    met = {pair for scope, values in drawing.wanted_meetings() for pair in zip(scope, values, strict=True)}
    assert met == {(name, value) for name, values in drawing.COMMON.items() for value in values}


def test_every_setting_that_can_change_the_arithmetic_is_drawn_or_left_out_for_a_reason():
    groups = Config().to_dict()
    choices = {f"{group}={name}" for group in groups for name in options(group) - {"default"}}
    every = {name for name in (*schema(), *choices) if Config.role(name.replace("=", ".")) is not Role.OPERATION}
    words = " ".join([ALWAYS, *(own for values in DIMENSIONS.values() for own in values.values())])
    drawn = set(re.findall(r"(?<!\S)(\w+\.\w+|\w+=\w+)", words))
    left_out = [name for names in LEFT_OUT.values() for name in names.split()]
    assert sorted(left_out) == sorted(every - drawn), "make it a dimension, or give the reason in left_out.py"


def test_a_failing_case_shrinks_to_the_values_that_it_needs():
    needed = {"mesh": "2x1", "zero": "2", "mlp_chunks": "on"}
    for seed in range(5):
        found = shrunk(drawing.drawn(seed, needed), lambda case: needed.items() <= case.items())
        assert drawing.written(found) == f"mesh=2x1 zero=2 mlp_chunks=on seed={seed}"
