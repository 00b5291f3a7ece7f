"""The CPU time that a rank spends on dealing a large batch of rollouts and on building its own packs."""

import time

import numpy as np

from framework.data.example import Continuation, Example
from framework.packing.collator import Collator, collate
from framework.packing.packer import Packer
from framework_plugins.collators import Packed, Padded, Tree

_SAMPLES, _SHORTEST, _LONGEST = 16, 500, 4000
_PROMPTS = 1024
_HIDDEN = 4096


def rollouts(prompts: int) -> list[Example]:
    """Groups whose prompts begin with one system prompt, and whose samples begin with the same few tokens."""
    draw = np.random.default_rng(0)
    text, trained = draw.integers(50_000, size=2**22, dtype=np.int32), np.ones(_LONGEST, bool)
    openings = np.arange(0, len(text) - _LONGEST, 64)
    text[openings[:, None] + np.arange(3)] = 1, 2, 3

    def excerpt(length: int) -> np.ndarray:
        return text[(start := openings[draw.integers(len(openings))]) : start + length]

    examples = []
    for row in range(prompts):
        prompt = np.concatenate([text[:100], excerpt(int(draw.integers(100, 900)))])
        lengths = draw.integers(_SHORTEST, _LONGEST + 1, _SAMPLES)
        examples.append(Example(row, prompt, tuple(Continuation(excerpt(n), trained[:n]) for n in lengths)))
    return examples


def seconds(examples: list[Example], collator: Collator, budget: int, groups: int) -> tuple[float, float]:
    """The CPU seconds to deal the examples, and then to collate the first group's packs."""
    start = time.process_time()
    rounds = Packer(collator, budget, groups, 6 * _HIDDEN).micro_batches(examples)
    dealt = time.process_time()
    for hands in rounds:
        collate(hands[0].contents(examples).examples, collator)
    return dealt - start, time.process_time() - dealt


def dealing() -> None:
    """Prints a table of the times for 1,024 prompts of 16 samples, and how they grow with ten times the prompts."""
    small, large = rollouts(_PROMPTS), rollouts(10 * _PROMPTS)
    print("| Collator | Pack | Groups | Deal, s | Collate, s | Both, s | Ten times the prompts |\n" + "|---" * 7 + "|")
    cases: list[tuple[Collator, int, int]] = [(Tree(1), size, groups) for size in (8192, 65_536) for groups in (1, 64)]
    cases += [(Packed(1), 65_536, 64), (Padded(1), 65_536, 64)]
    for collator, budget, groups in cases:
        deal, build = seconds(small, collator, budget, groups)
        growth = sum(seconds(large, collator, budget, groups)) / (deal + build)
        times = f"{deal:.2f} | {build:.2f} | {deal + build:.2f} | {growth:.1f}x"
        print(f"| {type(collator).__name__.lower()} | {budget:,} | {groups} | {times} |", flush=True)


if __name__ == "__main__":
    dealing()
