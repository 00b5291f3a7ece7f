"""What a reward model's tokenizer is saved with: a padding token, and how the model's rows were rendered.

The stock classifier reads the last token that is not padding. So padding must be a token that ends no sequence, which
rules out the EOS that many tokenizers pad with.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from framework.config.data import DataConfig
from framework.data.tokenize.vocabulary import Vocabulary

SCORING = "longrein_scoring"  # the key in tokenizer_config.json


def note_scoring(tokenizer: Any, data: DataConfig, shapes: Sequence[str]) -> None:
    """Keeps in the tokenizer the `data` settings with which a sample reads as the training rows of `shapes` did."""
    forms = {shape.rpartition(" (")[2] for shape in shapes}
    tokenizer.init_kwargs[SCORING] = {
        "chat": "chat template)" in forms and "plain text)" not in forms,
        "system_prompt": data.system_prompt,
        "chat_template_kwargs": data.chat_template_kwargs,
        "date": data.date,
        "special_tokens": data.special_tokens,
    }


def scoring_settings(tokenizer: Any) -> DataConfig:
    """The settings that `note_scoring` kept. Any other model has the defaults."""
    noted = tokenizer.init_kwargs.get(SCORING, {})
    return DataConfig(**noted | {"chat": noted.get("chat") or "auto"})


def score_padding(vocabulary: Vocabulary) -> int | None:
    """A special token that neither stops a text nor is written by the chat template, if the tokenizer has one."""
    tokenizer = vocabulary.tokenizer
    template, rows = str(tokenizer.chat_template or ""), max(vocabulary.embeddings, *vocabulary.added_ids, 0)
    special = {number: token.content for number, token in tokenizer.added_tokens_decoder.items() if token.special}
    taken = {*vocabulary.stop_ids, tokenizer.eos_token_id}
    free = [
        number for number, text in special.items() if number not in taken and text not in template and number < rows
    ]
    own = [number for number in (tokenizer.pad_token_id, tokenizer.unk_token_id) if number in free]
    return next(iter(own + free), None)


def with_score_padding(vocabulary: Vocabulary) -> Vocabulary:
    """The vocabulary with that token as its padding. With none, the stock class takes one sequence at a time."""
    tokenizer, number = copy.deepcopy(vocabulary.tokenizer), score_padding(vocabulary)
    tokenizer.pad_token = None if number is None else tokenizer.convert_ids_to_tokens(number)
    return replace(vocabulary, tokenizer=tokenizer)
