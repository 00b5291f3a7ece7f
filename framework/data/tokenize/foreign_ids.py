"""Rows that hold both token ids and their text, and say which tokenizer the ids are for."""

import hashlib
import json
from functools import cached_property
from typing import Any

from framework.data.rows.fields import Fields
from framework.data.rows.pretokenized import TOKENIZED_COLUMNS

IDS_FOR = "ids_for"


class OwnIds:
    """Tells a tokenizer's own ids from another's, which would train on other text without an error."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def digest(self) -> str:
        """The value of `ids_for` for this vocabulary and chat template. Saving and loading them keeps it."""
        described = json.dumps([self._tokenizer.get_vocab(), self._tokenizer.chat_template], sort_keys=True)
        return f"tokenizer-{hashlib.sha256(described.encode()).hexdigest()[:16]}"

    def of(self, fields: Fields) -> Fields:
        """The row's columns, less its ids if they are for another tokenizer."""
        mark = fields.values.get(IDS_FOR)
        if isinstance(mark, str) and mark.startswith("tokenizer-"):
            fields.read.add(IDS_FOR)
            for role in TOKENIZED_COLUMNS if mark != self.digest else ():
                fields.hide(role)
        return fields
