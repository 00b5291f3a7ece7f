"""Draws cases, and says what the stored array must have: every pair of values, and the triples that matter most."""

import inspect
import itertools
import math
import random
from functools import cache
from pathlib import Path

from tests.drawn.dimensions import COSTS, DIMENSIONS, LAYOUT, MEMORY, RARE, RULES

ARRAY = Path(__file__).with_name("array.txt")
SIMPLEST = {name: next(iter(values)) for name, values in DIMENSIONS.items()}
COMMON = {name: [value for value in values if value not in RARE.get(name, ())] for name, values in DIMENSIONS.items()}
NAMED_RULES = [(rule, tuple(inspect.signature(rule).parameters)) for rule in RULES]
_RULES_OF = {name: [entry for entry in NAMED_RULES if name in entry[1]] for name in DIMENSIONS}
# The dimensions whose values are to meet.
SCOPES = [*itertools.combinations(DIMENSIONS, 2), *itertools.combinations((*LAYOUT, *MEMORY, "rows"), 3)]
SCOPES += [("zero", "adapter", "reference")]  # an adapter's reference is the policy's own sharded weights
# One rank shards nothing, so a stage of ZeRO has not met a value there.
ON_SEVERAL_RANKS = {scope for scope in SCOPES if "zero" in scope and not {"mesh", "sp"} & set(scope)}


def written(case):
    """A case as words, without the dimensions that have their simplest value."""
    return " ".join(f"{name}={case[name]}" for name in (*DIMENSIONS, "seed") if case[name] != SIMPLEST.get(name))


def parsed(words):
    return SIMPLEST | {"seed": "0"} | dict(word.split("=") for word in words)


def stored_array():
    return [parsed(line.split()) for line in ARRAY.read_text().splitlines()]


def is_allowed(case):
    """Whether the values that a case has so far go together."""
    return all(value in DIMENSIONS[name] and _fits(case, name) for name, value in case.items() if name != "seed")


def completed(case, ranked, names=tuple(DIMENSIONS)):
    """The case with the rest of `names` filled in, each with the first of `ranked(case, name)` that works; or None."""
    name = next((name for name in names if name not in case), None)
    if name is None:
        return case
    for value in ranked(case, name):
        more = case | {name: value}
        if _fits(more, name) and _leaves_a_choice(more, name) and (whole := completed(more, ranked, names)):
            return whole
    return None


def drawn(seed, fixed=None):
    """A random case that has the `fixed` values. A common value is three times as likely as a rare one."""
    draw = random.Random(f"case {seed} {sorted(fixed or ())}")

    def ranked(_, name):
        return sorted(DIMENSIONS[name], key=lambda value: draw.expovariate(3 if value in COMMON[name] else 1))

    return completed({"seed": str(seed)} | (fixed or {}), ranked)


def in_another_layout(case):
    """The case with all drawn anew that may change when a run resumes."""
    free = *LAYOUT, *MEMORY, "kernel", "layers", "decoding"
    other = drawn(case["seed"], {name: value for name, value in case.items() if name not in free})
    swapped = other | {"reference": {"live": "auto", "cached": "live"}.get(case["reference"], case["reference"])}
    return swapped if is_allowed(swapped) else other


def cost(case):
    return math.prod(factors.get(case[name], 1) for name, factors in COSTS.items())


def meeting(case, scope):
    """The values of these dimensions that meet in a case, or None."""
    if scope in ON_SEVERAL_RANKS and case["mesh"] == "1x1":
        return None
    return scope, tuple(case[name] for name in scope)


def meetings(case):
    return {meeting(case, scope) for scope in SCOPES} - {None}


def missing_meetings(cases):
    """Each pair and triple of common values that some allowed case has, and none of these."""
    met = set().union(*map(meetings, cases))
    tied = {name: {other for _, names in rules for other in names} for name, rules in _RULES_OF.items()}
    ruled = tuple(name for name in DIMENSIONS if tied[name])

    @cache
    def is_possible(given):
        return is_allowed(dict(given)) and completed(dict(given), lambda _, name: COMMON[name], ruled) is not None

    return {
        (scope, values)
        for scope in SCOPES
        for values in itertools.product(*(COMMON[name] for name in scope))
        if (scope, values) not in met
        and is_possible(tuple(item for item in zip(scope, values, strict=True) if item[0] in ruled))
    }


def _fits(case, name):
    rules = (entry for entry in _RULES_OF[name] if all(other in case for other in entry[1]))
    return all(rule(*(case[other] for other in names)) for rule, names in rules)


def _leaves_a_choice(case, name):
    """Whether each open dimension that a rule ties to this one still has a value. It spares the search dead ends."""
    still_open = {other for _, names in _RULES_OF[name] for other in names} - case.keys()
    return all(any(_fits(case | {other: value}, other) for value in DIMENSIONS[other]) for other in still_open)
