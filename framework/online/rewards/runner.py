"""Runs one reward function within its time limits, and tries again where it fails.

An async function is cancelled at its limit. Any other is interrupted by a signal on the main thread, or else runs in a
process that can be killed.
"""

import asyncio
import faulthandler
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from multiprocessing.connection import Connection, Pipe
from time import monotonic
from typing import Any

from tenacity import Retrying, retry_if_result, stop_after_attempt

from framework.config.training import RewardConfig
from framework.errors import UserError
from framework.online.event_loop import EventLoop
from framework.online.rewards.function import RewardCall, RewardInputs, RewardSpec, RewardValue, RewardValues, is_async
from framework.online.user_code import BACKOFF
from framework.system.signals import SIGNALS

# Not SIGALRM: checkers such as math-verify set and cancel alarms of their own.
_SIGNAL = signal.SIGVTALRM
_REPEAT_SECONDS = 0.1

# A scheduler signals every process of a job, and the rank may still need this one. It finds modules as the rank does.
_START = f"""
import signal, sys
for number in {[int(number) for number in SIGNALS]}:
    signal.signal(number, lambda *_: None)
sys.path[:] = sys.argv[2:]
from framework.online.rewards.runner import serve
serve(int(sys.argv[1]))
"""


class Judges:
    """A rank's reward functions. Each is built once, however many sources and sets name it, since it may hold a model.

    With `apart` they are called while the main thread trains. Libraries such as math-verify need a main thread for
    their time limits, so a function that is not async then gets a process, unless it has environments to read.
    """

    def __init__(self, loop: EventLoop, apart: bool = False) -> None:
        self.loop, self.apart = loop, apart  # one loop for the run, since an HTTP client is tied to its first
        self.last_answer = 0.0  # when any async one last finished a call, for which the others may have queued
        self._runners: dict[str, RewardRunner] = {}

    def runner(self, spec: RewardSpec, config: RewardConfig) -> "RewardRunner":
        if (key := repr(replace(spec, weight=1.0))) not in self._runners:
            self._runners[key] = RewardRunner(spec, config, self)
        return self._runners[key]

    def close(self) -> None:
        for runner in self._runners.values():
            runner.close()


class RewardRunner:
    """A reward function that is ready to call: in this thread, on the event loop, or in a process of its own."""

    def __init__(self, spec: RewardSpec, config: RewardConfig, judges: Judges) -> None:
        self.spec, self._timeout, self._retries, self._judges = spec, config.timeout_seconds, config.retries, judges
        self._process: RewardProcess | None = None
        self._function: Callable[..., Any] | None = None
        if (judges.apart or spec.sample_timeout_seconds is not None) and not spec.is_async:
            self._process = RewardProcess(spec, self._timeout)
        else:
            self._function = spec.build()

    def needs_main_thread(self, has_environments: bool) -> bool:
        if self._process is None:
            return not is_async(self._function)
        return has_environments and self.spec.sample_timeout_seconds is None

    def start(self, samples: RewardInputs) -> Callable[[], RewardValues]:
        """Begins to score, and gives a function that waits for the result. Only an async function starts at once."""
        finish = self._begin(samples, self._timeout)

        def result() -> RewardValues:
            try:
                return self._retried(samples, finish())
            except UserError as fault:
                raise self._narrowed(fault, samples) from fault.__cause__

        return result

    def close(self) -> None:
        if self._process is not None:
            self._process.close()

    def _retried(self, samples: RewardInputs, found: RewardValues) -> RewardValues:
        """`found`, with what further attempts give for the samples that failed. These share one more time limit."""
        end, numbers = monotonic() + self._timeout, count()

        def attempt() -> bool:
            if number := next(numbers):  # the first has been made
                calls = self._calls_for(samples, found.worth_retrying(), alone=number == self._retries)
                for places, finish in [(own, self._begin(samples.take(own), self._timeout)) for own in calls]:
                    if monotonic() < end or is_async(self._function):  # whose calls have all begun
                        found.mend(places, finish())
            return monotonic() < end and bool(found.worth_retrying())

        Retrying(
            retry=retry_if_result(bool),
            stop=stop_after_attempt(1 + self._retries),
            wait=BACKOFF,
            retry_error_callback=lambda _: None,
        )(attempt)
        return found

    def _calls_for(self, samples: RewardInputs, failed: list[int], alone: bool) -> list[list[int]]:
        """The places of the samples of each call in a further attempt.

        A call has a whole row, since the function may compare a row's samples. In the last attempt each sample goes
        `alone`, so that one which cannot be scored costs the others nothing.
        """
        if self.spec.sample_timeout_seconds is not None:  # `_begin` gives them singly, from one queue
            return [failed]
        if alone:
            return [[place] for place in failed]
        rows = {samples.rows[place] for place in failed}
        return [places for places in samples.places_by_row() if samples.rows[places[0]] in rows]

    def _begin(self, samples: RewardInputs, seconds: float) -> Callable[[], RewardValues]:
        process, each = self._process, self.spec.sample_timeout_seconds
        if process is not None and each is not None:
            singly = (process.score(one, each) or self._timed_out() for one in samples.each())
            return lambda: RewardValues.joined(list(singly))
        if process is not None or not is_async(self._function):
            return lambda: self._run(samples, seconds)
        future = self._judges.loop.submit(self._answer(samples) if each is None else self._answer_each(samples, each))
        end = monotonic() + seconds

        def finish() -> RewardValues:
            try:
                return future.result(max(end - monotonic(), 0))
            except TimeoutError:
                future.cancel()
                return RewardValues.failed(
                    samples, f"the reward `{self.spec.name}` did not finish within reward.timeout_seconds={seconds:g}"
                )

        return finish

    def _run(self, samples: RewardInputs, seconds: float) -> RewardValues:
        """One call of a function that is not async. Raises UserError at the time limit."""
        with suppress(_Overdue):
            if self._process is None or self.needs_main_thread(samples.has_environments):
                call = self._call(samples)
                with _deadline(seconds):
                    return call.run()
            if (values := self._process.score(samples, seconds)) is not None:
                return values
        raise UserError(
            f"the reward `{self.spec.name}` did not finish {samples} within reward.timeout_seconds={self._timeout:g}; "
            "raise that, or set reward.sample_timeout_seconds to give up on a slow sample alone"
        )

    def _call(self, samples: RewardInputs) -> RewardCall:
        if self._function is None:
            self._function = self.spec.build()
        return RewardCall(self.spec.name, self._function, samples)

    async def _answer(self, samples: RewardInputs) -> RewardValues:
        values = await self._call(samples).run_async()
        self._judges.last_answer = monotonic()
        return values

    async def _answer_each(self, samples: RewardInputs, seconds: float) -> RewardValues:
        """Makes a call for each sample, and gives up on those that take too long.

        A call may only be waiting for its turn at a judge, so the clock starts again whenever any call is answered.
        When it runs out, the oldest call is cancelled, since the others may be queueing behind it. While that brings
        no answer, the number of cancelled calls doubles each time.
        """
        calls = [asyncio.create_task(self._answer(one)) for one in samples.each()]
        late, since, in_a_row = set[asyncio.Task[RewardValues]](), monotonic(), 0
        try:
            while waiting := [call for call in calls if not call.done() and call not in late]:
                if self._judges.last_answer > since:
                    since, in_a_row = self._judges.last_answer, 0
                if (left := since + seconds - monotonic()) > 0:
                    await asyncio.wait(waiting, timeout=left)
                    continue
                for call in waiting[: max(in_a_row, 1)]:
                    call.cancel()
                    late.add(call)
                    in_a_row += 1
                since = monotonic()
            on_time = iter(await asyncio.gather(*(call for call in calls if call not in late)))
            return RewardValues.joined([self._timed_out() if call in late else next(on_time) for call in calls])
        finally:
            for call in calls:
                call.cancel()

    def _timed_out(self) -> RewardValues:
        name, seconds, fallback = self.spec.name, self.spec.sample_timeout_seconds, self.spec.fallback
        failure = f"the reward `{name}` took longer than its sample_timeout_seconds={seconds:g}"
        return RewardValues([RewardValue(fallback, {}, True, failure if fallback is None else None)])

    def _narrowed(self, fault: UserError, samples: RewardInputs) -> UserError:
        """The error of the first row that fails alone. The run is ending, so this may take as long again."""
        rows, end = [samples.take(places) for places in samples.places_by_row()], monotonic() + self._timeout
        for row in rows if len(rows) > 1 else ():
            left = end - monotonic()
            if left < self._timeout / 2:  # a row that overran what is left would not be shown to hang
                break
            try:
                self._begin(row, left)()
            except UserError as error:
                return UserError(str(error))
        return UserError(str(fault))


class _Overdue(BaseException):
    """Not an Exception, which the interrupted code may well catch."""


@contextmanager
def _deadline(seconds: float) -> Iterator[None]:
    """Raises _Overdue in the block. What it interrupts may be left in any state, so the run must not go on."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    end, left, thread = monotonic() + seconds, threading.Event(), threading.get_ident()

    def interrupt(_: int, frame: Any) -> None:
        own = frame is not None and frame.f_code.co_filename in (__file__, contextmanager.__code__.co_filename)
        if not left.is_set() and not own and monotonic() >= end:
            raise _Overdue

    def watch() -> None:
        wait = seconds
        while not left.wait(wait):
            signal.pthread_kill(thread, _SIGNAL)
            wait = _REPEAT_SECONDS

    before = signal.signal(_SIGNAL, interrupt)
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    # The thread reaches code that waits. This timer reaches code that computes without letting other threads run.
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds, _REPEAT_SECONDS)
    try:
        yield
    finally:
        signal.signal(_SIGNAL, signal.SIG_IGN)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        left.set()
        watcher.join()
        signal.signal(_SIGNAL, before or signal.SIG_DFL)
    if monotonic() >= end:  # the block caught it after all, and its result cannot be trusted
        raise _Overdue


class _ProcessEnded(UserError):
    """A reward's process has died. That ends the run only if it was still setting the function up."""


class RewardProcess:
    """Scores samples within a time limit. After a time-out the process is replaced, which no sample's time pays for."""

    def __init__(self, spec: RewardSpec, start_seconds: float) -> None:
        self._spec, self._start_seconds = spec, start_seconds
        self._process: subprocess.Popen[bytes] | None = None
        self._start()

    def score(self, samples: RewardInputs, seconds: float) -> RewardValues | None:
        """The function's values, or None after a time-out."""
        if self._process is None:
            self._start()
        lists = {name: own for name, own in samples.lists.items() if name != "environments"}
        try:
            return self._ask((replace(samples, lists=lists) if samples.has_environments else samples, seconds), seconds)
        except _ProcessEnded as ended:
            return RewardValues.failed(samples, str(ended))

    def close(self) -> None:
        if self._process is not None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with any program that the function has started
            self._process.wait()
            self._pipe.close()
            self._process = None

    def _start(self) -> None:
        self._pipe, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-c", _START, str(theirs.fileno()), *sys.path]
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], start_new_session=True
            )
        if not self._ask(self._spec, self._start_seconds):
            raise UserError(
                f"the reward `{self._spec.name}` was not set up within reward.timeout_seconds={self._start_seconds:g}; "
                "raise that"
            )

    def _ask(self, question: Any, seconds: float) -> Any:
        """Sends the process a question, and gives its answer, or None after a time-out."""
        assert self._process is not None
        process = self._process
        try:
            self._pipe.send(question)
            if not self._pipe.poll(min(seconds, 2e6)):  # it counts milliseconds in 32 bits
                self.close()
                return None
            answer = self._pipe.recv()
        except (EOFError, OSError):
            self.close()
            raise _ProcessEnded(
                f"the reward `{self._spec.name}` ended its process, with exit code {process.returncode}"
            ) from None
        if isinstance(answer, UserError):
            self.close()
            raise answer
        return answer


def serve(descriptor: int) -> None:
    """The main function of a reward's process: builds the reward, and scores samples until the pipe closes."""
    with Connection(descriptor) as pipe, asyncio.Runner() as runner, suppress(EOFError, ConnectionError):
        try:
            spec: RewardSpec = pipe.recv()
            function = spec.build()
            pipe.send(True)
            while True:
                samples, seconds = pipe.recv()
                call = RewardCall(spec.name, function, samples)
                # If the rank has died, nobody else would end a call that never returns.
                faulthandler.dump_traceback_later(min(2 * seconds + 60, 2e6), exit=True)
                values = runner.run(call.run_async()) if is_async(function) else call.run()
                faulthandler.cancel_dump_traceback_later()
                pipe.send(values)
        except UserError as error:
            pipe.send(error)
