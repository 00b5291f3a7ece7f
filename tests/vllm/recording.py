"""The back ends, writing what they generate to $RECORD. A run names them as `generation.name=recording.py:Engine`."""

import itertools
import json
import operator
import os
import signal
import time
from collections import defaultdict
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from unittest import mock

import torch

from framework_plugins.generation.vllm.engine import VllmEngine
from framework_plugins.generation.vllm.sampling import quiet_vllm
from framework_plugins.generation.vllm.server import VllmServer
from tests.vllm import faults

# vLLM would start a process for each new architecture, to read its class without touching a GPU.
quiet_vllm()
mock.patch("vllm.model_executor.models.registry._run_in_subprocess", operator.call).start()


def write(kind, *values):
    with Path(os.environ["RECORD"], f"{torch.distributed.get_rank()}.{kind}").open("a") as file:
        file.write("".join(json.dumps(value) + "\n" for value in values))


def record(call, requests, groups):
    rank = torch.distributed.get_rank()
    for request, group in zip(requests, groups, strict=False):
        samples = [(s.ids.tolist(), None if s.logps is None else s.logps.tolist(), s.finished) for s in group]
        routing = [s.inputs["routing"].tolist() for s in group if s.inputs]
        line = {"call": call, "rank": rank, "prompt": request.prompt.tolist(), "samples": samples, "routing": routing}
        write("record", line)


def when_served(future, action):
    future.add_done_callback(lambda _: future.cancelled() or future.exception() or action(future.result()))
    return future


class Engine(VllmEngine):
    calls = 0

    def generate(self, requests, sampling):
        groups = super().generate(requests, sampling)
        self.calls += 1
        record(self.calls, requests, groups)
        return groups

    def submit(self, request, sampling):
        return when_served(super().submit(request, sampling), lambda group: record(0, [request], [group]))

    def release(self):
        """On a GPU, deep sleep discards the weights. On the CPU it does nothing, which would hide a missing update."""
        with mock.patch.object(self._engine, "sleep", wraps=self._engine.sleep) as sleep:
            super().release()
        if sleep.call_args == mock.call(level=2):
            self._engine.apply_model(lambda model: [weight.data.fill_(torch.nan) for weight in model.parameters()])

    def _weights(self, sinks):
        names = []
        for name, value in super()._weights(sinks):
            names.append(name)
            yield name, value
        write("sent", names)


class Routed(Engine):
    def __init__(self, *arguments, **options):
        from tests.vllm import cpu_routing

        with cpu_routing.allowed():
            super().__init__(*arguments, **options)

    __init__.__wrapped__ = Engine.__init__  # whose signature names the options


class Uneven(Engine):
    """Draws no stop token, and writes each batch's forward passes. The first batch goes in rounds."""

    batches = 0

    def update(self):
        super().update()
        self.batches += 1
        if self.batches == 1:
            self._engine.apply_model(lambda model: model.register_forward_hook(self.count))
            write("steps")

    def count(self, *_):
        write("steps", self.batches)
        time.sleep(0.005 * (self.batches > 1))  # a real model's step outlasts the hand-over of a call

    def generate(self, requests, sampling):
        return super().generate(requests, replace(sampling, banned_ids=sampling.stop_ids))

    def submit(self, request, sampling):
        request = replace(request, episodes=()) if self.batches == 1 else request
        return super().submit(request, replace(sampling, banned_ids=sampling.stop_ids))


class Counting(Engine):
    """Writes how many tokens of each prompt were in the prefix cache."""

    def update(self):
        engine, seen = self._engine.llm_engine, set()

        def step():
            results = type(engine).step(engine)
            write(
                "cached", *((len(r.prompt_token_ids), r.num_cached_tokens) for r in results if r.request_id not in seen)
            )
            seen.update(result.request_id for result in results)
            return results

        engine.step = step
        super().update()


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
        if self._weights.sync == "nccl":
            import tests.vllm.gloo_transfer  # noqa: F401
        super().update()

    def submit(self, request, sampling):
        return when_served(super().submit(request, sampling), partial(self.note, request))

    def generate(self, requests, sampling):
        groups = super().generate(requests, sampling)
        for request, group in zip(requests, groups, strict=True):
            self.note(request, group)
        return groups


class Struck(Server):
    """$FAULT strikes when rank 0 submits its second request after the second update, with others in flight."""

    updates = submitted = 0

    def update(self):
        super().update()
        self.updates += 1

    def submit(self, request, sampling):
        self.submitted += self.updates >= 2
        if self.submitted == 2:
            faults.strike()
        return super().submit(request, sampling)
