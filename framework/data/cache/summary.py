"""What became of a source's rows: counted while preparing, kept with the cache, and said at every start."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from framework.data.read.raw_row import BLANK, TOO_LONG, quoted
from framework.data.rows.shapes import UNDESIRABLE
from framework.errors import UserError

BAD = "a mistake in the row"

_MOST_COLUMNS = 20


@dataclass
class SourceSummary:
    """The counts of a source's rows: their shapes and lengths, and why any were dropped."""

    name: str
    limit: int | None = None  # the most tokens in a sequence, less those reserved for generation
    reserve: int = 0
    rows: int = 0
    examples: int = 0  # one for each kept row, or for each of its pieces
    longest: int = 0
    estimated: bool = False  # whether some row's length was scaled up from a part of it
    shapes: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)  # about rows that were kept
    first: dict[str, str] = field(default_factory=dict)  # where each reason or note first applied
    lengths: Counter[int] = field(default_factory=Counter)  # rows by the power of two at or above their length
    unused: list[str] = field(default_factory=list)
    unused_keys: list[str] = field(default_factory=list)  # of messages
    remarks: list[str] = field(default_factory=list)

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "SourceSummary":
        counters: dict[str, Any] = {name: Counter(values[name]) for name in ("shapes", "dropped", "notes")}
        counters["lengths"] = Counter({int(bound): count for bound, count in values["lengths"].items()})
        return cls(**(values | counters))

    @property
    def kept(self) -> int:
        return self.rows - self.dropped.total()

    def add(self, later: "SourceSummary") -> None:
        """Adds the counts of the rows that come next."""
        self.rows += later.rows
        self.examples += later.examples
        self.longest = max(self.longest, later.longest)
        self.estimated |= later.estimated
        for name in ("shapes", "dropped", "notes", "lengths"):
            getattr(self, name).update(getattr(later, name))
        self.first = later.first | self.first
        self.unused = list(dict.fromkeys(self.unused + later.unused))[:_MOST_COLUMNS]
        self.unused_keys = list(dict.fromkeys(self.unused_keys + later.unused_keys))[:_MOST_COLUMNS]

    def lines(self) -> Iterator[str]:
        """The summary as it is shown at start-up."""
        shapes = [shape if len(self.shapes) == 1 else f"{count:,} {shape}" for shape, count in self.shapes.items()]
        pieces = f", as {self.examples:,} pieces" * (self.examples > self.kept)
        yield f"{self.name}: {self.kept:,} of {self.rows:,} rows kept{pieces}; shape: {', '.join(shapes)}"
        for reason, count in self.dropped.most_common():
            yield f"  {count:,} dropped: {self._explained(reason)}; first at {self.first[reason]}"
        for note, count in self.notes.most_common():
            yield f"  {count:,} {note}; first at {self.first[note]}"
        if self.unused:
            yield f"  columns not used: {', '.join(map(quoted, self.unused))}"
        if self.unused_keys:
            yield f"  keys of messages not used: {', '.join(map(quoted, self.unused_keys))}"
        yield from (f"  {remark}" for remark in self.remarks)

    def check(self, max_dropped: float) -> None:
        """Stops a run that would train on much less than the user believes."""
        lost = Counter({reason: n for reason, n in self.dropped.items() if reason not in (BLANK, UNDESIRABLE)})
        wanted = self.kept + lost.total()
        if self.kept and lost.total() / wanted <= max_dropped:
            return
        if not self.rows:
            raise UserError(f"{self.name} has no rows")
        reasons = "; ".join(
            f"{count:,}: {self._explained(reason)}, first at {self.first[reason]}"
            for reason, count in (lost or self.dropped).most_common()
        )
        remedies = [self.length_remedy(self.longest)] if TOO_LONG in lost else ["mend the rows"]
        if not self.kept:
            raise UserError(f"{self.name}: none of its {self.rows:,} rows is left ({reasons}); {remedies[0]}")
        share = lost.total() / wanted
        remedies.append(f"allow the loss with data.max_dropped={-(-100 * lost.total() // wanted) / 100:g}")
        raise UserError(
            f"{self.name}: {lost.total():,} of {wanted:,} rows ({share:.1%}) would be dropped ({reasons}); "
            + ", or ".join(remedies)
        )

    def length_remedy(self, length: int) -> str:
        """The settings that would make room for a sequence of `length` tokens."""
        generation = ", lower generation.max_new_tokens" if self.reserve else ""
        about = "about " if self.estimated else ""
        return f"raise data.max_length to {about}{length + self.reserve}{generation} or set data.overlong=truncate"

    def _explained(self, reason: str) -> str:
        if reason != TOO_LONG or self.limit is None:
            return reason
        room = f" less {self.reserve:,} to generate" if self.reserve else ""
        return f"longer than data.max_length={self.limit + self.reserve}{room}"
