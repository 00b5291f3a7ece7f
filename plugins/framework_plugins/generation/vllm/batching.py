"""Steps the engine of `generation=vllm`. A request joins the running batch as it comes, and leaves when it is done.

The ranks of a tensor-parallel engine must give it the same requests before the same step. So requests wait in a queue,
and between steps the ranks exchange what has come and what was dropped. Only a request's own rank reads its tokens.
"""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch.distributed as dist
from torch import Tensor, nn

from framework.online.generation import Request, Sample, Sampling
from framework.plugin.generation import ModelRunner, pending_signal
from framework_plugins.generation.vllm.sampling import (
    distinct_seeds,
    engine_prompt,
    for_each_seed,
    in_thread_on,
    read_sample,
    sampling_arguments,
)

T = TypeVar("T")

# For an engine of several ranks: the steps between two exchanges, and the seconds if it has nothing to do.
_STRIDE, _IDLE_SECONDS = 4, 0.005


class _Order(NamedTuple):
    """A request as all ranks of an engine see it."""

    request: Request
    sampling: Sampling  # without its stop strings, which hold a tokenizer
    seeds: dict[str, int]  # by the name of each sample, so that a stop string can end one alone
    streamed: bool  # its tokens are wanted as they come


@dataclass
class _Draft:
    """One sample so far, on the rank that has asked for it."""

    request: Request
    sampling: Sampling
    future: Future[list[Sample]]
    group: dict[str, Sample | None]  # which all of a request's drafts fill
    ids: list[int] = field(default_factory=list)
    logps: list[float] = field(default_factory=list)
    experts: list[np.ndarray] = field(default_factory=list)


class Batcher:
    """Continuous batching on one rank's engine. Any thread may `submit`; the engine's ranks call the rest together."""

    def __init__(self, llm: Any, policy: ModelRunner, ranks: int) -> None:
        self._engine, self._policy, self._ranks = llm.llm_engine, policy, ranks
        self._temperature, self._numbers = 1.0, itertools.count()
        llm.apply_model(self._apply_temperature_in)
        self._drafts: dict[str, _Draft] = {}
        self._running: set[str] = set()  # of all ranks
        self._ordered: deque[_Order] = deque()
        self._dropped: deque[str] = deque()
        self._news, self._stopping = threading.Event(), threading.Event()
        self._thread: Future[None] | None = None

    def submit(self, request: Request, sampling: Sampling) -> Future[list[Sample]]:
        """Queues a request. All that run at once must have one temperature."""
        seeds = {f"{self._policy.mesh.rank}-{next(self._numbers)}": seed for seed in distinct_seeds(request, sampling)}
        future: Future[list[Sample]] = Future()
        group: dict[str, Sample | None] = dict.fromkeys(seeds)
        self._drafts.update({name: _Draft(request, sampling, future, group) for name in seeds})
        self._ordered.append(_Order(request, replace(sampling, stop=None), seeds, sampling.stop is not None))
        future.add_done_callback(lambda _: self._drop(list(seeds)))
        self._news.set()
        return future

    def serve(self) -> None:
        """Serves what is submitted, on a thread, until `stop`."""

        def run() -> None:
            threading.current_thread().name = "generator"  # so the trainer's check of collectives passes over it
            self._run(self._stopping.is_set)

        self._stopping.clear()
        self._thread = in_thread_on(self._policy.mesh.device, run)

    def complete(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Sample]]:
        """Serves these requests as one batch, on the caller's thread. A signal leaves the unfinished ones out."""
        self.stop()
        futures = [self.submit(request, sampling) for request in requests]
        self._run(lambda: not self._drafts or pending_signal() is not None)
        self.serve()
        return [future.result() for future in futures if not future.cancelled()]

    def stop(self, wait: bool = True) -> None:
        """Ends the thread, which cancels all requests that are left."""
        self._stopping.set()
        self._news.set()
        if wait and self._thread is not None:
            thread, self._thread = self._thread, None
            thread.result()

    def raise_fault(self) -> None:
        """Raises what has ended the thread, if anything has."""
        if self._thread is not None and self._thread.done():
            self._thread.result()

    def _apply_temperature_in(self, model: nn.Module) -> None:
        """Has a vLLM model divide its logits by the temperature, after which the engine samples at 1.

        vLLM takes raw log-probs before its own temperature, and processed ones after top_k, top_p and min_p. This gives
        what neither does: log-probs at the temperature, over the whole vocabulary.
        """
        from vllm.model_executor.layers.logits_processor import LogitsProcessor

        def divide(_module: nn.Module, _inputs: Any, logits: Tensor | None) -> Tensor | None:
            return logits if logits is None or self._temperature == 1 else logits.float().div_(self._temperature)

        if not [part.register_forward_hook(divide) for part in model.modules() if isinstance(part, LogitsProcessor)]:
            raise RuntimeError(f"vLLM's {type(model).__name__} has no LogitsProcessor to apply the temperature in")

    def _run(self, is_done: Callable[[], bool]) -> None:
        """Steps the engine until all of its ranks are done."""
        engine, alone = self._engine, self._ranks == 1
        while True:
            self._news.clear()
            # Drops are read first, so that none is exchanged before its order.
            mine = list(_emptied(self._dropped)), list(_emptied(self._ordered)), is_done()
            dropped, orders, done = zip(*self._exchanged(mine), strict=True)
            for order in itertools.chain(*orders):
                self._add(order)
            self._abort(self._running if all(done) else self._running.intersection(itertools.chain(*dropped)))
            if all(done):
                break
            if not self._running:
                self._news.wait(None if alone else _IDLE_SECONDS)
            for _ in range(1 if alone else _STRIDE):
                for result in engine.step() if self._running else ():
                    self._take(result)
        for draft in list(self._drafts.values()):
            draft.future.cancel()
        for _ in range(2):  # vLLM schedules a step ahead, and none may be in flight when it sleeps or clears its caches
            engine.step()

    def _exchanged(self, mine: T) -> list[T]:
        if self._ranks == 1:
            return [mine]
        from vllm.distributed import get_tp_group

        everyone: list[Any] = [None] * self._ranks
        dist.all_gather_object(everyone, mine, group=get_tp_group().cpu_group)
        return everyone

    def _add(self, order: _Order) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

        request, sampling, seeds, streamed = order
        self._temperature = sampling.temperature or 1.0
        prompt = engine_prompt(self._policy, request, self._engine.renderer)
        arguments = sampling_arguments(request, replace(sampling, temperature=1.0 if sampling.temperature else 0.0))
        if request.grammar:
            arguments["structured_outputs"] = StructuredOutputsParams(**arguments["structured_outputs"])
        kind = RequestOutputKind.DELTA if streamed else RequestOutputKind.FINAL_ONLY
        for name, seed in seeds.items():
            settings = SamplingParams(**arguments, seed=seed, detokenize=False, output_kind=kind)
            known_as = self._engine.add_request(name, prompt, settings)
            self._running.add(name)
            if sampling.routing and (draft := self._drafts.get(name)):
                # vLLM's outputs have the routing only of a sample that it ends itself, not of one that a string ends.
                draft.experts = self._engine.output_processor.request_states[known_as].routed_experts_chunks

    def _take(self, result: Any) -> None:
        """Adds the tokens of one of vLLM's outputs to their sample, and answers its request if that was the last."""
        name, output = result.request_id, result.outputs[0]
        if result.finished:
            self._running.remove(name)
        if (draft := self._drafts.get(name)) is None:
            return
        checked, request, sampling = len(draft.ids), draft.request, draft.sampling
        draft.ids += output.token_ids
        draft.logps += (found[token].logprob for token, found in zip(output.token_ids, output.logprobs, strict=True))
        end = sampling.stop.end(draft.ids, checked) if sampling.stop else None
        if end is None and not result.finished:
            return
        self._drop([name])
        experts = np.concatenate(draft.experts) if draft.experts else None
        draft.group[name] = read_sample(self._policy, draft.ids, draft.logps, experts, request, sampling, end)
        samples = [sample for sample in draft.group.values() if sample is not None]
        if len(samples) == len(draft.group) and draft.future.set_running_or_notify_cancel():
            draft.future.set_result(for_each_seed(samples, request))

    def _drop(self, names: Sequence[str]) -> None:
        self._dropped.extend(name for name in names if self._drafts.pop(name, None))
        self._news.set()

    def _abort(self, names: set[str]) -> None:
        if names:
            self._engine.abort_request(sorted(names))
            self._running = self._running - names


def _emptied(queue: deque[T]) -> Iterator[T]:
    """Takes all from a queue, to which other threads may be adding."""
    return (queue.popleft() for _ in range(len(queue)))
