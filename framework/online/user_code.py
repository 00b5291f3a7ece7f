"""Running the user's agents, tools and rewards: how their failures are retried and reported, and their threads."""

import threading
import time
import traceback
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import psutil
from tenacity import wait_exponential

from framework.errors import first_line
from framework.system.redaction import redacted

__all__ = ["BACKOFF", "AgentThread", "described", "innermost"]

BACKOFF = wait_exponential(multiplier=0.5, max=30)  # seconds before each retry: 0.5, 1, 2, ...


def described(error: BaseException, scrub: Callable[[str], str] = str) -> str:
    """An exception of the user's code in one line, with where it was raised, less secrets and what `scrub` removes."""
    error = innermost(error)
    places = [f" ({frame.filename}, line {frame.lineno})" for frame in traceback.extract_tb(error.__traceback__)]
    return str(redacted(scrub(first_line(error)))) + "".join(places[-1:])


def innermost(error: BaseException) -> BaseException:
    """The exception itself, or the first inside a task group's."""
    return innermost(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


class AgentThread(threading.Thread):
    """Runs jobs one after another. It is a daemon, so a job that hangs does not hold up the exit.

    A thread cannot be stopped. So cancelling a job that has begun kills the processes that the job has started, which
    is what it most often waits for.
    """

    def __init__(self) -> None:
        super().__init__(name="agent", daemon=True)
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self.start()

    def submit(self, work: Callable[[], Any]) -> Future[Any]:
        job = _Job(partial(self.kill_processes, spared=self._children()))
        self._jobs.put((job, work))
        return job

    def close(self) -> None:
        """Lets the thread end, once its jobs and their processes have."""
        self._jobs.put(None)

    def kill_processes(self, spared: Collection[int] = ()) -> None:
        """Kills the processes that were started in this thread, with their descendants."""
        for pid in self._children().difference(spared):
            with suppress(psutil.Error):
                child = psutil.Process(pid)
                for process in (child, *child.children(recursive=True)):
                    with suppress(psutil.Error):
                        process.kill()

    def run(self) -> None:
        for job, work in iter(self._jobs.get, None):
            if job.set_running_or_notify_cancel():
                try:
                    job.set_result(work())
                except BaseException as error:
                    job.set_exception(error)
            del job, work  # a result may be large, and the next job far off
        while self._children():  # they would pass to the main thread, among processes that are not the agent's
            time.sleep(1)

    def _children(self) -> set[int]:
        """Linux lists each thread's own."""
        with suppress(OSError):
            return set(map(int, Path(f"/proc/self/task/{self.native_id}/children").read_text().split()))
        return set()


class _Job(Future[Any]):
    def __init__(self, interrupt: Callable[[], None]) -> None:
        super().__init__()
        self._interrupt = interrupt

    def cancel(self) -> bool:
        if self.running():
            self._interrupt()
        return super().cancel()


class ThreadForEach(ThreadPoolExecutor):
    """Runs each job in a new `AgentThread`, so that a tool that hangs holds up no other."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        with closing(AgentThread()) as thread:
            return thread.submit(partial(function, *arguments, **keywords))


def kill_agents_processes() -> None:
    """Kills all processes that were started in an `AgentThread`."""
    for thread in threading.enumerate():
        if isinstance(thread, AgentThread):
            thread.kill_processes()
