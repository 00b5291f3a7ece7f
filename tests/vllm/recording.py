"""The back ends, writing what they generate to $RECORD. A run names them as `generation.name=recording.py:Engine`."""

import itertools
import json
import os
import signal
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from unittest import mock

import torch

from framework_plugins.generation.vllm.engine import VllmEngine
from framework_plugins.generation.vllm.server import VllmServer
from tests.vllm import faults


def record(call, requests, groups):
    rank = torch.distributed.get_rank()
    with Path(os.environ["RECORD"], f"{rank}.record").open("a") as file:
        for request, group in zip(requests, groups, strict=False):
            samples = [(s.ids.tolist(), None if s.logps is None else s.logps.tolist(), s.finished) for s in group]
            line = {"call": call, "rank": rank, "prompt": request.prompt.tolist(), "samples": samples}
            file.write(json.dumps(line) + "\n")


class Engine(VllmEngine):
    calls = 0

    def generate(self, requests, sampling):
        groups = super().generate(requests, sampling)
        self.calls += 1
        record(self.calls, requests, groups)
        return groups

    def release(self):
        """On a GPU, sleep discards the weights. On the CPU it does nothing, which would hide a missing update."""
        super().release()
        if self._engine.llm_engine.is_sleeping():
            self._engine.apply_model(lambda model: [weight.data.fill_(torch.nan) for weight in model.parameters()])


class Forgetful(Engine):
    """The weights of the last layer never arrive."""

    def update(self):
        super().update()
        self._engine.apply_model(lambda model: [w.data.zero_() for w in model.model.layers[-1].parameters()])


class Counting(Engine):
    """Writes how many tokens of each prompt were in the prefix cache."""

    def generate(self, requests, sampling):
        engine, cached = self._engine.llm_engine, {}
        step = engine.step

        def counting():
            results = step()
            for result in results:
                cached.setdefault(result.request_id, (len(result.prompt_token_ids), result.num_cached_tokens))
            return results

        with mock.patch.object(engine, "step", counting):
            groups = super().generate(requests, sampling)
        with Path(os.environ["RECORD"], f"{torch.distributed.get_rank()}.cached").open("a") as file:
            file.writelines(json.dumps(counts) + "\n" for counts in cached.values())
        return groups


class Signalled(Engine):
    def generate(self, requests, sampling):
        if self.calls == 1:
            os.kill(os.getpid(), signal.SIGUSR2)
        return super().generate(requests, sampling)


class Server(VllmServer):
    """Each batch has the same prompts, so the n-th answer for a prompt belongs to the n-th call."""

    @cached_property
    def answers(self):
        return defaultdict(itertools.count)

    def note(self, request, group):
        record(next(self.answers[request.prompt.tobytes()]), [request], [group])

    def update(self):
        if self._weights._sync == "nccl":
            import tests.vllm.gloo_transfer  # noqa: F401
        super().update()

    def submit(self, request, sampling):
        def done(future):
            if not future.cancelled() and not future.exception():
                self.note(request, future.result())

        future = super().submit(request, sampling)
        future.add_done_callback(done)
        return future

    def generate(self, requests, sampling):
        groups = super().generate(requests, sampling)
        for request, group in zip(requests, groups, strict=True):
            self.note(request, group)
        return groups


class Struck(Server):
    """$FAULT strikes when rank 0 submits its $FAULT_AT-th request after the second update, with others in flight."""

    updates = submitted = 0

    def update(self):
        super().update()
        self.updates += 1

    def submit(self, request, sampling):
        self.submitted += self.updates >= 2
        if self.submitted == int(os.environ.get("FAULT_AT", 2)):
            faults.strike()
        return super().submit(request, sampling)
