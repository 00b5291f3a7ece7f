"""Runs one case of the parity table, and the same steps in the reference.

An `algo` here is an algorithm's name, or that of a loss in `tests/drawn/probes.py`.
"""

import json
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from unittest import mock

from framework.testing import Ranks, assert_close, tiny_rows, train
from tests import reference

KINDS = {"sft": "completions", "kto": "labelled"} | dict.fromkeys(reference.ONLINE, "prompts")
GROUP = 4
_PROBES = {"pairs_probe": "dpo", "rollouts_probe": "grpo"}  # with the algorithm whose loss each replaces
_WEIGHTS = [0.5, 2.0, 1.25, 0.75, 3.0]


def rows_for(algo):
    if algo in _PROBES:
        return tiny_rows(KINDS.get(_PROBES[algo], "pairs"), weight=_WEIGHTS)
    return tiny_rows(KINDS.get(algo, "pairs"))


def check(ranks, model, folder, algo, layout="", options=None, rows=None, lr=0.05, lora=False, evaluate=False, **how):
    """Two steps: four rows and then the two that are left; or, online, two passes over one generation.

    The run saves no checkpoint and no report. `how` goes to `reference.train`, and its `stock` is the model to train.
    """
    rows, options = rows or rows_for(algo), options or {}
    overrides = [*_choosing(algo, options), f"optim.lr={lr}", "checkpoint.at_end=false"]
    if _is_online(algo):
        overrides += [f"algo.num_generations={GROUP}", "algo.num_iterations=2", "generation.temperature=0.8"]
        overrides.append("algo.routing_replay=false")  # the reference's routers choose afresh in the second pass
    if lora:
        overrides.append("peft=lora")
    eval_rows = rows[1:] if evaluate and not _is_online(algo) else None
    if eval_rows:
        folder.mkdir(exist_ok=True)
        (folder / "eval.jsonl").write_text("".join(json.dumps(row) + "\n" for row in eval_rows))
        # A statistic is taken over a batch, so there the reference's one batch must be ours too.
        size = 5 if algo in ("kto", "pairs_probe") else 2
        overrides += [f"data.eval_path={folder / 'eval.jsonl'}", f"eval.batch_size={size}"]
    actual = train(_WithoutReport(ranks), model, rows, folder, *overrides, *layout.split())

    batches = [_samples(folder / "run", rows)] * 2 if _is_online(algo) else [rows[:4], rows[4:]]
    case = {"algo": algo, "options": options, "batches": batches, "lr": lr, "lora": lora, "eval_rows": eval_rows}
    expected = _expected(model, **case, **how) if how else _shared(model, _stamp(model), json.dumps(case))
    assert_close(actual, expected)
    return actual, expected


def _is_online(algo):
    return _PROBES.get(algo, algo) in reference.ONLINE


def _choosing(algo, options):
    if algo not in _PROBES:
        return [f"algo={algo}", *(f"algo.{key}={value}" for key, value in options.items())]
    loss = f"algo.loss='{Path(__file__).parent / 'drawn/probes.py'}:{algo}'"
    return [f"algo={_PROBES[algo]}", loss, *(f"algo.params.{key}={value}" for key, value in options.items())]


def _samples(run, rows):
    """The first step's rollouts, each with its row's columns, and with only the fields that the reference believes."""
    believed = "prompt_ids", "completion_ids", "reward", "group"
    lines = reference.read_rollouts(run, GROUP)[1]
    return [rows[line["row"]] | {name: line[name] for name in believed} for line in lines]


def _expected(model, algo, options, batches, lr, lora, stock=None, **how):
    stock = stock or reference.load(model)
    stock = reference.with_lora(stock) if lora is True else stock
    if not _is_online(algo):
        loss = reference.pairs_probe if algo in _PROBES else reference.OFFLINE[algo]
        return reference.train(stock, partial(loss, **options), batches, lr, **how)
    if algo == "dapo":
        options = {"mask_truncated_completions": True} | options
    loss = reference.RolloutsProbe if algo in _PROBES else reference.Online
    return reference.train(stock, loss(algo, temperature=0.8, **options), batches, lr, generates={1}, **how)


@cache
def _shared(model, _stamp, case):
    """The reference's update, computed once for all the layouts that have the same model, rows and samples."""
    return _expected(model, **json.loads(case))


def _stamp(model):
    return tuple((file.name, file.stat().st_mtime_ns) for file in sorted(model.iterdir()))


@dataclass(frozen=True)
class _WithoutReport:
    """Ranks whose runs write no report.html."""

    ranks: Ranks

    def run(self, function, *arguments):
        return self.ranks.run(_without_report, function, *arguments)


def _without_report(function, *arguments):
    with mock.patch("framework.tasks.train.write_run_report", return_value=None):
        return function(*arguments)
