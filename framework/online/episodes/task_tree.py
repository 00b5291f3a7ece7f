"""Tells which episodes are still at work, so that a round of calls is never cut off by the clock.

An episode with one task is at work until it calls the model. With several, one may have called while another still
runs a tool. So every task is traced to its episode, and counts as working unless it waits for the model, for tasks of
its own, or for a lock or a queue.
"""

import asyncio
from collections.abc import Collection, Coroutine, Hashable, Iterable
from types import CodeType
from typing import Any

Task = asyncio.Task[Any]

_WAITING_ON_OTHERS = {
    wait.__code__
    for wait in (
        asyncio.Lock.acquire,
        asyncio.Semaphore.acquire,
        asyncio.Condition.wait,
        asyncio.Queue.get,
        asyncio.Queue.put,
    )
}
_WORKING = {asyncio.sleep.__code__, asyncio.to_thread.__code__}


class TaskTree:
    """The live tasks of each episode. It is the event loop's task factory, and is read on that loop."""

    def __init__(self) -> None:
        self.episode_of: dict[Task, Hashable] = {}
        self._parent: dict[Task, Task | None] = {}
        self._calls: dict[Task, int] = {}  # in the longest chain that leads to where the task now is
        # Coroutines that have called the model, and those that ran on for long without: heartbeats, readers of pipes.
        self._callers: set[CodeType | None] = set()
        self._background: set[CodeType | None] = set()

    def __call__(self, loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, Any], **options: Any) -> Task:
        task, parent = asyncio.Task(coroutine, loop=loop, **options), asyncio.current_task(loop)
        if parent in self.episode_of:
            self.adopt(task, self.episode_of[parent], parent)
        return task

    def adopt(self, task: Task, episode: Hashable, parent: Task | None = None) -> None:
        self.episode_of[task], self._parent[task] = episode, parent
        self._calls[task] = 0 if parent is None else self._calls[parent]
        task.add_done_callback(self._forget)

    def next_depth(self, task: Task, least: int) -> int:
        """How many calls, one after another, lead to a task's next: its own, its parents' and its ended children's."""
        depth = max(self._calls[task], least)
        self._calls[task] = depth + 1
        return depth

    def working(self, calling: Collection[Task | None]) -> dict[Hashable, list[Task]]:
        """Each episode's tasks that are at work, given those that wait for the model."""
        live = [task for task, parent in self._parent.items() if parent is None or _code(task) not in self._background]
        parents = {self._parent[task] for task in live}
        found: dict[Hashable, list[Task]] = {}
        for task in live:
            if task in calling or (waits := _awaited(task)) in _WAITING_ON_OTHERS:
                continue
            if task not in parents or waits in _WORKING:
                found.setdefault(self.episode_of[task], []).append(task)
        return found

    def pass_over(self, tasks: Iterable[Task]) -> None:
        """No longer counts these as working, nor later ones of the same code, unless that has called the model."""
        self._background |= {_code(task) for task in tasks if self._parent.get(task)} - self._callers

    def note_call(self, task: Task) -> bool:
        """Notes that a task calls the model, and tells whether it had been passed over."""
        passed_over = False
        above: Task | None = task
        while above is not None:
            passed_over |= _code(above) in self._background
            self._callers.add(_code(above))
            self._background.discard(_code(above))
            above = self._parent.get(above)
        return passed_over

    def _forget(self, task: Task) -> None:
        calls, parent = self._calls.pop(task), self._parent.pop(task)
        if parent is not None and parent in self._calls:
            self._calls[parent] = max(self._calls[parent], calls)
        del self.episode_of[task]


def _code(task: Task) -> CodeType | None:
    return getattr(task.get_coro(), "cr_code", None)


def _awaited(task: Task) -> CodeType | None:
    """The code of the innermost coroutine that a task is suspended in."""
    coroutine: Any = task.get_coro()
    while hasattr(getattr(coroutine, "cr_await", None), "cr_code"):
        coroutine = coroutine.cr_await
    return getattr(coroutine, "cr_code", None)
