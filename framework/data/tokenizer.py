"""The tokenizer that a run trains with and saves."""

from dataclasses import dataclass
from typing import Any

from framework.config.data import DataConfig


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Any  # a transformers tokenizer, with the user's template and added tokens applied
    stop_ids: tuple[int, ...]  # every token that ends a generation
    added_ids: tuple[int, ...] = ()  # tokens that the user added, whose embeddings are untrained


def load_vocabulary(model_path: str, data: DataConfig) -> Vocabulary:
    raise NotImplementedError
