"""The environment of `experiment=hotpotqa_search`: a question whose answer takes facts from two of ten pages."""

import re
import string
from collections import Counter
from typing import Any

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_CLOSED_ANSWERS = (["yes"], ["no"])


class Library:
    """The pages that come with a row of HotpotQA (Yang et al., 2018), which the model sees only by searching."""

    def reset(self, context: dict[str, Any], answer: str, **_: Any) -> None:
        texts = map("".join, context["sentences"])
        self._pages = dict(zip(context["title"], texts, strict=True))
        self._right, self._given = answer, ""

    def search(self, query: str) -> str:
        """Finds the page that best matches some keywords.

        Args:
            query: A few keywords, such as a name.
        """
        wanted = set(_words(query))
        # A word in the title counts twice.
        matches = {
            title: len(wanted & set(_words(title))) + len(wanted & set(_words(f"{title} {text}")))
            for title, text in self._pages.items()
        }
        best = max(matches, key=matches.__getitem__)
        return f"{best}: {self._pages[best]}" if matches[best] else "No page has those words."

    def submit(self, answer: str) -> str:
        """Gives the final answer.

        Args:
            answer: The answer alone, in as few words as possible.
        """
        self._given = str(answer)
        return "Submitted."

    def get_reward(self) -> float:
        """The F1 of the submitted words against the right ones. A yes or a no earns no partial credit."""
        given, right = _words(self._given), _words(self._right)
        if given != right and (given in _CLOSED_ANSWERS or right in _CLOSED_ANSWERS):
            return 0.0
        return 2 * (Counter(given) & Counter(right)).total() / max(len(given) + len(right), 1)


def _words(text: str) -> list[str]:
    """The words of `text` in lower case, without punctuation and articles."""
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()
