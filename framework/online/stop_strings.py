"""Where a sample ends under `generation.stop`: the one definition for all back ends."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product

_BROKEN = "\ufffd"  # what a part of a character decodes to
_CHARACTER_BYTES = 4


@dataclass(frozen=True)
class StopStrings:
    """Strings that end a sample, which keeps the whole of the token that completes one."""

    strings: tuple[str, ...]
    decode: Callable[[list[int]], str] = field(compare=False, repr=False)

    def end(self, ids: Sequence[int], checked: int = 0) -> int | None:
        """How many of a sample's tokens it keeps, or None if they spell no stop string.

        `checked` is a count of leading tokens that are known to spell none, so that a growing sample costs linear time.
        """
        # A token is a byte at least. One more is decoded, since a tokenizer may strip the first one's space.
        first = max(checked - max(len(string.encode()) for string in self.strings) - 1, 0)
        spelled = partial(self._spelled, ids, first)
        return bisect_left(range(len(ids)), True, lo=checked, key=spelled) if spelled(len(ids)) else None

    def _spelled(self, ids: Sequence[int], first: int, last: int) -> bool:
        """Whether `ids[first:last]` hold a stop string.

        Where a character is cut in two, SentencePiece gives up on all the byte tokens beside it, such as line breaks.
        So such an edge is also tried a few tokens earlier.
        """

        def text(start: int, end: int) -> str:
            return self.decode([int(token) for token in ids[max(start, 0) : max(end, 0)]])

        whole = text(first, last)
        starts = range(_CHARACTER_BYTES if first and whole.startswith(_BROKEN) else 1)
        ends = range(_CHARACTER_BYTES if whole.endswith(_BROKEN) else 1)
        texts = (text(first - a, last - b) if a or b else whole for a, b in product(starts, ends))
        return any(string in found for found in texts for string in self.strings)
