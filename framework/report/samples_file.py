"""samples.jsonl, which `task=generate` writes a batch at a time and takes up again after any stop."""

import json
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from framework.checkpoint.folders import refuse_foreign
from framework.checkpoint.migrate import upgraded_record
from framework.errors import UserError
from framework.report.run_folder import json_line
from framework.system.disk import flush, measured, replaced, writing

SAMPLES = "samples.jsonl"


@dataclass(frozen=True)
class Progress:
    """What the whole batches in samples.jsonl amount to, and the identity of the command that drew them."""

    identity: Mapping[str, Any]
    rows: int = 0
    size: int = 0  # in bytes
    crc32: int = 0
    samples: int = 0
    cut_off: int = 0
    scored: int = 0
    reward_sum: float = 0.0

    def metrics(self) -> dict[str, float]:
        counts = {"rows": self.rows, "samples": self.samples, "cut_off": self.cut_off, "scored": self.scored}
        return {**counts, **({"reward": self.reward_sum / self.scored} if self.scored else {})}


@dataclass(frozen=True)
class SamplesFile:
    """A folder's samples.jsonl, with a hidden record of its progress. A batch counts once that record has it."""

    folder: Path

    @property
    def path(self) -> Path:
        return self.folder / SAMPLES

    @property
    def _record(self) -> Path:
        return self.folder / ".samples.json"

    def progress(self) -> Progress | None:
        """How far the file has come, or None if there is none. Raises UserError if it is a user's own."""
        if not os.path.lexists(self.path):
            return None
        try:
            stored = json.loads(self._record.read_bytes())
            return Progress(**stored | {"identity": upgraded_record(stored["identity"])})
        except (OSError, ValueError, KeyError, TypeError):
            refuse_foreign([self.path])
            raise

    def begin(self, identity: Mapping[str, Any]) -> Progress:
        """Starts an empty file, or cuts off the part of a batch that a kill has left."""
        with writing(self.path):
            if (progress := self.progress()) is None:
                self._commit(progress := Progress(identity))
                self.path.touch()
            if measured(self.path, progress.size) != {"bytes": progress.size, "crc32": progress.crc32}:
                raise UserError(
                    f"{self.path} was changed before it was complete, so it cannot be continued; put it back as it "
                    "was, or move it away to start again"
                )
            os.truncate(self.path, progress.size)
        return progress

    def append(self, before: Progress, rows: int, lines: Sequence[Mapping[str, Any]]) -> Progress:
        """Adds the lines of `rows` more rows."""
        text = "".join(map(json_line, lines)).encode()
        rewards = [line["reward"] for line in lines if line["reward"] is not None]
        after = replace(
            before,
            rows=before.rows + rows,
            size=before.size + len(text),
            crc32=zlib.crc32(text, before.crc32),
            samples=before.samples + len(lines),
            cut_off=before.cut_off + sum(not line["finished"] for line in lines),
            scored=before.scored + len(rewards),
            reward_sum=before.reward_sum + sum(rewards),
        )
        with writing(self.path):
            with self.path.open("ab") as file:
                if file.tell() != before.size:
                    raise UserError(f"{self.path} was changed or moved while it was being written; put it back")
                file.write(text)
            flush(self.path)
            self._commit(after)
        return after

    def lines(self) -> Iterator[dict[str, Any]]:
        """The lines of the complete file, of which a user may have removed some."""
        with self.path.open("rb") as file:
            for number, text in enumerate(file, 1):
                try:
                    line = dict(json.loads(text)) if text.strip() else None
                except (ValueError, TypeError):
                    line = {}
                if line is not None and not line.keys() >= {"row", "reward", "finished", "ids_for"}:
                    raise UserError(f"line {number} of {self.path} is not a sample any more; repair or remove it")
                if line is not None:
                    yield line

    def _commit(self, progress: Progress) -> None:
        with replaced(self._record) as partial:
            partial.write_text(json.dumps(vars(progress)))
            flush(partial)
