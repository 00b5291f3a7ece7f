"""Generation with a vLLM engine inside each training rank, or inside each tensor-parallel group of them."""

import math
import os
import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from framework.errors import Stopped, UserError
from framework.online.generation import Request, Sample, Sampling, Unsuitable
from framework.plugin import Config, NonNegative, Positive, PositiveInt, Share, require, say
from framework.plugin.generation import (
    GenerationSizes,
    ModelRunner,
    allowed_gap,
    base_model,
    checkpoint_weights,
    config_folder,
    on_all,
    parameter_counts,
    tokenizer_folder,
)
from framework.plugin.generation import later_bytes_per_parameter as estimated_later_bytes
from framework_plugins.generation.vllm.batching import Batcher
from framework_plugins.generation.vllm.sampling import RAW, engine_weights, is_exact, masks_as_trainer, quiet_vllm

GIB = 2**30
# For a layer's weights on their way into the engine, and for the buffers that NCCL and cuBLAS add in the first step.
_SPARE = 2 * GIB
# The least that an engine needs beside its weights, for activations and a cache.
_LEAST_CACHE = GIB
# An engine that is given no share takes the first, or more if its samples need it and the second would stay free.
_USUAL_SHARE, _FREE_SHARE = 0.4, 0.1
_FEWEST_SEQUENCES, _MOST_SEQUENCES = 64, 1024  # a script, or an agent's parallel calls, may ask for more than planned
# vLLM refuses a hybrid model whose cache has no recurrent state for each sequence. This many tokens stand for one.
_TOKENS_FOR_A_STATE = 512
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

    Asleep it holds no weights, unless on the host, so whatever wakes it streams them in again. An engine that has kept
    them gets only those that change. An adapter arrives merged.
    """

    sampling_options = ("top_k", "min_p")
    memory_options = ("gpu_memory_utilization",)

    def __init__(
        self,
        policy: ModelRunner,
        longest: int,
        gpu_memory_utilization: Share | None = None,
        max_model_len: PositiveInt | None = None,
        tensor_parallel_size: PositiveInt = 1,
        sleep: bool | Literal["host"] = True,
        max_logp_gap: Positive | None = None,
        engine_args: dict[str, Any] | None = None,
        later_bytes_per_parameter: NonNegative | None = None,
        run: Any = None,  # the run's Config, which configure() adds
    ) -> None:
        if max_model_len is not None and max_model_len < longest:
            raise UserError(
                f"generation.max_model_len={max_model_len} is less than the longest prompt and its sample, {longest} "
                "tokens; raise it, or lower data.max_length"
            )
        self._policy, self._group_size, self._sleep = policy, tensor_parallel_size, sleep
        self._chosen = run.generation.name != "auto"  # by the user
        ranks, cuda, given = policy.mesh.world.size, policy.mesh.device.type == "cuda", engine_args or {}
        arguments = {
            "gpu_memory_utilization": gpu_memory_utilization or _USUAL_SHARE,
            "max_model_len": max_model_len or longest,
            "max_num_seqs": min(max(_samples(run, ranks) * tensor_parallel_size, _FEWEST_SEQUENCES), _MOST_SEQUENCES),
            "tensor_parallel_size": tensor_parallel_size,
            "enable_sleep_mode": bool(sleep) and cuda,
        }
        torch.cuda.empty_cache()  # vLLM allocates from the driver, and cannot use torch's reserve
        try:
            _check_policy(policy, self._chosen)
            if cuda:
                later = later_bytes_per_parameter
                later = estimated_later_bytes(run, ranks, bool(sleep)) if later is None else later
                arguments |= self._fitting(gpu_memory_utilization, later, arguments | given)
        except UserError as error:
            raise error if self._chosen else Unsuitable(str(error)) from None
        # Of an engine's ranks only the first would get the routing, and the others' schedulers fail without it.
        routing = run.task.trains and run.algo.routing_replay is not False
        routing = routing and policy.routers.refusal is None and tensor_parallel_size == 1
        self._engine = start_engine(policy, arguments | given, routing)
        self._batcher = Batcher(self._engine, policy, tensor_parallel_size)
        settings = self._engine.llm_engine.vllm_config
        model = settings.model_config
        self.reports_routing = settings.aux_output_config.enable_return_routed_experts
        self.takes_pictures = policy.tower is not None and not given.get("language_model_only")
        # A multimodal model's engine reads the stored tokenizer, which lacks any added tokens.
        same = not model.skip_tokenizer_init and len(self._engine.get_tokenizer()) == len(policy.grammars.tokenizer)
        self.takes_grammars = same and masks_as_trainer(vars(settings.structured_outputs_config))
        self.max_logp_gap = max_logp_gap or allowed_gap(policy, is_exact(str(model.dtype), model.quantization))
        self._asleep = self._has_weights = False
        self.release()

    @staticmethod
    def configure(config: Config, options: dict[str, Any]) -> dict[str, Any]:
        require("vllm", "vllm", "generation=vllm")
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
        return options | {"run": config}

    @staticmethod
    def device_bytes(options: Mapping[str, Any], sizes: GenerationSizes) -> tuple[float, float]:
        """The engine's share of the GPU; or, if that would not hold its weights and one sequence, what would."""
        sequence = (options["max_model_len"] or sizes.prompt_tokens + sizes.new_tokens) * sizes.kv_bytes
        least = (sizes.weight_bytes + sequence) / options["tensor_parallel_size"]
        share = (options["gpu_memory_utilization"] or _USUAL_SHARE) * sizes.gpu_bytes
        if options["gpu_memory_utilization"] is None and options["sleep"] and least > share:
            share = least + _FREE_SHARE * sizes.gpu_bytes
        # An engine that cannot start in its share is counted as a whole GPU more, so that no layout is said to fit.
        awake = share if least <= share else least + sizes.gpu_bytes
        return awake, 0.0 if options["sleep"] else awake

    def update(self) -> None:
        self._wake(reload=True)

    def wake(self) -> None:
        self._wake(reload=not self._has_weights)

    def submit(self, request: Request, sampling: Sampling) -> Future[list[Sample]]:
        if request.episodes and not self._asleep:
            return self._batcher.submit(request, sampling)
        # Single turns all come at once. In `generate` they make the same batches, and so round alike, in every run.
        declined: Future[list[Sample]] = Future()
        declined.cancel()
        return declined

    def raise_fault(self) -> None:
        self._batcher.raise_fault()

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Sample]]:
        if self._asleep:
            self.wake()
        return self._batcher.complete(requests, sampling)

    def release(self) -> None:
        self._batcher.stop()
        if self._sleep and not self._asleep:
            self._has_weights &= self._sleep == "host"
            self._engine.sleep(level=1 if self._has_weights else 2)
            self._asleep = True

    def close(self) -> None:
        core, destroy = self._engine.llm_engine.engine_core, dist.destroy_process_group
        together = isinstance(sys.exception(), Stopped | None) or self._policy.mesh.world.size == 1
        with suppress(Exception):  # which has been raised before, or no longer matters
            self._batcher.stop(wait=together or self._group_size == 1)
        if together:
            # The default process group is the trainer's, and must outlive the engine.
            with mock.patch.object(dist, "destroy_process_group", lambda group=None: group and destroy(group)):
                core.shutdown()
        else:  # closing its process groups, now or at exit, could wait for ranks that are gone
            core._finalizer.detach()

    def _wake(self, reload: bool) -> None:
        """Makes the engine ready for requests, with the policy's present weights if `reload`."""
        engine = self._engine
        self._batcher.stop()
        # The cache is woken last, so that it never shares the device with a gathered layer.
        if self._asleep:
            torch.cuda.empty_cache()
            engine.wake_up(tags=["weights"])
        if reload:
            (sinks,) = engine.apply_model(_sinks)
            engine.collective_rpc("reload_weights", kwargs={"weights_iterator": self._weights(sinks)})
            self._has_weights = True
        if self._asleep:
            torch.cuda.empty_cache()
            engine.wake_up()
            self._asleep = False
        if reload:
            engine.llm_engine.reset_encoder_cache()
            if not engine.reset_prefix_cache():
                raise RuntimeError("vLLM did not clear its prefix cache, which the old weights have filled")
        self._batcher.serve()

    def _weights(self, sinks: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """The weights that the engine lacks. gpt-oss's `sinks` are written as they pass, since a reload drops them."""
        part = self._policy.mesh.rank % self._group_size
        for bucket in engine_weights(self._policy, whole=not self._has_weights):
            for name in bucket.keys() & sinks.keys():
                sinks[name].copy_(bucket[name].chunk(self._group_size)[part])
            yield from bucket.items()

    def _fitting(self, wanted: float | None, later: float, arguments: dict[str, Any]) -> dict[str, Any]:
        """The share of each GPU that the engine will still find after an update, and its sequences. Collective."""
        policy, mesh = self._policy, self._policy.mesh
        # A lower bound where weights are quantized, on either side: then vLLM itself refuses what is too little.
        stored, trained = parameter_counts(policy)
        weights = int(stored * (0.5 if arguments.get("quantization") else policy.dtype.itemsize) / self._group_size)
        token, sequences = _token_bytes(policy) // self._group_size, arguments["max_num_seqs"]
        free, total = torch.cuda.mem_get_info(mesh.device)
        gpu, cache = GpuMemory(total, free, int(trained * later)), arguments.get("kv_cache_memory_bytes")
        # An engine that stays awake must leave room for the trainer's activations, whose size is not known here.
        useful = weights + _SPARE + sequences * arguments["max_model_len"] * token if self._sleep else 0
        found = on_all(
            mesh.world, lambda: (gpu.engine_share(wanted or gpu.share_for(useful), weights, cache), str(gpu))
        )
        share, reason = min(found)
        if wanted is not None and share < wanted and cache is None and mesh.rank == 0:
            say(f"warning: vLLM gets {share:g} of each GPU, not generation.gpu_memory_utilization={wanted:g}: {reason}")
        tokens, longest = int(cache or share * total - weights - _SPARE) // token, arguments["max_model_len"]
        kinds = getattr(policy.source.text_config, "layer_types", None) or ["full_attention"]
        if not self._chosen and tokens < longest * kinds.count("full_attention") / len(kinds):  # or vLLM is the judge
            raise UserError(f"its cache would not hold one sequence of {longest} tokens; lower data.max_length")
        return {"gpu_memory_utilization": share, "max_num_seqs": min(sequences, max(tokens // _TOKENS_FOR_A_STATE, 8))}


def _samples(run: Config, ranks: int) -> int:
    """How many a rank draws at once."""
    algo, rows = run.algo, run.train.batch_size
    evaluated = (run.eval.batch_size or rows) * (run.eval.num_generations or algo.num_generations)
    samples = math.ceil(max(rows * algo.steps_per_generation * algo.num_generations, evaluated) / ranks)
    samples += algo.num_generations  # since ranks get whole groups
    return min(samples, run.env.concurrency) if run.env.episodes else samples


def _check_policy(policy: ModelRunner, chosen: bool) -> None:
    """Raises UserError if no engine could hold the policy's weights."""
    if policy.adapter is not None:
        policy.adapter.check_mergeable()
    checkpoint_weights(policy)
    if not chosen:  # a user may try vLLM's fallback to transformers' own classes
        quiet_vllm()
        with _own_state(policy.mesh.device):
            from vllm import ModelRegistry

        if (name := type(policy.model).__name__) not in ModelRegistry.get_supported_archs():
            raise UserError(f"it has no {name}; see if a newer release does")


def _sinks(model: torch.nn.Module) -> dict[str, Tensor]:
    """gpt-oss's attention sinks in vLLM's model, under the names of its files."""
    named = ((name, part) for name, part in model.named_parameters() if name.endswith(".attn.sinks"))
    return {name.replace(".attn.", ".self_attn."): part.data for name, part in named}


def _token_bytes(policy: ModelRunner) -> int:
    """About what a token takes in the cache, if every layer attends."""
    config = policy.source.layer_configs[-1]
    queries = getattr(config, "num_attention_heads", 1)
    heads = getattr(config, "num_key_value_heads", None) or queries
    width = getattr(config, "head_dim", None) or config.hidden_size // queries
    return int(2 * config.num_hidden_layers * heads * width * policy.dtype.itemsize)


@dataclass(frozen=True)
class GpuMemory:
    """One GPU before its engine starts, in bytes.

    vLLM measures free memory once, and maps the same amount each time that it wakes. Adam's moments appear only in the
    first update, so an engine that just fits at the start would fail at the second rollout.
    """

    total: int
    free: int
    later: int  # what the trainer will add, and hold while the engine has its memory

    def share_for(self, useful: int) -> float:
        """The share of an engine that could fill so many bytes, if the user has given none."""
        plenty = (self.free - self.later - _SPARE) / self.total - _FREE_SHARE
        return max(_USUAL_SHARE, round(min(useful / self.total, plenty), 3))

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


def start_engine(policy: ModelRunner, arguments: dict[str, Any], routing: bool) -> Any:
    """Starts an engine with the policy's shape and random weights, which reports `routing` if it can. Collective."""
    quiet_vllm()
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    defaults: dict[str, Any] = {"dtype": str(policy.dtype).removeprefix("torch.")}
    defaults |= {"structured_outputs_config": {"backend": "guidance", "enable_in_reasoning": True}}
    defaults |= {"model": str(config_folder(policy)), "load_format": "dummy", "generation_config": "vllm"}
    defaults |= {"distributed_executor_backend": "external_launcher", "logprobs_mode": RAW}
    if policy.source.config is not policy.source.text_config:
        # vLLM's classes for multimodal checkpoints read the tokenizer even when only their text part runs.
        name, revision = base_model(policy)
        defaults |= {"language_model_only": True, "tokenizer": name, "tokenizer_revision": revision}
    elif folder := tokenizer_folder(policy):  # only grammars need it
        defaults |= {"tokenizer": str(folder), "tokenizer_mode": "hf"}
    else:
        defaults |= {"skip_tokenizer_init": True}
    if policy.tower is not None:  # it reads the processor's files from `model`
        defaults |= {"model": name, "revision": revision, "hf_config_path": defaults["model"]}
        defaults |= {"language_model_only": False, "limit_mm_per_prompt": {"video": 0, "audio": 0}}
        # On the device, pixels would be normalised by buffers that the dummy loader fills with noise.
        defaults |= {"mm_processor_kwargs": dict(policy.tower.processor.overrides), "mm_device_do_normalize": False}
    if policy.mesh.device.type == "cpu":
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        # Compiling would take minutes, and each rank would take its share of all memory.
        sequence = _token_bytes(policy) * (arguments["max_model_len"] + _TOKENS_FOR_A_STATE)
        defaults |= {"enforce_eager": True, "kv_cache_memory_bytes": max(2 * sequence, min(64 * sequence, 2**30))}
        defaults |= {"worker_extension_cls": "framework_plugins.generation.vllm_cpu.ReplaceableWeights"}

    with _own_state(policy.mesh.device):
        from vllm import LLM

        try:
            try:
                return LLM(**{"enable_return_routed_experts": routing} | defaults | arguments)
            except ValueError as error:  # from its check of the settings, so nothing has been loaded
                if "AuxOutput Connector" not in str(error):
                    raise
            return LLM(**defaults | arguments)
        except (TypeError, ValueError) as error:  # how it reports arguments, models and memory that do not fit
            reason, other = " ".join(str(error).split())[:600], " or algo.routing_replay=false" * routing
            raise UserError(
                f"generation=vllm: the engine did not start ({reason}); check generation.gpu_memory_utilization, "
                f"generation.tensor_parallel_size and generation.engine_args, or use generation=local{other}"
            ) from error


@contextmanager
def _own_state(device: torch.device) -> Iterator[None]:
    """Restores the variables and the thread count that vLLM sets for its workers, since the trainer reads them too.

    It also restores the global random generators, which vLLM seeds and draws from. That would change dropout.
    """
    before = {name: os.environ.get(name) for name in ("LOCAL_WORLD_SIZE", "LD_PRELOAD", "OMP_NUM_THREADS")}
    threads, set_threads = torch.get_num_threads(), torch.set_num_threads
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_num_threads = set_threads
        set_threads(threads)
        for name, value in before.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value
