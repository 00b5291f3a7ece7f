"""Gloo ranks that stay up between calls, because starting them takes far longer than a tiny run."""

import multiprocessing
import os
import tempfile
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Self, TypeVar
from unittest import mock

from framework.errors import RankError, UserError
from framework.parallel.mesh import share_cores_with_gloo

T = TypeVar("T")

_ON_CPU = {
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TOKENIZERS_PARALLELISM": "0",
}


class Ranks:
    """A group of processes on the CPU, joined in the default process group.

    `Ranks(2).run(function, *arguments)` calls the function on both ranks, which import it by its name.
    """

    def __init__(self, count: int, timeout_seconds: float = 300) -> None:
        self.count, self._timeout = count, timeout_seconds
        self._processes: list[Any] = []
        self._pipes: list[Connection] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(self, function: Callable[..., T], *arguments: Any) -> list[T]:
        """Calls the function on every rank, with the caller's environment and directory, and gives each one's result.

        After an error or a time-out the ranks are ended, and the next call starts new ones.
        """
        if not self._processes:
            self._start()
        try:
            for pipe in self._pipes:
                pipe.send((function, arguments, dict(os.environ), Path.cwd()))
            return self._results()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.join()
        if self._processes:
            self._folder.cleanup()
        self._processes, self._pipes = [], []

    def _start(self) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["framework.testing.preload"])
        self._folder = tempfile.TemporaryDirectory(prefix="longrein-ranks-")
        with mock.patch.dict(os.environ, _ON_CPU):
            for rank in range(self.count):
                ours, theirs = context.Pipe()
                process = context.Process(
                    target=_serve, args=(rank, self.count, self._folder.name, theirs), daemon=True
                )
                process.start()
                theirs.close()
                self._processes.append(process)
                self._pipes.append(ours)

    def _results(self) -> list[Any]:
        results: dict[int, Any] = {}
        deadline = time.monotonic() + self._timeout
        while waiting := {pipe: rank for rank, pipe in enumerate(self._pipes) if rank not in results}:
            ready: list[Any] = wait(list(waiting), max(deadline - time.monotonic(), 0))
            if not ready:
                raise RankError(f"ranks {sorted(waiting.values())} did not finish in {self._timeout} seconds")
            for pipe in ready:
                try:
                    results[waiting[pipe]], error = pipe.recv()
                except EOFError:
                    error = RankError(f"rank {waiting[pipe]} died")
                if error is not None:
                    raise error
        return [results[rank] for rank in range(self.count)]


def _serve(rank: int, count: int, folder: str, pipe: Connection) -> None:
    """The life of one rank: it joins the group, and answers each call with (result, error) until the pipe closes."""
    import torch
    import torch.distributed as dist

    own = _ON_CPU | {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(count)}
    os.environ.update(own)
    torch.set_num_threads(1)
    share_cores_with_gloo()
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(minutes=5), count, rank)
    while True:
        try:
            function, arguments, environment, directory = pipe.recv()
            os.chdir(directory)
            with mock.patch.dict(os.environ, environment | own, clear=True):
                pipe.send((function(*arguments), None))
        except EOFError:
            return
        except UserError as error:
            pipe.send((None, error))
        except BaseException:
            pipe.send((None, RankError(f"rank {rank} failed:\n{traceback.format_exc()}")))
