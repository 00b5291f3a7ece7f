"""The GPU memory of the built-in back ends, for `task=plan`. Each gives its bytes while generating, and in between."""

from collections.abc import Mapping
from typing import Any

from framework.planning.memory import GenerationSizes


def vllm_bytes(options: Mapping[str, Any], sizes: GenerationSizes) -> tuple[float, float]:
    """The engine's share of the GPU; or, if that would not hold its weights and one sequence, what would."""
    sequence = (options["max_model_len"] or sizes.prompt_tokens + sizes.new_tokens) * sizes.kv_bytes
    least, share = (sizes.weight_bytes + sequence) / options["tensor_parallel_size"], options["gpu_memory_utilization"]
    # An engine that cannot start in its share is counted as a whole GPU more, so that no layout is said to fit.
    awake = share * sizes.gpu_bytes if least <= share * sizes.gpu_bytes else least + sizes.gpu_bytes
    return awake, 0.0 if options["sleep"] else awake
