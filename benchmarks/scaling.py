"""What sequence parallelism costs in time and saves in memory, on a smaller model of the same shape."""

import random
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from benchmarks import ours, rows
from benchmarks.trial import Row, Setup, Work, in_new_process, shared_tokens, spread, table
from framework.system.libraries import quiet_weight_bars

_LAYERS, _NARROWER = 2, 2
_HEAD_CHUNK = 64  # at the default, the head's chunk would hide the layers of so small a model
_LENGTHS = (4_000, 10_000, 20_000, 40_000)


def step_time(setup: Setup) -> Iterator[str]:
    """SimPO's step is DPO's without the reference. Rows are of like length, or one data-parallel rank would wait."""
    ranked = sorted(rows.SQUALITY.rows(setup), key=lambda row: shared_tokens([row]))
    middle = ranked[max(len(ranked) // 2 - setup.steps, 0) :][: 2 * setup.steps]
    work = Work("simpo", rows.batches(middle, setup.steps, 2))
    with narrow(setup) as small:
        seconds = {
            name: in_new_process(ours.train, small, work, f"sp={name}", "launcher.nproc=2").seconds
            for name in ("none", "zigzag", "ulysses")
        }
    lines = [
        (f"`sp={name}`", spread(mine, 2), spread([a / b for a, b in zip(mine, seconds["none"], strict=True)], 2))
        for name, mine in seconds.items()
    ]
    yield table(("Two ranks", "Step, s", "Over data parallelism"), lines)


def memory(setup: Setup) -> Iterator[str]:
    """On CPU ranks whatever the device, since it counts the bytes of tensors."""
    (pair,) = rows.batches(rows.SQUALITY.rows(setup), 1, 1)[1]
    with narrow(replace(setup, device="cpu")) as small:
        (alone,) = _peaks(small, "simpo", [pair], 1, ["none"])
        lines: list[tuple[str, ...]] = [("1", f"{alone / 2**20:.0f}", "")]
        for degree in (2, 4):
            peaks = _peaks(small, "simpo", [pair], degree, ["zigzag", "ulysses"])
            lines.append((str(degree), *(f"{peak / 2**20:.0f} ({peak / alone:.3f})" for peak in peaks)))
        yield table(("Degree", "zigzag, MiB a rank", "Ulysses, MiB a rank"), lines)

        ids = random.Random(0).choices(pair["prompt_ids"], k=max(_LENGTHS))
        sequences = [{"prompt_ids": ids[: n - n // 4], "completion_ids": ids[: n // 4]} for n in _LENGTHS]
        peaks = _peaks(small, "sft", sequences, 1, ["none"])
    by_length = [(f"{n:,}", f"{p / 2**20:,.0f}", f"{p / n / 1024:.1f}") for n, p in zip(_LENGTHS, peaks, strict=True)]
    yield table(("Tokens, a quarter of them trained", "MiB", "KiB a token"), by_length)


def _peaks(setup: Setup, algo: str, alone: Sequence[Row], degree: int, variants: Sequence[str]) -> list[int]:
    """The largest rank's activations, for each row on its own under each variant."""
    from benchmarks.activations import peak_of_first_row
    from framework.testing import Ranks

    peaks = []
    with Ranks(degree, timeout_seconds=1800) as ranks:
        for row, variant in ((row, variant) for row in alone for variant in variants):
            with tempfile.TemporaryDirectory() as folder:
                arguments = ours.arguments(setup, Work(algo, [[row]]), Path(folder))
                settings = [*arguments, f"sp={variant}", f"model.head_chunk_tokens={_HEAD_CHUNK}"]
                peaks.append(max(ranks.run(peak_of_first_row, settings)))
    return peaks


@contextmanager
def narrow(setup: Setup) -> Iterator[Setup]:
    """Random weights, with the model's own heads, vocabulary and proportions."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    quiet_weight_bars()
    config = AutoConfig.from_pretrained(setup.model)
    for name in ("hidden_size", "intermediate_size", "head_dim"):
        if getattr(config, name, None):
            setattr(config, name, getattr(config, name) // _NARROWER)
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:_LAYERS]
    config.num_hidden_layers, config.max_position_embeddings = _LAYERS, max(_LENGTHS)
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        AutoTokenizer.from_pretrained(setup.model).save_pretrained(folder)
        yield replace(setup, model=folder)
