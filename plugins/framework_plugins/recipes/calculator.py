"""The task of `experiment=calculator`: products of three-digit numbers, which a small model gets only with a tool."""

import operator
import random
import re
from collections.abc import Iterator
from typing import Any

_QUESTIONS = ("What is {} times {}?", "What is {} * {}?", "Multiply {} by {}.", "What is the product of {} and {}?")
_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_EXPRESSION = re.compile(r"\s*(-?\d{1,100})\s*([-+*/])\s*(-?\d{1,100})\s*")
# The three sets of rows are stretches of one list of distinct pairs, so no held-out product is trained on.
_HELD_OUT, _DEMONSTRATED, _PRACTISED = slice(0, 100), slice(100, 400), slice(400, 1400)


def calculator(expression: str) -> str:
    """Adds, subtracts, multiplies or divides two integers.

    Args:
        expression: Such as 2 * 3.
    """
    found = _EXPRESSION.fullmatch(expression)
    if not found:
        raise ValueError("write two integers with one of + - * / between them")
    return str(_OPERATORS[found[2]](int(found[1]), int(found[3])))


def correct(completions: list[list[dict[str, Any]]], answer: list[str], **_: Any) -> list[float]:
    """1 where the model has the last word, and the last number in it is the answer."""
    said = ["".join(last["content"] for last in turns[-1:] if last["role"] == "assistant") for turns in completions]
    numbers = [re.findall(r"\d+", text.replace(",", "")) for text in said]
    return [float(found[-1:] == [right]) for found, right in zip(numbers, answer, strict=True)]


def questions() -> list[dict[str, Any]]:
    """The rows that reinforcement learning trains on."""
    return [{"prompt": [asked], "answer": str(a * b)} for asked, a, b in _problems(_PRACTISED)]


def held_out() -> list[dict[str, Any]]:
    """The rows that measure accuracy."""
    return [{"prompt": [asked], "answer": str(a * b)} for asked, a, b in _problems(_HELD_OUT)]


def demonstrations() -> Iterator[dict[str, Any]]:
    """The warm start's conversations. One in three uses the calculator, and the others guess a round number."""
    from transformers.utils import get_json_schema

    for number, (asked, a, b) in enumerate(_problems(_DEMONSTRATED)):
        turns: list[dict[str, Any]] = [{"role": "assistant", "content": f"It is {round(a, -2) * round(b, -2)}."}]
        if number % 3 == 0:
            call = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": f"{a} * {b}"}}}
            turns = [
                {"role": "assistant", "content": "", "tool_calls": [call]},
                {"role": "tool", "name": "calculator", "content": str(a * b)},
                {"role": "assistant", "content": f"It is {a * b}."},
            ]
        yield {"messages": [asked, *turns], "tools": [get_json_schema(calculator)]}


def _problems(stretch: slice) -> list[tuple[dict[str, str], int, int]]:
    """Each problem's question and factors. No pair occurs twice, in either order."""
    draw = random.Random(0)
    problems: dict[frozenset[int], tuple[dict[str, str], int, int]] = {}
    while len(problems) < stretch.stop:
        a, b = draw.randrange(100, 1000), draw.randrange(100, 1000)
        asked = {"role": "user", "content": draw.choice(_QUESTIONS).format(a, b)}
        problems.setdefault(frozenset((a, b)), (asked, a, b))
    return list(problems.values())[stretch]
