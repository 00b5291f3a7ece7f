"""`env=reasoning_gym`: one turn on a question that reasoning-gym generates, scored by that task's own scorer.

Some scorers, such as countdown's, run the answer as Python, by `eval` or through SymPy. Those run in a sandbox.
"""

import asyncio
import inspect
import os
import pickle
import re
import secrets
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from framework.errors import UserError
from framework.online.episodes import LLM, prompt_messages
from framework.plugin import NonNegativeInt, PositiveInt, require
from framework_plugins.environments import numbers, problem
from framework_plugins.isolation import Isolation, Sandbox, SandboxError

_RUNS_TEXT = re.compile(r"\b(eval|exec)\(|\bsympy\b")  # in a scorer's module; SymPy evaluates any string that it gets
# It skips the packages' `__init__`, which import every task. The score follows a random word, which no answer prints.
_SCORE = """
import importlib.util, itertools, pickle, sys
for package in itertools.accumulate(sys.argv[1].split(".")[:-1], "{}.{}".format):
    sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
score, answer, entry, word = pickle.loads(bytes.fromhex(input()))
print("loaded", flush=True)
print(word, float(score(answer, entry)), word)
"""


class ReasoningGym:
    """Scores what stands between the reply's last <answer> tags or, if it has none, the whole reply."""

    def __init__(
        self,
        task: str,
        args: dict[str, Any] | None = None,
        system_prompt: str | None = "default",
        size: PositiveInt = 2000,
        held_out: NonNegativeInt = 100,
        isolation: Isolation | None = None,
    ) -> None:
        require("reasoning_gym", "reasoning-gym", "env=reasoning_gym")
        from reasoning_gym import factory, utils

        if task not in factory.DATASETS:
            raise UserError(
                f"env.task={task} is no task of reasoning-gym; use one of {', '.join(sorted(factory.DATASETS))}"
            )
        try:
            self._problems = factory.create_dataset(task, size=held_out + size, **{"seed": 0} | (args or {}))
        except (AssertionError, AttributeError, TypeError, ValueError) as error:
            raise UserError(f"env.args does not suit reasoning-gym's {task}: {error}") from None
        self._system = utils.SYSTEM_PROMPTS.get(system_prompt, system_prompt)
        self._extract, self._size, self._held_out = utils.extract_answer, size, held_out
        self._runs_text = _RUNS_TEXT.search(inspect.getsource(sys.modules[self._problems.score_answer.__module__]))
        self._isolation = _with_packages(isolation or Isolation())
        self._pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 16))  # so that a sandbox's time is its answer's own

    @staticmethod
    def check(chat: object, options: Mapping[str, Any]) -> None:
        if (gym := ReasoningGym(**options))._runs_text:
            gym._isolation.check("env.isolation", "python3")
            try:
                gym._score_in_sandbox("", gym._problems[0])
            except SandboxError as error:
                raise UserError(f"{error}; give env.isolation an image or mounts with reasoning-gym") from None

    def rows(self, split: str) -> Iterator[dict[str, Any]]:
        """A small task repeats its questions, so those that are held out are skipped among the others."""
        held_out = {self._problems[number]["question"] for number in range(self._held_out) if split == "train"}
        system = [{"role": "system", "content": self._system}] if self._system else []
        for number in numbers(split, self._held_out, self._size):
            if (question := self._problems[number]["question"]) not in held_out:
                yield {"prompt": [*system, {"role": "user", "content": question}], "number": number}

    async def __call__(self, row: dict[str, Any], llm: LLM) -> float:
        # It is made again, since scorers read objects that a row cannot hold.
        messages, entry = prompt_messages(row), self._problems[problem(row, "number")]
        if messages[-1]["content"].strip() != entry["question"].strip():
            raise UserError(
                f"reasoning-gym's question {row['number']} is not its row's, so it would be scored wrongly; take the "
                "rows from this environment, and set PYTHONHASHSEED=0 if the task's questions differ between processes"
            )
        reply = (await llm.chat(messages))["content"]
        answer = self._extract(reply) or reply.strip()
        if self._runs_text:
            return await asyncio.wrap_future(self._pool.submit(self._score_in_sandbox, answer, entry))
        return float(await asyncio.to_thread(self._problems.score_answer, answer, entry))

    def _score_in_sandbox(self, answer: str, entry: dict[str, Any]) -> float:
        """An answer that ends the scorer or passes a limit, as 9**9**9 does, gets 0."""
        score, word = self._problems.score_answer, secrets.token_hex(16)
        with Sandbox(self._isolation) as sandbox:
            given = pickle.dumps((score, answer, entry, word)).hex()
            ran = sandbox.run(["python3", "-c", _SCORE, score.__module__], given, variables={"OMP_NUM_THREADS": "1"})
        if "loaded\n" not in ran.stdout:
            raise SandboxError(f"reasoning-gym's scorer could not be loaded in its sandbox: {ran.tail}")
        return float(ran.stdout.split(word)[1]) if word in ran.stdout else 0.0


def _with_packages(isolation: Isolation) -> Isolation:
    """Lets bubblewrap's Python import all that is installed for the trainer's. An image has its own packages."""
    if isolation.prefix:
        return isolation
    folders = [path for path in sys.path if Path(path).is_absolute() and any(Path(path).glob("*.dist-info"))]
    variables = {"PYTHONPATH": ":".join(folders), **isolation.variables}
    return replace(isolation, mounts=[*folders, *isolation.mounts], variables=variables)
