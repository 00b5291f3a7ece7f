"""A reward function in a process of its own. Only a process can be stopped at any point and leave nothing behind."""

import asyncio
import faulthandler
import os
import signal
import subprocess
import sys
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from framework.errors import UserError
from framework.online.rewards.call import RewardCall, RewardInputs, RewardValues
from framework.online.rewards.spec import RewardSpec, is_async
from framework.system.signals import SIGNALS

# A scheduler signals every process of a job, and the rank may still need this one. It finds modules as the rank does.
_START = f"""
import signal, sys
for number in {[int(number) for number in SIGNALS]}:
    signal.signal(number, lambda *_: None)
sys.path[:] = sys.argv[2:]
from framework.online.rewards.worker import serve
serve(int(sys.argv[1]))
"""


class _ProcessEnded(UserError):
    """The worker has died. That ends the run only if it was still setting the function up."""


class RewardWorker:
    """Scores samples within a time limit. After a time-out the process is replaced, which no sample's time pays for."""

    def __init__(self, spec: RewardSpec, start_seconds: float) -> None:
        self._spec, self._start_seconds = spec, start_seconds
        self._process: subprocess.Popen[bytes] | None = None
        self._start()

    def score(self, samples: RewardInputs, seconds: float) -> RewardValues | None:
        """The function's values, or None after a time-out."""
        if self._process is None:
            self._start()
        try:
            reward_values: RewardValues | None = self._ask((samples.for_another_process(), seconds), seconds)
        except _ProcessEnded as ended:
            return RewardValues.failed(samples, str(ended))
        return reward_values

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
    """The worker's main function: builds the reward, and scores samples until the pipe closes."""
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
                reward_values = runner.run(call.run_async()) if is_async(function) else call.run()
                faulthandler.cancel_dump_traceback_later()
                pipe.send(reward_values)
        except UserError as error:
            pipe.send(error)
