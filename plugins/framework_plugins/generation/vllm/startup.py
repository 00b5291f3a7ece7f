"""Starts and stops a vLLM engine inside a training rank, so that the trainer's process state stays as it was."""

import copy
import hashlib
import os
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from framework.errors import UserError, first_line
from framework.model.runner import ModelRunner
from framework.system.cache import cache_dir
from framework.system.disk import replace_text, writing
from framework.system.model_files import split_revision
from framework_plugins.generation.vllm.sampling import RAW

# Engine arguments that are not the user's to give, and the keys to use instead where there are some.
RESERVED = {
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


def quiet_vllm() -> None:
    """Turns off vLLM's usage statistics and its logs below errors. Call it before importing vLLM."""
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    if not os.environ.get("LONGREIN_VERBOSE"):
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
        warnings.filterwarnings("ignore", module=r"vllm(\.|$)")


def start_engine(policy: ModelRunner, arguments: dict[str, Any]) -> Any:
    """Starts an engine with the policy's shape and random weights. Collective."""
    quiet_vllm()
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    defaults: dict[str, Any] = {"dtype": str(policy.dtype).removeprefix("torch."), "skip_tokenizer_init": True}
    if policy.source.config is not policy.source.text_config:
        # vLLM's classes for multimodal checkpoints read the tokenizer even when only their text part runs.
        name, revision = split_revision(policy.source.path)
        defaults |= {"language_model_only": True, "skip_tokenizer_init": False}
        defaults |= {"tokenizer": name, "tokenizer_revision": revision}
    if policy.mesh.device.type == "cpu":
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        defaults |= _cpu_defaults(policy, arguments["max_model_len"])

    with _own_environment(), own_randomness(policy.mesh.device):
        from vllm import LLM

        try:
            return LLM(
                model=str(_config_folder(policy)),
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


def stop_engine(engine: Any) -> None:
    """Shuts the engine down, but spares the default process group, which is the trainer's."""
    destroy = dist.destroy_process_group
    with mock.patch.object(dist, "destroy_process_group", lambda group=None: group and destroy(group)):
        engine.llm_engine.engine_core.shutdown()


def abandon_engine(engine: Any) -> None:
    """Leaves the engine to the end of the process, and cancels the shutdown that it has arranged for that moment."""
    engine.llm_engine.engine_core._finalizer.detach()


@contextmanager
def own_randomness(device: torch.device) -> Iterator[None]:
    """Restores the global random generators afterwards. vLLM seeds and draws from them, which would change dropout."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _config_folder(policy: ModelRunner) -> Path:
    """A folder with the policy's config: with the user's overrides and any added tokens, and with no quantization.

    vLLM finds the code that it has compiled by the model's path, so the same config always gets the same folder.
    """
    config, model = copy.deepcopy(policy.source.config), policy.scorer.model
    config.architectures = [type(model).__name__]
    config.get_text_config().vocab_size = model.config.get_text_config().vocab_size
    vars(config).pop("quantization_config", None)
    text = config.to_json_string()
    folder = cache_dir(f"vllm/{hashlib.sha256(text.encode()).hexdigest()[:32]}")
    file = folder / "config.json"
    if not file.exists() or file.read_bytes() != text.encode():
        with writing(file):
            replace_text(file, text)
    return folder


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
