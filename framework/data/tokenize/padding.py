"""The padding token of a reward model.

The stock classifier reads the last token that is not padding. So padding must be a token that ends no sequence, which
rules out the EOS that many tokenizers pad with.
"""

import copy
from dataclasses import replace

from framework.data.tokenize.vocabulary import Vocabulary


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
