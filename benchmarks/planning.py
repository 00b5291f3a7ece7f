"""The balance of zigzag's plans, the host's time for a very large pack, and kernel calls. No model runs."""

import itertools
import time
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from benchmarks import rows
from benchmarks.trial import Row, Setup, sides, spread, table
from framework.data.example import Continuation, Example
from framework.packing.collator import collate
from framework.parallel.forest import Forest, Segment
from framework.parallel.kernels.flash import varlen_calls
from framework.parallel.layout import TokenLayout, zigzag
from framework.parallel.mesh import Mesh, RankGroup
from framework.parallel.plan import Plan, plan
from framework.parallel.rectangles import Shape
from framework.parallel.shard import Shard, Variant
from framework_plugins.collators import Tree

_PAIRS_IN_A_PACK = 4
_LARGE_RANKS, _LARGE_EXAMPLES = 64, 250  # each of a prompt and three continuations
_TURNS = 256


def report(setup: Setup) -> Iterator[str]:
    packs = rows.batches(rows.SQUALITY.rows(setup), setup.steps, _PAIRS_IN_A_PACK)[1:]
    lines = [
        (f"Attention of the busiest rank over the mean, degree {n}", spread([_imbalance(p, n) for p in packs], 3))
        for n in (8, 64, 256)
    ]
    seconds = spread([_planning_seconds(_unrelated_examples()) for _ in range(5)], 2)
    lines.append((f"Collating and planning 1M tokens in 1,000 segments for one of {_LARGE_RANKS} ranks, s", seconds))
    yield table(("Zigzag's plans", "Measured"), lines)

    windows = None, 128, 1024, 4096
    forests = {
        f"{_TURNS} turns of 100 to 400 tokens, with replies of 20 to 100": _conversation(20, 100),
        "The same, with 500 to 1,500 tokens of reasoning that history drops": _conversation(500, 1500),
        "A prompt of 8,000 tokens, with 16 samples of 500 to 1,000": _samples(),
    }
    yield table(
        ("CUDA calls a layer on one rank", *(f"Window of {window:,}" if window else "No window" for window in windows)),
        [(name, *(str(_calls(forest, window)) for window in windows)) for name, forest in forests.items()],
    )


def _calls(forest: Forest, window: int | None) -> int:
    tokens = torch.arange(forest.size)
    return len(varlen_calls(plan(forest, tokens, tokens, window), torch.device("cpu")))


def _conversation(shortest: int, longest: int) -> Forest:
    """A trunk of history, and then a twig for each turn's reply as it is trained, the latest first."""
    draw = np.random.default_rng(0)
    lengths = np.concatenate([draw.integers(100, 400, _TURNS), draw.integers(shortest, longest, _TURNS)])
    return _forest(lengths.tolist(), [*range(-1, _TURNS - 1), *reversed(range(_TURNS))])


def _samples() -> Forest:
    return _forest([8000, *range(500, 1000, 32)], [-1] + [0] * 16)


def _forest(lengths: Sequence[int], parents: Sequence[int]) -> Forest:
    ends = list(itertools.accumulate(lengths))
    return Forest(tuple(map(Segment, [0, *ends], ends, parents)))


def _unrelated_examples() -> list[Example]:
    answers = {side: [token] * 499 for token, side in enumerate("abc")}
    return [_example({"prompt_ids": [token] * 2503} | answers) for token in range(_LARGE_EXAMPLES)]


def _imbalance(pack: Sequence[Row], degree: int) -> float:
    collated = collate(list(map(_example, pack)), Tree(degree))
    forest, layout = collated.forest, TokenLayout.of(collated.forest, zigzag, degree, predictors=collated.predictors)
    every_key = torch.arange(forest.size)
    work = [_pairs(plan(forest, queries, every_key)) for queries in layout.tokens]
    return max(work) * degree / sum(work)


def _pairs(planned: Plan) -> int:
    total = 0
    for q_start, q_end, k_start, k_end, shape, _ in planned.rectangles:
        queries = q_end - q_start
        total += queries * (k_end - k_start) if shape == Shape.FULL else queries * (queries + 1) // 2
    return total


def _planning_seconds(examples: Sequence[Example]) -> float:
    group = RankGroup(tuple(range(_LARGE_RANKS)), _LARGE_RANKS // 2)
    mesh, variant = Mesh(torch.device("cpu"), group, sp=group, ring=group), Variant("zigzag")
    pack = collate(examples, Tree(_LARGE_RANKS))
    tokens = variant.layout(pack.forest, mesh, pack.predictors).tokens  # timed in Shard.of below
    began = time.perf_counter()
    pack = collate(examples, Tree(_LARGE_RANKS))
    Shard.of(pack, variant, mesh)
    for keys in tokens:
        varlen_calls(plan(pack.forest, tokens[group.index], keys), mesh.device)
    return time.perf_counter() - began


def _example(row: Row) -> Example:
    continuations = (Continuation(np.array(ids, np.int32), np.ones(len(ids), bool)) for ids in sides(row))
    return Example(0, np.array(row["prompt_ids"], np.int32), tuple(continuations))
