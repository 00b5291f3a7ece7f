"""The tokenized rows of each measurement: from public data where it is given, or else generated at its lengths."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import distribution

from benchmarks.trial import Row, Setup, shared_tokens
from framework.config.data import DataConfig
from framework.data.dataset import DataNeeds, prepare_data
from framework.data.example import Example, RowKind
from framework.data.tokenize.vocabulary import load_vocabulary

_SIDES = {"pairs": ("chosen_ids", "rejected_ids"), "completions": ("completion_ids",), "prompts": ()}
_GENERATED_ROWS = 400
_WARM_UP_TOKENS = 32


@dataclass(frozen=True)
class Corpus:
    file: str  # inside the folder of --data
    kind: RowKind
    # Median and log-normal deviation of the lengths.
    prompt: tuple[int, float]
    side: tuple[int, float] = (0, 0.0)

    def rows(self, setup: Setup) -> list[Row]:
        vocabulary, names = load_vocabulary(setup.model, DataConfig()), _SIDES[self.kind]
        if setup.data is None:
            draw, tokens = random.Random(0), range(len(vocabulary.tokenizer) // 10, len(vocabulary.tokenizer) // 2)
            lengths = {"prompt_ids": self.prompt} | dict.fromkeys(names, self.side)
            return [
                {
                    name: draw.choices(tokens, k=max(round(median * draw.lognormvariate(0, deviation)), 1))
                    for name, (median, deviation) in lengths.items()
                }
                for _ in range(_GENERATED_ROWS)
            ]
        data = DataConfig(path=str(setup.data / self.file if setup.data.is_dir() else setup.data))
        return list(map(as_row, prepare_data(data, vocabulary, DataNeeds(self.kind, None), quiet=True).train))


QA_FEEDBACK = Corpus("qa-feedback/pairs.jsonl", "pairs", (677, 0.46), (98, 0.46))
SELF_INSTRUCT = Corpus("self-instruct/alpaca.json", "completions", (60, 0.53), (43, 1.35))
SQUALITY = Corpus("squality/pairs.jsonl", "pairs", (7059, 0.14), (230, 0.6))
LONG_PROMPTS = Corpus("qa-feedback/pairs.jsonl", "prompts", (512, 0.0))
SHORT_PROMPTS = Corpus("gsm8k/test.jsonl", "prompts", (64, 0.0))


def trl_template(name: str) -> str:
    """The path of a chat template that TRL ships, which the first release cannot find by its name."""
    return str(distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja"))


def as_row(example: Example) -> Row:
    names = next(names for names in _SIDES.values() if len(names) == len(example.continuations))
    sides = {name: side.ids.tolist() for name, side in zip(names, example.continuations, strict=True)}
    return {"prompt_ids": example.prompt.tolist()} | sides


def of_length(rows: Sequence[Row], tokens: int, count: int, whole: bool) -> list[Row]:
    """Prompts of that many tokens: as nearly whole as there are, or else cut mid-text, so that samples run on."""
    prompts = [row["prompt_ids"] for row in rows if len(row["prompt_ids"]) >= tokens]
    prompts.sort(key=len, reverse=not whole)
    return [{"prompt_ids": prompt[:tokens]} for prompt in prompts[:count]]


def batches(rows: Sequence[Row], steps: int, size: int) -> list[list[Row]]:
    """A short warm-up, and then rows from evenly spaced quantiles of length, dealt so that the steps are alike."""
    count = steps * size
    if len(rows) < count:
        raise SystemExit(f"{steps} steps of {size} rows need {count} rows, and the data has {len(rows)} that fit")
    ranked = sorted(rows, key=lambda row: shared_tokens([row]))
    dealt: list[list[Row]] = [[] for _ in range(steps)]
    for index in range(count):
        turn, place = divmod(index, steps)
        dealt[-1 - place if turn % 2 else place].append(ranked[(2 * index + 1) * len(ranked) // (2 * count)])
    for batch in dealt:
        random.Random(0).shuffle(batch)
    return [warm_up(dealt[0]), *dealt]


def warm_up(batch: Sequence[Row]) -> list[Row]:
    return [{name: ids[:_WARM_UP_TOKENS] for name, ids in row.items()} for row in batch]
