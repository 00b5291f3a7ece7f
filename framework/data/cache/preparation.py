"""A source's examples from the cache, tokenized first if no process has done so."""

import dataclasses
import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock, Timeout

from framework.data.cache import store
from framework.data.cache.store import Block, Store
from framework.data.cache.summary import SourceSummary
from framework.data.cache.workers import encode_all
from framework.data.digest import DigestPart
from framework.data.read.sources import DataSource
from framework.data.tokenize.encoder import RowEncoder, RowSettings, header_names
from framework.data.tokenize.vocabulary import Vocabulary
from framework.errors import UserError
from framework.system.cache import cache_dir, mark_used
from framework.system.display import Display
from framework.system.terminal import printable

_MOST_REMARKS = 10


class Preparation:
    """The data cache for one tokenizer."""

    def __init__(self, vocabulary: Vocabulary, workers: int | None, quiet: bool) -> None:
        self._vocabulary, self._workers, self._display = vocabulary, workers, Display(not quiet)
        # With all the code of `framework.data` in the key, no release can be served the tokens of another.
        code = hashlib.sha256(b"".join(file.read_bytes() for file in sorted(Path(__file__).parents[1].rglob("*.py"))))
        self._tools = [code.hexdigest(), version("transformers"), version("tokenizers"), vocabulary.fingerprint()]

    def store(self, source: DataSource, settings: RowSettings) -> Store:
        """The examples of `source`. A folder gets its final name only once it is whole."""
        identity = source.identity()
        key = json.dumps([self._tools, source.name, identity, dataclasses.asdict(settings)])
        folder = cache_dir("data") / hashlib.sha256(key.encode()).hexdigest()[:32]
        if (ready := _opened(folder)) is not None:
            return ready
        partial = folder.with_suffix(".partial")
        try:
            with self._turn(folder, source):
                if (ready := _opened(folder)) is not None:
                    return ready
                if folder.exists():
                    self._display.note(printable(f"The cached tokens of {source.name} are damaged, and are made again"))
                for stale in (folder, partial):
                    shutil.rmtree(stale, ignore_errors=True)
                try:
                    self._write(partial, source, settings)
                    if source.identity() != identity:
                        raise UserError(f"{source.name} changed while it was being read; start again once it is whole")
                    partial.rename(folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
        except OSError as error:
            raise UserError(
                f"cannot write the data cache in {folder.parent}: {error.strerror or error}; "
                "make room there, or set LONGREIN_CACHE to another folder"
            ) from error
        return Store(folder)

    @contextmanager
    def _turn(self, folder: Path, source: DataSource) -> Iterator[None]:
        """Holds the lock on a cache folder. Unlike a collective, it can wait however long preparing takes."""
        lock = FileLock(folder.with_suffix(".lock"))
        try:
            lock.acquire(timeout=2)
        except Timeout:
            self._display.note(printable(f"Waiting for another process to prepare {source.name}"))
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def _write(self, folder: Path, source: DataSource, settings: RowSettings) -> None:
        limit = None if settings.max_length is None else settings.max_length - settings.reserve
        summary = SourceSummary(source.name, limit, settings.reserve)

        def blocks() -> Iterator[tuple[Block, bytes, DigestPart]]:
            raw_rows = source.raw_rows(header_names(settings), summary.remarks)
            encoder = RowEncoder(self._vocabulary, settings)
            chunks = encode_all(encoder.surveyed(raw_rows), encoder, self._workers)
            with closing(chunks), self._display.rows(f"Tokenizing {source.name}") as show:
                for block, hashes, digest, part, done in chunks:
                    summary.add(part)
                    show(done, summary.rows)
                    yield block, hashes, digest
            del summary.remarks[_MOST_REMARKS:]
            plain = any(shape.endswith("(plain text)") and not shape.startswith("text") for shape in summary.shapes)
            if plain and settings.chat == "auto" and self._vocabulary.tokenizer.chat_template:
                summary.remarks.append("the model has a chat template; to put these rows into it, set data.chat=true")

        folder.mkdir()
        store.write(folder, blocks(), summary)


def _opened(folder: Path) -> Store | None:
    """The store in `folder`, if it is there and whole."""
    return Store(mark_used(folder)) if store.is_whole(folder) else None
