"""What tries gain over an earlier release and over TRL, and what they cost where nothing is shared."""

import itertools
import json
import random
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import rows
from benchmarks.alternation import Side, Step, alternate, longrein, trl
from benchmarks.scaling import narrow
from benchmarks.trial import Row, Setup, Work, sequence_tokens, spread, table
from framework.config.data import DataConfig
from framework.data.dataset import DataNeeds, Dataset, prepare_data
from framework.data.example import Example, RowKind
from framework.data.order import EpochOrder
from framework.data.tokenize.vocabulary import load_vocabulary
from framework_plugins.samplers import grouped

_ROWS = 8  # in a step
_PACK = "train.micro_tokens=65536"
_EPISODE_STEPS = 1
_STORY_STEPS = 5  # after which eight stories of five questions have met a step's edge in every way
_SAMPLED_PAIRS = 1  # of each of those steps, for the trainers that compute every pair on its own
_SHORT_STEPS = 120
_RESAMPLES = 10_000
_OURS, _BASELINE, _TRL = "Longrein", "The baseline", "TRL"


def episodes(setup: Setup) -> Iterator[str]:
    """SFT on tau-bench's episodes. Qwen3's template makes a sequence of each turn; TRL's variant of it makes one."""
    file, template = _file(setup, "tau-bench/episodes.jsonl"), rows.trl_template("qwen3")
    dataset, lines = _prepared(setup, file, "completions", template), file.read_text().splitlines()
    count, ranked = _EPISODE_STEPS * _ROWS, np.argsort(dataset.measure("tokens"), kind="stable")
    chosen = [dataset[ranked[(2 * number + 1) * len(ranked) // (2 * count)]] for number in range(count)]
    steps = [chosen[first::_EPISODE_STEPS] for first in range(_EPISODE_STEPS)]
    warm_up = [
        [{"role": "user", "content": f"Say {n}."}, {"role": "assistant", "content": "No."}] for n in range(_ROWS)
    ]
    chats = [warm_up, *([json.loads(lines[example.row])["messages"] for example in step] for step in steps)]

    work, settings = Work("sft", [[{"messages": c} for c in step] for step in chats]), f"data.chat_template={template}"
    with narrow(setup) as small:
        sides = _releases(small, work, work, settings, _PACK) | {_TRL: trl(small, _as_single_rows(setup, chats))}
        taken = alternate(sides, len(steps))
    computed, exact = sum(step.tokens for step in taken[_OURS]), sum(map(_exact_trie, steps))
    yield _speeds("tau-bench, SFT", taken, dict.fromkeys(taken, count))
    yield f"Longrein computed {computed:,} tokens, {computed / exact:.4f} of the exact tries' {exact:,}."


def stories(setup: Setup) -> Iterator[str]:
    """DPO on the first steps that `sampler=grouped` draws from SQuALITY.

    The others share nothing between pairs, so their time is a sum over pairs, and they are timed on some of each step.
    """
    order = EpochOrder(_prepared(setup, _file(setup, rows.SQUALITY.file), "pairs"), grouped, 0, _ROWS)
    steps = [list(map(rows.as_row, order.batch(number))) for number in range(_STORY_STEPS)]
    sampled = rows.batches(list(itertools.chain(*steps)), _STORY_STEPS, _SAMPLED_PAIRS)
    work, sample = Work("dpo", [rows.warm_up(steps[0]), *steps]), Work("dpo", sampled)
    with narrow(setup) as small:
        taken = alternate(_releases(small, work, sample, _PACK) | {_TRL: trl(small, sample)}, len(steps))
    whole, part = (sum(map(sequence_tokens, some.batches[1:])) for some in (work, sample))
    pairs = _ROWS * _STORY_STEPS
    yield _speeds("SQuALITY, DPO", taken, dict.fromkeys(taken, pairs * part / whole) | {_OURS: pairs})


def unshared(setup: Setup) -> Iterator[str]:
    """SFT on short random rows, in which any cost of looking for prefixes shows most."""
    draw, tokens = random.Random(0), range(1000, 20_000)
    steps: list[list[Row]] = [
        [
            {
                "prompt_ids": [first, *draw.choices(tokens, k=draw.randrange(32, 160))],
                "completion_ids": draw.choices(tokens, k=draw.randrange(8, 24)),
            }
            for first in draw.sample(tokens, _ROWS)
        ]
        for _ in range(1 + _SHORT_STEPS)
    ]
    work = Work("sft", steps)
    with narrow(setup) as small:
        taken = alternate(_releases(small, work, work), _SHORT_STEPS)
    now, before = (np.array([step.seconds for step in taken[name]]) for name in (_OURS, _BASELINE))
    drawn = np.random.default_rng(0).choice(now / before, (_RESAMPLES, len(now)))
    low, high = np.percentile(np.median(drawn, axis=1), [2.5, 97.5])
    yield table(
        (f"Nothing shared, {len(now)} steps", "Measured"),
        [
            (f"{_OURS}, s a step", spread(now.tolist(), 3)),
            (f"{_BASELINE}, s a step", spread(before.tolist(), 3)),
            ("Median of their ratios (95% interval)", f"{np.median(now / before):.3f} ({low:.3f} to {high:.3f})"),
            ("Ratio of their sums", f"{now.sum() / before.sum():.3f}"),
        ],
    )


def _releases(setup: Setup, work: Work, baselines_work: Work, *overrides: str) -> dict[str, Side]:
    assert setup.baseline is not None
    return {
        _OURS: longrein(sys.executable, setup, work, *overrides),
        _BASELINE: longrein(setup.baseline, setup, baselines_work, *overrides),
    }


def _speeds(title: str, taken: dict[str, list[Step]], worth: dict[str, float]) -> str:
    """`worth` is how many of Longrein's rows each trainer's steps amount to."""
    seconds = {name: _ROWS * sum(step.seconds for step in steps) / worth[name] for name, steps in taken.items()}
    lines = [
        (
            name,
            ", ".join(f"{step.seconds:.1f}" for step in steps),
            f"{sum(step.tokens for step in steps):,}" if name != _TRL else "",
            f"{seconds[name]:.1f}",
            f"{seconds[name] / seconds[_OURS]:.2f}x",
        )
        for name, steps in taken.items()
    ]
    return table((title, "Timed steps, s", "Their tokens", f"A step of {_ROWS} rows, s", "Longrein's speed"), lines)


def _file(setup: Setup, name: str) -> Path:
    assert setup.data is not None
    return setup.data / name if setup.data.is_dir() else setup.data


def _prepared(setup: Setup, file: Path, kind: RowKind, template: str | None = None) -> Dataset:
    data = DataConfig(path=str(file), chat_template=template, workers=1)
    return prepare_data(data, load_vocabulary(setup.model, data), DataNeeds(kind, None), quiet=True).train


def _as_single_rows(setup: Setup, chats: Sequence[Sequence[Any]]) -> Work:
    """Each episode as the one row that TRL makes of it under `assistant_only_loss`, with its history kept."""
    tokenizer = load_vocabulary(setup.model, DataConfig(chat_template=rows.trl_template("qwen3_training"))).tokenizer

    def row(chat: Any) -> Row:
        found = tokenizer.apply_chat_template(chat, return_assistant_tokens_mask=True)
        return {"input_ids": found["input_ids"], "completion_mask": found["assistant_masks"]}

    return Work("sft", [list(map(row, step)) for step in chats])


def _exact_trie(step: Sequence[Example]) -> int:
    """The nodes of a trie that is built a token at a time."""
    nodes: dict[tuple[int, int], int] = {}
    for example in step:
        for side in example.continuations:
            node = -1
            for token in (*example.prompt.tolist(), *side.ids.tolist()):
                node = nodes.setdefault((node, token), len(nodes))
    return len(nodes)
