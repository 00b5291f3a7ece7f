"""The GPU memory of the built-in back ends, for `task=plan`. Each gives its bytes while generating, and in between."""

from collections.abc import Mapping
from typing import Any

from framework.planning.memory import GenerationSizes

# `local` starts a sample only if it, and each that runs, has room for so many more tokens, or for all of its own.
HEADROOM = 512
_LOGIT_BYTES = 20  # for each sample and word: the logits, and the float32 copies that drawing a token makes


def local_bytes(options: Mapping[str, Any], sizes: GenerationSizes) -> tuple[float, float]:
    """The gathered weights, and the cache with a pass over its prompts, or with a step of decoding."""
    sequence = sizes.prompt_tokens + sizes.new_tokens
    budget = max(options["max_batch_tokens"], sequence)
    held = min(sizes.prompts * (sizes.prompt_tokens + sizes.samples * sizes.new_tokens), budget)
    running = min(sizes.prompts * sizes.samples, budget // min(sizes.new_tokens, HEADROOM))
    prefill = min(sizes.prompts * sizes.prompt_tokens, budget) * sizes.layer_bytes
    # A step copies one layer's keys and values, which are smaller than what a token needs to pass through a layer.
    decoding = held * min(sizes.kv_bytes, sizes.layer_bytes) + running * sizes.vocabulary * _LOGIT_BYTES
    return sizes.gathered_bytes * options["gather_weights"] + held * sizes.kv_bytes + max(prefill, decoding), 0.0


def vllm_bytes(options: Mapping[str, Any], sizes: GenerationSizes) -> tuple[float, float]:
    """The engine's share of the GPU; or, if that would not hold its weights and one sequence, what would."""
    sequence = (options["max_model_len"] or sizes.prompt_tokens + sizes.new_tokens) * sizes.kv_bytes
    least, share = (sizes.weight_bytes + sequence) / options["tensor_parallel_size"], options["gpu_memory_utilization"]
    # An engine that cannot start in its share is counted as a whole GPU more, so that no layout is said to fit.
    awake = share * sizes.gpu_bytes if least <= share * sizes.gpu_bytes else least + sizes.gpu_bytes
    return awake, 0.0 if options["sleep"] else awake
