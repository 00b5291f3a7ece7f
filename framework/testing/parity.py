"""Short training runs, and the comparison of their updates.

A run is two steps of plain SGD without clipping, because Adam and clipping would both hide a wrong scale.
"""

import json
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors.torch import load_file
from torch import Tensor

from framework.cli.compose import compose
from framework.config import Config
from framework.testing import tiny
from framework.testing.ranks import Ranks
from framework.training.lockstep import Lockstep
from framework.training.objective import Objective

# The layouts to check, as (ranks, overrides). They cover SP, SP with DP, ZeRO-3, shared prompts, one pack and many.
LAYOUTS: tuple[tuple[int, tuple[str, ...]], ...] = (
    (2, ("sp=zigzag", "zero=stage3")),
    (4, ("sp=ulysses", "sp.degree=2", "train.micro_tokens=16")),
)
# The layout that the others must equal: one rank, and one row at a time.
_BASELINE = (1, ("zero=stage0", "collator=packed", "train.micro_tokens=1"))
_PLAIN = (
    "optim=sgd",
    "optim.lr=0.05",
    "optim.max_grad_norm=0",
    "schedule=constant",
    "sampler=sequential",
    "train.steps=2",
    "train.batch_size=4",
    "model.dtype=float32",
    "model.gradient_checkpointing=false",
    "zero.persistence_threshold=0",  # or a tiny model is never sharded
    "zero.bucket_size=200",  # and ZeRO-3's limits with it, or a tiny model's weights are never released or prefetched
)
_ONLINE = "generation.max_new_tokens=13", f"reward.functions=['{tiny.__file__}:tiny_reward']"
# Metrics that may differ between layouts.
_MEASUREMENTS = {
    "step_seconds",
    "peak_memory_bytes",
    "tokens",
    "images",
    "flops",
    "mfu",
    "sp_bytes_sent",
    "sampling/sampling_logp_difference/mean",
}


@dataclass(frozen=True)
class Update:
    """What a run logged, and how it moved the weights."""

    metrics: list[dict[str, float]]  # one line for each step
    change: Mapping[str, Tensor]  # each saved weight less its starting value; for an adapter, its weights


def train(ranks: Ranks, model: Path, rows: Sequence[Mapping[str, Any]], folder: Path, *overrides: str) -> Update:
    """Trains `model` on `rows` and gives the update. The run, with its metrics and `final/`, is in `folder / "run"`."""
    folder.mkdir(parents=True, exist_ok=True)
    data, run = folder / "rows.jsonl", folder / "run"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    paths = f"model.path='{model}'", f"data.path='{data}'", f"run.dir='{run}'"
    config = compose([*_PLAIN, *_ONLINE, *paths, *overrides])
    ranks.run(_run, config if Objective.load(config.algo).online else compose([*_PLAIN, *paths, *overrides]))
    return update_of(model, run)


def update_of(model: Path, run: Path) -> Update:
    """What the finished run in that folder has made of the model."""
    metrics = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    before, after = _weights(model), _weights(run / "final")
    if (model / "adapter_config.json").exists():
        before = {}
    # An embedding that has grown has nothing to be compared with.
    before = {name: value for name, value in before.items() if name in after and value.shape == after[name].shape}
    return Update(metrics, {name: value.float() - before.get(name, 0) for name, value in after.items()})


def assert_close(actual: Update, expected: Update, tolerance: float = 1e-4) -> None:
    """Asserts that each expected metric, and each weight's change, is matched to a relative tolerance."""
    assert len(actual.metrics) == len(expected.metrics)
    for step, (ours, theirs) in enumerate(zip(actual.metrics, expected.metrics, strict=True), 1):
        for name in (name for name in theirs if name not in _MEASUREMENTS and not name.startswith("time/")):
            assert name in ours, f"step {step} does not log {name}"
            # A mean of terms near 1 that cancel, such as a first loss on rollouts, is zero only to their rounding.
            allowed = tolerance * max(abs(theirs[name]), 0.05)
            assert abs(ours[name] - theirs[name]) <= allowed, f"step {step}: {name} {ours[name]}, not {theirs[name]}"

    assert not (odd := actual.change.keys() ^ expected.change.keys()), f"only one of the two has {sorted(odd)}"
    whole = torch.stack([change.norm() for change in expected.change.values()]).norm()
    errors = {name: (actual.change[name] - change).norm() for name, change in expected.change.items()}
    assert whole > 0, "the expected update is zero, so it proves nothing"
    assert (off := torch.stack(list(errors.values())).norm() / whole) <= tolerance, f"the update is off by {off:.2g}"
    for name, change in expected.change.items():
        # A change far below the others is mostly the rounding of the weight that it was added to.
        assert (off := errors[name] / max(change.norm(), 0.05 * whole)) <= tolerance, f"{name} is off by {off:.2g}"


def assert_same_update(
    *overrides: str,
    columns: Mapping[str, list[Any]] | None = None,
    layouts: Sequence[tuple[int, Sequence[str]]] = LAYOUTS,
) -> None:
    """Proves that a run with these overrides makes the same update in each layout as on one rank, row by row.

    `columns` gives values for the columns that the loss or the reward reads.
    """
    rows = tiny.tiny_rows(Objective.load(compose(overrides).algo).kind, **(columns or {}))
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="longrein-parity-")))
        stack.enter_context(mock.patch.dict(os.environ, LONGREIN_CACHE=str(folder / "cache")))
        model, updates = tiny.tiny_model(folder / "model"), []
        for index, (count, layout) in enumerate([_BASELINE, *layouts]):
            with Ranks(count) as ranks:
                updates.append(train(ranks, model, rows, folder / str(index), *overrides, *layout))
            try:
                assert_close(updates[-1], updates[0])
            except AssertionError as error:
                raise AssertionError(f"on {count} ranks with {' '.join(layout)}: {error}") from None


def _run(config: Config) -> Any:
    from framework.tasks.rank import checked_job, run_connected

    with comparing_collectives():
        return run_connected(checked_job(config, torch.distributed.get_world_size(), quiet=True), torch.device("cpu"))


@contextmanager
def comparing_collectives() -> Iterator[None]:
    """Inside, a run compares its ranks' collectives before each update, as it always does their hooks."""
    with ExitStack() as stack:

        def listing(*arguments: Any) -> Lockstep:
            lockstep = Lockstep(*arguments)
            stack.enter_context(lockstep.with_collectives())
            return lockstep

        stack.enter_context(mock.patch("framework.training.engine.Lockstep", listing))
        yield


def _weights(folder: Path) -> dict[str, Tensor]:
    return {name: value for file in sorted(folder.glob("*.safetensors")) for name, value in load_file(file).items()}
