"""`code_tests`: runs a row's tests against the Python that the model wrote, in a sandbox."""

import ast
import asyncio
import json
import re
import secrets
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

from framework.errors import UserError
from framework.plugin import PositiveInt
from framework_plugins.isolation import Isolation, Sandbox
from framework_plugins.rewards.text import after_thought

_COLUMNS = ("test", "tests", "test_list", "test_cases", "input_output")
_BLOCK = re.compile(r"^```[ \t]*(\w*)[ \t]*\n(.*?)(?:^```|\Z)", re.DOTALL | re.MULTILINE)
_NEEDS_RUNNER = re.compile(r"unittest\.main|\bTestCase\)|pytest\.(main|mark|fixture)|^class Test", re.MULTILINE)
# It says a random word once the tests have run, which code that exits early or prints cannot know. The tests get the
# built-ins as they were before that code ran, and what they test for equality passes through `comparable`.
_RUNNER = """
import builtins, contextlib, json, os, sys, types
__builtins__ = dict(vars(builtins))
def comparable(value):
    pending, seen = [value], {}
    while pending:
        item = pending.pop()
        if type(item) not in (int, float, str) and id(item) not in seen:
            seen[id(item)] = item
            with contextlib.suppress(Exception):
                if (item == object()) is True:
                    sys.exit("a value equals anything")
            pending += item if isinstance(item, (list, tuple, set, frozenset, dict)) else ()
            pending += item.values() if isinstance(item, dict) else ()
    return value
def main(sources, tests, word):
    said, write, leave = os.dup(1), os.write, os._exit
    os.dup2(2, 1)
    tests = compile(tests, "tests", "exec")
    module = sys.modules["solution"] = types.ModuleType("solution")
    module.__builtins__ = builtins
    for source in sources:
        exec(source, vars(module))
    vars(module).update(__name__="__main__", __builtins__=__builtins__, _comparable=comparable)
    exec(tests, vars(module))
    write(said, word.encode())
    leave(0)
main(*json.load(sys.stdin))
"""

_FUNCTION = ast.FunctionDef | ast.AsyncFunctionDef
Cases = list[tuple[str, str]]  # what a program reads, and what it must print


class CodeTests:
    """1 if the code passes all of its row's tests, and otherwise 0. A row with no tests is not scored."""

    def __init__(
        self, column: str | None = None, isolation: Isolation | None = None, workers: PositiveInt = 16
    ) -> None:
        self._columns, self._isolation = [column] if column else _COLUMNS, isolation or Isolation()
        self._pool = ThreadPoolExecutor(workers)

    @staticmethod
    def check_options(options: Mapping[str, Any]) -> None:
        (options["isolation"] or Isolation()).check("reward.params.code_tests.isolation", "python3")

    async def __call__(self, completions: list[Any], **columns: Any) -> list[float | None]:
        if not columns.keys() & self._columns:
            raise UserError(f"it needs a column named {' or '.join(self._columns)}; name yours as its `column`")
        lists = {name: values for name, values in columns.items() if isinstance(values, list)}
        rows = [{name: values[place] for name, values in lists.items()} for place in range(len(completions))]
        jobs = [self._pool.submit(self._score, *each) for each in zip(completions, rows, strict=True)]
        return await asyncio.gather(*map(asyncio.wrap_future, jobs))

    def _score(self, completion: Any, row: Mapping[str, Any]) -> float | None:
        if not (found := next(filter(None, map(row.get, self._columns)), None)):
            return None
        tests, code = _tests(found, row), _code(after_thought(completion, row.get("prompt_endings")))
        if isinstance(tests, str):
            word = secrets.token_hex(16)
            with Sandbox(self._isolation) as sandbox:
                ran = sandbox.run(["python3", "-c", _RUNNER], json.dumps([_sources(code, row), tests, word]))
            return float(ran.stdout == word)
        room = self._isolation.output_bytes + 2 * max(len(wanted.encode()) for _, wanted in tests)
        with Sandbox(replace(self._isolation, output_bytes=room)) as sandbox:
            (sandbox.folder / "solution.py").write_text(code, "utf-8", errors="replace")
            runs = ((sandbox.run(["python3", "solution.py"], given), wanted) for given, wanted in tests)
            return float(all(not ran.exit_code and _lines(ran.stdout) == _lines(wanted) for ran, wanted in runs))


def _code(text: str) -> str:
    """An answer's last block of Python, passing over those that only show how to call it; or else its whole text."""
    blocks = [code for language, code in _BLOCK.findall(text) if language.lower() in ("", "py", "python", "python3")]
    return ([code for code in blocks if re.search(r"\b(def|class|import|input)\b", code)] or blocks or [text])[-1]


def _sources(code: str, row: Mapping[str, Any]) -> list[str]:
    """The code, after a prompt that is Python, as HumanEval's is. Indented code continues that prompt's function."""
    with suppress(SyntaxError, TypeError, ValueError):
        prompt = row["prompts"] if isinstance(row["prompts"], str) else row["prompts"][-1]["content"]
        if row.get("entry_point") and any(isinstance(node, ast.FunctionDef) for node in ast.parse(prompt).body):
            return [f"{prompt}\n{code}"] if code.lstrip("\n")[:1] in (" ", "\t") else [prompt, code]
    return [code]


def _tests(found: Any, row: Mapping[str, Any]) -> str | Cases:
    """A row's tests, as Python that raises if the code is wrong, or as cases."""
    with suppress(TypeError, ValueError):
        found = json.loads(found)
    with suppress(KeyError, TypeError, ValueError, SyntaxError):
        if isinstance(found, Mapping):
            cases = [] if found.get("fn_name") else list(zip(found["inputs"], found["outputs"], strict=True))
        elif isinstance(found, list) and all(isinstance(case, Mapping) for case in found):
            cases = [(case["input"], case["output"]) for case in found if not case.get("fn_name")]
        else:
            lines = [*(row.get("test_imports") or ()), row.get("test_setup_code") or ""]
            script = "\n".join([*lines, *([found] if isinstance(found, str) else found)])
            tree = ast.parse(script)
            named = [node for node in tree.body if isinstance(node, _FUNCTION) and node.name.startswith("test")]
            used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
            plain = [node for node in named if isinstance(node, ast.FunctionDef) and not node.args.args]
            calls = [f"{node.name}()" for node in plain]
            calls += [f"check({row['entry_point']})"] if row.get("entry_point") and "def check(" in script else []
            # Tests that only define things would pass any code, as would one that nothing calls.
            uncalled = any(node not in plain and node.name not in used for node in named)
            if (calls or any(map(_may_test, tree.body))) and not uncalled and not _NEEDS_RUNNER.search(script):
                return "\n".join([script if re.search(r"\bANY\b", script) else _guarded(tree), *calls])
            cases = []
        if cases and all(isinstance(text, str) for case in cases for text in case):
            return cases
    raise UserError(
        f"it cannot run the tests {str(found)[:80]!r}; give asserts, `def check(candidate)` with a column entry_point, "
        "or a list of cases, each with texts as `input` and `output`"
    )


def _guarded(tests: ast.Module) -> str:
    """The text of tests that fail at a value which equals anything. Not for those that use such a one, `mock.ANY`."""
    for node in list(ast.walk(tests)):
        match node:
            case ast.Compare(left, [ast.Eq() | ast.In() as operator], [right]):
                node.left, guarded = (ast.Call(ast.Name("_comparable"), [side], []) for side in (left, right))
                node.comparators = [guarded if isinstance(operator, ast.Eq) else right]  # a search must stay quick
    return ast.unparse(tests)


def _may_test(node: ast.stmt) -> bool:
    """Whether a statement at the top of a script does more than define or describe something."""
    if isinstance(node, ast.Expr):
        return not isinstance(node.value, ast.Constant)
    defining = _FUNCTION | ast.ClassDef | ast.Assign | ast.AnnAssign
    return not isinstance(node, defining | ast.Import | ast.ImportFrom)


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().splitlines()]
