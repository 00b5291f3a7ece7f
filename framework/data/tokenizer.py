"""The tokenizer that a run trains with and saves."""

from dataclasses import dataclass
from typing import Any

from framework.config.data import DataConfig
from framework.errors import UserError, first_line


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Any  # a transformers tokenizer, with the user's template and added tokens applied
    stop_ids: tuple[int, ...]  # every token that ends a generation
    added_ids: tuple[int, ...] = ()  # tokens that the user added, whose embeddings are untrained


def load_vocabulary(model_path: str, data: DataConfig) -> Vocabulary:
    from transformers import AutoTokenizer, GenerationConfig

    try:
        tokenizer = AutoTokenizer.from_pretrained(model_path)
    except (OSError, ValueError) as error:
        raise UserError(f"model.path={model_path} cannot be loaded: {first_line(error)}") from error
    try:
        declared = GenerationConfig.from_pretrained(model_path).eos_token_id
    except OSError:
        declared = None
    stops = [tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])]
    return Vocabulary(tokenizer, tuple(dict.fromkeys(stop for stop in stops if stop is not None)))
