"""What a run has made of its model's tokenizer, stored because the files that it came from can change."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from framework.config.data import DataConfig
from framework.data.tokenize.scoring import SCORING
from framework.data.tokenize.vocabulary import Vocabulary, load_vocabulary


def stored_vocabulary(vocabulary: Vocabulary) -> dict[str, Any]:
    """The manifest's `vocabulary`, which the first release did not write."""
    tokenizer = vocabulary.tokenizer
    return {
        "chat_template": tokenizer.chat_template,
        "added_tokens": tokenizer.convert_ids_to_tokens(list(vocabulary.added_ids)),
        "stop_ids": vocabulary.stop_ids,
    } | {key: value for key, value in tokenizer.init_kwargs.items() if key == SCORING}


def restored_vocabulary(stored: Mapping[str, Any], model_path: str, data: DataConfig) -> Vocabulary:
    """The model's vocabulary with the stored template and tokens. Nothing is read from `data.chat_template`."""
    template = stored["chat_template"]
    inline = template if isinstance(template, str) and ("{{" in template or "{%" in template) else None
    tokens = [*data.special_tokens, *stored["added_tokens"]]
    vocabulary = load_vocabulary(model_path, replace(data, chat_template=inline, special_tokens=tokens))
    vocabulary.tokenizer.chat_template = template
    if SCORING in stored:
        vocabulary.tokenizer.init_kwargs[SCORING] = stored[SCORING]
    return replace(vocabulary, stop_ids=tuple(stored["stop_ids"]))
