"""Runs one reward function within its time limits, and finds the row that it fails on."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any

from framework.errors import UserError
from framework.online.rewards.call import BatchFault, RewardCall, RewardInputs, RewardValue, RewardValues
from framework.online.rewards.deadline import Overdue, deadline
from framework.online.rewards.spec import RewardSpec, is_async
from framework.online.rewards.worker import RewardWorker


class EventLoop:
    """The loop of all async rewards. There is one for the run, since an HTTP client is tied to its first loop."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None

    def get(self) -> asyncio.AbstractEventLoop:
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=_run_until_stopped, args=(self._loop,), daemon=True).start()
        return self._loop

    def close(self) -> None:
        if self._loop is not None:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._loop = None


def _run_until_stopped(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()


class RewardFunction:
    """A reward function that is ready to call: in this thread, on the event loop, or in a worker process.

    With `apart` it is called while the main thread trains. Libraries such as math-verify need a main thread for their
    time limits, so a function that is not async then gets a process, unless it has environments to read.
    """

    def __init__(self, spec: RewardSpec, timeout_seconds: float, loop: EventLoop, apart: bool = False) -> None:
        self.spec, self._timeout, self._loop = spec, timeout_seconds, loop
        self._worker: RewardWorker | None = None
        self._function: Callable[..., Any] | None = None
        if (apart or spec.sample_timeout_seconds is not None) and not spec.is_async:
            self._worker = RewardWorker(spec, timeout_seconds)
        else:
            self._function = spec.build()

    def needs_main_thread(self, has_environments: bool) -> bool:
        if self._worker is None:
            return not is_async(self._function)
        return has_environments and self.spec.sample_timeout_seconds is None and self.spec.reads_environments

    def start(self, samples: RewardInputs) -> Callable[[], RewardValues]:
        """Begins to score, and gives a function that waits for the result. Only an async function starts at once."""
        if (worker := self._worker) is not None and (seconds := self.spec.sample_timeout_seconds) is not None:
            return lambda: RewardValues.joined(worker.score(one, seconds) or self._fallback() for one in samples.each())
        finish = self._begin(samples, self._timeout)

        def reward_values() -> RewardValues:
            try:
                return finish()
            except BatchFault as fault:
                raise self._narrowed(fault, samples) from fault.__cause__

        return reward_values

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()

    def _begin(self, samples: RewardInputs, seconds: float) -> Callable[[], RewardValues]:
        if self.needs_main_thread(samples.has_environments):
            return lambda: self._run(samples, seconds)
        if (worker := self._worker) is not None:
            return lambda: self._run_apart(worker, samples, seconds)
        future, end = asyncio.run_coroutine_threadsafe(self._await(samples), self._loop.get()), monotonic() + seconds

        def finish() -> RewardValues:
            try:
                return future.result(max(end - monotonic(), 0))
            except TimeoutError:
                future.cancel()
                raise self._hung(samples) from None

        return finish

    def _run(self, samples: RewardInputs, seconds: float) -> RewardValues:
        call = self._call(samples)
        try:
            with deadline(seconds):
                return call.run()
        except Overdue:
            raise self._hung(samples) from None

    def _run_apart(self, worker: RewardWorker, samples: RewardInputs, seconds: float) -> RewardValues:
        if (reward_values := worker.score(samples, seconds)) is None:
            raise self._hung(samples)
        return reward_values

    def _call(self, samples: RewardInputs) -> RewardCall:
        if self._function is None:
            self._function = self.spec.build()
        return RewardCall(self.spec.name, self._function, samples)

    async def _await(self, samples: RewardInputs) -> RewardValues:
        if self.spec.sample_timeout_seconds is None:
            return await self._call(samples).run_async()
        return RewardValues.joined(await asyncio.gather(*map(self._await_one, samples.each())))

    async def _await_one(self, sample: RewardInputs) -> RewardValues:
        with suppress(TimeoutError):
            async with asyncio.timeout(self.spec.sample_timeout_seconds):
                return await self._call(sample).run_async()
        return self._fallback()

    def _fallback(self) -> RewardValues:
        return RewardValues([RewardValue(self.spec.fallback, timed_out=True)])

    def _narrowed(self, fault: BatchFault, samples: RewardInputs) -> UserError:
        """The error of the first row that fails alone. The run is ending, so this may take as long again."""
        rows, end = samples.by_row(), monotonic() + self._timeout
        for row in rows if len(rows) > 1 else ():
            left = end - monotonic()
            if left < self._timeout / 2:  # a row that overran what is left would not be shown to hang
                break
            try:
                self._begin(row, left)()
            except UserError as error:
                return UserError(str(error))
        return UserError(str(fault))

    def _hung(self, samples: RewardInputs) -> BatchFault:
        return BatchFault(
            f"the reward `{self.spec.name}` did not finish {samples} within reward.timeout_seconds={self._timeout:g}; "
            "raise that, or set reward.sample_timeout_seconds to give a slow sample a fallback score"
        )
