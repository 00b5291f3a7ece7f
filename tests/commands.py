"""`python -m framework`, in a process that is forked with the libraries already imported."""

import multiprocessing
import os
import sys
import time
import uuid
from contextlib import ExitStack, contextmanager

from tests.runs import hooked


class Command:
    """`at` is as for `Run.train`."""

    def __init__(self, folder, *arguments, environment=None, at=None, before=None):
        self.log = folder / f"{uuid.uuid4().hex}.log"
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["framework.testing.preload"])
        variables = dict(os.environ, CUDA_VISIBLE_DEVICES="", **{k: str(v) for k, v in (environment or {}).items()})
        self.process = context.Process(target=_main, args=(folder, self.log, arguments, variables, at or {}, before))
        self.process.start()

    @property
    def output(self):
        return self.log.read_text()

    def wait(self, seconds=240):
        """The exit code."""
        self.process.join(seconds)
        if self.process.is_alive():
            self.process.kill()
            raise AssertionError(f"still running after {seconds} seconds:\n{self.output}")
        return self.process.exitcode

    def succeeds(self):
        assert self.wait() == 0, self.output
        return self


@contextmanager
def torchrun_like(count):
    """Each rank's environment, around a store that outlives them."""
    from framework.tasks.rendezvous import LOOPBACK, hosted_store

    with hosted_store(LOOPBACK) as port:
        shared = {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": port, "WORLD_SIZE": count, "GLOO_SOCKET_IFNAME": "lo"}
        yield [shared | {"RANK": n, "LOCAL_RANK": n, "TORCHELASTIC_USE_AGENT_STORE": True} for n in range(count)]


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def _main(folder, log, arguments, variables, at, before):
    import torch

    from framework import cli

    os.environ.clear()
    os.environ.update(variables)
    os.chdir(folder)
    torch.set_num_threads(1)
    sys.argv = ["framework", *map(str, arguments)]
    with ExitStack() as stack:
        file = stack.enter_context(log.open("w"))
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
        stack.enter_context(hooked(at))
        if before is not None:
            before()
        cli.main()
