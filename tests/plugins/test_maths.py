"""The maths reward pays for no wrong answer."""

import random
from fractions import Fraction

import pytest

from framework_plugins.rewards.maths import math_answer

# The forms of numbers are drawn in the last test.


def test_an_answer_is_found_among_words_and_without_its_unit():
    texts = ["So 3 + 4 = 7 apples (in all).", "It costs $5 and then $7.", r"\boxed{x = 7 \text{ cm}}"]
    assert math_answer(texts, answer=["7", "<answer>7</answer>", "7"]) == [1, 1, 1]
    texts = [r"\boxed{\text{Yes}}", "The answer is (B).", r"\boxed{3\pi \text{ cm}^2}", r"\boxed{1} and \boxed{-2}"]
    assert math_answer(texts, answer=["yes", r"\text{B}", r"3\pi", "1,-2"]) == [1, 1, 1, 1]


def test_a_part_of_the_final_answer_or_one_of_two_is_no_answer():
    texts = [r"It is 2 \sqrt 3", "It is 1 + 3", "#### 3x", r"\boxed{3t}", r"\boxed{3\mathrm{i}}", r"3, so \boxed{3"]
    texts += [r"\boxed{1} or \boxed{3}", r"\boxed{x=1 \text{ or } x=3}", r"\boxed{3 \text{ or more}}"]
    assert math_answer(texts, answer=["3"] * 9) == [0] * 9


def test_a_word_is_no_product_and_a_product_no_mixed_number():
    texts = [r"\boxed{silent}", r"\boxed{on}", r"\boxed{x \cdot y}", r"\boxed{2(3)}", r"\boxed{2(3)}"]
    assert math_answer(texts, answer=["listen", "no", "xy", "5", "6"]) == [0, 0, 1, 0, 1]


def test_a_thought_must_be_closed_even_if_the_prompt_opened_it():
    texts = ["First 3, then 4 and", "First 3.</think>4"]
    assert math_answer(texts, answer=["4", "4"], prompt_endings=["<think>\n"] * 2) == [0, 1]
    assert math_answer([r"<think>\boxed{4}", r"<think>\boxed{4}</think> I do not know"], answer=["4", "4"]) == [0, 0]


def spelt(draw, a, b, c):
    """An expression in these numbers, and its sign times its square, which is rational for roots too."""
    forms = [
        *((f"{n}", n * n) for n in (a, c, a * b, a + c)),
        (rf"\frac{{{a}}}{{{b}}}", Fraction(a, b) ** 2),
        (f"{c * b + a}/{b}", Fraction(c * b + a, b) ** 2),
        (f"{c}{a}/{b}", Fraction(int(f"{c}{a}"), b) ** 2),
        (rf"{c}\frac{{{a}}}{{{b}}}", (c + Fraction(a, b)) ** 2),
        (f"{c} {a}/{b}", (c + Fraction(a, b)) ** 2),
        (rf"{c}\sqrt{{{a}}}", c * c * a),
        (rf"\sqrt{{{c * c * a}}}", c * c * a),
        (f"{c}^{{{a}}}", c ** (2 * a)),
        (f"{b}^{{-{a * 9}}}", Fraction(1, b ** (18 * a))),
        (f"{c}.{a}e-{b * 5}", (Fraction(f"{c}.{a}") / 10 ** (b * 5)) ** 2),
        (rf"{c}.{a}\times10^{{-{b * 5}}}", (Fraction(f"{c}.{a}") / 10 ** (b * 5)) ** 2),
    ]
    text, square = draw.choice(forms)
    return (f"-{text}", -square) if draw.random() < 0.1 else (text, square)


@pytest.mark.slow
def test_no_unequal_pair_is_accepted_and_every_equal_one_is():
    draw, verdicts = random.Random(0), {True: [], False: []}
    for _ in range(400):
        numbers = draw.randint(1, 9), draw.randint(2, 9), draw.randint(1, 9)
        gold, value = spelt(draw, *numbers)
        others = [spelt(draw, *numbers) for _ in range(20)]
        given, other = min(others, key=lambda form: form[1] != value) if draw.random() < 0.3 else others[0]
        text = draw.choice([r"So \boxed{%s}.", "It is $%s$.", "It is %s.", "#### %s", "<answer>%s</answer>"]) % given
        verdicts[value == other].append((math_answer([text], answer=[gold])[0], text, gold))
    assert min(map(len, verdicts.values())) > 100
    assert [pair for pair in verdicts[False] if pair[0] != 0] == []
    assert [pair for pair in verdicts[True] if pair[0] != 1] == []
