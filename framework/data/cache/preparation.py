"""A source's examples from the cache. If no process has done so yet, one tokenizes it under a lock, in chunks."""

import dataclasses
import hashlib
import itertools
import json
import multiprocessing
import os
import shutil
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import AcquireReturnProxy, FileLock, Timeout

from framework.data.cache import store
from framework.data.cache.store import Block, SourceSummary, Store
from framework.data.read.raw_row import TOO_LONG, RawRow, first_rows
from framework.data.read.sources import LARGE_ROWS, DataSource
from framework.data.tokenize.encoder import Outcome, RowEncoder, RowSettings
from framework.data.tokenize.vocabulary import Vocabulary
from framework.errors import UserError
from framework.system.disk import cache_dir, mark_used
from framework.system.terminal import Display, printable

CHUNK_ROWS = 512
_CHUNK_CHARACTERS = 2**18
_CHUNKS_WITHOUT_WORKERS = 4
_MOST_WORKERS = 32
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
        while (ready := _opened(folder)) is not None:
            if (changes := ready.changes()) is None:
                return ready
            # Another run may be reading that store, so the new one lies beside it.
            folder = folder.with_name(hashlib.sha256((folder.name + changes).encode()).hexdigest()[:32])
        unfinished = folder.with_suffix(".partial")
        try:
            with self._turn(folder, source):
                if (ready := _opened(folder)) is not None:
                    return ready
                if folder.exists():
                    self._display.note(printable(f"The cached tokens of {source.name} are damaged, and are made again"))
                for stale in (folder, unfinished):
                    shutil.rmtree(stale, ignore_errors=True)
                try:
                    self._write(unfinished, source, settings)
                    source.check_repeatable()
                    if source.identity() != identity:
                        raise UserError(f"{source.name} changed while it was being read; start again once it is whole")
                    unfinished.rename(folder)
                finally:
                    shutil.rmtree(unfinished, ignore_errors=True)
        except OSError as error:
            raise UserError(
                f"cannot write the data cache in {folder.parent}: {error.strerror or error}; "
                "make room there, or set LONGREIN_CACHE to another folder"
            ) from error
        return Store(folder)

    def _turn(self, folder: Path, source: DataSource) -> AcquireReturnProxy:
        """Takes the lock on a cache folder. Unlike a collective, it can wait however long preparing takes."""
        lock = FileLock(folder.with_suffix(".lock"))
        try:
            return lock.acquire(timeout=2)
        except Timeout:
            self._display.note(printable(f"Waiting for another process to prepare {source.name}"))
            return lock.acquire()

    def _write(self, folder: Path, source: DataSource, settings: RowSettings) -> None:
        summary = SourceSummary(source.name, settings.max_length, settings.reserve)

        def blocks() -> Iterator[Block]:
            encoder = RowEncoder(self._vocabulary, settings)
            encoded = encode_all(encoder.surveyed(source.raw_rows()), encoder, self._workers, folder)
            with closing(encoded), self._display.rows(f"Tokenizing {source.name}") as show:
                for block in encoded:
                    if summary.rows <= LARGE_ROWS < summary.rows + block.summary.rows:
                        self._display.note("With train.steps and data.streaming=true, training would start at once")
                    summary.add(block.summary)
                    show(block.done, summary.rows)
                    yield block
            summary.remarks = list(dict.fromkeys(source.remarks))[:_MOST_REMARKS]
            plain = any(shape.endswith("(plain text)") and not shape.startswith("text") for shape in summary.shapes)
            if plain and settings.chat == "auto" and self._vocabulary.tokenizer.chat_template:
                summary.remarks.append("the model has a chat template; to put these rows into it, set data.chat=true")

        folder.mkdir()
        store.write(folder, blocks(), summary)


def _opened(folder: Path) -> Store | None:
    """The store in `folder`, if it is there and whole."""
    return Store(mark_used(folder)) if store.is_whole(folder) else None


def encode_all(
    raw_rows: Iterator[RawRow], encoder: RowEncoder, workers: int | None, folder: Path
) -> Generator[Block, None, None]:
    """A source's tokenized chunks, in order. Only a few for each worker are held at a time."""
    chunks, encode = _chunks(raw_rows), partial(_encode, encoder, folder)
    yield from itertools.starmap(encode, itertools.islice(chunks, _CHUNKS_WITHOUT_WORKERS))
    if workers is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        workers = min(cores, _MOST_WORKERS)
    if workers == 1 or multiprocessing.current_process().daemon:  # a daemon may have no children
        yield from itertools.starmap(encode, chunks)
        return
    # Forked workers start at once, at the first chunk, and inherit the tokenizer. They never touch a GPU.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (encode,))
    pending: deque[Future[Block]] = deque()
    try:
        for chunk in chunks:
            pending.append(pool.submit(_encode_in_worker, *chunk))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
    except BrokenProcessPool as error:
        raise UserError(
            "a process died while tokenizing, most likely for lack of memory; lower data.workers"
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _chunks(raw_rows: Iterator[RawRow]) -> Iterator[tuple[int, list[RawRow]]]:
    """Runs of rows that one worker tokenizes together, each after the index of its first."""
    start = 0
    while rows := list(first_rows(raw_rows, CHUNK_ROWS, _CHUNK_CHARACTERS)):
        yield start, rows
        start += len(rows)


def _encode(encoder: RowEncoder, folder: Path, start: int, raw_rows: list[RawRow]) -> Block:
    block = Block(folder, SourceSummary("", encoder.settings.max_length, encoder.settings.reserve), raw_rows[-1].done)
    for index, raw in enumerate(raw_rows, start):
        outcome = encode_row(encoder, index, raw, block.summary)
        for example in outcome.examples:
            block.add(example, outcome.prompt_key)
        block.stamps |= outcome.files
        if outcome.files and not raw.folder.is_absolute():
            block.stamps[""] = str(Path.cwd())
    return block


def encode_row(encoder: RowEncoder, index: int, raw: RawRow, summary: SourceSummary) -> Outcome:
    """What becomes of a source's row, which `summary` counts. Raises UserError for one that must stop the run."""
    outcome, settings = encoder.encode(index, raw), encoder.settings
    if outcome.bad and not settings.skip_bad_rows:
        raise UserError(f"{raw.where}: {outcome.bad}. To leave such rows out, set data.skip_bad_rows=true")
    summary.count(outcome, raw.where)
    if outcome.dropped == TOO_LONG and settings.overlong == "error":
        length, about = outcome.length or 0, "about " if outcome.estimated else ""
        raise UserError(
            f"{raw.where}: the row needs {about}{length + settings.reserve:,} tokens and data.max_length is "
            f"{settings.max_length}; {summary.length_remedy(length)}"
        )
    return outcome


def _start_worker(encode: Callable[[int, list[RawRow]], Block]) -> None:
    def exit_with_parent() -> None:  # so that no worker holds the cache's lock for ever
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent takes Ctrl-C and ends the pool
    vars(multiprocessing.current_process())["encode"] = encode
    threading.Thread(target=exit_with_parent, daemon=True).start()


def _encode_in_worker(start: int, raw_rows: list[RawRow]) -> Any:
    return vars(multiprocessing.current_process())["encode"](start, raw_rows)
