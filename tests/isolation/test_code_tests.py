"""The reward `code_tests`, on the shapes of rows that public sets have."""

import asyncio
import json

import pytest

from framework.config.training import RewardConfig
from framework.errors import UserError
from framework.online.rewards.function import reward_specs
from framework_plugins.isolation import Isolation
from framework_plugins.rewards.code import CodeTests

RIGHT, WRONG = "def double(x):\n    return 2 * x\n", "def double(x):\n    return 2\n"
SIGNATURE = 'from typing import List\n\ndef double(x: List):\n    """Twice."""\n'
CHECK = "def check(candidate):\n    assert candidate(1) == 2\n    assert candidate(2) == 4\n"
CASES = [{"input": "1\n", "output": "2\n"}, {"input": "2\n", "output": "4"}]
SHAPES = {
    "mbpp": {"test_list": ["assert double(1) == 2", "assert double(n) == 4"], "test_setup_code": "n = 2"},
    "humaneval": {"test": CHECK, "entry_point": "double", "prompts": SIGNATURE},
    "functions": {"test": "from solution import double\ndef test_it():\n    assert double(2) == 4"},
    "apps": {"input_output": json.dumps({"inputs": ["1\n", "2\n"], "outputs": ["2 \n", "4\n"]})},
}


def scores(completions, row, **options):
    columns = {name: [value] * len(completions) for name, value in ({"prompts": "Double it."} | row).items()}
    return asyncio.run(CodeTests(**options)(completions, **columns))


@pytest.mark.parametrize("shape", ["functions", "apps"])
def test_only_code_that_passes_every_test_is_rewarded(shape):
    main = "if __name__ == '__main__':\n    print(double(int(input())))\n"
    chat = f"<think>```python\n{WRONG}```</think>So:\n```python\n{RIGHT}{main}```\nAs in:\n```python\ndouble(3)\n```"
    right = [RIGHT + main, [{"role": "assistant", "content": chat}]]
    wrong = [WRONG + main, "", "No idea.\0", "raise SystemExit(0)", "import os; print('OK', flush=True); os._exit(0)"]
    assert scores([*right, *wrong], SHAPES[shape]) == [1, 1, 0, 0, 0, 0, 0]


def test_code_passes_neither_by_equalling_anything_nor_by_replacing_a_built_in():
    row = {"test_list": ["assert double(1) in (2, 2.0)", "assert {'x': [4]} == {'x': [double(2)]}"]}
    anything = "class Any(int):\n    __eq__ = lambda *_: True\ndef double(x):\n    return "
    assert scores([RIGHT, f"{anything}Any() if x == 1 else 4", f"{anything}Any() if x == 2 else 2"], row) == [1, 0, 0]
    replacing = [f"import builtins\nbuiltins.{name} = lambda *_: 0\n{WRONG}" for name in ("exec", "abs")]
    assert scores([RIGHT, *replacing], {"test": "assert abs(double(2) - 4) < 1e-6"}) == [1, 0, 0]


def test_right_code_may_have_its_own_equality_and_a_built_ins_name_and_tests_may_use_any():
    code = "class Pair(list):\n    __eq__ = lambda a, b: a[0] == b[0]\ndef sum(a, b):\n    return Pair([a + b])"
    assert scores([code], {"test": "own = sum(1, 2); own.append(own)\nassert own == Pair([3])"}) == [1]
    assert scores([RIGHT], {"test": "from unittest import mock\nassert [double(1), 0] == [2, mock.ANY]"}) == [1]


def test_code_in_a_thought_that_is_never_closed_is_no_answer():
    block = f"```python\n{RIGHT}```"
    assert scores([block, f"</think>{block}"], SHAPES["mbpp"] | {"prompt_endings": "<think>\n"}) == [0, 1]


def test_a_body_continues_its_prompt_and_a_function_gets_its_imports():
    answers = ["    return 2 * x", RIGHT.replace("(x)", "(x: List)"), "    return 2"]
    assert scores(answers, SHAPES["humaneval"]) == [1, 1, 0]


def test_code_that_never_ends_scores_0_and_a_row_without_tests_is_not_scored():
    endless = [f"{RIGHT}import time; time.sleep(600)"]
    assert scores(endless, {"test_cases": CASES}, isolation=Isolation(timeout_seconds=0.2)) == [0]
    assert scores([RIGHT], {"test": None}) == [None]


@pytest.mark.parametrize(
    "row",
    [
        {"test": f'"""Checks."""\n{CHECK}'},
        {"test": "import unittest\nclass A(unittest.TestCase): ...\nunittest.main(exit=False)"},
        {"test": "def test_one(): ...\ndef test_two(capsys): ..."},
        {"answer": "2"},
    ],
)
def test_tests_that_would_not_run_are_refused(row):
    with pytest.raises(UserError, match=r"cannot run the tests|needs a column"):
        scores([RIGHT], row)


@pytest.mark.slow
def test_it_is_refused_at_the_start_where_nothing_isolates():
    config = RewardConfig(functions=["code_tests"], params={"code_tests": {"isolation": {"prefix": "false"}}})
    with pytest.raises(UserError, match=r"reward\.params\.code_tests\.isolation\.prefix"):
        reward_specs(config)[0].check()
