"""Feeds a tracker from a thread of its own, so that training never waits for it and never fails with it."""

import queue
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from framework.errors import first_line
from framework.system.redaction import redacted

__all__ = ["TrackedRun", "Tracker"]

_CLOSING_SECONDS = 60
_BACKLOG = 64  # steps behind at which rollouts, which are large, are no longer kept for the tracker

RolloutLines = Sequence[Mapping[str, Any]]
Log = Callable[[int, Mapping[str, float], RolloutLines], None]


@dataclass(frozen=True)
class TrackedRun:
    """What a tracker is told of the run. It is a logger plugin's first argument; the others are its `logger` keys."""

    folder: Path
    id: str  # the same after a resume
    sweep: str | None
    config: Mapping[str, Any]  # with a plugin's text options by name alone
    first_step: int  # what was logged from here on before a resume is void
    decode: Callable[[Sequence[int]], str]


class Tracker(Protocol):
    """A logger plugin, such as wandb. Its methods are called from a thread of their own, on rank 0."""

    def log(self, step: int, metrics: Mapping[str, float], rollouts: RolloutLines) -> None:
        """Records a step. `rollouts` are lines of rollouts.jsonl, and step 0 is the evaluation before training."""

    def close(self, failed: bool) -> None: ...


@contextmanager
def tracking(start: Callable[[], Tracker] | None, note: Callable[[str], None]) -> Iterator[Log]:
    """Gives a function that queues a step for the tracker which `start` builds, if there is one."""
    if start is None:
        yield lambda step, metrics, rollouts: None
        return
    calls: queue.Queue[tuple[Any, ...]] = queue.Queue()
    thread = threading.Thread(target=_serve, args=(start, calls, note), name="tracker", daemon=True)
    thread.start()
    failed = False

    def log(step: int, metrics: Mapping[str, float], rollouts: RolloutLines) -> None:
        calls.put(("log", step, metrics, rollouts if calls.qsize() < _BACKLOG else ()))

    try:
        yield log
    except Exception:
        failed = True
        raise
    finally:
        calls.put(("close", failed))
        thread.join(3 if failed else _CLOSING_SECONDS)  # the other ranks do not learn of a failure until this ends
        if thread.is_alive():
            note("warning: the tracker has not sent everything; metrics.jsonl is complete")


def _serve(start: Callable[[], Tracker], calls: queue.Queue[tuple[Any, ...]], note: Callable[[str], None]) -> None:
    warned, method = False, ""

    def attempt(action: Callable[..., Any], *arguments: Any) -> Any:
        nonlocal warned
        try:
            return action(*arguments)
        except Exception as error:
            if not warned:
                note(redacted(f"warning: the tracker failed ({first_line(error)}); training goes on"))
            warned = True

    tracker = attempt(start)
    while method != "close":
        method, *arguments = calls.get()
        if tracker is not None:
            attempt(getattr(tracker, method), *arguments)
