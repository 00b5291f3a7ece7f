"""Generation with a vLLM engine inside each training rank, or inside each tensor-parallel group of them."""

import itertools
import math
import os
import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from framework.errors import Stopped, UserError, first_line
from framework.online.generation import Request, Sample, Sampling, StopStrings
from framework.plugin import Config, NonNegative, Positive, PositiveInt, Share, require, say
from framework.plugin.generation import (
    GenerationSizes,
    ModelRunner,
    allowed_gap,
    base_model,
    checkpoint_weights,
    config_folder,
    later_bytes_per_parameter,
    on_all,
    parameter_counts,
    pending_signal,
)
from framework_plugins.generation.vllm.sampling import (
    RAW,
    check_reloadable,
    distinct_seeds,
    for_each_seed,
    is_exact,
    quiet_vllm,
    read_sample,
    sampling_arguments,
)

GIB = 2**30
# For a layer's weights on their way into the engine, and for the buffers that NCCL and cuBLAS add in the first step.
_SPARE = 2 * GIB
# The least that an engine needs beside its weights, for activations and a cache.
_LEAST_CACHE = GIB
_STEPS_BETWEEN_SIGNAL_CHECKS = 32
# Engine arguments that are not the user's to give, and the keys to use instead where there are some.
_RESERVED = {
    "model": "model.path",
    "hf_overrides": "model.config_overrides",
    "hf_config_path": "model.config_overrides",
    "tensor_parallel_size": "generation.tensor_parallel_size",
    "gpu_memory_utilization": "generation.gpu_memory_utilization",
    "max_model_len": "generation.max_model_len",
    "enable_sleep_mode": "generation.sleep",
    **dict.fromkeys(("distributed_executor_backend", "load_format", "logprobs_mode", "generation_config")),
    **dict.fromkeys(("pipeline_parallel_size", "data_parallel_size", "enable_lora")),
}


class VllmEngine:
    """The back end that shares each rank's device with a vLLM engine, which sleeps during the update.

    Asleep it holds no weights, so whatever wakes it streams them in again. An adapter arrives merged.
    """

    whole_groups = True
    sampling_options = ("top_k", "min_p")
    memory_options = ("gpu_memory_utilization",)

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
        self._tempering = _Tempering()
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
        if name := min(_RESERVED.keys() & (options["engine_args"] or {}).keys(), default=None):
            remedy = f"set {_RESERVED[name]} instead" if _RESERVED[name] else "remove it"
            raise UserError(f"generation.engine_args.{name} is set by the framework; {remedy}")
        if options["later_bytes_per_parameter"] is not None or not dist.is_initialized():
            return options
        later = later_bytes_per_parameter(config, dist.get_world_size(), options["sleep"])
        return options | {"later_bytes_per_parameter": later}

    @staticmethod
    def device_bytes(options: Mapping[str, Any], sizes: GenerationSizes) -> tuple[float, float]:
        """The engine's share of the GPU; or, if that would not hold its weights and one sequence, what would."""
        sequence = (options["max_model_len"] or sizes.prompt_tokens + sizes.new_tokens) * sizes.kv_bytes
        least = (sizes.weight_bytes + sequence) / options["tensor_parallel_size"]
        share = options["gpu_memory_utilization"] * sizes.gpu_bytes
        # An engine that cannot start in its share is counted as a whole GPU more, so that no layout is said to fit.
        awake = share if least <= share else least + sizes.gpu_bytes
        return awake, 0.0 if options["sleep"] else awake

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
        core, destroy = self._engine.llm_engine.engine_core, dist.destroy_process_group
        if isinstance(sys.exception(), Stopped | None) or self._policy.mesh.world.size == 1:
            # The default process group is the trainer's, and must outlive the engine.
            with mock.patch.object(dist, "destroy_process_group", lambda group=None: group and destroy(group)):
                core.shutdown()
        else:  # closing its process groups, now or at exit, could wait for ranks that are gone
            core._finalizer.detach()

    def _complete(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Sample]]:
        """Steps the engine until all requests are done; gives nothing if a signal comes first."""
        engine = self._engine.llm_engine
        self._calls += 1
        self._tempering.temperature = sampling.temperature or 1.0
        with _own_randomness(self._policy.mesh.device):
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

        signal = pending_signal()
        return (signal if self._group_size == 1 else get_tp_group().broadcast_object(signal)) is not None

    def _fitting_share(self, wanted: float, later: float, engine_args: dict[str, Any]) -> float:
        """The share of each GPU, up to `wanted`, that the engine will still find after an update. Collective."""
        policy, mesh = self._policy, self._policy.mesh
        # A lower bound where weights are quantized, on either side: then vLLM itself refuses what is too little.
        stored, trained = parameter_counts(policy)
        weights = int(stored * (0.5 if engine_args.get("quantization") else policy.dtype.itemsize) / self._group_size)
        free, total = torch.cuda.mem_get_info(mesh.device)
        gpu, cache = GpuMemory(total, free, int(trained * later)), engine_args.get("kv_cache_memory_bytes")
        found = on_all(mesh.world, lambda: (gpu.engine_share(wanted, weights, cache), str(gpu)))
        share, reason = min(found)
        if share < wanted and cache is None and mesh.rank == 0:
            say(f"warning: vLLM gets {share:g} of each GPU, not generation.gpu_memory_utilization={wanted:g}: {reason}")
        return share

    def _return_cached_memory(self) -> None:
        """Gives torch's reserve back to the driver, from which vLLM allocates."""
        if self._policy.mesh.device.type == "cuda":
            torch.cuda.empty_cache()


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


class _Tempering:
    """A hook that divides a vLLM model's logits by the temperature, after which the engine samples at 1.

    vLLM takes raw log-probs before its own temperature, and processed ones after top_k, top_p and min_p. This gives
    what neither does: log-probs at the temperature, over the whole vocabulary.
    """

    def __init__(self) -> None:
        self.temperature = 1.0

    def attach(self, model: nn.Module) -> None:
        from vllm.model_executor.layers.logits_processor import LogitsProcessor

        heads = [module for module in model.modules() if isinstance(module, LogitsProcessor)]
        if not heads:
            raise RuntimeError(f"vLLM's {type(model).__name__} has no LogitsProcessor to apply the temperature in")
        for head in heads:
            head.register_forward_hook(self._divide)

    def _divide(self, _module: nn.Module, _inputs: Any, logits: Tensor | None) -> Tensor | None:
        return logits if logits is None or self.temperature == 1 else logits.float().div_(self.temperature)


@dataclass(frozen=True)
class GpuMemory:
    """One GPU before its engine starts, in bytes.

    vLLM measures free memory once, and maps the same amount each time that it wakes. Adam's moments appear only in the
    first update, so an engine that just fits at the start would fail at the second rollout.
    """

    total: int
    free: int
    later: int  # what the trainer will add, and hold while the engine has its memory

    def engine_share(self, wanted: float, weights: int, cache: int | None = None) -> float:
        """The largest `gpu_memory_utilization` up to `wanted` that will still fit later. Raises UserError if none does.

        `weights` is the engine's bytes of weights on this GPU. With a `cache` of fixed bytes, vLLM ignores the share.
        """
        room = self.free - self.later - _SPARE
        if cache is None and wanted * self.total <= room:
            return wanted
        needed = weights + (_LEAST_CACHE if cache is None else cache)
        if needed > room:
            smaller = "" if cache is None else "lower generation.engine_args.kv_cache_memory_bytes, "
            raise UserError(
                f"generation=vllm needs at least {needed / GIB:.1f} GiB of each GPU, but {self}; {smaller}shard more "
                "(more ranks, zero=stage3, generation.tensor_parallel_size), or use zero.offload_optimizer=true, "
                "peft=lora or generation=vllm_server"
            )
        return min(wanted, math.floor(1000 * room / self.total) / 1000)

    def __str__(self) -> str:
        return (
            f"of the {self.free / GIB:.1f} GiB that are free, training will take {self.later / GIB:.1f} from its first "
            f"update on, and {_SPARE / GIB:g} are kept spare"
        )


def start_engine(policy: ModelRunner, arguments: dict[str, Any]) -> Any:
    """Starts an engine with the policy's shape and random weights. Collective."""
    quiet_vllm()
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    defaults: dict[str, Any] = {"dtype": str(policy.dtype).removeprefix("torch."), "skip_tokenizer_init": True}
    if policy.source.config is not policy.source.text_config:
        # vLLM's classes for multimodal checkpoints read the tokenizer even when only their text part runs.
        name, revision = base_model(policy)
        defaults |= {"language_model_only": True, "skip_tokenizer_init": False}
        defaults |= {"tokenizer": name, "tokenizer_revision": revision}
    if policy.mesh.device.type == "cpu":
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        defaults |= _cpu_defaults(policy, arguments["max_model_len"])

    with _own_environment(), _own_randomness(policy.mesh.device):
        from vllm import LLM

        try:
            return LLM(
                model=str(config_folder(policy)),
                load_format="dummy",
                distributed_executor_backend="external_launcher",
                generation_config="vllm",
                logprobs_mode=RAW,
                **(defaults | arguments),
            )
        except (TypeError, ValueError) as error:  # how it reports arguments, models and memory that do not fit
            reason = " ".join(str(error).split())[:600] or first_line(error)
            raise UserError(
                f"generation=vllm: the engine did not start ({reason}); check generation.gpu_memory_utilization, "
                "generation.tensor_parallel_size and generation.engine_args, or use generation=local"
            ) from error


def _cpu_defaults(policy: ModelRunner, longest: int) -> dict[str, Any]:
    """Engine arguments for a CPU, where compiling takes minutes and each rank would take its share of all memory."""
    config = policy.source.layer_configs[-1]
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    sequence_bytes = 2 * config.num_hidden_layers * heads * width * policy.dtype.itemsize * (longest + 128)
    return {
        "enforce_eager": True,
        "kv_cache_memory_bytes": max(2 * sequence_bytes, min(64 * sequence_bytes, 2**30)),
        "worker_extension_cls": "framework_plugins.generation.vllm_cpu.ReplaceableWeights",
    }


@contextmanager
def _own_environment() -> Iterator[None]:
    """Restores the variables and the thread count that vLLM sets for its workers, since the trainer reads them too."""
    before = {name: os.environ.get(name) for name in ("LOCAL_WORLD_SIZE", "LD_PRELOAD", "OMP_NUM_THREADS")}
    threads, set_threads = torch.get_num_threads(), torch.set_num_threads
    try:
        yield
    finally:
        torch.set_num_threads = set_threads
        set_threads(threads)
        for name, value in before.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value


@contextmanager
def _own_randomness(device: torch.device) -> Iterator[None]:
    """Restores the global random generators afterwards. vLLM seeds and draws from them, which would change dropout."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
