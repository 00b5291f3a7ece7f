"""Trainers that take their steps in turn, each in a process of its own, so that a machine's drift meets them alike."""

import multiprocessing
import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import ours, peer
from benchmarks.trial import Setup, Work

Side = AbstractContextManager[Connection]  # a trainer's process, which sends a `Step` and then waits for a word


class Step(NamedTuple):
    seconds: float
    tokens: int  # that Longrein computed; 0 for TRL
    mean_sample: float  # the mean length of its samples; 0 offline
    peak_memory: int  # of the process, so far


class EndedEarly(SystemExit):
    """A side's process is gone, as when its memory runs out."""


def alternate(sides: Mapping[str, Side], steps: int) -> dict[str, list[Step]]:
    """Each side's steps after the warm-up. Only one side runs at a time, and every other round goes backwards."""
    taken: dict[str, list[Step]] = {name: [] for name in sides}
    with ExitStack() as running:
        connections = {name: running.enter_context(side) for name, side in sides.items()}
        try:
            for name in sides:
                connections[name].recv()  # its warm-up
            for number in range(steps):
                for name in reversed(list(sides)) if number % 2 else sides:
                    connections[name].send(None)
                    taken[name].append(Step(*connections[name].recv()))
        except (EOFError, ConnectionError):
            raise EndedEarly(f"the trial of {name} ended early; its output is above") from None
    return taken


@contextmanager
def longrein(python: str, setup: Setup, work: Work, *overrides: str) -> Iterator[Connection]:
    """The release of Longrein that `python` has installed. Its reference is live, and so is timed with each step."""
    mine, its = multiprocessing.Pipe()
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        settings = [*ours.arguments(setup, work, Path(folder)), "launcher.nproc=1", "reference=live", *overrides]
        process = subprocess.Popen(
            [python, "-P", Path(__file__).with_name("paced.py"), str(its.fileno()), *settings],
            env=os.environ | {"LONGREIN_CACHE": folder, "PYTHONPATH": "", "THP_MEM_ALLOC_ENABLE": "1"},
            pass_fds=[its.fileno()],
            stdout=output,
            stderr=output,
        )
        its.close()
        try:
            yield mine
        except SystemExit:
            output.seek(0)
            print(output.read())
            raise
        finally:
            process.kill()
            process.wait()


@contextmanager
def trl(setup: Setup, work: Work, batching: peer.Batching | None = None, **changes: Any) -> Iterator[Connection]:
    """`changes` are to TRL's config. By default a forward pass has one row, which spares long rows all padding."""
    mine, its = multiprocessing.Pipe()
    arguments = its, setup, work, batching or peer.Batching(1)
    process = multiprocessing.get_context("spawn").Process(target=_paced_trl, args=arguments, kwargs=changes)
    process.start()
    its.close()
    try:
        yield mine
    finally:
        process.kill()
        process.join()


def _paced_trl(connection: Connection, setup: Setup, work: Work, batching: peer.Batching, **changes: Any) -> None:
    def pause(seconds: float, mean_sample: float, peak_memory: int) -> None:
        connection.send((seconds, 0, mean_sample, peak_memory))
        connection.recv()

    peer.train(setup, work, batching, pause, **changes)
