"""Longrein against TRL, and `collator=tree` against `collator=packed`."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from benchmarks import flops, ours, peer, rows
from benchmarks.trial import Setup, Trial, Work, in_new_process, sequence_tokens, shared_tokens, spread, table

_HEADER = ("Work", "Longrein, tokens/s", "TRL, tokens/s", "Speed", "Longrein, GiB", "TRL, GiB", "Memory", "TRL's best")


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


def report(setup: Setup, names: Sequence[str]) -> Iterator[str]:
    lines = []
    for name in names:
        work = WORKS[name](setup)
        mine = _train(setup, work)
        if name == "dpo":
            yield _sharing(setup, work, mine)
        batching, theirs = _best_of_peer(setup, work)
        speeds = spread(mine.rates), spread(theirs.rates), f"{mine.rate / theirs.rate:.2f}x"
        peaks = (f"{trial.peak_memory / 2**30:.2f}" for trial in (mine, theirs))
        lines.append((name, *speeds, *peaks, f"{mine.peak_memory / theirs.peak_memory:.2f}", batching))
        print(*lines[-1], sep=" | ", file=sys.stderr)
    yield table(_HEADER, lines)


def _train(setup: Setup, work: Work, *overrides: str) -> Trial:
    return in_new_process(ours.train, setup, work, "launcher.nproc=1", *overrides)


def _best_of_peer(setup: Setup, work: Work) -> tuple[peer.Batching, Trial]:
    """Each way of batching takes the first step, and the fastest goes on."""
    warm_up, first, *others = work.batches
    tried = {}
    for batching in peer.batchings(work):
        if trial := in_new_process(peer.train, setup, replace(work, batches=[warm_up, first]), batching):
            tried[batching] = trial
            print(f"TRL, {batching}: {trial.rate:,.0f} tokens/s, {trial.peak_memory / 2**30:.2f} GiB", file=sys.stderr)
    for best in sorted(tried, key=lambda batching: -tried[batching].rate):
        if not others:
            return best, tried[best]
        if rest := in_new_process(peer.train, setup, replace(work, batches=[warm_up, *others]), best):
            return best, tried[best].then(rest)
    raise SystemExit("TRL runs out of memory at every micro-batch size; choose a smaller --model")


def _sharing(setup: Setup, work: Work, tree: Trial) -> str:
    peak = in_new_process(flops.matrix_rate, setup)
    packed = _train(setup, work, "collator=packed")
    steps = work.batches[1:]
    gains = [slow / fast for slow, fast in zip(packed.seconds, tree.seconds, strict=True)]
    ideal = [sequence_tokens(batch) / shared_tokens(batch) for batch in steps]
    useful, repeated = zip(*(flops.of_dpo_step(setup.model, batch) for batch in steps), strict=True)

    def percent_of_peak(counts: Sequence[float]) -> str:
        return spread([100 * count / seconds / peak for count, seconds in zip(counts, tree.seconds, strict=True)])

    return table(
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
