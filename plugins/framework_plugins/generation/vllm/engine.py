"""Generation with a vLLM engine inside each training rank, or inside each tensor-parallel group of them."""

import itertools
import math
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist

from framework.bounds import NonNegative, Positive, PositiveInt, Share
from framework.config import Config
from framework.distributed.agreement import on_all
from framework.errors import Stopped, UserError
from framework.model.export import checkpoint_weights
from framework.model.runner import ModelRunner
from framework.model.zero3 import full_shape
from framework.online.generation import Request, Sample, Sampling
from framework.online.logp_check import allowed_gap
from framework.online.stop_strings import StopStrings
from framework.system import signals
from framework.system.extras import require
from framework.system.terminal import say
from framework_plugins.generation import footprint
from framework_plugins.generation.vllm import memory
from framework_plugins.generation.vllm.families import check_reloadable
from framework_plugins.generation.vllm.sampling import (
    distinct_seeds,
    for_each_seed,
    is_exact,
    read_sample,
    sampling_arguments,
)
from framework_plugins.generation.vllm.startup import (
    RESERVED,
    abandon_engine,
    own_randomness,
    start_engine,
    stop_engine,
)
from framework_plugins.generation.vllm.tempering import Tempering

_STEPS_BETWEEN_SIGNAL_CHECKS = 32


@dataclass
class _Drawn:
    """One sample so far."""

    ids: list[int] = field(default_factory=list)
    logps: list[float] = field(default_factory=list)
    end: int | None = None  # where a stop string ends it

    def extend(self, output: Any, stop: StopStrings | None) -> None:
        """Adds the tokens of one of vLLM's outputs."""
        checked = len(self.ids)
        self.ids += output.token_ids
        self.logps += (found[token].logprob for token, found in zip(output.token_ids, output.logprobs, strict=True))
        self.end = stop.end(self.ids, checked) if stop else None

    def sample(self, request: Request, sampling: Sampling) -> Sample:
        return read_sample(self.ids, self.logps, request, sampling, self.end)


class VllmEngine:
    """The back end that shares each rank's device with a vLLM engine, which sleeps during the update.

    Asleep it holds no weights, so whatever wakes it streams them in again. An adapter arrives merged.
    """

    whole_groups = True
    sampling_options = ("top_k", "min_p")
    memory_options = ("gpu_memory_utilization",)
    device_bytes = staticmethod(footprint.vllm_bytes)

    def __init__(
        self,
        policy: ModelRunner,
        longest: int,
        gpu_memory_utilization: Share = 0.4,
        max_model_len: PositiveInt | None = None,
        tensor_parallel_size: PositiveInt = 1,
        sleep: bool = True,
        max_logp_gap: Positive | None = None,
        engine_args: dict[str, Any] | None = None,
        later_bytes_per_parameter: NonNegative | None = None,  # configure() works it out, unless it is given
    ) -> None:
        if max_model_len is not None and max_model_len < longest:
            raise UserError(
                f"generation.max_model_len={max_model_len} is less than the longest prompt and its sample, {longest} "
                "tokens; raise it, or lower data.max_length"
            )
        if policy.adapter is not None:
            policy.adapter.check_mergeable()
        self._policy, self._group_size, self._sleeps = policy, tensor_parallel_size, sleep
        arguments = {
            "gpu_memory_utilization": gpu_memory_utilization,
            "max_model_len": max_model_len or longest,
            "tensor_parallel_size": tensor_parallel_size,
            "enable_sleep_mode": sleep and policy.mesh.device.type == "cuda",
        }
        self._return_cached_memory()
        if policy.mesh.device.type == "cuda":
            share = self._fitting_share(gpu_memory_utilization, later_bytes_per_parameter or 0, engine_args or {})
            arguments["gpu_memory_utilization"] = share
        self._engine = start_engine(policy, arguments | (engine_args or {}))
        self._tempering = Tempering()
        self._engine.apply_model(self._tempering.attach)
        model = self._engine.llm_engine.model_config
        self.max_logp_gap = max_logp_gap or allowed_gap(policy, is_exact(str(model.dtype), model.quantization))
        self._asleep, self._calls = False, 0
        self.release()

    @staticmethod
    def configure(config: Config, options: dict[str, Any]) -> dict[str, Any]:
        require("vllm", "vllm", "generation=vllm")
        check_reloadable(config, "use generation=local, or peft=lora with generation=vllm_server")
        size = options["tensor_parallel_size"]
        ranks = int(os.environ.get("WORLD_SIZE", size))  # unknown until the ranks have started
        if ranks % size:
            raise UserError(
                f"generation.tensor_parallel_size={size} does not divide {ranks} ranks; use one of "
                + ", ".join(str(divisor) for divisor in range(1, ranks + 1) if ranks % divisor == 0)
            )
        if name := min(RESERVED.keys() & (options["engine_args"] or {}).keys(), default=None):
            remedy = f"set {RESERVED[name]} instead" if RESERVED[name] else "remove it"
            raise UserError(f"generation.engine_args.{name} is set by the framework; {remedy}")
        if options["later_bytes_per_parameter"] is not None or not dist.is_initialized():
            return options
        later = memory.later_bytes_per_parameter(config, dist.get_world_size(), options["sleep"])
        return options | {"later_bytes_per_parameter": later}

    def update(self) -> None:
        engine = self._engine
        # The cache is woken last, so that it never shares the device with a gathered layer.
        if self._asleep:
            self._return_cached_memory()
            engine.wake_up(tags=["weights"])
        weights = (pair for bucket in checkpoint_weights(self._policy) for pair in bucket.items())
        engine.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        if self._asleep:
            self._return_cached_memory()
            engine.wake_up()
            self._asleep = False
        if not engine.reset_prefix_cache():
            raise RuntimeError("vLLM did not clear its prefix cache, which holds keys and values of the old weights")

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Sample]]:
        if self._asleep:
            self.update()
        if self._group_size == 1:
            return self._complete(requests, sampling)
        # The ranks of one engine must be given the same requests in the same order.
        world = self._policy.mesh.world
        first = world.index - world.index % self._group_size
        shares = world.gather_objects(requests)[first : first + self._group_size]
        groups = self._complete([request for share in shares for request in share], sampling)
        start = sum(map(len, shares[: world.index - first]))
        return groups[start : start + len(requests)]

    def release(self) -> None:
        if self._sleeps and not self._asleep:
            self._engine.sleep(level=2)
            self._asleep = True

    def close(self) -> None:
        if isinstance(sys.exception(), Stopped | None) or self._policy.mesh.world.size == 1:
            stop_engine(self._engine)
        else:  # closing its process groups could wait for ranks that are gone
            abandon_engine(self._engine)

    def _complete(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Sample]]:
        """Steps the engine until all requests are done; gives nothing if a signal comes first."""
        engine = self._engine.llm_engine
        self._calls += 1
        self._tempering.temperature = sampling.temperature or 1.0
        with own_randomness(self._policy.mesh.device):
            groups = [self._add(f"{self._calls}-{n}", request, sampling) for n, request in enumerate(requests)]
            drawn = {name: _Drawn() for names in groups for name in names}
            for step in itertools.count():
                if not engine.has_unfinished_requests():
                    break
                if step % _STEPS_BETWEEN_SIGNAL_CHECKS == 0 and self._asked_to_stop():
                    engine.abort_request(list(drawn))
                    self.release()  # a checkpoint comes next
                    return []
                for result in engine.step():
                    drawn[result.request_id].extend(result.outputs[0], sampling.stop)
                    if drawn[result.request_id].end is not None and not result.finished:
                        engine.abort_request([result.request_id])
        return [
            for_each_seed([drawn[name].sample(request, sampling) for name in names], request)
            for names, request in zip(groups, requests, strict=True)
        ]

    def _add(self, group: str, request: Request, sampling: Sampling) -> list[str]:
        """Gives the engine each sample under a name of its own, so that a stop string can end it alone."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        prompt = {"type": "token", "prompt_token_ids": request.prompt.tolist()}
        arguments = sampling_arguments(request, replace(sampling, temperature=1.0 if sampling.temperature else 0.0))
        kind = RequestOutputKind.DELTA if sampling.stop else RequestOutputKind.FINAL_ONLY
        seeds = {f"{group}-{n}": seed for n, seed in enumerate(distinct_seeds(request, sampling))}
        for name, seed in seeds.items():
            settings = SamplingParams(**arguments, seed=seed, detokenize=False, output_kind=kind)
            self._engine.llm_engine.add_request(name, prompt, settings)
        return list(seeds)

    def _asked_to_stop(self) -> bool:
        """Whether a signal has come. The ranks of one engine get one answer, so that they leave together."""
        from vllm.distributed import get_tp_group

        signal = signals.requested()
        return (signal if self._group_size == 1 else get_tp_group().broadcast_object(signal)) is not None

    def _fitting_share(self, wanted: float, later: float, engine_args: dict[str, Any]) -> float:
        """The share of each GPU, up to `wanted`, that the engine will still find after an update. Collective."""
        policy, mesh = self._policy, self._policy.mesh
        trained = sum(math.prod(full_shape(part)) for part in policy.scorer.trained_parameters().values())
        # A lower bound where weights are quantized, on either side: then vLLM itself refuses what is too little.
        stored = sum(
            math.prod(full_shape(part)) for part in policy.source.family.body(policy.scorer.model).parameters()
        )
        weights = int(stored * (0.5 if engine_args.get("quantization") else policy.dtype.itemsize) / self._group_size)
        free, total = torch.cuda.mem_get_info(mesh.device)
        gpu, cache = memory.GpuMemory(total, free, int(trained * later)), engine_args.get("kv_cache_memory_bytes")
        found = on_all(mesh.world, lambda: (memory.engine_share(wanted, gpu, weights, cache), memory.describe(gpu)))
        share, reason = min(found)
        if share < wanted and cache is None and mesh.rank == 0:
            say(f"warning: vLLM gets {share:g} of each GPU, not generation.gpu_memory_utilization={wanted:g}: {reason}")
        return share

    def _return_cached_memory(self) -> None:
        """Gives torch's reserve back to the driver, from which vLLM allocates."""
        if self._policy.mesh.device.type == "cuda":
            torch.cuda.empty_cache()
