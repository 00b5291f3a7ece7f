"""Trains one model with Longrein and with TRL, and makes the table and the figure of docs/results.md.

python -m benchmarks.learning data runs/learning --jobs 2

For a seed, both trainers get the same rows in the same order, the same first weights and the same settings. Each
tokenizes and samples for itself. Stock transformers then judges both models on held-out rows. A finished trial is kept
in the output folder, and is not run again. The figure needs matplotlib.
"""

import argparse
import json
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from itertools import accumulate, product
from pathlib import Path
from typing import Any

import framework
from benchmarks.lessons import LESSONS, MODEL, NEW_TOKENS, Lesson, last_number
from benchmarks.trial import SAMPLES, Row, spread, table
from framework.report.run_folder import RunFolder
from framework.system.libraries import quiet_libraries, quiet_prints, quiet_weight_bars

TRAINERS = "Longrein", "TRL"


@dataclass(frozen=True)
class Result:
    """What one trainer made of one lesson, with one seed."""

    curve: list[float]  # each step's loss, or online its mean reward
    seconds: list[float]  # of each step
    before: float
    after: float


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of benchmarks.public_data")
    parser.add_argument("output", type=Path)
    parser.add_argument("--only", nargs="+", choices=LESSONS, default=list(LESSONS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="trials at a time, which share the cores equally")
    given = parser.parse_args()
    given.output.mkdir(parents=True, exist_ok=True)
    os.environ["OMP_NUM_THREADS"] = str(max(len(os.sched_getaffinity(0)) // given.jobs, 1))
    # Both trainers get huge pages and keep what they free, so that the times are not those of page faults.
    os.environ |= {"THP_MEM_ALLOC_ENABLE": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}

    trials = list(product(range(given.seeds), given.only, TRAINERS))
    with ProcessPoolExecutor(given.jobs, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        started = [pool.submit(_trial, seed, algo, name, given.data, given.output) for seed, algo, name in trials]
        results: dict[str, dict[str, list[Result]]] = {algo: {name: [] for name in TRAINERS} for algo in given.only}
        for (_, algo, trainer), future in zip(trials, started, strict=True):
            results[algo][trainer].append(future.result())
    header = "Run", "Held-out measure", "Before", *TRAINERS, "Largest gap of the curves", "Speed over TRL's"
    print(table(header, [_line(LESSONS[algo], *own.values()) for algo, own in results.items()]))
    _draw(results, given.output / "results.svg")


def _trial(seed: int, algo: str, trainer: str, data: Path, output: Path) -> Result:
    file, lesson = output / f"{algo}-{seed}-{trainer}.json", LESSONS[algo]
    if file.exists():
        return Result(**json.loads(file.read_text()))
    quiet_libraries()
    quiet_weight_bars()
    rows, held_out = lesson.rows(data)
    rows = random.Random(seed).sample(rows, lesson.steps * lesson.batch_size)
    with tempfile.TemporaryDirectory(dir=output) as name, quiet_prints():
        folder = Path(name)
        start = _classifier(seed, folder / "start") if algo == "reward" else MODEL
        curve, seconds = (_with_trl if trainer == "TRL" else _with_longrein)(algo, start, rows, seed, folder / "run")
        result = Result(curve, seconds, *lesson.judge(start, str(folder / "run/final"), held_out))
    file.write_text(json.dumps(asdict(result)))
    return result


def _classifier(seed: int, folder: Path) -> str:
    """The model with a new score, so that both trainers begin from the same one."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer, set_seed

    set_seed(seed)
    # The model pads with its EOS, and the stock class would then read the score a token early.
    tokenizer = AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    model = AutoModelForSequenceClassification.from_pretrained(
        MODEL, num_labels=1, pad_token_id=tokenizer.pad_token_id, dtype="float32"
    )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def _with_longrein(algo: str, start: str, rows: list[Row], seed: int, run: Path) -> tuple[list[float], list[float]]:
    lesson, online = LESSONS[algo], algo == "grpo"
    words = [f"algo={algo}", "sampler=sequential", "schedule=constant", "launcher.nproc=1", "checkpoint.at_end=false"]
    words += ["data.chat=false", "model.dtype=float32", "model.gradient_checkpointing=false"]
    words += [f"optim.lr={lesson.lr}", f"train.batch_size={lesson.batch_size}", f"train.seed={seed}"]
    words += ["reference=live"] * (algo == "dpo")  # as TRL's is, so that the steps' time holds it
    words += [f"algo.num_generations={SAMPLES}", f"generation.max_new_tokens={NEW_TOKENS}"] * online
    paths = {"model.path": start, "run.dir": str(run)}
    framework.run(*words, paths, train_dataset=rows, reward_funcs=last_number if online else None)
    steps = list(RunFolder(run).read("metrics.jsonl"))
    return [step["reward" if online else "loss"] for step in steps], [step["step_seconds"] for step in steps]


def _with_trl(algo: str, start: str, rows: list[Row], seed: int, run: Path) -> tuple[list[float], list[float]]:
    import trl
    from datasets import Dataset, disable_progress_bars
    from transformers import TrainerCallback

    disable_progress_bars()
    lesson, online, seconds = LESSONS[algo], algo == "grpo", []

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.began = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            seconds.append(time.perf_counter() - self.began)

    sampling = {"num_generations": SAMPLES, "max_completion_length": NEW_TOKENS, "shuffle_dataset": False}
    trainers: dict[str, tuple[Any, Any, dict[str, Any]]] = {
        "sft": (trl.SFTTrainer, trl.SFTConfig, {"max_length": None, "padding_free": True}),
        "dpo": (trl.DPOTrainer, trl.DPOConfig, {}),
        "reward": (trl.RewardTrainer, trl.RewardConfig, {}),
        "grpo": (trl.GRPOTrainer, trl.GRPOConfig, {"loss_type": "grpo", **sampling}),
    }
    kind, config, own = trainers[algo]
    settings = config(
        output_dir=str(run),
        seed=seed,
        max_steps=lesson.steps,
        per_device_train_batch_size=lesson.micro_batch,
        gradient_accumulation_steps=lesson.batch_size * (SAMPLES if online else 1) // lesson.micro_batch,
        learning_rate=lesson.lr,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        train_sampling_strategy="sequential",
        gradient_checkpointing=False,
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **own,
    )
    rewards = {"reward_funcs": last_number} if online else {}
    trainer = kind(start, args=settings, train_dataset=Dataset.from_list(rows), callbacks=[Clock()], **rewards)
    trainer.train()
    trainer.save_model(str(run / "final"))
    return [step["reward" if online else "loss"] for step in trainer.state.log_history[: lesson.steps]], seconds


def _line(lesson: Lesson, ours: list[Result], theirs: list[Result]) -> list[str]:
    seeds = list(zip(ours, theirs, strict=True))
    gap = max(abs(a - b) for mine, other in seeds for a, b in zip(mine.curve, other.curve, strict=True))
    speeds = [sum(other.seconds) / sum(mine.seconds) for mine, other in seeds]
    before = f"{statistics.fmean(result.before for result in ours):.3f}"
    after = [", ".join(f"{result.after:.3f}" for result in own) for own in (ours, theirs)]
    return [lesson.title, lesson.measure, before, *after, f"{gap:.1g}", spread(speeds, 1)]


def _draw(results: dict[str, dict[str, list[Result]]], file: Path) -> None:
    """Each lesson's curves as means over the seeds, by step and by time."""
    import numpy as np
    from matplotlib import pyplot

    pyplot.rcParams |= {"svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}
    figure, panels = pyplot.subplots(2, len(results), figsize=(3 * len(results), 5.2), sharey="col", squeeze=False)
    for (by_step, by_time), (algo, trainers) in zip(panels.T, results.items(), strict=True):
        for (name, seeds), style in zip(trainers.items(), ("C0-", "C1--"), strict=True):
            curves = np.array([result.curve for result in seeds])
            minutes = np.mean([list(accumulate(result.seconds)) for result in seeds], 0) / 60
            for axes, places in ((by_step, range(1, len(minutes) + 1)), (by_time, minutes)):
                axes.plot(places, curves.mean(0), style, label=name)
                axes.fill_between(places, curves.min(0), curves.max(0), color=style[:2], alpha=0.12, linewidth=0)
        measure = "training reward" if algo == "grpo" else "training loss"
        by_step.set(title=LESSONS[algo].title, xlabel="step", ylabel=measure)
        by_step.locator_params("x", integer=True)
        by_time.set(xlabel="minutes", ylabel=measure)
    panels[0, 0].legend(frameon=False)
    figure.tight_layout()
    figure.savefig(file, metadata={"Date": None})


if __name__ == "__main__":
    main()
