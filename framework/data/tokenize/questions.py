"""Tells a source of questions with their answers, which needs the chat template, from one of texts to continue."""

import re
from collections.abc import Sequence

from framework.data.tokenize.template import any_of

# Any family's tokens, Llama 2's tag, a transcript's speakers, and a last line that is a label, such as `### Response:`.
_TURNS = r"<\|\w+\|>|\[/INST\]|^(?:Human|Assistant):|(?:^[#\w ]{1,16}|\b(?:A|Answer|Assistant)):\Z"


class Seams:
    """Judges plain rows by the place where prompt and answer meet. `special` are the tokenizer's whole tokens."""

    def __init__(self, special: Sequence[str]) -> None:
        tokens = any_of(token for token in special if not token.isalnum())
        self._marker = re.compile(f"{_TURNS}|{tokens.pattern}", re.MULTILINE)

    def continues(self, prompt: str, sides: Sequence[str]) -> bool:
        """Whether a row was written to be read as one text: it has a blank at the seam, or marks its own turns."""
        blank = prompt[-1].isspace() or any(side[0].isspace() for side in sides)
        return blank or self._marker.search(prompt) is not None
