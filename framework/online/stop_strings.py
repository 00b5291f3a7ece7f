"""Where a sample ends under `generation.stop`: the one definition for all back ends."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field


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

        def spelled(count: int) -> bool:
            text = self.decode([int(token) for token in ids[first:count]])
            return any(string in text for string in self.strings)

        return bisect_left(range(len(ids)), True, lo=checked, key=spelled) if spelled(len(ids)) else None
