"""What `benchmarks.learning` teaches: rows of public data, settings, and judges that use only stock transformers."""

import json
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.public_data import calculations
from benchmarks.trial import Row

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 12
Split = tuple[list[Row], list[Row]]  # for training, and held out


@dataclass(frozen=True)
class Lesson:
    title: str
    measure: str
    rows: Callable[[Path], Split]
    judge: Callable[[str, str, list[Row]], tuple[float, float]]  # the measure of the first model and of the last
    steps: int
    batch_size: int
    lr: float
    micro_batch: int  # TRL's


def last_number(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    """1 if a reply's last number is the answer."""
    numbers = (re.findall(r"\d+", reply[-1]["content"]) for reply in completions)
    return [float(found[-1:] == [right]) for found, right in zip(numbers, answer, strict=True)]


def _read(file: Path) -> list[Row]:
    return list(map(json.loads, file.read_text().splitlines()))


def _solutions(data: Path) -> Split:
    train, test = (
        [{"prompt": f"Q: {row['question']}\nA:", "completion": f" {row['answer']}"} for row in _read(data / name)]
        for name in ("gsm8k/train.jsonl", "gsm8k/test.jsonl")
    )
    return train, test[:24]


def _pairs(data: Path) -> Split:
    rows = [
        {"prompt": f"Q: {row['question']}\nA:", "chosen": f" {row['chosen']}", "rejected": f" {row['rejected']}"}
        for row in _read(data / "truthfulqa/pairs.jsonl")
    ]
    random.Random(0).shuffle(rows)
    return rows[128:], rows[:128]


def _calculations(data: Path) -> Split:
    rows = [
        {"prompt": [{"role": "user", "content": row["question"]}], "answer": row["answer"]}
        for row in calculations(_read(data / "gsm8k/train.jsonl"))
    ]
    random.Random(0).shuffle(rows)
    return rows[128:], rows[:128]


def _outputs(path: str, rows: Sequence[Row], sides: Sequence[str], scores: bool = False) -> list[list[Any]]:
    """For each side of each row, with its EOS: the tokens' log-probs, or else a classifier's score."""
    import torch
    from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = (AutoModelForSequenceClassification if scores else AutoModelForCausalLM).from_pretrained(
        path, dtype="float32"
    )

    @torch.no_grad()
    def of(row: Row) -> list[Any]:
        batch = tokenizer([row["prompt"] + row[side] + tokenizer.eos_token for side in sides], padding=True)
        ids, ends = torch.tensor(batch["input_ids"]), list(map(sum, batch["attention_mask"]))
        start = len(tokenizer.encode(row["prompt"]))
        states = [own[:end] for own, end in zip(model.model(ids).last_hidden_state, ends, strict=True)]
        if scores:
            return [model.score(own[-1]) for own in states]
        return [
            model.lm_head(own[start - 1 : -1]).log_softmax(-1).gather(1, tokens[start : len(own), None])[:, 0]
            for own, tokens in zip(states, ids, strict=True)
        ]

    return list(map(of, rows))


def _margins(path: str, rows: Sequence[Row], scores: bool = False) -> list[float]:
    sides = _outputs(path, rows, ["chosen", "rejected"], scores)
    return [float(chosen.sum() - rejected.sum()) for chosen, rejected in sides]


def _loss(path: str, rows: list[Row]) -> float:
    return -fmean(logp for (logps,) in _outputs(path, rows, ["completion"]) for logp in logps.tolist())


def _preferred(start: str, trained: str, rows: list[Row]) -> tuple[float, float]:
    """The share of pairs whose chosen side has gained on the rejected one. At the start all tie, which counts half."""
    return 0.5, fmean(a > b for a, b in zip(_margins(trained, rows), _margins(start, rows), strict=True))


def _ranked(path: str, rows: list[Row]) -> float:
    return fmean(margin > 0 for margin in _margins(path, rows, scores=True))


def _solved(path: str, rows: list[Row]) -> float:
    from transformers import pipeline

    chat = pipeline("text-generation", path, dtype="float32", device="cpu")
    chat.tokenizer.padding_side = "left"
    replies = chat([row["prompt"] for row in rows], max_new_tokens=NEW_TOKENS, do_sample=False, batch_size=64)
    return fmean(last_number([reply["generated_text"] for (reply,) in replies], [row["answer"] for row in rows]))


def _of_both(measure: Callable[[str, list[Row]], float]) -> Callable[[str, str, list[Row]], tuple[float, float]]:
    return lambda start, trained, rows: (measure(start, rows), measure(trained, rows))


LESSONS = {
    "sft": Lesson("SFT", "loss", _solutions, _of_both(_loss), steps=10, batch_size=4, lr=1e-4, micro_batch=4),
    "dpo": Lesson("DPO", "accuracy", _pairs, _preferred, steps=20, batch_size=16, lr=1e-5, micro_batch=4),
    "reward": Lesson(
        "Reward model", "accuracy", _pairs, _of_both(_ranked), steps=20, batch_size=16, lr=5e-5, micro_batch=4
    ),
    "grpo": Lesson(
        "GRPO", "right answers", _calculations, _of_both(_solved), steps=12, batch_size=4, lr=1e-5, micro_batch=32
    ),
}
