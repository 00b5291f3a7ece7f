"""Event loops that run in a thread, beside the trainer.

All of a process's own HTTP, as client and as server, runs on `network_loop()`. The user's coroutines, which are agents
and async rewards, share the rollout worker's loop instead. They may block theirs, as a synchronous OpenAI client does
inside an `async def`, and the reply that would free it has to come through the other.
"""

import asyncio
import functools
import os
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from framework.system.process import in_background

T = TypeVar("T")


class EventLoop:
    """An asyncio loop in a daemon thread, which `start` provides. Any thread may call its methods."""

    def __init__(self, start: Callable[[Callable[[], None]], object] = in_background) -> None:
        self.loop = asyncio.new_event_loop()
        self._closed = False
        start(self._run)

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Starts a coroutine on the loop. Cancelling the future cancels it."""
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def call(self, callback: Callable[..., object], *arguments: Any) -> None:
        """Has the loop call a function, after those that it has been given before."""
        self.loop.call_soon_threadsafe(callback, *arguments)

    def close(self) -> None:
        """Cancels all tasks and ends the thread. It does not wait, since the loop may be blocked."""
        self.call(self._stop)

    def _stop(self) -> None:
        self._closed = True
        for task in asyncio.all_tasks(self.loop):
            task.cancel()
        self.loop.call_soon(self.loop.stop)

    def _run(self) -> None:
        while not self._closed:
            with suppress(SystemExit):  # asyncio lets one out of any task, and the task's awaiter gets it too
                self.loop.run_forever()
        self.loop.close()


@functools.cache
def network_loop() -> EventLoop:
    """The process's loop for HTTP, started at first use.

    It is shared and lasts as long as the process: never block or close it, and cancel only the tasks that you started.
    """
    return EventLoop()


os.register_at_fork(after_in_child=network_loop.cache_clear)  # a child has none of its parent's threads
