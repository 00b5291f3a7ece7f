"""Longrein against TRL, and `collator=tree` against `collator=packed`. The two sides take their steps in turn."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from benchmarks import flops, peer, rows
from benchmarks.alternation import EndedEarly, Step, alternate, longrein, trl
from benchmarks.trial import SAMPLES, Setup, Work, in_new_process, sequence_tokens, shared_tokens, spread, table

_HEADER = ("Work", "Checkpointing", "Longrein, tokens/s", "TRL, tokens/s", "Speed", "Peak memory, GiB", "TRL's best")


def _online(corpus: rows.Corpus, new_tokens: int, whole: bool) -> Callable[[Setup], Work]:
    def work(setup: Setup) -> Work:
        prompts = rows.of_length(corpus.rows(setup), corpus.prompt[0], setup.steps, whole)
        return Work("grpo", rows.batches(prompts, setup.steps, 1), new_tokens)

    return work


WORKS: dict[str, Callable[[Setup], Work]] = {
    "dpo": lambda setup: Work("dpo", rows.batches(rows.QA_FEEDBACK.rows(setup), setup.steps, 2)),
    "grpo-long": _online(rows.LONG_PROMPTS, 32, whole=False),
    "grpo-short": _online(rows.SHORT_PROMPTS, 128, whole=True),
    "sft": lambda setup: Work("sft", rows.batches(rows.SELF_INSTRUCT.rows(setup), setup.steps, 8)),
}


def report(setup: Setup, names: Sequence[str], runs: int) -> Iterator[str]:
    lines: list[tuple[object, ...]] = []
    for name in names:
        work = WORKS[name](setup)
        batching = best_batching(setup, work)
        for checkpointing in setup.checkpointing:
            taken = [side_by_side(setup, work, batching, checkpointing) for _ in range(runs)]
            mine, theirs = ([_rate(work, run[side]) for run in taken] for side in ("Longrein", "TRL"))
            speeds = spread(mine), spread(theirs), spread([a / b for a, b in zip(mine, theirs, strict=True)], 2)
            peaks = " and ".join(f"{steps[-1].peak_memory / 2**30:.1f}" for steps in list(taken[0].values())[:2])
            lines.append((name, "on" if checkpointing else "off", *speeds, peaks, batching))
            if setup.baseline:
                before = [_rate(work, run["The baseline"]) for run in taken]
                lines[-1] += (spread([a / b for a, b in zip(mine, before, strict=True)], 2),)
            print(*lines[-1], sep=" | ", file=sys.stderr)
    yield table((*_HEADER, *["Speed over the baseline"] * bool(setup.baseline)), lines)


def side_by_side(setup: Setup, work: Work, batching: peer.Batching, checkpointing: bool) -> dict[str, list[Step]]:
    setting = f"model.gradient_checkpointing={checkpointing}"
    sides = {
        "Longrein": longrein(sys.executable, setup, work, setting),
        "TRL": trl(setup, work, batching, gradient_checkpointing=checkpointing),
    }
    if setup.baseline:
        sides["The baseline"] = longrein(setup.baseline, setup, work, setting)
    return alternate(sides, setup.steps)


def _rate(work: Work, steps: Sequence[Step]) -> float:
    """Tokens of whole sequences a second, so a prompt counts once for each continuation, whoever shares it."""
    tokens = 0.0
    for batch, step in zip(work.batches[1:], steps, strict=True):
        sampled = SAMPLES * (shared_tokens(batch) + len(batch) * step.mean_sample)
        tokens += sampled if work.new_tokens else sequence_tokens(batch)
    return tokens / sum(step.seconds for step in steps)


def best_batching(setup: Setup, work: Work) -> peer.Batching:
    """The way of batching with which TRL takes the first step fastest."""
    batchings = [one for one in peer.batchings(work) if setup.micro_batch in (None, one.micro)]
    if len(batchings) == 1:
        return batchings[0]
    first, rates = replace(work, batches=work.batches[:2]), {}
    for batching in batchings:
        try:
            steps = alternate({"TRL": trl(setup, first, batching)}, 1)["TRL"]
            rates[batching] = 1 / steps[0].seconds if work.has_pictures else _rate(first, steps)
            print(f"TRL, {batching}: {steps[0].seconds:.1f} s", file=sys.stderr)
        except EndedEarly:
            print(f"TRL, {batching}: ended early", file=sys.stderr)
    if not rates:
        raise SystemExit("TRL ends early at every micro-batch size; if memory runs out, choose a smaller --model")
    return max(rates, key=lambda batching: rates[batching])


def sharing(setup: Setup) -> Iterator[str]:
    work, peak = WORKS["dpo"](setup), in_new_process(flops.matrix_rate, setup)
    sides = {name: longrein(sys.executable, setup, work, f"collator={name}") for name in ("tree", "packed")}
    tree, packed = ([step.seconds for step in steps] for steps in alternate(sides, setup.steps).values())
    gains = [slow / fast for slow, fast in zip(packed, tree, strict=True)]
    ideal = [sequence_tokens(batch) / shared_tokens(batch) for batch in work.batches[1:]]
    useful, repeated = zip(*(flops.of_dpo_step(setup.model, batch) for batch in work.batches[1:]), strict=True)

    def percent_of_peak(counts: Sequence[float]) -> str:
        return spread([100 * count / seconds / peak for count, seconds in zip(counts, tree, strict=True)])

    yield table(
        ("A DPO step", "Measured"),
        [
            ("Speed of `tree` over `packed`", spread(gains, 2)),
            ("Tokens of `packed` over `tree`", spread(ideal, 2)),
            ("The first as % of the second", spread([100 * a / b for a, b in zip(gains, ideal, strict=True)])),
            ("The machine's matrix products, GFLOP/s", f"{peak / 1e9:,.0f}"),
            ("Useful FLOP/s, as % of that", percent_of_peak(useful)),
            ("With checkpointing's recomputation", percent_of_peak(list(map(sum, zip(useful, repeated, strict=True))))),
        ],
    )
