"""Prepared data: examples by index."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from framework.config.data import DataConfig
from framework.data.example import Continuation, Example, RowKind
from framework.data.tokenizer import Vocabulary


@dataclass(frozen=True)
class Demand:
    """What the objective and the model ask of the data."""

    kind: RowKind
    context: int | None  # the model's, which is the default of data.max_length
    reserve: int = 0  # tokens that generation will add to a prompt
    numeric_columns: tuple[str, ...] = ()  # columns that the loss reads: a finite number in every row


class Dataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Example: ...

    @property
    def longest(self) -> int:
        """The most tokens in one example: its prompt once, and all of its continuations."""

    @property
    def longest_sequence(self) -> int:
        """The most tokens in a prompt and one of its continuations."""

    @property
    def fingerprint(self) -> str:
        """Changes whenever the examples do."""


@dataclass(frozen=True)
class Splits:
    train: Dataset
    eval: Mapping[str, Dataset]  # a lone evaluation set has the name ""


def prepare_data(data: DataConfig, vocabulary: Vocabulary, demand: Demand, quiet: bool = False) -> Splits:
    def load(path: str | None) -> Dataset:
        if path is None:
            from framework.data.demo import demo_rows

            rows = demo_rows(demand.kind)
        else:
            rows = [json.loads(line) for line in Path(path).read_text().splitlines() if line.strip()]
        return _InMemory([_example(index, row, vocabulary.tokenizer, demand) for index, row in enumerate(rows)])

    sets = {"": data.eval_path} if isinstance(data.eval_path, str) else data.eval_path or {}
    return Splits(load(data.path), {name: load(path) for name, path in sets.items()})


class _InMemory(list[Example]):
    @property
    def longest(self) -> int:
        return max(len(e.prompt) + sum(len(c.ids) for c in e.continuations) for e in self)

    @property
    def longest_sequence(self) -> int:
        return max(len(e.prompt) + max((len(c.ids) for c in e.continuations), default=0) for e in self)

    @property
    def fingerprint(self) -> str:
        ids = [[e.prompt.tolist(), *(c.ids.tolist() for c in e.continuations)] for e in self]
        return hashlib.sha256(json.dumps(ids).encode()).hexdigest()


def _example(index: int, row: dict[str, Any], tokenizer: Any, demand: Demand) -> Example:
    prompt = row.get("prompt", row.get("question"))
    if "messages" in row:
        prompt, row = row["messages"][:-1], row | {"completion": row["messages"][-1:]}
    if "prompt_ids" in row:
        prompt_ids = row["prompt_ids"]
    elif isinstance(prompt, list):
        prompt_ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)
    else:
        prompt_ids = tokenizer(prompt)["input_ids"]

    def continuation(name: str, label: bool | None) -> Continuation:
        if f"{name}_ids" in row:
            ids = row[f"{name}_ids"]
        else:
            text = row[name][0]["content"] if isinstance(row[name], list) else row[name]
            ids = [*tokenizer(text, add_special_tokens=False)["input_ids"], tokenizer.eos_token_id]
        return Continuation(np.array(ids, np.int32), np.ones(len(ids), bool), label if labelled else None)

    labelled = demand.kind == "labelled"
    if demand.kind == "prompts":
        return Example(index, np.array(prompt_ids, np.int32), (), row | {"prompt": prompt})
    sides = [("completion", row.get("label"))]
    if "chosen" in row or "chosen_ids" in row:
        sides = [("chosen", True), ("rejected", False)][: 1 if demand.kind == "completions" else 2]
    columns = {name: float(row[name]) for name in demand.numeric_columns}
    return Example(index, np.array(prompt_ids, np.int32), tuple(continuation(*side) for side in sides), columns)
